"""Matrix products in int16, which a CPU with only AVX2 does 1.6 times as fast as in float32. Torch has none.

Each vector is scaled to one length, so by Cauchy and Schwarz no sum can leave 32 bits, however many terms it has.
The error grows with the root of the width, from 0.03% at 576 to 0.13% at 11,008. That is less than bfloat16's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .jit import TILE, Array, array, inline, kernel

LENGTH = 32000
PANEL = 16  # vectors that lie side by side
HEIGHT, LANES = 4, 8  # a tile of HEIGHT x PANEL sums stays in registers of LANES each


class Vectors(NamedTuple):
    pairs: Array
    """`[panel, pair, PANEL]`, where an int32 holds two neighbouring values of a vector. Zeros fill it up."""
    steps: Array


def rows_of(matrix: Tensor) -> Vectors:
    panels, pairs = -(-len(matrix) // PANEL), -(-matrix.shape[1] // 2)
    small = torch.empty(panels * PANEL, 2 * pairs, dtype=torch.int16)
    small[len(matrix) :], small[:, matrix.shape[1] :] = 0, 0
    steps = _round_rows(small.numpy(), array(matrix.float()))
    return Vectors(small.view(torch.int32).view(panels, PANEL, pairs).mT.numpy(), steps)


def columns_of(matrix: Tensor) -> Vectors:
    panels, pairs = -(-matrix.shape[1] // PANEL), -(-len(matrix) // 2)
    padding = (0, panels * PANEL - matrix.shape[1], 0, len(matrix) % 2)
    whole = torch.nn.functional.pad(matrix, padding) if any(padding) else matrix
    small = torch.empty(panels, pairs, PANEL, dtype=torch.int32).numpy()
    return Vectors(small, _round_columns(small, array(whole.float()))[: matrix.shape[1]])


def products(left: Vectors, right: Vectors) -> Tensor:
    """The dot product of each of `left` with each of `right`, whose pairs must be contiguous."""
    output = torch.empty(len(left.steps), len(right.steps), dtype=torch.float32)
    _multiply(output.numpy(), *left, *right, False)
    return output


def add_hessian(hessian: Tensor, rows: Tensor) -> None:
    """Add `rowsᵀ rows` to the tiles that cover its upper triangle."""
    columns = columns_of(rows)
    _multiply(hessian.numpy(), *columns, *columns, True)


class Int16Linear:
    accurate = True

    def __init__(self, weight: Tensor, rows: Tensor) -> None:
        pairs, steps = columns_of(weight.T) if weight.T.is_contiguous() else rows_of(weight)
        self._weight = Vectors(torch.from_numpy(pairs).contiguous().numpy(), steps)

    def __call__(self, rows: Tensor) -> Tensor:
        return products(rows_of(rows), self._weight)


@inline
def _step(squares: np.float32) -> np.float32:
    return np.sqrt(squares) / np.float32(LENGTH) + np.float32(1e-20)  # below that, the squares underflow


@kernel
def _round_rows(small: Array, values: Array) -> Array:
    steps = np.empty(len(values), np.float32)
    for t in prange(len(values)):
        squares = np.float32(0)
        for k in range(values.shape[1]):
            squares += values[t, k] * values[t, k]
        steps[t] = _step(squares)
        inverse = np.float32(1) / steps[t]
        for k in range(values.shape[1]):
            small[t, k] = np.int32(np.rint(values[t, k] * inverse))
    return steps


@kernel
def _round_columns(pairs: Array, values: Array) -> Array:
    steps = np.empty(values.shape[1], np.float32)
    for task in prange(-(-len(steps) // (2 * TILE))):
        start = np.int64(task) * 2 * TILE
        own = steps[start : start + 2 * TILE]
        squares, inverse = np.zeros(len(own), np.float32), np.empty(len(own), np.float32)
        for t in range(len(values)):
            row = values[t, start:]
            for n in range(len(own)):
                squares[n] += row[n] * row[n]
        for n in range(len(own)):
            own[n] = _step(squares[n])
            inverse[n] = np.float32(1) / own[n]
        joined = np.empty(len(own), np.int32)
        for pair in range(pairs.shape[1]):
            low, high = values[2 * pair, start:], values[2 * pair + 1, start:]
            for n in range(len(own)):
                first, second = np.int32(np.rint(low[n] * inverse[n])), np.int32(np.rint(high[n] * inverse[n]))
                joined[n] = first & 0xFFFF | second << 16
            for panel in range(len(own) // PANEL):
                for n in range(PANEL):
                    pairs[start // PANEL + panel, pair, n] = joined[panel * PANEL + n]
    return steps


@kernel
def _multiply(output: Array, left: Array, left_steps: Array, right: Array, right_steps: Array, upper: bool) -> None:
    """Writes the products into `output`, or adds those of the `upper` triangle to it."""
    tiles, bands = -(-len(right_steps) // TILE), max(1, -(-len(left_steps) // TILE))
    # Evened out, as each thread gets as many tasks.
    height = TILE if upper else -(-len(left_steps) // (bands * HEIGHT)) * HEIGHT
    tasks = [(band, tile) for band in range(bands) for tile in range(band * upper, tiles)]
    for task in prange(len(tasks)):
        top, first = tasks[np.int64(task)][0] * height, tasks[np.int64(task)][1] * TILE
        down, across = left_steps[top : top + height], right_steps[first : first + TILE]
        sums = np.empty((TILE, TILE), np.int32)
        for j in range(0, len(across), PANEL):
            for i in range(0, len(down), HEIGHT):
                _tile(sums[i:, j:], left[(top + i) // PANEL, :, (top + i) % PANEL :], right[(first + j) // PANEL])
        for i in range(len(down)):
            row, step = output[top + i, first:], down[i]
            for j in range(len(across)):
                row[j] = np.float32(sums[i, j]) * step * across[j] + (row[j] if upper else np.float32(0))


@intrinsic
def _tile(_: Any, sums: Any, left: Any, right: Any) -> Any:
    """`sums[:HEIGHT, :PANEL] = left[:, :HEIGHT].T @ right`, on pairs.

    It is spelled out for LLVM, which then does each eight pairs in one `vpmaddwd`. From loops, it finds no such thing.
    """
    whole = ir.IntType(32)
    lanes, halves = ir.VectorType(whole, LANES), ir.VectorType(ir.IntType(16), 2 * LANES)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        typed = zip(signature.args, arguments, strict=True)
        arrays = [context.make_array(kind)(context, builder, x) for kind, x in typed]

        def address(argument: int, row: Any, column: int, kind: Any) -> Any:
            index = [context.get_constant(types.intp, x) if isinstance(x, int) else x for x in (row, column)]
            found = cgutils.get_item_pointer(context, builder, signature.args[argument], arrays[argument], index)
            return builder.bitcast(found, kind.as_pointer())

        def pick(vector: Any, places: Any) -> Any:
            return builder.shuffle_vector(vector, vector, ir.Constant(lanes, list(places)))

        def widened(pairs: Any) -> Any:
            return builder.sext(builder.bitcast(pairs, halves), ir.VectorType(whole, 2 * LANES))

        places = [(i, j) for i in range(HEIGHT) for j in range(0, PANEL, LANES)]
        totals = {place: cgutils.alloca_once_value(builder, lanes(None)) for place in places}
        with cgutils.for_range(builder, builder.extract_value(arrays[2].shape, 0)) as loop:
            for (i, j), total in totals.items():
                one = builder.insert_element(lanes(None), builder.load(address(1, loop.index, i, whole)), whole(0))
                many = builder.load(address(2, loop.index, j, lanes), align=4)
                terms = builder.mul(widened(pick(one, [0] * LANES)), widened(many))
                both = builder.add(pick(terms, range(0, 2 * LANES, 2)), pick(terms, range(1, 2 * LANES, 2)))
                builder.store(builder.add(builder.load(total), both), total)
        for (i, j), total in totals.items():
            builder.store(builder.load(total), address(0, i, j, lanes), align=4)
        return context.get_dummy_value()

    return types.void(sums, left, right), generate

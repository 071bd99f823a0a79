"""Matrix products in integers for a CPU with only AVX2. Torch has none that beats float32 there.

In int16 they are 1.6 times as fast as that, and in int8 three times. `int16` and `int8_avx2` round the operands.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from .jit import TILE, Array, kernel

PANEL = 16  # vectors that lie side by side
HEIGHT, LANES = 4, 8  # a tile of HEIGHT x PANEL sums stays in registers of LANES each
RUN = 16  # words of bytes whose products are summed in 16 bits


class Vectors(NamedTuple):
    words: Array
    """`[panel, word, PANEL]`, filled up with zeros. An int32 holds two values of a vector, and a uint32 four.

    On the left of a product, bytes have 128 added. On the right, each `RUN` follows the sums that it starts from.
    """
    steps: Array

    def contiguous(self) -> "Vectors":
        return Vectors(torch.from_numpy(self.words).contiguous().numpy(), self.steps)


def in_panels(rows: Array, steps: Array) -> Vectors:
    """`rows` has the words of one vector in each row, and a whole number of panels."""
    return Vectors(rows.reshape(-1, PANEL, rows.shape[1]).transpose(0, 2, 1), steps)


def products(left: Vectors, right: Vectors) -> Tensor:
    """The dot product of each of `left` with each of `right`, which must be contiguous."""
    output = torch.empty(len(left.steps), len(right.steps), dtype=torch.float32)
    _multiply(output.numpy(), *left, *right, False)
    return output


def add_upper_products(square: Tensor, left: Vectors, right: Vectors) -> None:
    """Add them to the tiles that cover its upper triangle."""
    _multiply(square.numpy(), *left, *right, True)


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
        sums = np.zeros((TILE, TILE), np.int32)
        for j in range(0, len(across), PANEL):
            for i in range(0, len(down), HEIGHT):
                _tile(sums[i:, j:], left[(top + i) // PANEL, :, (top + i) % PANEL :], right[(first + j) // PANEL])
        for i in range(len(down)):
            row, step = output[top + i, first:], down[i]
            for j in range(len(across)):
                row[j] = np.float32(sums[i, j]) * step * across[j] + (row[j] if upper else np.float32(0))


@intrinsic
def _tile(_: Any, sums: Any, left: Any, right: Any) -> Any:
    """`sums[:HEIGHT, :PANEL] += left[:, :HEIGHT].T @ right`, on words.

    It is spelled out for LLVM, which then takes eight words in one `vpmaddwd` or `vpmaddubsw`. From loops, it does not.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code = _TileCode(context, builder, signature, arguments)
        code.of_pairs() if right.dtype == types.int32 else code.of_bytes()
        return context.get_dummy_value()

    return types.void(sums, left, right), generate


def _vector(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count)


class _TileCode:
    SUMS, LEFT, RIGHT = range(3)
    PLACES = tuple((i, j) for i in range(HEIGHT) for j in range(0, PANEL, LANES))
    WORDS, HALVES = _vector(32, LANES), _vector(16, 2 * LANES)

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context, self._builder, self._types = context, builder, signature.args
        self._arrays = [context.make_array(x)(context, builder, y) for x, y in zip(self._types, arguments, strict=True)]
        self._depth = builder.extract_value(self._arrays[self.RIGHT].shape, 0)

    def of_pairs(self) -> None:
        code = self._builder
        totals = {place: cgutils.alloca_once_value(code, self.WORDS(None)) for place in self.PLACES}
        with cgutils.for_range(code, self._depth) as loop:
            for place, total in totals.items():
                one, many = (self._widened(x, self.HALVES) for x in self._operands(loop.index, loop.index, *place))
                code.store(code.add(code.load(total), self._in_pairs(code.mul(one, many))), total)
        for place, total in totals.items():
            self._add_to_sums(code.load(total), *place)

    def of_bytes(self) -> None:
        """The 16-bit sums wrap around on the way, which does no harm, as they fit at the end of a run."""
        code, number = self._builder, self._depth.type
        totals = {place: cgutils.alloca_once(code, self.HALVES) for place in self.PLACES}
        with cgutils.for_range(code, code.udiv(self._depth, number(RUN + 1))) as run:
            first, start = (code.mul(run.index, number(length)) for length in (RUN, RUN + 1))
            for (_, j), total in totals.items():
                code.store(code.load(self._address(self.RIGHT, start, j, self.HALVES), align=4), total)
            with cgutils.for_range(code, number(RUN)) as loop:
                words = code.add(first, loop.index), code.add(start, code.add(loop.index, number(1)))
                for place, total in totals.items():
                    code.store(code.add(code.load(total), self._byte_pairs(*self._operands(*words, *place))), total)
            for place, total in totals.items():
                self._add_to_sums(self._in_pairs(self._widened(code.load(total), self.HALVES)), *place)

    def _byte_pairs(self, unsigned: Any, signed: Any) -> Any:
        """`vpmaddubsw`, which saturates. LLVM finds it in just this form."""
        code, octets, wide = self._builder, _vector(8, 4 * LANES), _vector(32, 2 * LANES)
        sides = zip(*(self._even_and_odd(code.bitcast(x, octets)) for x in (unsigned, signed)), strict=True)
        pairs = code.add(*(code.mul(code.zext(one, wide), code.sext(other, wide)) for one, other in sides))
        for beyond, limit in (("<", wide(-(2**15))), (">", wide(2**15 - 1))):
            pairs = code.select(code.icmp_signed(beyond, pairs, limit), limit, pairs)
        return code.trunc(pairs, self.HALVES)

    def _operands(self, left: Any, right: Any, i: int, j: int) -> tuple[Any, Any]:
        """A word of one left vector in every lane, and those of as many right ones."""
        code, whole = self._builder, self.WORDS.element
        one = code.insert_element(self.WORDS(None), code.load(self._address(self.LEFT, left, i, whole)), whole(0))
        return self._pick(one, [0] * LANES), code.load(self._address(self.RIGHT, right, j, self.WORDS), align=4)

    def _add_to_sums(self, values: Any, i: int, j: int) -> None:
        address = self._address(self.SUMS, i, j, self.WORDS)
        self._builder.store(self._builder.add(self._builder.load(address, align=4), values), address, align=4)

    def _address(self, argument: int, row: Any, column: int, kind: Any) -> Any:
        index = [self._depth.type(x) if isinstance(x, int) else x for x in (row, column)]
        array = self._types[argument], self._arrays[argument]
        found = cgutils.get_item_pointer(self._context, self._builder, *array, index)
        return self._builder.bitcast(found, kind.as_pointer())

    def _widened(self, values: Any, kind: Any) -> Any:
        return self._builder.sext(self._builder.bitcast(values, kind), _vector(32, kind.count))

    def _in_pairs(self, values: Any) -> Any:
        return self._builder.add(*self._even_and_odd(values))

    def _even_and_odd(self, values: Any) -> list[Any]:
        return [self._pick(values, range(first, values.type.count, 2)) for first in (0, 1)]

    def _pick(self, values: Any, places: Any) -> Any:
        return self._builder.shuffle_vector(values, values, _vector(32, len(places))(list(places)))

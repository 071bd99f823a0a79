"""Operands in int8 for a CPU with only AVX2, which multiplies bytes in pairs and has to sum them in 16 bits.

The lower halves of a run of words have one such sum, and the upper halves another. A vector is scaled until neither
is longer than `LENGTH` in any run, so by Cauchy and Schwarz no sum overflows. That costs about half a bit.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from . import int16
from .avx2 import PANEL, RUN, Vectors, add_upper_products, in_panels, products
from .int8 import balancing, is_accurate
from .jit import TILE, Array, array, inline, kernel

SPAN = 4 * RUN  # values in a run
LENGTH = 178  # the root of 2**15, less what rounding can add
PAIR = 127  # the most for the two magnitudes in a half, or the instruction would saturate


class ByteLinear:
    """As `Int8Linear`. Where that is too rough, it multiplies in int16."""

    accurate = True

    def __init__(self, weight: Tensor, rows: Tensor) -> None:
        self._inverse = balancing(weight, rows)
        self._weight = for_the_right(rows_of(weight, 1 / self._inverse))
        self._finer: int16.Int16Linear | None = None
        self._finer = None if is_accurate(self, weight, rows) else int16.Int16Linear(weight, rows)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._finer(rows) if self._finer else products(rows_of(rows, self._inverse), self._weight)


def rows_of(matrix: Tensor, factor: Array) -> Vectors:
    """Those of `matrix * factor`, for the left of a product."""
    if missing := -matrix.shape[1] % SPAN:
        matrix, factor = torch.nn.functional.pad(matrix, (0, missing)), np.pad(factor, (0, missing))
    words = torch.empty(len(matrix) + -len(matrix) % PANEL, len(factor) // 4, dtype=torch.uint32).numpy()
    return in_panels(words, _round_rows(words, array(matrix.float()), factor))


def for_the_right(vectors: Vectors) -> Vectors:
    panels, depth, _ = vectors.words.shape
    words = torch.empty(panels, depth + depth // RUN, PANEL, dtype=torch.uint32).numpy()
    _sign(words, vectors.contiguous().words)
    return Vectors(words, vectors.steps)


def add_hessian(hessian: Tensor, rows: Tensor, taken: Array) -> None:
    """Add `rowsᵀ rows`, of the rows that are `taken`, to the tiles that cover its upper triangle."""
    whole = torch.nn.functional.pad(rows, (0, -len(hessian) % PANEL)) if len(hessian) % PANEL else rows
    shares = np.pad(taken, (0, -len(rows) % SPAN)).astype(np.float32)
    words = torch.empty(whole.shape[1] // PANEL, len(shares) // 4, PANEL, dtype=torch.uint32).numpy()
    columns = Vectors(words, _round_columns(words, array(whole.float()), shares)[: len(hessian)])
    add_upper_products(hessian, columns, for_the_right(columns))


@inline
def _larger(bits: np.int32, size: np.float32) -> np.int32:
    """Magnitudes are compared by their bits, which is faster and keeps a NaN."""
    return max(bits, np.int32(np.float32(size).view(np.int32) & 0x7FFFFFFF))


@inline
def _step(squares: np.int32, pair: np.int32) -> np.float32:
    length = np.sqrt(np.int32(squares).view(np.float32)) / np.float32(LENGTH)
    step = _larger(_larger(np.int32(0), length), np.int32(pair).view(np.float32) / np.float32(PAIR))
    return np.int32(step).view(np.float32) + np.float32(1e-20)  # below that, the squares underflow


@inline
def _word(a: np.float32, b: np.float32, c: np.float32, d: np.float32, inverse: np.float32) -> np.uint32:
    return np.uint32(_byte(a, inverse) | _byte(b, inverse) << 8 | _byte(c, inverse) << 16 | _byte(d, inverse) << 24)


@inline
def _byte(value: np.float32, inverse: np.float32) -> np.int32:
    return np.int32(value * inverse + np.float32(128.5))


@kernel
def _round_rows(words: Array, values: Array, factor: Array) -> Array:
    """A word takes a value from each quarter of the row."""
    steps, depth = np.empty(len(values), np.float32), words.shape[1]
    for task in prange(-(-len(values) // PANEL)):
        row, squares = np.empty(len(factor), np.float32), np.empty(2 * depth, np.float32)
        a, b, c, d = row, row[2 * depth :], row[depth:], row[3 * depth :]
        for t in range(task * PANEL, min(len(values), (task + 1) * PANEL)):
            for k in range(len(row)):
                row[k] = values[t, k] * factor[k]
            longest = widest = np.int32(0)
            for k in range(2 * depth):
                squares[k], widest = a[k] * a[k] + b[k] * b[k], _larger(widest, abs(a[k]) + abs(b[k]))
            for run in range(len(squares) // RUN):
                own, total = squares[run * RUN :], np.float32(0)
                for k in range(RUN):
                    total += own[k]
                longest = _larger(longest, total)
            steps[t] = _step(longest, widest)
            inverse = np.float32(1) / steps[t]
            for k in range(depth):
                words[t, k] = _word(a[k], b[k], c[k], d[k], inverse)
    return steps


@kernel
def _round_columns(words: Array, values: Array, shares: Array) -> Array:
    """A word takes four rows that follow each other. Those past the end have no share."""
    steps, last = np.empty(values.shape[1], np.float32), len(values) - 1
    for task in prange(-(-len(steps) // (2 * TILE))):
        start = np.int64(task) * 2 * TILE
        own = steps[start : start + 2 * TILE]
        longest, widest = np.zeros(len(own), np.int32), np.zeros(len(own), np.int32)
        squares, inverse = np.zeros(len(own), np.float32), np.empty(len(own), np.float32)
        for half in range(2 * len(shares) // SPAN):
            for t in range(half // 2 * SPAN + half % 2 * 2, (half // 2 + 1) * SPAN, 4):
                a, b, p, q = values[min(t, last), start:], values[min(t + 1, last), start:], shares[t], shares[t + 1]
                for n in range(len(own)):
                    squares[n] += (p * a[n]) ** 2 + (q * b[n]) ** 2
                    widest[n] = _larger(widest[n], abs(p * a[n]) + abs(q * b[n]))
            for n in range(len(own)):
                longest[n], squares[n] = _larger(longest[n], squares[n]), 0
        for n in range(len(own)):
            own[n] = _step(longest[n], widest[n])
            inverse[n] = np.float32(1) / own[n]
        joined = np.empty(len(own), np.uint32)
        for t in range(0, len(shares), 4):
            a, b, p, q = values[min(t, last), start:], values[min(t + 1, last), start:], shares[t], shares[t + 1]
            c, d, r, s = (
                values[min(t + 2, last), start:],
                values[min(t + 3, last), start:],
                shares[t + 2],
                shares[t + 3],
            )
            for n in range(len(own)):
                joined[n] = _word(p * a[n], q * b[n], r * c[n], s * d[n], inverse[n])
            for panel in range(len(own) // PANEL):
                for n in range(PANEL):
                    words[start // PANEL + panel, t // 4, n] = joined[panel * PANEL + n]
    return steps


@kernel
def _sign(signed: Array, words: Array) -> None:
    """Each run starts from sums that make up for the 128 in the other operand's bytes."""
    for panel in prange(len(words)):
        sums = np.empty(PANEL, np.uint32)
        for run in range(words.shape[1] // RUN):
            own, into = words[panel, run * RUN :], signed[panel, run * (RUN + 1) :]
            sums[:] = 0
            for j in range(RUN):
                for n in range(len(sums)):
                    sums[n] += (own[j, n] & 0x00FF00FF) + (own[j, n] >> 8 & 0x00FF00FF)
                    into[1 + j, n] = own[j, n] ^ 0x80808080
            for n in range(PANEL):  # the bytes' own 128s come to a multiple of 2**16 here
                into[0, n] = -128 * np.int64(sums[n]) & 0xFFFF | -128 * np.int64(sums[n] >> 16) << 16

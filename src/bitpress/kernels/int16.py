"""Operands in int16, for a CPU with only AVX2.

Each vector is scaled to one length, so by Cauchy and Schwarz no sum can leave 32 bits, however many terms it has.
The error grows with the root of the width, from 0.03% at 576 to 0.13% at 11,008. That is less than bfloat16's.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .avx2 import PANEL, Vectors, in_panels, products
from .jit import TILE, Array, array, inline, kernel

LENGTH = 32000


def rows_of(matrix: Tensor) -> Vectors:
    panels, pairs = -(-len(matrix) // PANEL), -(-matrix.shape[1] // 2)
    small = torch.empty(panels * PANEL, 2 * pairs, dtype=torch.int16)
    small[len(matrix) :], small[:, matrix.shape[1] :] = 0, 0
    steps = _round_rows(small.numpy(), array(matrix.float()))
    return in_panels(small.view(torch.int32).numpy(), steps)


def columns_of(matrix: Tensor) -> Vectors:
    panels, pairs = -(-matrix.shape[1] // PANEL), -(-len(matrix) // 2)
    padding = (0, panels * PANEL - matrix.shape[1], 0, len(matrix) % 2)
    whole = torch.nn.functional.pad(matrix, padding) if any(padding) else matrix
    small = torch.empty(panels, pairs, PANEL, dtype=torch.int32).numpy()
    return Vectors(small, _round_columns(small, array(whole.float()))[: matrix.shape[1]])


class Int16Linear:
    accurate = True

    def __init__(self, weight: Tensor, rows: Tensor) -> None:
        self._weight = (columns_of(weight.T) if weight.T.is_contiguous() else rows_of(weight)).contiguous()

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

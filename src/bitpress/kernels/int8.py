"""A linear's product in int8, which a CPU with VNNI does twice as fast as in bfloat16.

It serves only to take calibration data through the model. The error is about 1%, a tenth of what a quantized layer
upstream would add, and a linear where it is more keeps its exact product.
"""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .jit import Array, halves_of, kernel, widen

LEAST_SIDE = 192  # below that, rounding the operands takes as long as the product saves
LEAST_ROWS = 64
ROW_MULTIPLE = 32  # oneDNN compiles a product anew for each number of rows
MOST_ERROR = 0.025


class Int8Linear:
    """Balances the channels of the weight against those of the first input, as SmoothQuant does."""

    def __init__(self, weight: Tensor, rows: Tensor) -> None:
        weight, sample = weight.bfloat16(), rows[:: len(rows) // LEAST_ROWS].bfloat16()
        sizes, columns = sample.abs().float().mean(0), weight[::7].float().norm(dim=0)
        factor = (sizes + 0.3 * sizes.median() + 1e-30) ** 0.6 / (columns + 0.1 * columns.median() + 1e-30) ** 0.4
        self._inverse = (factor.median() / factor).numpy()
        self._weight, self._scales = _round(weight, 1 / self._inverse, len(weight))
        exact = torch.nn.functional.linear(sample[:LEAST_ROWS], weight).float()
        errors = (self(sample[:LEAST_ROWS]) - exact).norm(dim=1) / exact.norm(dim=1)
        self.accurate = bool(errors.mean() <= MOST_ERROR)

    def __call__(self, rows: Tensor) -> Tensor:
        """`rows [token, in]` to `[token, out]`, in bfloat16."""
        small, steps = _round(rows, self._inverse, len(rows) + -len(rows) % ROW_MULTIPLE)
        output = torch.empty(len(rows), len(self._weight), dtype=torch.bfloat16)
        _to_halves(halves_of(output), torch._int_mm(small, self._weight.T).numpy(), steps, self._scales)
        return output


def suits(weight: Tensor, rows: int) -> bool:
    return weight.dim() == 2 and min(weight.shape) >= LEAST_SIDE and rows >= LEAST_ROWS


def _round(values: Tensor, factor: Array, padded: int) -> tuple[Tensor, Array]:
    small = torch.empty(padded, values.shape[1], dtype=torch.int8)
    small[len(values) :] = 0
    return small, _round_rows(small.numpy(), halves_of(values), factor)


@kernel
def _round_rows(small: Array, halves: Array, factor: Array) -> Array:
    steps = np.empty(len(halves), np.float32)
    for t in prange(len(halves)):
        amax = np.int32(0)  # by its bits, which makes a faster maximum and keeps a NaN
        for k in range(halves.shape[1]):
            amax = max(amax, np.int32(np.float32(widen(halves[t, k]) * factor[k]).view(np.int32) & 0x7FFFFFFF))
        steps[t] = np.int32(amax).view(np.float32) / np.float32(127) + np.float32(1e-30)
        inverse = np.float32(1) / steps[t]
        for k in range(halves.shape[1]):
            small[t, k] = np.int32(np.rint(widen(halves[t, k]) * factor[k] * inverse))
    return steps


@kernel
def _to_halves(halves: Array, products: Array, steps: Array, scales: Array) -> None:
    for t in prange(len(halves)):
        step = steps[t]
        for n in range(halves.shape[1]):
            bits = np.float32(np.float32(products[t, n]) * step * scales[n]).view(np.uint32)
            halves[t, n] = np.uint32(bits + np.uint32(0x8000)) >> np.uint32(16)

"""A linear's product in int8, which a CPU with VNNI does twice as fast as in bfloat16.

It serves only to take calibration data through the model. The error is 1 or 2%, where a 4-bit layer upstream would
add 10%. A linear where it is much more keeps its exact product.
"""

from collections.abc import Callable

import numpy as np
import torch
from numba import prange
from torch import Tensor

from .jit import Array, halves_of, kernel, widen

LEAST_SIDE = 192  # below that, rounding the operands takes as long as the product saves
LEAST_ROWS = 64
ROW_MULTIPLE = 32  # oneDNN compiles a product anew for each number of rows
MOST_ERROR = 0.04


class Int8Linear:
    def __init__(self, weight: Tensor, rows: Tensor) -> None:
        weight = weight.bfloat16()
        self._inverse = balancing(weight, rows)
        self._weight, self._scales = _round(weight, 1 / self._inverse, len(weight))
        self.accurate = is_accurate(self, weight, rows)

    def __call__(self, rows: Tensor) -> Tensor:
        """`rows [token, in]` to `[token, out]`, in bfloat16."""
        small, steps = _round(rows, self._inverse, len(rows) + -len(rows) % ROW_MULTIPLE)
        output = torch.empty(len(rows), len(self._weight), dtype=torch.bfloat16)
        _to_halves(halves_of(output), torch._int_mm(small, self._weight.T).numpy(), steps, self._scales)
        return output


def balancing(weight: Tensor, rows: Tensor) -> Array:
    """What to multiply the input's channels by, and divide the weight's by, as SmoothQuant does."""
    sizes, columns = _sample(rows, weight).abs().float().mean(0), weight[::7].float().norm(dim=0)
    factor = (sizes + 0.3 * sizes.median() + 1e-30) ** 0.6 / (columns + 0.1 * columns.median() + 1e-30) ** 0.4
    return (factor.median() / factor).numpy()


def is_accurate(product: Callable[[Tensor], Tensor], weight: Tensor, rows: Tensor) -> bool:
    sample = _sample(rows, weight)[:LEAST_ROWS]
    exact = torch.nn.functional.linear(sample, weight).float()
    return bool(((product(sample) - exact).norm(dim=1) / exact.norm(dim=1)).mean() <= MOST_ERROR)


def _sample(rows: Tensor, weight: Tensor) -> Tensor:
    return rows[:: len(rows) // LEAST_ROWS].to(weight.dtype)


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

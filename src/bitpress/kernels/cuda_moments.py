"""What observers sum, for CUDA: one launch for all experts, which adds to the sums in place."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..runtime.devices import fast_float, moved
from . import reference

HESSIAN_TILE = (128, 64)  # channels, tokens
COLUMNS_TILE = (32, 256)


def add_moments(hessians: Tensor, totals: Tensor, rows: Tensor, sizes: Sequence[int]) -> None:
    """16-bit products on the tensor cores, summed in float32."""
    if rows.dtype == torch.float32 or (rows.is_cuda and fast_float(rows.device) == torch.float32):
        reference.add_moments(hessians, totals, rows, sizes)
        return
    rows, limits, width = rows.contiguous(), bounds(sizes, rows.device), rows.shape[1]
    tiles = triton.cdiv(width, HESSIAN_TILE[0])
    with torch.cuda.device_of(rows):
        hessian_kernel[tiles, tiles, len(sizes)](hessians, rows, limits, width, *HESSIAN_TILE)
    _add_columns(totals, totals, rows, limits, magnitudes=False)


def add_ranges(amax: Tensor, abs_sums: Tensor, rows: Tensor, sizes: Sequence[int]) -> None:
    _add_columns(amax, abs_sums, rows.contiguous(), bounds(sizes, rows.device), magnitudes=True)


def bounds(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Where each group begins, and where the last ends."""
    return moved(torch.tensor(list(accumulate(sizes, initial=0)), dtype=torch.int32), device)


def _add_columns(amax: Tensor, sums: Tensor, rows: Tensor, limits: Tensor, *, magnitudes: bool) -> None:
    with torch.cuda.device_of(rows):
        columns_kernel[triton.cdiv(rows.shape[1], COLUMNS_TILE[0]), len(sums)](
            amax, sums, rows, limits, rows.shape[1], magnitudes, *COLUMNS_TILE
        )


@triton.jit
def hessian_kernel(
    hessians: tl.tensor, rows: tl.tensor, limits: tl.tensor, width: tl.tensor, SIDE: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    # Programs that run at the same time take a patch of the matrix, so that they find each other's rows in the cache.
    tiles, member = tl.num_programs(0), tl.program_id(2).to(tl.int64)
    down, across = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tiles, tiles, 8)
    start, stop = tl.load(limits + member), tl.load(limits + member + 1)
    if (down <= across) & (start < stop):
        i, j = down * SIDE + tl.arange(0, SIDE), across * SIDE + tl.arange(0, SIDE)
        sums = tl.zeros([SIDE, SIDE], tl.float32)
        for first in range(start, stop, TOKENS):
            t = (first + tl.arange(0, TOKENS))[:, None]
            tokens = rows + t.to(tl.int64) * width
            left = tl.load(tokens + i[None, :], (t < stop) & (i < width)[None, :], 0.0)
            right = tl.load(tokens + j[None, :], (t < stop) & (j < width)[None, :], 0.0)
            sums = tl.dot(tl.trans(left), right, sums)
        tile = hessians + (member * width + i)[:, None] * width + j[None, :]
        inside = (i < width)[:, None] & (j < width)[None, :]
        tl.store(tile, tl.load(tile, inside) + sums, inside)


@triton.jit
def columns_kernel(
    amax: tl.tensor,
    sums: tl.tensor,
    rows: tl.tensor,
    limits: tl.tensor,
    width: tl.tensor,
    MAGNITUDES: tl.constexpr,
    SIDE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    member, n = tl.program_id(1), tl.program_id(0) * SIDE + tl.arange(0, SIDE)
    stop, own = tl.load(limits + member + 1), member * width + n
    largest, total = tl.zeros([TOKENS, SIDE], tl.float32), tl.zeros([TOKENS, SIDE], tl.float32)
    for first in range(tl.load(limits + member), stop, TOKENS):
        t = (first + tl.arange(0, TOKENS))[:, None]
        values = tl.load(rows + t.to(tl.int64) * width + n[None, :], (t < stop) & (n < width)[None, :], 0.0)
        values = tl.abs(values.to(tl.float32)) if MAGNITUDES else values.to(tl.float32)
        largest, total = tl.maximum(largest, values), total + values
    tl.store(sums + own, tl.load(sums + own, n < width) + tl.sum(total, 0), n < width)
    if MAGNITUDES:
        tl.store(amax + own, tl.maximum(tl.load(amax + own, n < width), tl.max(largest, 0)), n < width)

"""The arrangements of codes and scales that several formats share."""

from typing import Any

import torch
from torch import Tensor

from ..config.schemes import Scheme
from ..grids import IntGrid, Quantized
from ..kernels import kernels_for
from ..kernels.reference import unpack


def symmetric(codes: Tensor, scales: Tensor, scheme: Scheme, **more: Any) -> Quantized:
    """`scales` may have one row for all outputs, or one for each block of them."""
    grid, scales = scheme.grid, scales.float().reshape(len(scales) if scales.dim() else 1, -1)
    height = grid.height if grid.height > 1 else len(codes) // len(scales)
    scales = scales.repeat_interleave(height, 0)[: len(codes)] if height != 1 else scales
    zeros = torch.full_like(scales, grid.middle if isinstance(grid, IntGrid) else 0, dtype=torch.uint8)
    return Quantized(codes, scales, zeros, grid, **more)


def distinct_scales(weight: Quantized) -> Tensor:
    """The scales, without the repeats for outputs that share them."""
    height = weight.grid.height
    return weight.scales[:1, 0] if height < 0 else weight.scales[::height]


def pack_rows(codes: Tensor, bits: int) -> Tensor:
    """Each row as a little-endian bit stream, in int32 words."""
    if codes.is_contiguous() and bits in (4, 8) and codes.shape[1] * bits % 32 == 0:
        return (codes if bits == 8 else pair_nibbles(codes)).view(torch.int32)
    return pack_columns(codes.T, bits).T


def unpack_rows(words: Tensor, bits: int, count: int) -> Tensor:
    if bits in (4, 8):
        packed = words.contiguous().view(torch.uint8)
        return (packed if bits == 8 else split_nibbles(packed))[:, :count]
    return unpack(words.T, bits, count).T


def pack_columns(codes: Tensor, bits: int) -> Tensor:
    return kernels_for(codes.device).pack(codes, bits)


def pair_nibbles(codes: Tensor) -> Tensor:
    """Two neighbours of a row in each byte, the first one low."""
    pairs = codes.contiguous().view(torch.int16)
    return (pairs >> 4).bitwise_or_(pairs).to(torch.uint8)


def split_nibbles(pairs: Tensor) -> Tensor:
    wide = pairs.view(torch.uint8).to(torch.int16, memory_format=torch.contiguous_format)
    return (wide << 4).bitwise_or_(wide).bitwise_and_(0x0F0F).view(torch.uint8)


def flip_sign(codes: Tensor, bits: int) -> Tensor:
    """From codes that count from the lowest level to two's complement, or back."""
    return codes.view(torch.uint8) ^ 2 ** (bits - 1)

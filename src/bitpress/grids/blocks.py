"""The grids of llama.cpp and MLX: small groups, each with a scale of either sign, or with a scale and an offset.

In a K-quant those are small integers, times a float16 *unit* that a block of 256 weights shares. The units are settled
first, as outer scales, and the solver picks each group's integers when its turn comes.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .base import LARGEST_SCALE, SMALLEST_SCALE, Grid, Quantized, fractions, in_either_half
from .levels import IntLevels, TableLevels

BLOCK = 256
IQ4 = TableLevels((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))

# By bits. A reach is a block's largest scale, relative to the one that just covers its widest group.
_SIGNED_SPANS = {3: (0.8, 1.25, 10), 4: (0.85, 1.15, 12), 5: (0.92, 1.1, 12), 6: (0.97, 1.1, 12), 8: (1, 1.05, 6)}
_SIGNED_REACH = {3: 1.0, 4: 1.0, 6: 1.08}
_CUTS = {2: (0, 0.6, 4), 3: (0, 1, 5), 4: (-0.2, 0.7, 4), 5: (-0.4, 0.6, 4)}
_WIDE_CUTS = (0.2, 0.9, 5)  # at 2 bits, in groups of more than 16
_OFFSET_REACH = {2: 0.95, 4: 1.02, 5: 1.02}


@dataclass(frozen=True)
class BlockGrid(Grid):
    bits: int
    scale_bits: int = field(default=0, kw_only=True)
    """Those of a K-quant's integers. With none, scales and offsets are floats."""

    @property
    def block(self) -> int:
        """The weights that are stored together."""
        return BLOCK if self.scale_bits else self.group_size

    @property
    def has_outer_scales(self) -> bool:
        return self.scale_bits > 0

    def outer_scales(self, amax: Tensor, tensor_amax: Tensor) -> Tensor:
        return self.outer_scales_between(-amax, amax, tensor_amax)

    def _units(self, sizes: Tensor, most: int) -> Tensor:
        """For each group of `sizes [..., group]`, the unit that makes the largest in its block `most`."""
        blocks = sizes.unflatten(-1, (-1, BLOCK // self.group_size))
        return (
            self._float((blocks.amax(-1, keepdim=True) / most).clamp_min_(SMALLEST_SCALE)).expand_as(blocks).flatten(-2)
        )

    def _float(self, values: Tensor) -> Tensor:
        return values.clamp(-LARGEST_SCALE, LARGEST_SCALE).half().float()


@dataclass(frozen=True)
class SignedGrid(BlockGrid):
    """`(level - zero) * scale`. The levels reach further below zero, so the sign turns that side to the extreme."""

    table: TableLevels | None = None

    @property
    def levels(self) -> IntLevels | TableLevels:
        # llama.cpp's kernels negate 8-bit codes, which -128 does not survive.
        return self.table or IntLevels(self.bits, unused=int(self.bits == 8))

    @property
    def zero(self) -> int:
        return 0 if self.table else 2 ** (self.bits - 1) - (self.bits == 8)

    @property
    def span(self) -> tuple[float, float, int]:
        return _SIGNED_SPANS[self.bits]

    def outer_scales_between(self, low: Tensor, high: Tensor, tensor_amax: Tensor | None) -> Tensor:
        return self._units(torch.maximum(high, -low) * (_SIGNED_REACH[self.bits] / self._depth), self._most)[..., None]

    def fit(self, low: Tensor, high: Tensor, outer: Tensor | None, *, search: bool) -> tuple[Tensor, Tensor]:
        sizes, signs = torch.maximum(high, -low) / self._depth, torch.where(high > -low, -1.0, 1.0)
        if outer is None:
            scales = self._float(self._tries(sizes, search).clamp_min_(SMALLEST_SCALE)).mul_(signs)
        else:
            unit = outer[..., 0]
            scales = self._tries(sizes / unit, search).round_().clamp_(1, self._most).mul_(unit * signs)
        return scales, torch.full_like(scales, self.zero)

    @property
    def _depth(self) -> float:
        """How far the levels reach below zero."""
        return -self.table.constants[0] if self.table else self.zero

    @property
    def _most(self) -> int:
        return 2 ** (self.scale_bits - 1) - 1


@dataclass(frozen=True)
class OffsetGrid(BlockGrid):
    """`code * scale + offset`. To the kernels, the offset is a zero point that need not be whole."""

    either_half: bool = False
    """Whether its floats have to be exact in bfloat16 too."""

    @property
    def levels(self) -> IntLevels:
        return IntLevels(self.bits)

    @property
    def span(self) -> tuple[float, float, int]:
        """The steps to cut off a group's range. Each is tried at the lower end with each at the upper."""
        return _WIDE_CUTS if self.bits == 2 and self.group_size > 16 else _CUTS[min(self.bits, 5)]

    def outer_scales_between(self, low: Tensor, high: Tensor, tensor_amax: Tensor | None) -> Tensor:
        reach = _OFFSET_REACH[self.bits]
        sizes = (high - low) * (reach / self.levels.top), low * -reach
        return torch.stack([self._units(one, self._most) for one in sizes], -1)

    def fit(self, low: Tensor, high: Tensor, outer: Tensor | None, *, search: bool) -> tuple[Tensor, Tensor]:
        top, low = self.levels.top, low.clamp_max(0)
        cuts = (high - low) / top * (fractions(self.span, low.device) if search else 0)
        depths = self._depths(-low - cuts, outer)[:, :, None]
        scales = depths / top + ((high - cuts) / top)[:, None]
        if outer is None:
            scales = self._float(scales.clamp_min_(SMALLEST_SCALE))
        else:
            unit = outer[:, None, :, :, 0]
            scales = scales.div_(unit).round_().clamp_(1, self._most).mul_(unit)
        return scales.flatten(1, 2), (depths / scales).flatten(1, 2)

    def quantized(self, codes: Tensor, scales: Tensor, zeros: Tensor, outer: Tensor | None) -> Quantized:
        offsets = -self._depths(zeros * scales, outer)
        return Quantized(codes, scales, torch.zeros_like(scales, dtype=torch.uint8), self, outer, offsets)

    def _depths(self, values: Tensor, outer: Tensor | None) -> Tensor:
        """The nearest distances below zero at which a group's levels can begin."""
        if outer is None:
            return self._float(values)
        return (values / outer[..., 1]).round_().clamp_(0, self._most).mul_(outer[..., 1])

    def _float(self, values: Tensor) -> Tensor:
        return (
            in_either_half(values.clamp(-LARGEST_SCALE, LARGEST_SCALE)) if self.either_half else super()._float(values)
        )

    @property
    def _most(self) -> int:
        return 2**self.scale_bits - 1


@dataclass(frozen=True)
class DecodedGrid(Grid):
    """For weights that another library has decoded: their codes are their values."""

    def dequantize(self, weight: Quantized) -> Tensor:
        return weight.codes

    def holding(self, values: Tensor) -> Quantized:
        scales = values.new_ones(len(values), 1)
        return Quantized(values, scales, torch.zeros_like(scales, dtype=torch.uint8), self)


GGML_TYPES: dict[str, SignedGrid | OffsetGrid] = {
    "Q2_K": OffsetGrid(16, 2, scale_bits=4),
    "Q3_K": SignedGrid(16, 3, scale_bits=6),
    "IQ4_XS": SignedGrid(32, 4, IQ4, scale_bits=6),
    "IQ4_NL": SignedGrid(32, 4, IQ4),
    "Q4_0": SignedGrid(32, 4),
    "Q4_K": OffsetGrid(32, 4, scale_bits=6),
    "Q4_1": OffsetGrid(32, 4),
    "Q5_0": SignedGrid(32, 5),
    "Q5_K": OffsetGrid(32, 5, scale_bits=6),
    "Q5_1": OffsetGrid(32, 5),
    "Q6_K": SignedGrid(16, 6, scale_bits=8),
    "Q8_0": SignedGrid(32, 8),
}
"""llama.cpp's types, from the smallest to the largest."""

"""Evenly spaced levels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Grid, storable
from .floating import to_e4m3
from .levels import E4M3, IntLevels

_SPANS = {2: (0.2, 1.0, 32), 3: (0.35, 1.1, 48), 4: (0.5, 1.2, 56)}
_SPANS |= {5: (0.75, 1.15, 40), 6: (0.88, 1.1, 28), 8: (0.97, 1.06, 16)}


@dataclass(frozen=True)
class IntGrid(Grid):
    bits: int
    symmetric: bool = True
    signed_scales: bool = False

    @property
    def levels(self) -> IntLevels:
        return IntLevels(self.bits)

    @property
    def span(self) -> tuple[float, float, int]:
        return _SPANS[self.bits]

    @property
    def middle(self) -> int:
        """The zero point of a symmetric grid."""
        return 2 ** (self.bits - 1)

    @property
    def biased(self) -> bool:
        """There is one code fewer above zero than below, which at 2 bits is a lot."""
        return self.symmetric and not self.signed_scales and self.bits == 2

    def fit(self, low: Tensor, high: Tensor, outer: Tensor | None, *, search: bool) -> tuple[Tensor, Tensor]:
        if not self.symmetric:
            top, low, high = self.levels.top, low.clamp_max(0), high.clamp_min(0)
            # Zero has to be a code, and not the first: the GPTQ format cannot store that zero point.
            scales = storable(self._tries(torch.maximum((high - low) / top, high / (top - 1)), search))
            return scales, (top / 2 - (low + high) / 2 / scales).round_().clamp_(1, top)
        scales, _ = super().fit(low, high, outer, search=search)
        if self.signed_scales:
            # There is one more code below zero than above; a negative scale gives it to the other side.
            scales = torch.cat([scales, -scales], 1) if search else torch.where(high > -low, -scales, scales)
        return scales, torch.full_like(scales, self.middle)


@dataclass(frozen=True)
class Fp8ScaledIntGrid(IntGrid):
    """vLLM's W4A8 kernel rounds each output's scales to E4M3, with the largest at 448. These are left as they are.

    The largest has to be known first, so the group with the output's largest weight is pinned there.
    """

    PINNED = 0.95  # of the scale that just covers that weight
    LEAST = 2.0**-3  # vLLM goes on to divide by 8, which is exact for normal numbers only

    @property
    def span(self) -> tuple[float, float, int]:
        return 0.55, 1.2, 16

    @property
    def has_outer_scales(self) -> bool:
        return True

    def outer_scales(self, amax: Tensor, tensor_amax: Tensor) -> Tensor:
        largest = amax.amax(-1, keepdim=True)
        unit = storable(self.PINNED * largest / self.levels.largest) / E4M3.largest
        return torch.stack([unit.expand_as(amax), torch.where(amax == largest, E4M3.largest, self.LEAST)], -1)

    def snap(self, scales: Tensor, outer: Tensor | None) -> Tensor:
        assert outer is not None
        unit, least = outer.unbind(-1)
        return storable(to_e4m3(torch.maximum(scales / unit, least)) * unit)

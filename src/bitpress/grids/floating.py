"""FP8, and FP4 with the scales of NVFP4 or of MXFP4."""

from dataclasses import dataclass

from torch import Tensor

from .base import Grid
from .levels import E2M1, E4M3


@dataclass(frozen=True)
class Fp8Grid(Grid):
    levels = E4M3
    span = (1.0, 1.75, 8)  # the levels repeat with each doubling


@dataclass(frozen=True)
class Nvfp4Grid(Grid):
    """Each scale is an E4M3 number times one unit for the whole tensor."""

    group_size: int = 16

    levels = E2M1
    span = (0.8, 1.6, 12)
    has_outer_scales = spans_siblings = True

    def outer_scales(self, amax: Tensor, tensor_amax: Tensor) -> Tensor:
        # Some formats store the unit and some its reciprocal. A power of two is exact in both.
        return _power_of_two_above(tensor_amax / (E2M1.largest * E4M3.largest)).expand_as(amax)[..., None]

    def snap(self, scales: Tensor, outer: Tensor | None) -> Tensor:
        assert outer is not None
        unit = outer[..., 0]
        return to_e4m3((scales / unit).clamp_min(E4M3.least_normal)) * unit


@dataclass(frozen=True)
class Mxfp4Grid(Grid):
    """Each scale is a power of two."""

    group_size: int = 32

    levels = E2M1
    span = (0.5, 1.0, 2)

    def snap(self, scales: Tensor, outer: Tensor | None) -> Tensor:
        # Up to 7, cutting a value down to 6 costs less than the next scale would.
        return _power_of_two_above(scales * (6 / 7))


def to_e4m3(values: Tensor) -> Tensor:
    """Rounds positive numbers. It does so by arithmetic, as not every device has FP8 types."""
    values = values.clamp_max(E4M3.largest)
    spacing = (1 << E4M3.binade(values)) * (E4M3.least_normal / 2**E4M3.mantissa)
    return (values / spacing).round_() * spacing


def _power_of_two_above(values: Tensor) -> Tensor:
    return values.clamp_min(2.0**-40).log2().ceil().exp2()

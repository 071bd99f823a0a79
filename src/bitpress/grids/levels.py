"""What a code stands for before it is scaled. Kernels get only `constants`, and are compiled for each length of it."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class IntLevels:
    """The whole numbers from 0 to `top`. A zero point, whole or not, is taken off them."""

    bits: int
    unused: int = 0
    """How many of the highest codes are left out."""

    @property
    def top(self) -> int:
        return 2**self.bits - 1 - self.unused

    @property
    def largest(self) -> float:
        return self.top / 2

    @property
    def constants(self) -> tuple[float, ...]:
        return (self.top,)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.to(torch.float32, copy=True)


@dataclass(frozen=True)
class FloatLevels:
    """A small floating-point type, whose codes are its bits: sign, exponent, mantissa."""

    bits: int
    mantissa: int
    least_normal: float
    largest: float

    @property
    def constants(self) -> tuple[float, ...]:
        return self.least_normal, 2**self.mantissa, self.largest, 2 ** (self.bits - 1)

    def binade(self, sizes: Tensor) -> Tensor:
        """How many doublings each float32 lies above the least normal number, from its exponent's bits."""
        return ((sizes / self.least_normal).clamp_min(1).view(torch.int32) >> 23) - 127

    def decode(self, codes: Tensor) -> Tensor:
        return _values_of(self, codes.device)[codes.int()]


@cache
def _values_of(levels: FloatLevels, device: torch.device) -> Tensor:
    every, steps = torch.arange(2 ** (levels.bits - 1), device=device), 2**levels.mantissa
    binade = (every // steps - 1).clamp_min(0)
    sizes = (every - binade * steps) * 2.0**binade * (levels.least_normal / steps)
    return torch.cat([sizes, -sizes])


@dataclass(frozen=True)
class TableLevels:
    """Sixteen rising values."""

    constants: tuple[float, ...]
    bits = 4

    @property
    def largest(self) -> float:
        return self.constants[-1]

    def decode(self, codes: Tensor) -> Tensor:
        return torch.tensor(self.constants, dtype=torch.float32, device=codes.device)[codes.int()]


Levels = IntLevels | FloatLevels | TableLevels

E4M3 = FloatLevels(8, 3, 2.0**-6, 448)
E2M1 = FloatLevels(4, 1, 1, 6)

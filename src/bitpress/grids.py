"""The values that a quantized weight can take, and weights that lie on them."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

# The range of float16, cut to numbers that bfloat16 holds too.
_SMALLEST_SCALE, _LARGEST_SCALE = 2.0**-24, 65280.0

# For each bit width: the span of scales worth trying, as fractions of the one that just covers a group, and how many.
_SEARCH = {2: (0.2, 1.0, 32), 3: (0.35, 1.1, 48), 4: (0.5, 1.2, 56), 8: (0.97, 1.06, 16)}


@dataclass(frozen=True)
class IntGrid:
    """`(code - zero) * scale` for whole codes from 0 to `top`, with a scale and zero for each group of inputs."""

    bits: int
    group_size: int
    """-1 makes each output channel one group."""
    symmetric: bool = True
    signed_scales: bool = False

    @property
    def top(self) -> int:
        return 2**self.bits - 1

    @property
    def middle(self) -> int:
        """The zero point of a symmetric grid."""
        return 2 ** (self.bits - 1)

    @property
    def lopsided(self) -> bool:
        """Whether the one code fewer above zero than below is enough to make rounding errors lean one way."""
        return self.symmetric and not self.signed_scales and self.bits == 2

    def group_width(self, inputs: int) -> int:
        return inputs if self.group_size == -1 else self.group_size

    def fit(self, values: Tensor, *, search: bool) -> tuple[Tensor, Tensor]:
        """Candidate scales and zeros `[batch, candidate, out]` for one group, `values [batch, in, out]`.

        Without `search` the only candidate is the one that just covers the values.
        """
        low, high = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        if self.symmetric:
            step = torch.maximum(high, -low) / (self.top / 2)
        else:
            low, high = low.clamp_max(0), high.clamp_min(0)
            # Zero has to be a code, and not the first: the GPTQ format cannot store that zero point.
            step = torch.maximum((high - low) / self.top, high / (self.top - 1))
        scales = _storable(step * _fractions(self.bits, values.device) if search else step)
        if not self.symmetric:
            return scales, (self.top / 2 - (low + high) / 2 / scales).round_().clamp_(1, self.top)
        if self.signed_scales:
            # There is one more code below zero than above; a negative scale gives it to the other side.
            scales = torch.cat([scales, -scales], 1) if search else torch.where(high > -low, -scales, scales)
        return scales, torch.full_like(scales, self.middle)


@dataclass(frozen=True)
class Quantized:
    """Weights on a grid. A method returns a batch of matrices; a format takes one."""

    codes: Tensor
    """`[..., out, in]`, uint8."""
    scales: Tensor
    """`[..., out, group]`, float32."""
    zeros: Tensor
    """`[..., out, group]`, uint8."""
    grid: IntGrid

    def __getitem__(self, index: int | slice | tuple[int, slice]) -> "Quantized":
        return Quantized(self.codes[index], self.scales[index], self.zeros[index], self.grid)

    def dequantize(self) -> Tensor:
        groups = self.codes.unflatten(-1, (self.scales.shape[-1], -1)).float()
        return ((groups - self.zeros[..., None]) * self.scales[..., None]).flatten(-2)


@cache
def _fractions(bits: int, device: torch.device) -> Tensor:
    return torch.linspace(*_SEARCH[bits])[:, None].to(device)


def _storable(scales: Tensor) -> Tensor:
    """Engines cast scales to either 16-bit type, so choose among the numbers that both hold exactly."""
    return scales.clamp(_SMALLEST_SCALE, _LARGEST_SCALE).bfloat16().half().float()

"""What all grids share, and weights that lie on one."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .levels import Levels

WHOLE = -1  # as a group's width or height: everything along that side
BY_OUTPUT = ("codes", "scales", "zeros", "outer_scales", "offsets")  # the tensors of a `Quantized` with a row for each

# The range of float16, cut to numbers that bfloat16 holds too.
SMALLEST_SCALE, LARGEST_SCALE = 2.0**-24, 65280.0


@dataclass(frozen=True)
class Grid:
    """`(level - zero) * scale`, with a scale and a zero for each group of `height` outputs and `group_size` inputs.

    Methods choose the scale of one output's group at a time. What several groups share, such as a scale for the
    whole tensor, is settled beforehand, in the matrix's `outer_scales`.
    """

    group_size: int
    height: int = field(default=1, kw_only=True)

    @property
    def levels(self) -> Levels:
        raise NotImplementedError

    @property
    def span(self) -> tuple[float, float, int]:
        """The scales worth trying, as fractions of the one that just covers a group: the least, the most, how many."""
        raise NotImplementedError

    @property
    def has_outer_scales(self) -> bool:
        return self.height != 1

    @property
    def spans_siblings(self) -> bool:
        """Whether the outer scales hold a number that must be equal in all the linears that engines fuse."""
        return self.height == WHOLE

    @property
    def biased(self) -> bool:
        """Whether rounding errors have a mean other than zero."""
        return False

    def group_width(self, inputs: int) -> int:
        return inputs if self.group_size == WHOLE else self.group_size

    def outer_scales(self, amax: Tensor, tensor_amax: Tensor) -> Tensor:
        """`[..., out, group, any]`, from the largest magnitude in each group and that in the matrix and its siblings.

        `amax` is `[..., out, group]`, and `tensor_amax` broadcasts against it.
        """
        if self.height == WHOLE:
            shared = tensor_amax.expand_as(amax)
        else:
            outputs = amax.shape[-2]
            tiles = torch.nn.functional.pad(amax, (0, 0, 0, -outputs % self.height)).unflatten(-2, (-1, self.height))
            shared = tiles.amax(-2, keepdim=True).expand_as(tiles).flatten(-3, -2)[..., :outputs, :]
        return storable(shared / self.levels.largest)[..., None]

    def outer_scales_between(self, low: Tensor, high: Tensor, tensor_amax: Tensor | None) -> Tensor:
        """The same, from each group's least and greatest value. `tensor_amax [...]` is by default the matrix's own."""
        amax = torch.maximum(high, -low)
        return self.outer_scales(amax, (amax.amax((-2, -1)) if tensor_amax is None else tensor_amax)[..., None, None])

    def tensor_scale(self, amax: Tensor) -> Tensor:
        """The one static scale of activations that have this `amax`."""
        return self.outer_scales(amax.view(1, 1), amax).view(())

    def fit(self, low: Tensor, high: Tensor, outer: Tensor | None, *, search: bool) -> tuple[Tensor, Tensor]:
        """Candidate scales and zeros `[a, candidate, b]` for groups whose values reach from `low` to `high [a, 1, b]`.

        Without `search` there is one candidate, which just covers the values.
        """
        scales = self.snap(self._tries(torch.maximum(high, -low) / self.levels.largest, search), outer)
        return scales, torch.zeros_like(scales)

    def snap(self, scales: Tensor, outer: Tensor | None) -> Tensor:
        """The nearest scales that can be stored."""
        return storable(scales) if outer is None else outer[..., 0]

    def quantized(self, codes: Tensor, scales: Tensor, zeros: Tensor, outer: Tensor | None) -> "Quantized":
        """The weights that have these codes, with the candidates that were taken: `[..., out, group]`."""
        return Quantized(codes, scales, zeros.byte(), self, outer)

    def dequantize(self, weight: "Quantized") -> Tensor:
        groups = self.levels.decode(weight.codes).unflatten(-1, (weight.scales.shape[-1], -1))
        values = groups.sub_(weight.zeros[..., None]) * weight.scales[..., None]
        return (values if weight.offsets is None else values + weight.offsets[..., None]).flatten(-2)

    def blank(self, outputs: int, inputs: int, device: torch.device | None = None) -> "Quantized":
        """A weight with the right shapes and no meaning."""
        codes = torch.zeros(outputs, inputs, dtype=torch.uint8, device=device)
        scales = torch.ones(outputs, inputs // self.group_width(inputs), device=device)
        outer = self.outer_scales(scales, scales.max()) if self.has_outer_scales else None
        return self.quantized(codes, scales, scales, outer)

    def _tries(self, step: Tensor, search: bool) -> Tensor:
        return step * fractions(self.span, step.device) if search else step


@dataclass(frozen=True)
class Quantized:
    """Weights on a grid. A method returns a batch of matrices; a format takes one."""

    codes: Tensor
    """`[..., out, in]`, uint8."""
    scales: Tensor
    """`[..., out, group]`, float32. A scale that several outputs share is repeated."""
    zeros: Tensor
    """`[..., out, group]`, uint8."""
    grid: Grid
    outer_scales: Tensor | None = None
    offsets: Tensor | None = None
    """`[..., out, group]`, float32: added to a group's values once they are scaled."""
    codebooks: Tensor | None = None
    input_amax: Tensor | None = None
    """The largest activation, after smoothing, if it was measured."""
    input_scale: Tensor | None = None
    """The static scale of the activations, a scalar."""
    input_factor: Tensor | None = None
    """`[in]`: what the engine multiplies the input by, before anything else."""
    places: Tensor | None = None
    """`[in]`: where each input stands among the codes, in other tools' checkpoints that scatter their groups."""

    @property
    def shape(self) -> tuple[int, int]:
        """`[out, in]`, if it is one matrix."""
        return len(self.codes), self.codes.shape[1] * (1 if self.codebooks is None else self.grid.group_size)

    def tensors(self) -> dict[str, Any]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def __getitem__(self, index: Any) -> "Quantized":
        return replace(self, **{name: x[index] for name, x in self.tensors().items() if name in BY_OUTPUT})

    def to(self, device: torch.device) -> "Quantized":
        return replace(self, **{name: x.to(device) for name, x in self.tensors().items()})

    def dequantize(self) -> Tensor:
        values = self.grid.dequantize(self)
        return values if self.places is None else values[:, self.places]

    def effective(self) -> Tensor:
        """The matrix that gives the engine's outputs from the input as it comes, before any `input_factor`."""
        return self.dequantize() if self.input_factor is None else self.dequantize() * self.input_factor


def in_either_half(values: Tensor) -> Tensor:
    """Engines cast what they load to either 16-bit type, so choose among the numbers that both hold exactly."""
    return values.bfloat16().half().float()


def storable(scales: Tensor) -> Tensor:
    return in_either_half(scales.clamp(SMALLEST_SCALE, LARGEST_SCALE))


@cache
def fractions(span: tuple[float, float, int], device: torch.device) -> Tensor:
    return torch.linspace(*span)[:, None].to(device)

"""NF4 with double quantization (Dettmers et al., arXiv:2305.14314): the scales are themselves 8-bit codes."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from .base import Grid
from .levels import TableLevels

RUN = 256  # scales, in the order of memory, that share a range
CELLS = 2**17  # on each side of zero

# Quantiles of a normal distribution. The digits are those that bitsandbytes' kernels have built in.
NF4 = TableLevels(
    (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    )
)


@dataclass(frozen=True)
class Nf4Grid(Grid):
    """A scale is `scale_levels[code] * range + mean`, with one mean for the matrix. The outer scales hold both."""

    group_size: int = 64
    table: TableLevels = NF4
    """Other tools' checkpoints may bring another, such as FP4."""

    span = (0.7, 1.1, 12)
    has_outer_scales = True

    @property
    def levels(self) -> TableLevels:
        return self.table

    def outer_scales(self, amax: Tensor, tensor_amax: Tensor) -> Tensor:
        exact = torch.float32 if amax.is_mps else torch.float64  # so that no order of summing shows
        mean = amax.mean(-1, keepdim=True).mean(-2, keepdim=True, dtype=exact).float()
        spread = (amax - mean).abs().flatten(-2)
        runs = torch.nn.functional.pad(spread, (0, -spread.shape[-1] % RUN)).unflatten(-1, (-1, RUN))
        ranges = runs.amax(-1, keepdim=True).clamp_min(1e-30).expand_as(runs).flatten(-2)[..., : spread.shape[-1]]
        return torch.stack([ranges.reshape(amax.shape), mean.expand_as(amax)]).movedim(0, -1)

    def snap(self, scales: Tensor, outer: Tensor | None) -> Tensor:
        assert outer is not None
        codes = scale_codes(scales, outer)
        levels = scale_levels(scales.device).index_select(0, codes.flatten()).view(codes.shape)
        return levels * outer[..., 0] + outer[..., 1]


def scale_codes(scales: Tensor, outer: Tensor) -> Tensor:
    cells = ((scales - outer[..., 1]) / outer[..., 0]).clamp_(-1, 1).mul_(CELLS).add_(CELLS + 0.5).int()
    return _code_of_cell(scales.device).index_select(0, cells.flatten()).view(cells.shape).int()


@cache
def _code_of_cell(device: torch.device) -> Tensor:
    """A table is several times as fast as a search. It leaves out levels that lie closer than its cells."""
    levels = scale_levels(device)
    (codes,) = torch.nonzero((levels == 0) | (levels.abs() > 1e-4), as_tuple=True)
    borders = (levels[codes[1:]] + levels[codes[:-1]]) / 2
    return codes[torch.bucketize(torch.linspace(-1, 1, 2 * CELLS + 1, device=device), borders)].byte()


@cache
def scale_levels(device: torch.device) -> Tensor:
    """bitsandbytes' dynamic 8-bit type: 64 even steps in the decade below 1, and half as many in each one below it."""
    decades = []
    for depth in range(7):
        edges = torch.linspace(0.1, 1, 2 ** (6 - depth) + 1)
        decades.append(10**-depth * ((edges[1:] + edges[:-1]) / 2))
    sizes = torch.cat(decades)
    return torch.cat([sizes, -sizes, torch.tensor([0.0, 1.0])]).sort().values.to(device)

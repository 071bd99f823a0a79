"""What an engine does to a linear's input, where it quantizes activations."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..grids import Grid
from ..kernels.groups import Groups
from ..methods.rtn import outer_scales_of, rtn


@dataclass(frozen=True, eq=False)
class Rounding:
    """It is `x * factor` that is rounded. A static grid with no `scale` measures one. Gradients pass through."""

    grid: Grid
    scale: Tensor | None = None
    factor: Tensor | None = None
    """Both are for all tokens, or have a row for each."""

    def __call__(self, x: Tensor) -> Tensor:
        rows, grid = x.detach().reshape(-1, x.shape[-1]), self.grid
        if not len(rows):
            return x
        scale, factor = (None if one is None else one.to(x.device) for one in (self.scale, self.factor))
        rows, groups = rows if factor is None else rows * factor, rows.shape[1] // grid.group_width(rows.shape[1])
        outer = outer_scales_of(rows, grid) if scale is None else scale.view(-1, 1, 1).expand(len(rows), groups, 1)
        rows = rtn(rows[None], grid, None if outer is None else outer[None])[0].dequantize()
        rounded = (rows if factor is None else rows / factor).view(x.shape).to(x.dtype)
        return rounded + (x - x.detach()) if x.requires_grad else rounded


def round_groups(roundings: Sequence[Rounding | None], rows: Tensor, groups: Groups) -> Tensor:
    """Each expert's tokens by its own rounding, and all at once if those differ only in their numbers."""
    given = [one for one in roundings if one]
    if not given:
        return rows
    if len(given) < len(roundings) or len({(one.grid, one.scale is None, one.factor is None) for one in given}) > 1:
        pairs = zip(roundings, rows.split(list(groups.sizes)), strict=True)
        return torch.cat([one(own) if one else own for one, own in pairs])
    scales = [one.scale for one in given if one.scale is not None]
    factors = [one.factor for one in given if one.factor is not None]
    by_token = (groups.by_token(torch.stack(each).to(rows.device)) if each else None for each in (scales, factors))
    return Rounding(given[0].grid, *by_token)(rows)

"""Round to nearest: each weight on its own."""

import torch
from torch import Tensor

from ..grids import Grid, Quantized
from ..kernels import kernels_for


def outer_scales_of(weight: Tensor, grid: Grid, tensor_amax: Tensor | None = None) -> Tensor | None:
    """`weight` is `[..., out, in]`. `tensor_amax [...]` is the largest magnitude in each matrix and its siblings."""
    if not grid.has_outer_scales:
        return None
    sides = kernels_for(weight.device).extremes(weight.flatten(0, -2), grid.group_width(weight.shape[-1]))
    low, high = (side.unflatten(0, weight.shape[:-1]) for side in sides)
    return grid.outer_scales_between(low, high, tensor_amax)


def rtn(weight: Tensor, grid: Grid, outer: Tensor | None = None, importance: Tensor | None = None) -> Quantized:
    """Given the `importance [batch, in]` of the inputs, each group is clipped to where its weighted error is least."""
    kernels = kernels_for(weight.device)
    batch, outputs, inputs = weight.shape
    rows, size = weight.flatten(0, 1), grid.group_width(inputs)
    low, high = (side.view(batch, outputs, -1) for side in kernels.extremes(rows, size))

    if importance is None:
        lined_up = None if outer is None else outer.flatten(0, 1)[:, None]
        found = grid.fit(low.flatten(0, 1)[:, None], high.flatten(0, 1)[:, None], lined_up, search=False)
        scales, zeros = (part.view(low.shape) for part in found)
    else:
        lined_up = None if outer is None else _by_group(outer)
        tried = grid.fit(_by_group(low), _by_group(high), lined_up, search=True)
        groups = weight.mT.reshape(-1, size, outputs).float()
        best = kernels.best_candidate(groups, importance.reshape(-1, size), *tried, grid.levels)[:, None]
        scales, zeros = (part.gather(1, best).view(batch, -1, outputs).mT for part in tried)

    codes = kernels.encode(rows, scales.flatten(0, 1), zeros.flatten(0, 1), grid.levels)
    return grid.quantized(codes.view(weight.shape), scales, zeros, outer)


def searched(weight: Tensor, grid: Grid) -> Quantized:
    """One matrix, with the scales that leave the least error in the weights themselves."""
    importance = weight.new_ones(1, weight.shape[1], dtype=torch.float32)
    return rtn(weight[None], grid, outer_scales_of(weight[None], grid), importance)[0]


def rounded(values: Tensor, grid: Grid, tensor_amax: Tensor | None = None, importance: Tensor | None = None) -> Tensor:
    """Matrices `[..., out, in]` as they would come back from the grid. The other arguments are for each of them."""
    batch = values.reshape(-1, *values.shape[-2:])
    outer = outer_scales_of(batch, grid, None if tensor_amax is None else tensor_amax.flatten())
    return rtn(batch, grid, outer, importance).dequantize().view(values.shape)


def _by_group(values: Tensor) -> Tensor:
    """`[batch, out, group, ...]` to `[batch * group, 1, out, ...]`."""
    return values.transpose(1, 2).flatten(0, 1)[:, None].contiguous()

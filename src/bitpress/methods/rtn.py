"""Round to nearest: each weight on its own, with no data."""

from torch import Tensor

from ..grids import IntGrid, Quantized
from ..kernels.reference import nearest


def rtn(weight: Tensor, grid: IntGrid) -> Quantized:
    batch, outputs, inputs = weight.shape
    groups = weight.float().reshape(-1, grid.group_width(inputs), 1)
    scales, zeros = grid.fit(groups, search=False)
    codes = nearest(groups, scales, zeros, grid.top).byte()
    return Quantized(
        codes.view(weight.shape), scales.view(batch, outputs, -1), zeros.view(batch, outputs, -1).byte(), grid
    )

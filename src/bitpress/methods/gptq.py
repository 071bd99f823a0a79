"""GPTQ (Frantar et al., arXiv:2210.17323), with one factorization and no inverse.

The aim is the least `tr(E H Eᵀ)`, where `E = W - Ŵ` and `H` is the Hessian. With `H = UᵀU` and `U` upper
triangular, that is a sum over the inputs:

    Σ_j U[j,j]² · ‖target_j - Ŵ_j‖²,    target_j = W_j + Σ_{i>j} E_i · U[j,i] / U[j,j]

A term depends only on the inputs after it, so we round from the last input to the first, each to its target.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..grids import CodebookGrid, Grid, Quantized
from ..grids.levels import Levels
from ..kernels import kernels_for
from ..kernels.reference import WIDEST_SEARCH, nearest
from ..runtime.devices import fast_float, sweep_inputs
from .observers import Statistics

STRIPS, LEAST_STRIP = 16, 512  # a Hessian is reordered in strips, each of which is copied
OWN_SHRINKAGE, COMMON_SHRINKAGE = 0.2, 1.5  # of a channel's own variance, and of the median one
MOST_SPREAD = 1e5  # the largest entry of the damped Hessian's diagonal, over the smallest


@dataclass(frozen=True)
class HessianFactor:
    """`H`, reordered and factorized."""

    order: Tensor
    """`[batch, in]`: the inputs from least to most important, with each group kept together."""
    upper: Tensor
    """`U`, `[batch, in, in]`, in that order."""
    failed: Tensor
    """`[batch]`: where `H` had no factor, so that only its diagonal is used."""
    hessian: Tensor | None = None
    """`H` itself, damped and in that order. It is kept for codebooks only."""

    def __getitem__(self, members: slice) -> "HessianFactor":
        return HessianFactor(**{name: x[members] for name, x in vars(self).items() if x is not None})


def factorize(inputs: Statistics, grid: Grid) -> HessianFactor:
    """Works in the memory of `inputs.hessian`, which for a wide layer is the largest thing that a run holds."""
    power = inputs.hessian.diagonal(dim1=1, dim2=2)
    damped = power + _damping(inputs)
    vectors = isinstance(grid, CodebookGrid)
    order = _order(damped, grid.group_width(power.shape[1]), within=not vectors)
    damped = damped.gather(1, order)

    upper, side = inputs.hessian, max(LEAST_STRIP, -(-power.shape[1] // STRIPS))
    for strip in upper.split(side, 2):
        strip.copy_(take_rows(strip, order))
    for strip in upper.split(side, 1):
        strip.copy_(strip.gather(2, order[:, None].expand_as(strip)))
    upper.diagonal(dim1=1, dim2=2).copy_(damped)
    hessian = upper.clone() if vectors else None
    failed = kernels_for(upper.device).cholesky(upper)
    failed |= ~upper.diagonal(dim1=1, dim2=2).isfinite().all(1)
    if not upper.is_cpu or failed.any():  # to ask a GPU would be to wait for it
        _keep_diagonal(upper, damped.sqrt(), failed)
        if hessian is not None:
            _keep_diagonal(hessian, damped, failed)
    return HessianFactor(order, upper, failed, hessian)


def gptq(weight: Tensor, cholesky: HessianFactor, grid: Grid, outer: Tensor | None = None) -> Quantized:
    kernels, fast, step = kernels_for(weight.device), fast_float(weight.device), sweep_inputs(weight.device)
    weight = take_rows(weight.mT, cholesky.order)  # [batch, in, out] from here on
    batch, width, _ = weight.shape
    size = grid.group_width(width)
    upper, pivots = cholesky.upper, cholesky.upper.diagonal(dim1=1, dim2=2)[..., None]
    codes, error = torch.empty_like(weight, dtype=torch.uint8), torch.empty_like(weight, dtype=fast)
    importance, group_order = pivots[..., 0].square(), cholesky.order[:, ::size] // size
    outer_in_order = None if outer is None else take_rows(outer.transpose(1, 2), group_order)

    def corrected(values: Tensor, inputs: slice, later: slice) -> Tensor:
        pushed = upper[:, inputs, later].to(fast) @ error[:, later]  # a small term, so 16 bits are enough
        return values.addcdiv(pushed, pivots[:, inputs])

    # The kernel takes several small groups at once, and searches each scale on what the group then has to hit.
    searched_here, chosen = size > min(step, WIDEST_SEARCH) or grid.biased, []
    for span in backwards(0, width, size if searched_here else step - step % size):
        exact = weight[:, span].float()
        target = corrected(exact, span, slice(span.stop, width))
        groups = slice(span.start // size, span.stop // size)
        own_outer = None if outer_in_order is None else outer_in_order[:, groups].flatten(0, 1)[:, None]
        values = target.unflatten(1, (-1, size)).flatten(0, 1)
        scales, zeros = grid.fit(values.amin(1, keepdim=True), values.amax(1, keepdim=True), own_outer, search=True)
        if searched_here:
            best = kernels.best_candidate(target, importance[:, span], scales, zeros, grid.levels)[:, None]
            scales, zeros = scales.gather(1, best), zeros.gather(1, best)
        if grid.biased:
            lean = _mean_error(target, scales, zeros, grid.levels)
            exact, target = exact + lean, target + lean

        candidates = scales.unflatten(0, (batch, -1)), zeros.unflatten(0, (batch, -1))
        for block in backwards(span.start, span.stop, step):
            local = slice(block.start - span.start, block.stop - span.start)
            aim = target[:, local]
            aim = corrected(aim, block, slice(block.stop, span.stop)) if block.stop < span.stop else aim
            feed = upper[:, block, block] / pivots[:, block]
            codes[:, block], error[:, block], best = kernels.sweep(
                exact[:, local], aim, feed, importance[:, block], *candidates, grid.levels
            )
        chosen.append([part.gather(2, best[:, :, None])[:, :, 0] for part in candidates])

    group_places = group_order.argsort(1)
    scales, zeros = (take_rows(torch.cat(part[::-1], 1), group_places) for part in zip(*chosen, strict=True))
    return grid.quantized(take_rows(codes, cholesky.order.argsort(1)).mT, scales.mT, zeros.mT, outer)


def _keep_diagonal(matrices: Tensor, diagonal: Tensor, where: Tensor) -> None:
    own = matrices.masked_fill_(where[:, None, None], 0).diagonal(dim1=1, dim2=2)
    own.copy_(torch.where(where[:, None], diagonal, own))


def _damping(inputs: Statistics) -> Tensor:
    """What to add to the diagonal of `H`.

    Correlations measured on few tokens do not carry over to other text, so they are weakened, the more so the fewer
    tokens there are for the width. A channel's mean does carry over, so only its variance counts; the median variance
    stands in for what channels that were quiet here may do elsewhere.

    A massive activation is thousands of times the rest, on a few tokens. Cancelling the error of its weights would be
    worth moving all other weights any distance, so they are damped until its diagonal is at most `MOST_SPREAD` theirs.
    """
    power, tokens = inputs.hessian.diagonal(dim1=1, dim2=2), inputs.tokens.clamp_min(1)[:, None]
    variance = (power - inputs.total.square() / tokens).clamp_min(0)
    typical = variance.sort(1).values[:, power.shape[1] // 2, None]
    level = power.mean(1, keepdim=True)
    # Keeps H positive definite when channels are constant or dead, or no token came at all.
    floor = (1e-4 + 1 / tokens) * power + (1e-8 + 1 / tokens**2) * level + (level < 1e-30)
    shrinkage = (power.shape[1] / tokens).sqrt() * (OWN_SHRINKAGE * variance + COMMON_SHRINKAGE * typical)
    return shrinkage + floor + power.amax(1, keepdim=True) / MOST_SPREAD


def _mean_error(values: Tensor, scale: Tensor, zero: Tensor, levels: Levels) -> Tensor:
    """The rounding error that all outputs share.

    The loss takes each output alone, but errors that agree add up in the next layer. At 2 bits they ruin the model.
    """
    return (values - nearest(values, scale, zero, levels)[1]).mean(2, keepdim=True)


def _order(importance: Tensor, size: int, within: bool) -> Tensor:
    """Whole groups by rising importance, and perhaps `within` each likewise. Nothing about it shows on disk."""
    groups = importance.unflatten(1, (-1, size))
    starts = torch.arange(0, importance.shape[1], size, device=importance.device)
    members = (groups * within).argsort(dim=2, stable=True) + starts[:, None]
    return take_rows(members, groups.mean(2).argsort(dim=1, stable=True)).flatten(1)


def take_rows(matrices: Tensor, index: Tensor) -> Tensor:
    """A contiguous copy in which matrix `b` has the rows `index[b]`."""
    if len(index) > 1:
        index = index + torch.arange(0, matrices.shape[:2].numel(), matrices.shape[1], device=index.device)[:, None]
    rows = matrices.flatten(0, 1)
    rows = rows if rows.stride(-1) == 1 else rows.contiguous()
    return rows.index_select(0, index.flatten()).view(matrices.shape)


def backwards(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in reversed(range(start, stop, step))]

"""GPTQ on both sides of a matrix, for outputs whose errors do not count alone (as in YAQA, arXiv:2505.22988).

A head's keys meet queries that mostly point one way, so an error along that way costs far more than others.
With `G` as the Hessian of the loss in the outputs, from its gradients there, the aim becomes the least `tr(G E H Eᵀ)`.
So `G = VᵀV` does for the outputs what `U` does for the inputs, a stage `S` of them at a time:

    target_S = W_S + V[S,S]⁻¹ V[S,later] E_later
"""

import torch
from torch import Tensor

from ..grids import Grid, Quantized
from .gptq import HessianFactor, backwards, gptq

NEIGHBOURS = 64  # outputs that are taken to be coupled: a head, or a part of one
STAGE = 8  # of those, solved at once
DAMPING = 0.05


def couplings(gradients: Tensor) -> Tensor:
    """From `[token, out]`, the squares on the diagonal of `G`: `[out / NEIGHBOURS, NEIGHBOURS, NEIGHBOURS]`."""
    sets = gradients.float().unflatten(1, (-1, NEIGHBOURS)).transpose(0, 1)
    return sets.mT @ sets


def coupled_gptq(
    weight: Tensor, coupling: Tensor, cholesky: HessianFactor, grid: Grid, outer: Tensor | None
) -> Quantized:
    """As `gptq`, for a batch of one."""
    power = coupling.diagonal(dim1=1, dim2=2)
    coupling = coupling + (DAMPING * (power + power.mean(1, keepdim=True)) + 1e-30).diag_embed()
    order, sets = power.argsort(dim=1, stable=True), torch.arange(len(power), device=power.device)[:, None]
    upper = torch.linalg.cholesky_ex(coupling[sets[..., None], order[..., None], order[:, None]]).L.mT
    rows = order + NEIGHBOURS * sets
    exact = weight[0, rows].float()

    error, stages, solved = torch.empty_like(exact), backwards(0, NEIGHBOURS, STAGE), []
    for stage in stages:
        later = slice(stage.stop, None)
        feed = torch.linalg.solve_triangular(upper[:, stage, stage], upper[:, stage, later], upper=True)
        target = exact[:, stage] + feed.nan_to_num(0, 0, 0) @ error[:, later]
        own_outer = None if outer is None else outer[:, rows[:, stage].flatten()]
        solved.append(gptq(target.flatten(0, 1)[None], cholesky, grid, own_outer))
        error[:, stage] = exact[:, stage] - solved[-1][0].dequantize().view_as(target)

    places = torch.cat([rows[:, stage].flatten() for stage in stages]).argsort()
    joined = {name: torch.cat([one.tensors()[name] for one in solved], 1)[:, places] for name in solved[0].tensors()}
    return Quantized(grid=grid, **joined)

"""Predicts the KL divergence that quantizing a matrix adds to a model, from gradients at its outputs.

With labels drawn from the model's own predictions, the outer product of the gradient `g` is the Hessian of the KL
(Fisher's information). So an error `E` adds about half the mean of `(gᵀ E x)²` over tokens. Rows round independently,
and which outputs matter is taken to be the same for all tokens. With `F[r]` as output `r`'s share of all `g²`, that is

    Σ_r F[r] · E[r] H E[r]ᵀ / 2,    H = mean of ‖g‖² x xᵀ
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..grids import Grid
from .gptq import factorize
from .observers import Statistics
from .rtn import outer_scales_of, rtn

PRICED_ROWS = 128


def weighted(rows: Tensor, gradients: Tensor) -> Tensor:
    """The inputs `[token, in]` whose Hessian is `H`. float16 would not hold them."""
    scaled = rows * gradients.norm(dim=1, keepdim=True, dtype=torch.float32)
    return scaled if rows.dtype == torch.float32 else scaled.bfloat16()


def error_costs(inputs: Statistics, grid: Grid, solver_tokens: float) -> Tensor:
    """`[in]`: what a squared rounding error in each input costs, once GPTQ has made up for it in the others.

    It is damped as the solver's Hessian of `solver_tokens` will be.
    """
    tokens = torch.full_like(inputs.tokens, solver_tokens)
    factor = factorize(Statistics(inputs.hessian, inputs.total * (tokens / inputs.tokens).sqrt(), tokens), grid)
    return factor.upper[0].diagonal().square()[factor.order[0].argsort()]


def drawn_rows(squares: Sequence[Tensor], weight_of: Callable[[int], Tensor]) -> Tensor:
    """Rows of several matrices, each as often as its share of the `squares` of the outputs' gradients has it."""
    ends = torch.cat(list(squares)).cpu().double().cumsum(0)
    drawn = torch.searchsorted(ends, (torch.arange(PRICED_ROWS) + 0.5).double() * ends[-1] / PRICED_ROWS)
    rows, start = [], 0
    for place, own in enumerate(squares):
        if len(taken := drawn[(drawn >= start) & (drawn < start + len(own))] - start):
            rows.append((weight := weight_of(place))[taken.to(weight.device)])
        start += len(own)
    return torch.cat(rows)


def row_harm(rows: Tensor, costs: Tensor, grid: Grid) -> Tensor:
    """The mean of `E[r] H E[r]ᵀ / 2` on this grid. What GPTQ rounds is so near the weights that those stand in."""
    solved = rtn(rows[None], grid, outer_scales_of(rows[None], grid), costs[None])
    return ((solved.dequantize()[0] - rows).square() @ costs).mean() / 2

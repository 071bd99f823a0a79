"""AWQ (Lin et al., arXiv:2306.00978) and SmoothQuant (Xiao et al., arXiv:2211.10438).

Both divide each input channel by a factor and multiply the weights that read it by the same, which changes nothing
until either is rounded. They differ in the factors that they try. The best is found from the statistics, on a sample of
the outputs: the model is never run again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..config.schemes import Scheme
from ..grids import Fp8Grid
from ..methods.observers import Ranges
from ..methods.rtn import rounded
from ..runtime.devices import fast_float

OUTPUTS = 96  # sampled from each matrix
STRENGTHS = {"awq": (0, 0.15, 0.25, 0.35, 0.5, 0.7), "smoothquant": (0.3, 0.45, 0.6, 0.75, 0.9)}
RARE = 4  # a channel's amax is cut down to this many times the usual ratio of amax to mean
UNSEEN = 0.3  # added to every channel, in times the median one, for what it may do on other text
LIMIT = 256  # on a factor and on its reciprocal, so that a channel which was quiet here cannot overflow elsewhere


@dataclass(frozen=True)
class Reader:
    """Matrices `[out, in]` that read one input."""

    weights: Sequence[Tensor]
    ranges: Ranges
    hessian: Tensor | None
    """Without it, the channels are taken to be uncorrelated."""


def choose_factor(
    readers: Sequence[Reader],
    ranges: Sequence[Ranges],
    scheme: Scheme,
    alpha: float | None,
    tie: Callable[[Tensor], Tensor],
) -> Tensor:
    """One factor `[in]` for inputs with these `ranges`, of which `readers` may be a sample.

    `tie` turns factors into the nearest that can be applied.
    """
    assert scheme.smoothing is not None
    strengths = ranges[0].amax.new_tensor(STRENGTHS[scheme.smoothing] if alpha is None else [alpha])[:, None]
    weights = [weight for reader in readers for weight in reader.weights]
    sizes = torch.stack([part.abs_sum for part in ranges]).sum(0)
    amax = torch.stack([part.amax for part in ranges]).amax(0)
    if scheme.smoothing == "awq":
        factors = _floored(sizes) ** strengths
    else:
        if alpha is not None or scheme.static:  # as in the paper
            columns = torch.stack([weight.abs().amax(0) for weight in weights]).amax(0).float()
        else:
            # With a scale for each token, an amax that only a rare token has is not worth what it costs the weights.
            sampled = (weight[:: _step(weights, 512)].float() for weight in weights)
            columns = torch.stack([weight.norm(dim=0) for weight in sampled]).norm(dim=0)
            amax = amax.minimum(RARE * _floored(sizes) / _floored(sizes).median() * amax.median())
            amax = amax + UNSEEN * amax.median()
        factors = _floored(amax) ** strengths / _floored(columns) ** (1 - strengths)
    factors = tie((factors / factors.log().mean(1, keepdim=True).exp()).clamp(1 / LIMIT, LIMIT))
    if alpha is not None:
        return factors[0]
    return factors[torch.stack([_errors(reader, factors, scheme) for reader in readers]).sum(0).argmin()]


def _errors(reader: Reader, factors: Tensor, scheme: Scheme) -> Tensor:
    """For each factor, the squared error of the outputs: from rounding the weights, and from rounding the input."""
    ranges, step = reader.ranges, _step(reader.weights, OUTPUTS)
    weight, sample = torch.cat([matrix[::step] for matrix in reader.weights]).float(), ranges.sample.float()

    power = sample.square().mean(0) * ranges.tokens if reader.hessian is None else reader.hessian.diagonal()

    def missed(factor: Tensor) -> Tensor:
        # Below 4 bits, clipping decides so much of the error that it has to be tried too.
        clipping = importance(power / factor.square())[None] if scheme.grid.levels.bits < 4 else None
        return rounded(weight * factor, scheme.grid, importance=clipping) / factor - weight

    misses = torch.stack([missed(factor) for factor in factors])
    if reader.hessian is None or scheme.uses_gptq:  # GPTQ takes the correlations out
        errors = misses.square().sum(1) @ importance(power)
    else:
        fast = fast_float(weight.device)
        errors = ((misses.to(fast) @ reader.hessian.to(fast)) * misses).sum((1, 2))
        errors += misses.square().sum(1) @ (importance(power) - power)

    # FP8 has the same relative error at any size, so no factor changes it.
    if scheme.activations is not None and not isinstance(scheme.activations, Fp8Grid):
        columns = weight.square().sum(0) * ranges.tokens
        for place, factor in enumerate(factors):
            miss = rounded(sample / factor, scheme.activations, (ranges.amax / factor).max()) * factor - sample
            errors[place] += miss.square().mean(0) @ columns
    return errors * step


def importance(power: Tensor) -> Tensor:
    """What an error in each input channel costs, from its sum of squares `[..., in]`."""
    return power + UNSEEN * power.median(-1, keepdim=True).values + 1e-30


def _step(weights: Sequence[Tensor], outputs: int) -> int:
    """Odd, so that it does not fall into step with heads."""
    return sum(map(len, weights)) // outputs | 1


def _floored(magnitudes: Tensor) -> Tensor:
    return magnitudes.clamp_min(1e-3 * magnitudes.mean() + 1e-30)

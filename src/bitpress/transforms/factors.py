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
from ..methods.rtn import rounded
from ..runtime.devices import fast_float, moved

OUTPUTS = 96  # sampled from each matrix
STRENGTHS = {"awq": (0, 0.15, 0.25, 0.35, 0.5, 0.7), "smoothquant": (0.3, 0.45, 0.6, 0.75, 0.9)}
RARE = 4  # a channel's amax is cut down to this many times the usual ratio of amax to mean
UNSEEN = 0.3  # added to every channel, in times the median one, for what it may do on other text
LIMIT = 256  # on a factor and on its reciprocal, so that a channel which was quiet here cannot overflow elsewhere


@dataclass(frozen=True)
class Reader:
    """Matrices `[batch, out, in]` that read one input, and what its observer has of it."""

    weights: Sequence[Tensor]
    amax: Tensor
    sample: Tensor
    tokens: Tensor
    """`[batch]`."""
    hessian: Tensor | None
    """Without it, the channels are taken to be uncorrelated."""


def choose_factors(
    readers: Sequence[Reader],
    amax: Tensor,
    sizes: Tensor,
    scheme: Scheme,
    alpha: float | None,
    tie: Callable[[Tensor], Tensor],
) -> Tensor:
    """A factor for each input of a batch, from its `amax` and the sums of its magnitudes. All are `[batch, in]`.

    `readers` may be a sample of those that read it. In a batch of one input, all their members read that one.
    `tie` turns factors into the nearest that can be applied.
    """
    assert scheme.smoothing is not None
    strengths = moved(torch.tensor(STRENGTHS[scheme.smoothing] if alpha is None else [float(alpha)]), amax.device)
    strengths, weights = strengths[:, None, None], [weight for reader in readers for weight in reader.weights]
    if scheme.smoothing == "awq":
        factors = _floored(sizes) ** strengths
    else:
        if alpha is not None or scheme.static:  # as in the paper
            columns = _by_input([weight.abs().amax(1) for weight in weights], len(amax)).amax(0).float()
        else:
            # With a scale for each token, an amax that only a rare token has is not worth what it costs the weights.
            sampled = (weight[:, :: _step(weights, 512 * len(amax))].float() for weight in weights)
            columns = _by_input([weight.norm(dim=1) for weight in sampled], len(amax)).norm(dim=0)
            amax = amax.minimum(RARE * _floored(sizes) / _median(_floored(sizes)) * _median(amax))
            amax = amax + UNSEEN * _median(amax)
        factors = _floored(amax) ** strengths / _floored(columns) ** (1 - strengths)
    factors = (factors / factors.log().mean(2, keepdim=True).exp()).clamp(1 / LIMIT, LIMIT)
    factors = tie(factors.flatten(0, 1)).unflatten(0, (len(factors), -1))
    if alpha is not None:
        return factors[0]
    errors = [_errors(reader, factors.expand(-1, len(reader.amax), -1), scheme).T for reader in readers]
    best = _by_input(errors, len(amax)).sum(0).argmin(1)
    return factors.take_along_dim(best[None, :, None], 0)[0]


def _errors(reader: Reader, factors: Tensor, scheme: Scheme) -> Tensor:
    """The squared error of the outputs with each of `factors [factor, batch, in]`: from the weights and the input."""
    step, sample, factor = _step(reader.weights, OUTPUTS * len(reader.amax)), reader.sample.float(), factors[:, :, None]
    weight = torch.cat([matrix[:, ::step] for matrix in reader.weights], 1).float()
    stands_for = (reader.tokens / sample.any(2).sum(1).clamp_min(1))[:, None]  # the tokens, for each row of the sample
    power = sample.square().sum(1) * stands_for if reader.hessian is None else reader.hessian.diagonal(dim1=1, dim2=2)

    # Below 4 bits, clipping decides so much of the error that it has to be tried too.
    clipping = importance(power / factors.square()) if scheme.grid.levels.bits < 4 else None
    misses = rounded(weight * factor, scheme.grid, importance=clipping).div_(factor).sub_(weight)
    if reader.hessian is None or scheme.uses_gptq:  # GPTQ takes the correlations out
        errors = (misses.square().sum(2) * importance(power)).sum(2)
    else:
        fast, by_input = fast_float(weight.device), misses.transpose(0, 1).flatten(1, 2)
        bent = (by_input.to(fast) @ reader.hessian.to(fast)) * by_input
        errors = bent.view(len(weight), len(factors), -1).sum(2).T
        errors += (misses.square().sum(2) * (importance(power) - power)).sum(2)

    # FP8 has the same relative error at any size, so no factor changes it.
    if scheme.activations is not None and not isinstance(scheme.activations, Fp8Grid):
        misses = rounded(sample / factor, scheme.activations, (reader.amax / factors).amax(2)).mul_(factor).sub_(sample)
        errors += (misses.square_().sum(2) * weight.square().sum(1) * stands_for).sum(2)
    return errors * step


def importance(power: Tensor) -> Tensor:
    """What an error in each input channel costs, from its sum of squares `[..., in]`."""
    return power + UNSEEN * _median(power) + 1e-30


def _by_input(parts: list[Tensor], inputs: int) -> Tensor:
    """What each reader has, as `[any, input, ...]`."""
    return torch.cat(parts).unflatten(0, (-1, inputs))


def _median(values: Tensor) -> Tensor:
    return values.median(-1, keepdim=True).values


def _step(weights: Sequence[Tensor], outputs: int) -> int:
    """Odd, so that it does not fall into step with heads."""
    return sum(weight.shape[:2].numel() for weight in weights) // outputs | 1


def _floored(magnitudes: Tensor) -> Tensor:
    return magnitudes.clamp_min(1e-3 * magnitudes.mean(-1, keepdim=True) + 1e-30)

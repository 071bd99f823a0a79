"""With the codes fixed, scales and codebooks learn to give the source's predictions, as in AQLM's last stage."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..grids import Quantized, in_either_half, storable

TOP = 64  # of the source's chances, those that are kept for each token
RATES = {"scales": 1e-2, "codebooks": 5e-3}  # a scale moves by a share of itself; codebooks have a size of about one
MOMENTUM, MEMORY = 0.8, 0.95  # Adam's
WARM_UP = 3  # steps


class Prediction(NamedTuple):
    """The likeliest tokens, `[token, TOP]`. All others count as one outcome."""

    ids: Tensor
    chances: Tensor

    @classmethod
    def of(cls, logits: Tensor) -> "Prediction":
        top = logits.softmax(1, dtype=torch.float32).topk(min(TOP, logits.shape[1] - 1))
        return cls(top.indices, top.values)

    def divergence(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The KL of another model, summed over the tokens, and its gradient in that model's `logits`."""
        chances = logits.softmax(1, dtype=torch.float32)
        top = chances.gather(1, self.ids)
        rest = chances.scatter_(1, self.ids, 0).sum(1, keepdim=True).clamp_min(1e-30)
        wanted = (1 - self.chances.sum(1, keepdim=True)).clamp_min(0)
        both = torch.cat([self.chances, wanted], 1), torch.cat([top.clamp_min(1e-30), rest], 1)
        loss = (both[0].xlogy(both[0]) - both[0] * both[1].log()).sum()
        return loss, chances.div_(rest).mul_(rest - wanted).scatter_(1, self.ids, top - self.chances).to(logits.dtype)


def tunable_parts(weight: Quantized) -> dict[str, Tensor]:
    return {part: values for part, values in weight.tensors().items() if part in RATES}


def shifted(weight: Quantized, shifts: Mapping[str, Tensor]) -> Quantized:
    """`shifts` has the shapes of its `tunable_parts`, and is in units of their rates."""
    codebooks = None if weight.codebooks is None else weight.codebooks + RATES["codebooks"] * shifts["codebooks"]
    return replace(weight, scales=weight.scales * (RATES["scales"] * shifts["scales"]).exp(), codebooks=codebooks)


def as_stored(weight: Quantized) -> dict[str, Tensor]:
    """Its `tunable_parts`, rounded to what a checkpoint holds."""
    scales = {"scales": storable(weight.scales.abs()).copysign(weight.scales)}
    return scales if weight.codebooks is None else scales | {"codebooks": in_either_half(weight.codebooks)}


def adam(state: Tensor, gradient: Tensor, step: int, steps: int) -> None:
    """One step on `state [3, any]`: the shifts and their two moments. The rate falls to zero over the `steps`.

    torch's optimizers want their state in memory, and this one waits on disk.
    """
    shifts, mean, power = state
    gradient = gradient.nan_to_num(0, 0, 0)
    mean.lerp_(gradient, 1 - MOMENTUM)
    power.lerp_(gradient.square(), 1 - MEMORY)
    rate = min((step + 1) / WARM_UP, 1 - step / steps) / (1 - MOMENTUM ** (step + 1))
    shifts.addcdiv_(mean, (power / (1 - MEMORY ** (step + 1))).sqrt() + 1e-20, value=-rate)

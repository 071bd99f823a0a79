"""With the codes fixed, scales and codebooks learn to give the source's predictions, as in AQLM's last stage."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..grids import Quantized, in_either_half, storable
from ..kernels import kernels_for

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


class Learning:
    """One saved weight, with all its shifts in one vector. Those are in units of their `RATES`."""

    def __init__(self, saved: Quantized, state: Tensor | None) -> None:
        parts = tunable_parts(saved)
        sizes = [values.numel() for values in parts.values()]
        self.gradient = saved.scales.new_zeros(sum(sizes))
        self.state = self.gradient.new_zeros(3, sum(sizes)) if state is None else state
        """`[3, any]`: the shifts, and Adam's two moments."""
        pieces = zip(parts.items(), self.state[0].split(sizes), strict=True)
        shifts = {part: RATES[part] * piece.view(like.shape) for (part, like), piece in pieces}
        codebooks = None if saved.codebooks is None else saved.codebooks + shifts["codebooks"]
        self.weight = replace(saved, scales=saved.scales * shifts["scales"].exp(), codebooks=codebooks)

    def add_gradient(self, matrix: Tensor, of_matrix: Tensor) -> None:
        """`matrix` is the `weight` decoded, which autograd would do once more."""
        weight, of_matrix = self.weight, of_matrix.float()
        found = [RATES["scales"] * (of_matrix * matrix).unflatten(1, (weight.scales.shape[1], -1)).sum(2)]
        if weight.codebooks is not None:
            _, count, size = weight.codebooks.shape
            vectors, by_book = (of_matrix * weight.scales).reshape(-1, size), weight.codes.flatten(0, 1).T.contiguous()
            found.append(RATES["codebooks"] * kernels_for(matrix.device).sum_by_code(vectors, by_book, count))
        self.gradient += torch.cat([part.flatten() for part in found])

    def step(self, step: int, steps: int) -> None:
        """Adam, at a rate that falls to zero. torch's wants its `state` in memory, and this one waits on disk."""
        (shifts, mean, power), gradient = self.state, self.gradient.nan_to_num(0, 0, 0)
        mean.lerp_(gradient, 1 - MOMENTUM)
        power.lerp_(gradient.square(), 1 - MEMORY)
        rate = min((step + 1) / WARM_UP, 1 - step / steps) / (1 - MOMENTUM ** (step + 1))
        shifts.addcdiv_(mean, (power / (1 - MEMORY ** (step + 1))).sqrt() + 1e-20, value=-rate)

    def stored(self) -> dict[str, Tensor]:
        """The `tunable_parts` of the weight, rounded to what a checkpoint holds."""
        scales, codebooks = self.weight.scales, self.weight.codebooks
        parts = {"scales": storable(scales.abs()).copysign(scales)}
        return parts if codebooks is None else parts | {"codebooks": in_either_half(codebooks)}


def tunable_parts(weight: Quantized) -> dict[str, Tensor]:
    return {part: values for part, values in weight.tensors().items() if part in RATES}

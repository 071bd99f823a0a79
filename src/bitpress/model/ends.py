"""Finds by experiment the two ends of a block, where the best effort makes up for errors.

The *inlet* is the first linear to run, such as `q_proj`. The *outlet* is the last whose output joins the hidden states,
such as `down_proj`.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from .linears import Linear
from .probe import Diverged, Probe, Product

NUDGE = 0.25  # of the output's size: small for a norm that follows, and large for 16 bits


class Ends(NamedTuple):
    inlet: Linear | None = None
    outlet: Linear | None = None
    gains: Tensor | None = None
    """`[out]`: the change of the outlet's output that moves the block's by one. A norm may lie between them."""


def find_ends(probe: Probe, linears: Mapping[str, Linear]) -> Ends:
    """Among `linears`, which are keyed as by the `Probe`."""
    hidden, uses = probe.results[0], Counter(product.parameter for product in probe.products)
    products = [one for one in probe.products if one.parameter in linears and uses[one.parameter] == 1]
    inlet = linears[products[0].parameter] if products else None
    for product in reversed(products):
        alike = product.output.numel() == hidden.numel() and product.output.shape[-1] == hidden.shape[-1]
        readers = sum(torch.equal(product.input, other.input) for other in probe.products)
        with suppress(Diverged):
            if alike and readers == 1 and (gains := _gains(probe, product)).any():
                return Ends(None if product is products[0] else inlet, linears[product.parameter], gains)
    return Ends(inlet)


def random_signs(like: Tensor) -> Tensor:
    """The same every time."""
    generator = torch.Generator(like.device).manual_seed(0)
    return torch.empty_like(like, memory_format=torch.contiguous_format).bernoulli_(generator=generator) * 2 - 1


def _gains(probe: Probe, product: Product) -> Tensor:
    """By least squares. Channels that answer less than most are not pushed any harder for it."""
    output = product.output.flatten(0, -2).float()
    nudge = random_signs(output) * NUDGE * output.square().mean(1).sqrt().sort().values[len(output) // 2]
    _, (moved, *_) = probe.replay({product.parameter: lambda _: (output + nudge).view_as(product.output)}, {})
    answer = (moved.float() - probe.results[0].float()).reshape(output.shape)
    power = answer.square().sum(0)
    return ((nudge * answer).sum(0) / power.clamp_min(power.sort().values[len(power) // 2])).nan_to_num(0, 0, 0)

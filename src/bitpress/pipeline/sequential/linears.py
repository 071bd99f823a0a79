"""Finds by experiment the two linears of a block that correct the quantized stream's error.

The *first* linear is the first to run, such as `q_proj`. The *residual* linear is the last whose output joins the
residual stream, such as `down_proj`.
"""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from ...model.linears import Linear
from ...model.tracing.probe import Diverged, Probe, Product, random_signs
from ...planning.plan import Plan

NUDGE = 0.25  # of the output's size: small for a norm that follows, and large for 16 bits


class Corrected(NamedTuple):
    first: Linear | None = None
    residual: Linear | None = None
    gains: Tensor | None = None
    """`[out]`: the change of the residual linear's output that moves the block's by one. A norm may lie between."""


def find_corrected(plan: Plan, index: int, probe: Probe | None) -> Corrected:
    """Experts are never chosen, as the two models may route a token to different ones."""
    if probe is None:
        return Corrected()
    able = (x for x in plan.blocks[index] if plan.schemes[x].compensates_errors and not (x.is_expert or x.rearranged))
    linears = {plan.lazy.in_block(linear.parameter): linear for linear in able}
    hidden, uses = probe.results[0], Counter(product.parameter for product in probe.products)
    products = [one for one in probe.products if one.parameter in linears and uses[one.parameter] == 1]
    first = linears[products[0].parameter] if products else None
    for product in reversed(products):
        alike = product.output.numel() == hidden.numel() and product.output.shape[-1] == hidden.shape[-1]
        readers = sum(torch.equal(product.input, other.input) for other in probe.products)
        with suppress(Diverged):
            if alike and readers == 1 and (gains := _gains(probe, product)).any():
                return Corrected(None if product is products[0] else first, linears[product.parameter], gains)
    return Corrected(first)


def _gains(probe: Probe, product: Product) -> Tensor:
    """Nudges the output, and fits the block's answer by least squares. Weak channels count as the median one."""
    output = product.output.flatten(0, -2).float()
    nudge = random_signs(output) * NUDGE * output.square().mean(1).sqrt().sort().values[len(output) // 2]
    _, (moved, *_) = probe.replay({product.parameter: lambda _: (output + nudge).view_as(product.output)}, {})
    answer = (moved.float() - probe.results[0].float()).reshape(output.shape)
    power = answer.square().sum(0)
    return ((nudge * answer).sum(0) / power.clamp_min(power.sort().values[len(power) // 2])).nan_to_num(0, 0, 0)

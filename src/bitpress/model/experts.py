"""Runs a layer's experts grouped: the tokens are sorted by expert once, and each product takes many experts."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from ..kernels import kernels_for
from ..kernels.groups import Groups
from ..runtime.devices import batch_tokens
from .padding import without_padding

ROUTED_AT_ONCE = 5  # on a GPU, in times the batch's tokens: two products are enough for eight experts a token

Route = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From hidden states `[token, width]`, and their experts and the weights of those `[token, choice]`, to the output."""


def prepare_experts(blocks: Sequence[nn.Module]) -> bool:
    """Groups the experts that have transformers' common interface. Returns whether no expert will see padding."""
    hidden = True
    for block in blocks:
        for module in block.modules():
            if has_common_interface(module):
                route_through(module, partial(run_experts, module))
            elif any(map(_are_other_experts, module.named_children())):
                if module is block or hasattr(module, "is_causal"):  # attention has to see whole rows
                    hidden = False
                else:
                    module.forward = partial(without_padding, module.forward)
    return hidden


def _are_other_experts(child: tuple[str, nn.Module]) -> bool:
    name, module = child
    stacked = name.endswith("experts") and any(x.dim() == 3 for x in module.parameters(recurse=False))
    return (name == "experts" or stacked) and not has_common_interface(module)


def has_common_interface(module: nn.Module) -> bool:
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def route_through(module: nn.Module, route: Route) -> None:
    """From now on, the module's calls go to `route`, whatever it calls its arguments."""
    signature = inspect.signature(type(module).forward)
    module.forward = lambda *args, **kwargs: without_padding(route, *signature.bind(module, *args, **kwargs).args[1:])


def run_experts(module: Any, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """A `Route`. A number past the last expert stands for none."""
    kernels, output = kernels_for(hidden.device), torch.zeros_like(hidden)
    chosen, order = experts.flatten().sort(stable=True)
    numbers = torch.arange(len(module.down_proj) + 1, dtype=chosen.dtype, device=chosen.device)
    bounds = torch.searchsorted(chosen, numbers).tolist()  # the one place where the host waits
    tokens, shares = order // experts.shape[1], weights.flatten()[order, None]

    def project(name: str, x: Tensor, groups: Groups, owners: Tensor) -> Tensor:
        stack = getattr(module, name)
        x = grouped_product(x, stack if module.is_transposed else stack.mT, groups)
        return x + getattr(module, f"{name}_bias")[owners] if module.has_bias else x

    at_once = max(batch_tokens(hidden.device), 0 if hidden.is_cpu else ROUTED_AT_ONCE * len(hidden))
    for groups in Groups(0, [stop - start for start, stop in pairwise(bounds)]).runs(at_once):
        own = slice(bounds[groups.members.start], bounds[groups.members.stop])
        x, owners = hidden.index_select(0, tokens[own]), chosen[own]
        x = project("gate_up_proj" if module.has_gate else "up_proj", x, groups, owners)
        x = project("down_proj", module._apply_gate(x) if module.has_gate else module.act_fn(x), groups, owners)
        if getattr(module, "has_post_expert_norm", False):
            x = module._apply_post_expert_norm(x, owners)
        kernels.add_rows(output, tokens[own], (x * shares[own]).to(output.dtype))
    return output


def grouped_product(x: Tensor, stack: Tensor, groups: Groups) -> Tensor:
    """`stack` is `[expert, in, out]`. A torch function mode sees this as one product, as it does `torch.matmul`."""
    if has_torch_function((x, stack)):
        return handle_torch_function(grouped_product, (x, stack), x, stack, groups)
    return kernels_for(x.device).grouped_product(x, stack[groups.members], groups.sizes)

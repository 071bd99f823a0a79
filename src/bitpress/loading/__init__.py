"""A checkpoint as a whole transformers model. transformers builds it, and our decoders give it its linears."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..evaluation.decoded import Decoded
from ..formats.reader import QuantizedCheckpoint
from ..model.building import from_state
from ..model.cache import cache_through
from ..model.interception import MatmulInterceptor
from ..model.lazy import without_progress_bars
from ..model.linears import Linear
from ..model.rounding import Rounding
from ..runtime.progress import Progress


def whole_model(stored: QuantizedCheckpoint, decoded: Decoded, trust_remote_code: bool, progress: Progress) -> Any:
    """Builds it on the CPU. The lazy model of `decoded` says where each linear belongs."""
    lazy, packed = decoded.lazy, stored.format.stays_packed
    names = {linear: name for block in decoded.blocks for linear, name in block.items() if name in stored.linears}
    by_parameter: dict[str, dict[Linear, str]] = {}
    for linear, name in names.items():
        by_parameter.setdefault(linear.parameter, {})[linear] = name
    decoded.require_linears(by_parameter.keys(), stored.location.name)

    state, roundings = stored.read(stored.others), dict[Linear, Rounding]()
    for name in stored.linears.keys() - set(names.values()):  # such as a tower's
        state[f"{name}.weight"] = stored.linear(name)[1].effective().to(lazy.dtype)
    kept = {name: own for name, own in by_parameter.items() if packed and not any(one.rearranged for one in own)}
    progress.phase("Loading", len(names))
    for parameter, linears in by_parameter.items():
        empty = lazy.model.get_parameter(parameter)
        if parameter in kept:  # it takes no memory, and is replaced below
            state[parameter] = torch.zeros((), dtype=empty.dtype).expand(empty.shape)
            continue
        for linear, weight, rounding in decoded.weights(linears):
            if linear.rearranged:
                state[linear.origin] = weight.to(empty.dtype)
            else:
                linear.cut(_entry(state, parameter, empty)).copy_(weight)
            roundings |= {linear: rounding} if rounding else {}
        progress.advance(len(linears))
    for linear, name in names.items():
        if linear.stacked_bias:
            stack = _entry(state, linear.stacked_bias, lazy.model.get_parameter(linear.stacked_bias))
            linear.cut_bias(stack).copy_(state.pop(f"{name}.bias"))

    # Only eager experts multiply by one matrix at a time, which lets us round the input of each.
    eager = {"experts_implementation": "eager"} if any(one.expert is not None for one in roundings) else {}
    with without_progress_bars():
        model = from_state(lazy.model, stored, state, trust_remote_code, **eager)
    model._weight_conversions = None  # so that saving it gives the usual names, not those that we loaded it by
    model.name_or_path = model.config.name_or_path = str(stored.location.folder)
    for linears in kept.values():
        from .nf4 import keep_packed  # which needs bitsandbytes

        keep_packed(model, stored, linears)
        progress.advance(len(linears))
    _round_inputs(model, roundings)
    for index in range(len(lazy.blocks)):
        for module, update in decoded.cache_roundings(index).items():
            cache_through(model.get_submodule(module), update)
    return model


def _entry(state: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.empty_like(like, device="cpu", requires_grad=False)
    return state[name]


def _round_inputs(model: Any, roundings: Mapping[Linear, Rounding]) -> None:
    by_module: dict[str, dict[Linear, Rounding]] = {}
    for linear, rounding in roundings.items():
        path, _, attribute = linear.parameter.rpartition(".")
        by_module.setdefault(path, {})[replace(linear, parameter=attribute)] = rounding
    for path, own in by_module.items():
        module = model.get_submodule(path)
        module.forward = _intercepted(module, own)


def _intercepted(module: Any, roundings: Mapping[Linear, Rounding]) -> Callable[..., Any]:
    """An interceptor knows weights by their addresses, so each call gets a new one: the model may have moved."""
    forward, inputs = module.forward, {linear.slot: rounding for linear, rounding in roundings.items()}

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        with MatmulInterceptor(module, roundings, inputs=inputs):
            return forward(*args, **kwargs)

    return intercepted

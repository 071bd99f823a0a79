"""Rewrites a LoRA adapter for a checkpoint whose channels were rescaled.

Where `W` became `W * inputs / outputs`, the adapter's `B A` has to become `(B / outputs) (A * inputs)`.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from ..checkpoint import rescaling
from ..checkpoint.location import ADAPTER_CONFIG, Location, read_json
from ..checkpoint.output import MANIFEST
from ..checkpoint.rescaling import Rescaling
from ..checkpoint.source import read_adapter
from ..config.schemes import make_scheme
from ..errors import BitpressError, listing
from ..evaluation.decoded import Decoded
from ..formats import FORMATS
from ..model.linears import Linear

_PREFIX = "base_model.model."
_LORA = re.compile(r"(.+?)(?:\.base_layer)*\.lora_(A\.weight|B\.weight|B\.bias)")
_UNCHANGED = Rescaling(None, None)


def read_lora(adapter: Location) -> dict[str, Tensor]:
    if not (adapter.folder / ADAPTER_CONFIG).is_file():
        raise BitpressError(
            f"{adapter.name} has no {ADAPTER_CONFIG}. Give a PEFT adapter, and the checkpoint after --for."
        )
    if (kind := read_json(adapter.folder / ADAPTER_CONFIG).get("peft_type")) != "LORA":
        raise BitpressError(
            f"{adapter.name} is a {kind} adapter, and only LoRA can be rewritten. To merge it, quantize its folder."
        )
    return read_adapter(adapter)


def rescaled_in(checkpoint: Location) -> dict[str, Rescaling] | None:
    """None if it is not known how its channels were rescaled."""
    if (checkpoint.folder / rescaling.FILE).is_file():
        return rescaling.read(checkpoint)
    manifest = checkpoint.folder / MANIFEST
    recipe = read_json(manifest).get("recipe", {}) if manifest.exists() else {}
    if "method" not in recipe:
        return None
    format = FORMATS[recipe["format"]]()
    schemes = (make_scheme(rule["scheme"], method=rule["method"]) for rule in (recipe, *recipe["layers"]))
    return None if any(map(format.folds, schemes)) else {}


def rewrite(tensors: Mapping[str, Tensor], model: Decoded, rescaled: Mapping[str, Rescaling]) -> dict[str, Tensor]:
    """The tensors that change, in float32. `model` is the checkpoint."""
    lazy, changed = model.lazy, {}
    by_name = {lazy.renamed(name): both for name, both in rescaled.items()}
    linears = {linear: lazy.renamed(f"{name}.weight") for block in model.blocks for linear, name in block.items()}
    by_name |= {f"{linear.module}.weight": by_name[name] for linear, name in linears.items() if name in by_name}
    known = {*lazy.origins, *linears.values(), *(f"{linear.module}.weight" for linear in linears)}
    stacks: dict[str, dict[str, list[Linear]]] = {}
    for linear in (linear for linear in model.linears if linear.expert is not None):
        stacks.setdefault(linear.parameter.rpartition(".")[0], {}).setdefault(linear.parameter, []).append(linear)

    def of_expert(linear: Linear) -> Rescaling:
        inputs, outputs = by_name.get(linear.parameter, _UNCHANGED)  # of a stack that is left in floating point
        whole = Rescaling(inputs, None if outputs is None else outputs[slice(*linear.rows)])
        return by_name.get(f"{linear.module}.weight", whole)

    touched = {name.rpartition(".")[0] for name in by_name}
    for key, values in tensors.items():
        name = key.removeprefix(_PREFIX)
        if not (found := _LORA.fullmatch(name)):
            module = lazy.renamed(re.sub(r"\.(base_layer|lora_\w+)\b.*|\.\w+$", "", name) + ".weight")
            if module.removesuffix(".weight") in touched:
                raise BitpressError(
                    f"The adapter's {name} is no plain LoRA matrix, and smoothing changed its module. "
                    "Merge the adapter before quantizing, or quantize with --method gptq."
                )
            continue
        weight, side = lazy.renamed(f"{found[1]}.weight"), found[2][0]
        if stack := stacks.get(weight.removesuffix(".weight")):
            pair = [tensors.get(key.removesuffix(found[2]) + f"{one}.weight", values) for one in "AB"]
            experts = _stack_of(stack, pair[0].shape[1], len(pair[1]), name)
            new = _rescale_stack(values, side, {linear: of_expert(linear) for linear in experts})
        elif weight in known:
            new = _rescale(values, side, by_name.get(weight, _UNCHANGED), name)
        else:
            raise BitpressError(
                f"The adapter has {listing([found[1]])}, which the checkpoint lacks. Is it of this model?"
            )
        if not torch.equal(new, values.float()):
            changed[key] = new
    return changed


def _rescale(values: Tensor, side: str, both: Rescaling, name: str = "") -> Tensor:
    vector = both.inputs if side == "A" else both.outputs
    if vector is None:
        return values.float()
    if len(vector) != values.shape[-1 if side == "A" else 0]:
        raise BitpressError(f"The adapter's {name} does not have the checkpoint's width. Is it of this model?")
    return values * vector if side == "A" else values / vector.view(-1, *[1] * (values.dim() - 1))


def _stack_of(stacks: Mapping[str, list[Linear]], inputs: int, outputs: int, name: str) -> list[Linear]:
    """PEFT names an adapter by the experts' module alone, so its shape has to tell which of their stacks it is for."""
    for linears in stacks.values():
        if (inputs, outputs) == (linears[0].shape[1], sum(one.shape[0] for one in linears if not one.expert)):
            return linears
    raise BitpressError(f"The adapter's {name} has the shape of none of the experts' matrices. Is it of this model?")


def _rescale_stack(values: Tensor, side: str, experts: Mapping[Linear, Rescaling]) -> Tensor:
    """PEFT keeps `A` as `[expert * rank, in]`, and `B` as `[out, rank * expert]`."""
    count, new = 1 + max(linear.expert or 0 for linear in experts), values.float().clone()
    for linear, both in experts.items():
        place = (linear.expert,) if side == "A" else (slice(*linear.rows), slice(None), linear.expert)
        old, into = (x.unflatten(0, (count, -1)) if side == "A" else x.unflatten(1, (-1, count)) for x in (values, new))
        into[place] = _rescale(old[place], side, both)
    return new

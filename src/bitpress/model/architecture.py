"""What the engines' rules ask about a model, beyond its quantized matrices."""

from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from .lazy import LazyModel
from .linears import Linear


class Architecture(NamedTuple):
    name: str = ""
    """The class that config.json names, by which engines choose their own."""
    heads: tuple[int, int] = (0, 0)
    """The numbers of query heads and of key-value heads."""
    experts: int = 0
    """How many a layer has."""
    experts_as: Literal["modules", "merged", "unplaced"] = "modules"
    """What transformers makes of experts that are written one by one: a linear of each, one stack, or nothing."""
    plain_experts_lost: bool = False
    """Whether there are experts left in floating point that transformers would look for in a quantized form."""
    rearranged: bool = False
    """Whether transformers transposes or splits a quantized linear as it loads it."""


def architecture_of(lazy: LazyModel, linears: Sequence[Linear], quantized: Collection[Linear]) -> Architecture:
    stacked = [linear for linear in linears if linear.expert == 0]
    owners = (lazy.model.get_submodule(linear.parameter.rpartition(".")[0]) for linear in stacked)
    patches = (MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(owner).__name__, {}) for owner in owners)
    split = any("compressed-tensors" in patch.get("quantization_methods", ()) for patch in patches)
    placed = all(lazy.has_place_for(f"{linear.name}.weight") for linear in stacked)
    return Architecture(
        next(iter(lazy.model.config.architectures or ()), type(lazy.model).__name__),
        lazy.heads,
        lazy.experts,
        "modules" if split or not stacked else "merged" if placed else "unplaced",
        any(linear not in quantized and (split or not linear.stacked_in_source) for linear in stacked),
        any(linear.rearranged or (linear.transposed and linear.expert is None) for linear in quantized),
    )

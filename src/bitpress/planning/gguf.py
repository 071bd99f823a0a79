"""Turns a plan for a GGUF label into one with llama.cpp's type for each matrix."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch

from ..checkpoint.location import locate
from ..config.options import Options, parse_size
from ..errors import BitpressError, OptionError, listing
from ..formats.gguf.arrangement import Arrangement
from ..formats.gguf.blueprint import Blueprint
from ..formats.gguf.checkpoint import arrangement_of
from ..formats.gguf.header import Metadata
from ..formats.gguf.mixes import Mix
from ..formats.gguf.vocabulary import vocabulary
from ..grids import GGML_TYPES
from ..model.ends import ends_of
from ..model.lazy import LazyModel
from ..model.linears import Left, Linear
from ..runtime.progress import Progress
from .plan import ODD_SHAPE, SKIPPED, Plan
from .types import unit_of

TRANSPOSED = "rounded to nearest, as llama.cpp transposes it"
_FLOATS = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


class GgufPlanner:
    """Holds what all labels of one source share."""

    def __init__(self, lazy: LazyModel, linears: list[Linear], options: Options) -> None:
        self._arrangement = arrangement_of(lazy, linears, options.gguf_template)
        self._vocabulary: Callable[[], Metadata] = dict
        if row := self._arrangement.row:
            place = lazy.source.location if options.tokenizer is None else locate(options.tokenizer, None)
            self._vocabulary = cache(lambda: vocabulary(place.folder, lazy.vocabulary, row))

    def typed(self, plan: Plan, progress: Progress) -> Plan:
        pieces, label = self._arrangement.pieces, plan.recipe.main.scheme.name
        self._check_placed(plan, progress)
        types = _types(self._arrangement, plan)

        def type_of(module: str, tensor: str) -> str:
            return types[(pieces.get(f"{module}.blocks") or pieces[tensor])[0].tensor]

        schemes, ends, left = {}, {}, list(plan.left)
        for linear, scheme in plan.schemes.items():
            grid = GGML_TYPES.get(type_of(linear.name, linear.origin))
            if grid and f"{linear.name}.blocks" in pieces:
                schemes[linear] = replace(scheme, grid=grid)
            else:
                left.append(Left(linear.name, linear.module, linear.count, TRANSPOSED if grid else ODD_SHAPE))
        for name, scheme in plan.ends.items():
            if grid := GGML_TYPES.get(type_of(name, f"{name}.weight")):
                ends[name] = replace(scheme, grid=grid)
            else:
                left.append(Left(name, name, plan.lazy.source.specs[f"{name}.weight"].numel, ODD_SHAPE))
        if not schemes:
            raise OptionError("llama.cpp's blocks of 32 weights divide no linear of this model. Use another --format.")
        most = parse_size(plan.options.max_shard_size)
        mixed = bool(plan.recipe.all_types)
        blueprint = Blueprint(plan.lazy.source, self._arrangement, self._vocabulary, label, types, most, mixed)
        return replace(plan, schemes=schemes, ends=ends, left=left, blueprint=blueprint)

    def _check_placed(self, plan: Plan, progress: Progress) -> None:
        lazy, pieces, row = plan.lazy, self._arrangement.pieces, self._arrangement.row
        placed = (one for one in plan.schemes if f"{one.name}.blocks" in pieces or (row and one.origin in pieces))
        lost = [one.name for one in plan.schemes.keys() - placed] + [
            x for x in plan.ends if f"{x}.blocks" not in pieces
        ]
        if lost:
            raise BitpressError(
                f"The rows of {listing(sorted(lost), 4)} are not in the template as they are in the source. "
                "Make it from this very model. Or --skip them, which takes them from the template, in 16 bits."
            )
        if row is None and plan.smooths:
            raise OptionError(
                "--gguf-template supplies the norms, so nothing can be folded into them. Use --method gptq."
            )
        used = {name for block in (None, *range(len(lazy.blocks))) for name in lazy.sources(block)}
        dropped = lazy.source.specs.keys() - pieces.keys() - used - {ends_of(lazy).copy}
        if matrices := sorted(name for name in dropped if row and len(lazy.source.specs[name].shape) > 1):
            progress.warn(f"A GGUF file holds the text model alone, so it is without {listing(matrices, 3)}.")
        if (
            row
            and row.name in ("llama", "phi3")
            and 0 < (window := lazy.setting("sliding_window")) < (lazy.context or 0)
        ):
            progress.warn(f"llama.cpp has no sliding window for {row.name}, so it differs after {window:,} tokens.")


def _types(arrangement: Arrangement, plan: Plan) -> dict[str, str]:
    """The type of each of the file's matrices that comes from the source."""
    pieces, (heads, kv_heads) = arrangement.pieces, plan.lazy.heads
    depth = arrangement.setting("block_count", len(plan.lazy.blocks))
    mix = Mix(depth, plan.lazy.experts, heads // max(kv_heads, 1), arrangement.tensors)
    named = {linear.name: scheme.name for linear, scheme in plan.schemes.items()}
    named |= {name: scheme.name for name, scheme in plan.ends.items()}
    skipped = [item.name for item in plan.left if item.reason == SKIPPED]

    labels: dict[str, str | None] = {piece.tensor: plan.recipe.main.scheme.name for x in pieces.values() for piece in x}
    for name, label in (dict.fromkeys(skipped) | named).items():
        labels |= {piece.tensor: label for piece in pieces.get(f"{name}.blocks") or pieces.get(f"{name}.weight") or ()}
    types = {}
    for tensor, label in labels.items():
        if (entry := arrangement.tensors[tensor]).type != "F32":
            types[tensor] = (label and mix.type_of(tensor, entry.shape[-1], label)) or _FLOATS[plan.dtype]
    listed = plan.recipe.all_types
    for name in named:
        if (kind := listed.get(unit_of(plan.format, name))) is not None:
            types |= {piece.tensor: kind.upper() for piece in pieces.get(f"{name}.blocks") or pieces[f"{name}.weight"]}
    # A matrix is solved in one type, so where the file splits it, all parts take the largest.
    sizes = [*GGML_TYPES, _FLOATS[plan.dtype]]
    for parts in ({piece.tensor for piece in pieces.get(f"{name}.blocks", ())} for name in named):
        types |= dict.fromkeys(parts, max((types[tensor] for tensor in parts), key=sizes.index, default=""))
    return types

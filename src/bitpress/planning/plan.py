"""What becomes of every tensor. It follows from the config and the tensor headers, before any work is done."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from ..checkpoint import Container, Spec
from ..checkpoint.journal import COPIES, DISTILLED, ENDS, TOWERS
from ..config.options import HEAD, Options, parse_size
from ..config.schemes import Scheme
from ..formats import Contents, Format
from ..methods.observers import Needs
from ..model import linears as kinds
from ..model.architecture import architecture_of
from ..model.cache import Attention, find_attention
from ..model.ends import ends_of, parts_of
from ..model.lazy import LazyModel
from ..model.linears import Left, Linear
from ..model.siblings import fused_name, matrix_name
from .engines import Serving, readers
from .recipe import Recipe

if TYPE_CHECKING:
    from ..formats.gguf.blueprint import Blueprint
    from .sizing import Sizing

MIXED = "mixed types"
SKIPPED = "by --skip or --only"
ODD_SHAPE = "odd shape"
FOR_ENGINE = "as the engine needs"


@dataclass(frozen=True, eq=False)
class Plan:
    """All but the fields is worked out on first use, so `replace(plan, schemes=…)` lays the output out anew."""

    lazy: LazyModel
    recipe: Recipe
    """The user's recipe, with the group sizes that were chosen."""
    dtype: torch.dtype
    linears: Sequence[Linear]
    """All that could be quantized."""
    schemes: dict[Linear, Scheme]
    """The scheme of each linear that is quantized."""
    left: list[Left]
    rounded: dict[str, Scheme] = field(default_factory=dict)
    """Matrices that no calibration reaches, but that the engine reads only quantized, by their modules' names."""
    only_blocks: Collection[int] = ()
    """For a trial, which writes these blocks and nothing else."""
    ends: dict[str, Scheme] = field(default_factory=dict)
    """The embeddings and the head, by their modules' names, where they are quantized."""
    towers: dict[Linear, Scheme] = field(default_factory=dict)
    """The linears of towers that were asked for. Only images reach them."""
    blueprint: "Blueprint | None" = None
    """For GGUF, whose files hold the `layout` in an arrangement of their own."""
    sizing: "Sizing | None" = None
    """For a target that has not been measured yet. Until then, the types are a guess of the right size."""

    @property
    def options(self) -> Options:
        return self.recipe.options

    @property
    def format(self) -> Format:
        return self.recipe.format

    @cached_property
    def draft(self) -> Contents:
        """The `contents` without their size, which needs the whole layout."""
        own = describe(self.lazy, self.linears, self.schemes, self.left, self.dtype, self.options.kv_cache is not None)
        outside, specs = self.outside, self.lazy.source.specs
        shapes: dict[str, Any] = {name: specs[self.tensor_of(name)].shape for name in outside}
        spellings = {name: self.lazy.renamed(f"{name}.weight").removesuffix(".weight") for name in outside}
        return replace(
            own,
            schemes={**own.schemes, **outside},
            shapes={**own.shapes, **shapes},
            spellings={**own.spellings, **spellings},
            outside=parts_of(self.lazy, outside),
        )

    @property
    def outside(self) -> dict[str, Scheme]:
        """All that is quantized, and is no linear of a block."""
        return self.rounded | self.ends | {linear.name: scheme for linear, scheme in self.towers.items()}

    def tensor_of(self, module: str) -> str:
        """Where the source has one of the `outside`. A head that gets untied has no tensor of its own there."""
        return own if (own := f"{module}.weight") in self.lazy.source.specs else ends_of(self.lazy).embedding

    @property
    def unties(self) -> bool:
        return bool(self.format.adds) and HEAD in self.draft.outside.values()

    @cached_property
    def contents(self) -> Contents:
        size = self.blueprint.size_bytes if self.blueprint else sum(spec.nbytes for spec in self.layout.values())
        return replace(self.draft, size_bytes=size)

    @cached_property
    def blocks(self) -> list[list[Linear]]:
        """What to quantize in each block."""
        blocks: list[list[Linear]] = [[] for _ in self.lazy.blocks]
        for linear in self.schemes:
            blocks[linear.block].append(linear)
        return blocks

    @cached_property
    def attentions(self) -> list[Attention]:
        """The attention modules that get scales for their cache."""
        return find_attention(self.lazy) if self.options.kv_cache else []

    @cached_property
    def copies(self) -> dict[str, str]:
        """Source tensors that are carried over, those that the model class ignores too, and their new names."""
        lazy, kept = self.lazy, {name for index in self.only_blocks for name in self.lazy.sources(index)}
        replaced = {*(linear.origin for linear in self.schemes), *map(self.tensor_of, self.outside)}
        replaced |= {lazy.origins[linear.stacked_bias][0].name for linear in self.schemes if linear.stacked_bias}
        copies = {name: name for name in lazy.source.specs if name not in replaced}

        # Engines want tied embeddings once, under the embedding's name.
        for head, embedding in lazy.model.all_tied_weights_keys.items():
            if lazy.in_head(head) and head in lazy.origins:
                as_head, as_embedding = (lazy.origins[name][0].name for name in (head, embedding))
                if as_head == as_embedding:
                    if as_head in copies and as_head.endswith(".".join(head.split(".")[-2:])) and not self.blueprint:
                        copies[as_head] = embedding
                elif as_head in copies and lazy.source.same(as_head, as_embedding):
                    del copies[as_head]
        return {name: new for name, new in copies.items() if not kept or name in kept}

    @cached_property
    def held_back(self) -> set[str]:
        """Those of the `copies` that smoothing may change, which are therefore written with their block.

        The first release held back the norms that it tuned, and an unfinished run of it still lacks them.
        """
        schemes, first = set(self.schemes.values()), self.recipe.first_release
        changing = {scheme for scheme in schemes if self.format.folds(scheme) or (first and scheme.tunable)}
        blocks = {linear.block for linear, scheme in self.schemes.items() if scheme in changing}
        own = (name for index in blocks for name in self.lazy.parameters(index) if name not in self.lazy.tied)
        return {self.lazy.origins[name][0].name for name in own} & self.copies.keys()

    @cached_property
    def layout(self) -> dict[str, Spec]:
        """Every tensor of the output."""
        lazy, dtype, layout = self.lazy, self.dtype, self.format.layout_of(self.draft)
        parameters = {origin.name: name for name, origins in lazy.origins.items() for origin in origins}
        for name, new_name in self.copies.items():
            spec = lazy.source.specs[name]
            recast = dtype != lazy.source.dtype == spec.dtype
            recast = recast and not lazy.needs_float32(parameters.get(name, name), dtype)
            layout[new_name] = Spec(spec.shape, dtype) if recast else spec
        layout |= {f"{one.name}.bias": Spec(one.shape[:1], dtype) for one in self.schemes if one.stacked_bias}
        scale = Spec.of(self.format.encode_kv_scale(torch.ones(()), dtype))
        return layout | {f"{one.name}.{part}": scale for one in self.attentions for part in self.format.kv_scales or ()}

    @cached_property
    def layers(self) -> set[int]:
        """The blocks in which there is something to do."""
        return {item.block for items in (self.schemes, self.attentions) for item in items}

    @property
    def stages(self) -> set[int]:
        """All that enters the journal."""
        others = {ENDS: self.ends, TOWERS: self.towers, DISTILLED: self.distilled}
        return {COPIES, *self.layers, *(stage for stage, matrices in others.items() if matrices)}

    @property
    def solves_head(self) -> bool:
        return any(scheme.uses_gptq for scheme in self.ends.values())

    @cached_property
    def engines(self) -> dict[str, str | None]:
        return readers(self.format.name, self.contents, Serving.of(self.options))

    @cached_property
    def quantized_weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.contents.shapes.values())

    @cached_property
    def bits_per_weight(self) -> float:
        copied = set(self.copies.values())
        own = (spec.nbytes for name, spec in self.layout.items() if name not in copied and not name.endswith(".bias"))
        return 8 * sum(own) / self.quantized_weights

    @cached_property
    def siblings(self) -> dict[str, list[Linear]]:
        """The linears in each matrix of the engine."""
        matrices: dict[str, list[Linear]] = {}
        for linear in self.schemes:
            matrices.setdefault(matrix_name(linear.name), []).append(linear)
        return matrices

    @cached_property
    def smooths(self) -> bool:
        return any(scheme.smoothing for scheme in self.schemes.values())

    @cached_property
    def folds(self) -> bool:
        return any(map(self.format.folds, set(self.schemes.values())))

    @cached_property
    def sequential(self) -> bool:
        """Whether it takes the best effort."""
        return self.options.effort == "best" and any(scheme.compensates_errors for scheme in self.schemes.values())

    @cached_property
    def distilled(self) -> set[Linear]:
        """The linears whose scales and codebooks are tuned at the end. Experts see too few tokens for that."""
        if not self.sequential or self.lazy.head is None or self.only_blocks:
            return set()
        able = {x for x, scheme in self.schemes.items() if scheme.tunable and not (x.is_expert or x.rearranged)}
        return {linear for siblings in self.siblings.values() if able.issuperset(siblings) for linear in siblings}

    def couples(self, linear: Linear) -> bool:
        """Whether its outputs are solved together if their coupling can be measured, which takes longer."""
        scheme, effort = self.schemes.get(linear), self.options.effort
        if scheme is None or not scheme.uses_gptq or linear.is_expert:
            return False
        return effort == "best" or (effort == "balanced" and scheme.bits <= 4)

    @cached_property
    def needs(self) -> Needs:
        schemes = set(self.schemes.values())
        hessian = any(scheme.compensates_errors or scheme.smoothing == "awq" for scheme in schemes)
        inputs = any(scheme.static or self.format.has_input_factor(scheme) for scheme in schemes)
        return Needs(hessian, ranges=inputs or self.smooths or self.options.dump is not None or not hessian)

    def container(self, folder: Path, shared: bool = False) -> Container:
        if self.blueprint:
            return self.blueprint.container(folder, self.layout, shared)
        return self.format.container(folder, self.layout, parse_size(self.options.max_shard_size), shared)

    def outcome(self) -> dict[str, Any]:
        """The fields of `Outcome`."""
        scheme, count = self.recipe.main.scheme, self.quantized_weights
        left: dict[str, list[str]] = {}
        for item in self.left:
            left.setdefault(item.reason, []).append(item.name)
        return {
            "scheme": MIXED if self.recipe.all_types else scheme.name,
            "method": scheme.method,
            "format": self.format.name,
            "group_size": scheme.grid.group_size,
            "weight_scales": scheme.weight_scales,
            "linears": len(self.contents.schemes),
            "quantized_share": count / (count + sum(self.lazy.source.specs[name].numel for name in self.copies)),
            "bits_per_weight": self.bits_per_weight,
            "size_bytes": self.contents.size_bytes,
            "left": left,
        }


def describe(
    lazy: LazyModel,
    linears: Sequence[Linear],
    schemes: Mapping[Linear, Scheme],
    left: list[Left],
    dtype: torch.dtype,
    kv_cache: bool,
) -> Contents:
    """`linears` are all that could be quantized, and `schemes` has those that are."""
    names = [name for item in left if item.reason != kinds.EMBEDDING for name in (item.name, item.module)]
    return Contents(
        schemes={linear.name: scheme for linear, scheme in schemes.items()},
        left=list(dict.fromkeys(names + [whole for whole in map(fused_name, names) if whole.endswith("experts")])),
        dtype=dtype,
        spellings={linear.name: linear.module for linear in schemes},
        skipped=[item.name for item in left if item.reason in (SKIPPED, ODD_SHAPE, FOR_ENGINE)],
        kv_cache=kv_cache,
        shapes={linear.name: linear.shape for linear in schemes},
        model=architecture_of(lazy, linears, schemes),
    )

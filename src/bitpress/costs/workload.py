"""A job as sizes: the matrices of each layer, and the tokens that go through them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..model.linears import Linear
from ..model.siblings import in_any_expert, matrix_name
from ..model.skeleton import Skeleton
from ..planning import Plan
from ..schemes import Scheme

_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k", "top_k")


class Matrix(NamedTuple):
    """Linears that read one input, as many times over as there are experts."""

    outputs: int
    inputs: int
    copies: int
    share: float
    """Of the tokens, for each copy."""
    schemes: tuple[Scheme, ...]
    """One for each output that quantizes it."""
    owned: bool = False
    """Whether these are a rank's own experts, which get the tokens of all ranks."""

    @property
    def size(self) -> int:
        return self.outputs * self.inputs


class Layer(NamedTuple):
    """Equal for layers of one kind."""

    matrices: tuple[Matrix, ...]
    weights: int
    """All that it loads."""
    converted: bool
    """Whether loading makes a copy."""


class Rows(NamedTuple):
    tokens: int
    pairs: int
    """Of a query and a key."""
    longest: int
    lengths: int
    """How many different ones there are."""

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Rows":
        return cls(sum(lengths), sum(n * n // 2 for n in lengths), max(lengths, default=0), len(set(lengths)))

    def batches(self, most_tokens: int) -> int:
        return max(self.lengths, -(-self.tokens // max(most_tokens, self.longest)))


@dataclass(frozen=True)
class Workload:
    """As one of the `ranks` has it."""

    ranks: int
    plans: Sequence[Plan]
    layers: list[Layer]
    rows: Rows
    openings: Rows
    """They go through the first half of the layers."""
    held: Rows
    hidden: int
    heads: int
    eager: bool
    """Whether attention holds all its scores at once."""
    window: int
    """Of sliding or chunked attention, or zero. A longer row needs a mask."""
    vocabulary: int
    largest_copy: int
    """In bytes, of the tensors that are not quantized."""
    copied: int
    stored: int
    """Bytes per weight, in the source."""
    working: int
    """The same, once loaded."""

    @property
    def calibrates(self) -> bool:
        return any(plan.recipe.needs_data for plan in self.plans)

    @property
    def has_experts(self) -> bool:
        return any(matrix.copies > 1 for layer in self.layers for matrix in layer.matrices)

    @property
    def runs_twice(self) -> bool:
        return any(plan.runs_twice for plan in self.plans)

    @property
    def twin_share(self) -> float:
        return max((plan.twin_share for plan in self.plans), default=0)


def measure_workload(
    skeleton: Skeleton,
    linears: Sequence[Linear],
    plans: Sequence[Plan],
    rows: Sequence[int],
    openings: int,
    held: Sequence[int],
    ranks: int,
) -> Workload:
    """`rows` and `held` are lengths."""
    specs = skeleton.source.specs
    blocks: list[dict[str, list[Linear]]] = [{} for _ in skeleton.blocks]
    for linear in linears:
        blocks[linear.block].setdefault(in_any_expert(matrix_name(linear.name)), []).append(linear)
    layers = [_layer(skeleton, index, fused, plans, ranks) for index, fused in enumerate(blocks)]
    copies = [specs[name].nbytes for plan in plans for name in plan.copies]
    return Workload(
        ranks,
        plans,
        layers,
        Rows.of(sorted(rows, reverse=True)[::ranks]),
        Rows.of([1] * -(-openings // ranks)),
        Rows.of(held[::ranks]),
        hidden=skeleton.setting("hidden_size") or skeleton.model.get_input_embeddings().weight.shape[1],
        heads=skeleton.heads[0],
        eager=skeleton.model.config.get_text_config()._attn_implementation == "eager",
        window=_window(skeleton),
        vocabulary=skeleton.vocabulary,
        largest_copy=max(copies, default=0),
        copied=sum(copies),
        stored=skeleton.source.dtype.itemsize,
        working=skeleton.dtype.itemsize,
    )


def _window(skeleton: Skeleton) -> int:
    kinds = set(getattr(skeleton.model.config.get_text_config(), "layer_types", None) or ["sliding_attention"])
    local = any("sliding" in kind or "chunked" in kind for kind in kinds)
    return skeleton.setting("sliding_window", "attention_chunk_size") * local


def _layer(
    skeleton: Skeleton, index: int, fused: Mapping[str, list[Linear]], plans: Sequence[Plan], ranks: int
) -> Layer:
    matrices, elsewhere = [], 0
    divides = all(plan.recipe.needs_data and not plan.runs_twice for plan in plans)
    for linears in fused.values():
        first = linears[0]
        copies = 1 + max(linear.number or 0 for linear in linears)
        share = min(1, (skeleton.setting(*_EXPERTS_PER_TOKEN) or 2) / copies)
        schemes = tuple(plan.schemes[first] for plan in plans if first in plan.schemes)
        outputs = sum(linear.shape[0] for linear in linears) // copies
        matrix = Matrix(outputs, first.shape[1], copies, share, schemes)
        if 1 < ranks <= copies and len(schemes) == len(plans) and divides:
            matrix = matrix._replace(copies=-(-copies // ranks), share=share * ranks, owned=True)
            elsewhere += (copies - matrix.copies) * matrix.size
        matrices.append(matrix)
    origins = [skeleton.origins[name][0] for name in skeleton.parameters(index)]
    converted = skeleton.dtype != skeleton.source.dtype or any(origin.part is not None for origin in origins)
    weights = sum(skeleton.source.specs[name].numel for name in skeleton.sources(index)) - elsewhere
    return Layer(tuple(matrices), weights, converted)

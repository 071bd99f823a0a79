"""A pass as sizes: the matrices of each layer, and the tokens that go through them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ...calibration import Calibration
from ...config.schemes import Scheme
from ...model.batch import Batching, WithImages
from ...model.lazy import LazyModel
from ...model.linears import Linear, tower_linears
from ...model.siblings import in_any_expert, matrix_name
from ..schedule import Schedule

USUAL_PATCH = 14  # pixels along its side
_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "moe_top_k", "top_k")


class Matrix(NamedTuple):
    """Linears that read one input, as many times over as there are experts."""

    outputs: int
    inputs: int
    copies: int
    share: float
    """The share of the tokens that each copy gets."""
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
    elsewhere: int
    """The weights of other ranks' experts."""


class Tower(NamedTuple):
    """All zero if no row shows an image."""

    weights: int = 0
    hessians: int = 0
    """The entries of those that are gathered."""
    widest: int = 0
    patches: int = 0
    held_patches: int = 0
    most_patches: int = 0
    """In one row."""


class Rows:
    def __init__(self, lengths: Sequence[int], batching: Batching) -> None:
        self.tokens, self.longest, self.varied = sum(lengths), max(lengths, default=0), len(set(lengths)) > 8
        self.count, self.pairs = len(lengths), sum(n * n // 2 for n in lengths)
        """The rows, and the pairs of a query and a key that attention scores."""
        self.masked = batching.masks and len(set(lengths)) > 1
        self._sizes = cache(lambda most: [len(own) * own[0] for own in batching.cut(lengths, most)])

    def batches(self, most_tokens: int) -> int:
        return len(self._sizes(most_tokens))

    def padded(self, most_tokens: int) -> int:
        """The tokens, with their padding."""
        return sum(self._sizes(most_tokens))


@dataclass(frozen=True)
class Workload:
    """The first rank's share of a pass."""

    schedule: Schedule
    layers: list[Layer]
    rows: Rows
    sink_rows: Rows
    held: Rows
    hidden: int
    heads: int
    eager: bool
    """Whether attention holds all its scores at once."""
    window: int
    """The width of sliding or chunked attention, or zero. A longer row needs a mask."""
    vocabulary: int
    largest_copy: int
    """The bytes of the largest tensor that is copied, or that lies outside the blocks."""
    copied: int
    ends: int
    """The weights outside the blocks that are quantized, once for each grid."""
    tower: Tower
    stored: int
    """Bytes per weight, in the source."""
    working: int
    """The same, once loaded."""

    @property
    def has_experts(self) -> bool:
        return any(matrix.copies > 1 for layer in self.layers for matrix in layer.matrices)


def measure_workload(
    schedule: Schedule, linears: Sequence[Linear], calibration: Calibration, generated: int = 0
) -> Workload:
    """`linears` are all of the model's, and `generated` is the number of tokens that each row will grow by."""
    lazy, ranks, calibrates = schedule.lazy, schedule.ranks.size, schedule.calibrates
    blocks: list[dict[str, list[Linear]]] = [{} for _ in lazy.blocks]
    for linear in linears:
        blocks[linear.block].setdefault(in_any_expert(matrix_name(linear.name)), []).append(linear)
    rows = [len(row.ids) + generated for row in calibration.rows if calibrates]
    held = calibration.held.rows if calibration.held and schedule.judged_models else []
    copies = [lazy.source.specs[name].nbytes for plan in schedule.plans for name in plan.copies]
    specs = lazy.source.specs
    ends = {(x, one.grid): specs[plan.tensor_of(x)] for plan in schedule.plans for x, one in plan.outside.items()}
    calibrated = [row.ids for row in calibration.rows if calibrates]
    return Workload(
        schedule,
        [_layer(schedule, index, fused) for index, fused in enumerate(blocks)],
        Rows(sorted(rows, reverse=True)[::ranks], lazy.in_batches),
        Rows([1] * len(calibration.sink_tokens(lazy)[::ranks]) * calibrates, lazy.in_batches),
        Rows([len(row) for row in held[::ranks]], lazy.in_batches),
        hidden=lazy.setting("hidden_size") or lazy.model.get_input_embeddings().weight.shape[1],
        heads=lazy.heads[0],
        eager=lazy.model.config.get_text_config()._attn_implementation == "eager",
        window=_window(lazy),
        vocabulary=lazy.vocabulary,
        largest_copy=max([*copies, *(spec.nbytes for spec in ends.values())], default=0),
        copied=sum(copies),
        ends=sum(spec.numel for spec in ends.values()),
        tower=_tower(schedule, calibrated[::ranks], held[::ranks]),
        stored=lazy.source.dtype.itemsize,
        working=lazy.dtype.itemsize,
    )


def _tower(schedule: Schedule, calibrated: list[list[int]], held: list[list[int]]) -> Tower:
    lazy, rows = schedule.lazy, (calibrated, held)
    side = getattr(getattr(lazy.model.config, "vision_config", None), "patch_size", None) or USUAL_PATCH
    patches, held_patches = ([x.pixels // side**2 for x in own if isinstance(x, WithImages)] for own in rows)
    if not (patches or held_patches):
        return Tower()
    solved = {matrix_name(linear.name): linear.shape[1] for plan in schedule.plans for linear in plan.towers}
    return Tower(
        sum(lazy.source.specs[origin.name].numel for name in lazy.in_towers for origin in lazy.origins[name]),
        sum(width**2 for width in solved.values()),
        max((linear.shape[0] for linear in tower_linears(lazy)), default=0),
        sum(patches),
        sum(held_patches),
        max(patches + held_patches),
    )


def _window(lazy: LazyModel) -> int:
    kinds = set(getattr(lazy.model.config.get_text_config(), "layer_types", None) or ["sliding_attention"])
    local = any("sliding" in kind or "chunked" in kind for kind in kinds)
    return lazy.setting("sliding_window", "attention_chunk_size") * local


def _layer(schedule: Schedule, index: int, fused: Mapping[str, list[Linear]]) -> Layer:
    lazy, shard, matrices, elsewhere = schedule.lazy, schedule.shard(index), [], 0
    for linears in fused.values():
        first, copies = linears[0], 1 + max(linear.number or 0 for linear in linears)
        share = min(1, (lazy.setting(*_EXPERTS_PER_TOKEN) or 2) / copies)
        schemes = tuple(plan.schemes[first] for plan in schedule.plans if first in plan.schemes)
        matrix = Matrix(sum(linear.shape[0] for linear in linears) // copies, first.shape[1], copies, share, schemes)
        if shard.owns(first):
            own = len({linear.number for linear in linears if shard.owns(linear)})
            matrix = matrix._replace(copies=own, share=share * schedule.ranks.size, owned=True)
            elsewhere += (copies - own) * matrix.size
        matrices.append(matrix)
    origins = [lazy.origins[name][0] for name in lazy.parameters(index)]
    converted = lazy.dtype != lazy.source.dtype or any(origin.part is not None for origin in origins)
    weights = sum(lazy.source.specs[name].numel for name in lazy.sources(index)) - elsewhere
    return Layer(tuple(matrices), weights, converted, elsewhere)

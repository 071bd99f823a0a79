"""Which of a model's tensors make which of a GGUF file's, for the architectures that have a row."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import gguf
from torch import Tensor

from ...errors import listing
from ...model.ends import Ends
from ...model.lazy import LazyModel
from ...model.linears import Linear
from ..pieces import Piece
from .architectures import Row, Unknown, row_for
from .header import Entry, Metadata
from .hyperparameters import hyperparameters

Shape = tuple[int, ...]

_IN_LAYER = re.compile(r"(?:.*\.)?layers\.(\d+)\.(.+)")
_EXPERT = re.compile(r".*\.experts\.(\d+)\.(\w+)\.weight")
_PROJECTIONS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}
# Tensors that hold several of the file's side by side, or that `gguf` has no name for.
_SPLIT = {
    "experts.gate_up_proj": ("gate_exps", "up_exps"),
    "experts.down_proj": ("down_exps",),
    "block_sparse_moe.input_linear.weight": ("gate_exps", "up_exps"),
    "block_sparse_moe.output_linear.weight": ("down_exps",),
    "shared_mlp.input_linear.weight": ("gate{shared}", "up{shared}"),
    "shared_mlp.output_linear.weight": ("down{shared}",),
}


@dataclass
class Arrangement:
    """A GGUF file for a model, but for the types of its matrices."""

    metadata: Metadata
    row: Row | None = None
    """None if it was learned from a template, whose metadata has the vocabulary too."""
    tensors: dict[str, Entry] = field(default_factory=dict)
    """The file's. Matrices that may be quantized have a 16-bit type."""
    pieces: dict[str, list[Piece]] = field(default_factory=dict)
    """By the source's names; and under `LINEAR.blocks`, for each linear whose rows the file holds as rows."""
    constants: dict[str, Callable[[], Tensor]] = field(default_factory=dict)
    """The file's tensors that are not made from the source's."""

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"].value

    def setting(self, key: str, default: Any = None) -> Any:
        return found.value if (found := self.metadata.get(f"{self.architecture}.{key}")) else default

    def add_linears(self, lazy: LazyModel, linears: Sequence[Linear], ends: Ends) -> None:
        for name in filter(self.pieces.__contains__, filter(None, ends[:2])):
            self.pieces[f"{name.removesuffix('.weight')}.blocks"] = self.pieces[name]
        stacks: dict[str, list[Linear]] = {}
        for linear in (linear for linear in linears if linear.origin in self.pieces):
            pieces = self.pieces[linear.origin]
            if linear.stacked_in_source:
                if not (linear.transposed or linear.stacked_bias or lazy.origins[linear.parameter][0].steps):
                    stacks.setdefault(linear.origin, []).append(linear)
            elif linear.transposed and linear.expert is None:
                if pieces[0].turned:
                    self.pieces[f"{linear.name}.blocks"] = [Piece(*pieces[0][:2], range(linear.shape[0]))]
            elif not any(piece.turned for piece in pieces):
                self.pieces[f"{linear.name}.blocks"] = pieces
        for stack, own in stacks.items():
            for linear, piece in _by_linear(self.pieces[stack], own, lazy.source.specs[stack].shape[1]):
                self.pieces.setdefault(f"{linear.name}.blocks", []).append(piece)


def _by_linear(pieces: Sequence[Piece], linears: Sequence[Linear], height: int) -> Iterator[tuple[Linear, Piece]]:
    """Cuts the pieces of a stack of experts, each `height` rows high, into those of its linears."""
    owners = {
        (linear.expert or 0) * height + row: (linear, place)
        for linear in linears
        for place, row in enumerate(range(height)[slice(*linear.rows)])
    }
    for piece in pieces:
        start = piece.start
        for linear, run in groupby(map(owners.__getitem__, piece.rows), lambda owner: owner[0]):
            rows = [place for _, place in run]
            yield linear, Piece(piece.tensor, start, compact(rows))
            start += len(rows)


def compact(rows: list[int]) -> Sequence[int]:
    in_order = range(rows[0], rows[0] + len(rows))
    return in_order if rows == list(in_order) else rows


def by_architecture(lazy: LazyModel, ends: Ends) -> Arrangement:
    config, specs = lazy.model.config.get_text_config(), lazy.source.specs
    row, depth = row_for(config), len(lazy.blocks)
    if ends.head is None:
        raise Unknown("a model that writes no text")
    text = [name for name in specs if not lazy.in_tower(lazy.renamed(name)) and name != ends.copy]
    layers = {name: int(match[1]) for name in text if (match := _IN_LAYER.fullmatch(name))}
    further = max(layers.values()) + 1 - depth if row.predicts_further else 0

    values, constants = hyperparameters(row, config, further)
    metadata = {f"{row.name}.{key}": _typed(value) for key, value in values.items()}
    found = Arrangement({"general.architecture": _typed(row.name), **metadata}, row)
    for name, factors in constants.items():
        found.tensors[name], found.constants[name] = Entry(tuple(factors.shape), "F32"), factors.clone

    names, unknown = _Names(row, config, lazy.experts, ends), []
    needed = {origin.name for origins in lazy.origins.values() for origin in origins}
    for name in (name for name in text if layers.get(name, 0) < depth + further):
        for shape, piece in names.pieces(name, specs[name].shape):
            exact = len(shape) == 1 or "ffn_gate_inp" in piece.tensor
            found.tensors[piece.tensor] = Entry(shape, "F32" if exact else "F16")
            shift = row.norm_shift * name.endswith("norm.weight")
            found.pieces.setdefault(name, []).append(piece._replace(shift=shift))
        if name in needed and name not in found.pieces:
            unknown.append(name)
    if unknown:
        raise Unknown(listing(unknown, 4))
    return found


def _typed(value: Any) -> gguf.GGUFValue:
    kind = gguf.GGUFValueType.get_type(value)
    return gguf.GGUFValue(value, gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind)


class _Names:
    def __init__(self, row: Row, config: Any, experts: int, ends: Ends) -> None:
        self._row, self._config, self._experts = row, config, experts
        self._outside: Mapping[str | None, str] = {ends.head: "output.weight"} | {ends.embedding: "token_embd.weight"}
        (architecture,) = (one for one, name in gguf.MODEL_ARCH_NAMES.items() if name == row.name)
        self._of_first_layer = gguf.get_tensor_name_map(architecture, 1)

    def pieces(self, name: str, shape: Shape) -> Iterator[tuple[Shape, Piece]]:
        """Each with the shape of the file's tensor. There are none for a tensor that has no place."""
        if found := _IN_LAYER.fullmatch(name):
            for own_shape, piece in self._in_layer(found[2], shape):
                yield own_shape, piece._replace(tensor=f"blk.{found[1]}.{piece.tensor}")
        elif tensor := self._outside.get(name, "output_norm.weight" * name.endswith("model.norm.weight")):
            yield shape, Piece(tensor, 0, range(shape[0]))

    def _in_layer(self, name: str, shape: Shape) -> Iterator[tuple[Shape, Piece]]:
        if (expert := _EXPERT.fullmatch(name)) and expert[2] in _PROJECTIONS:
            tensor = f"ffn_{_PROJECTIONS[expert[2]]}_exps.weight"
            yield (self._experts, *shape), Piece(tensor, int(expert[1]) * shape[0], range(shape[0]))
        elif parts := next((parts for ending, parts in _SPLIT.items() if name.endswith(ending)), None):
            yield from self._side_by_side(parts, shape)
        elif name == "self_attn.kv_b_proj.weight":
            yield from self._latent(shape)
        elif name.endswith("e_score_correction_bias"):
            yield shape, Piece("exp_probs_b.bias", 0, range(shape[0]))
        elif mapped := self._of_first_layer.get_name(f"model.layers.0.{name}", (".weight", ".bias")):
            rows, tensor = range(shape[0]), mapped.removeprefix("blk.0.")
            paired = self._row.pairs_rotary and tensor.startswith(("attn_q.", "attn_k."))
            yield shape, Piece(tensor, 0, self._paired(rows) if paired else rows)

    def _side_by_side(self, parts: Sequence[str], shape: Shape) -> Iterator[tuple[Shape, Piece]]:
        *stack, outputs, inputs = shape
        height = outputs // len(parts)
        for place, part in enumerate(parts):
            tensor = f"ffn_{part.format(shared='_shexp' * bool(self._experts))}.weight"
            for expert in range(stack[0] if stack else 1):
                first = expert * outputs + place * height
                yield (*stack, height, inputs), Piece(tensor, expert * height, range(first, first + height))

    def _latent(self, shape: Shape) -> Iterator[tuple[Shape, Piece]]:
        """llama.cpp multiplies the queries by each head's key matrix, so it keeps those apart and transposed."""
        heads, keys, values = self._config.num_attention_heads, self._config.qk_nope_head_dim, self._config.v_head_dim
        of_keys = [row for row in range(shape[0]) if row % (keys + values) < keys]
        of_values = [row for row in range(shape[0]) if row % (keys + values) >= keys]
        yield (heads, shape[1], keys), Piece("attn_k_b.weight", 0, of_keys, turned=keys)
        yield (heads, values, shape[1]), Piece("attn_v_b.weight", 0, of_values)

    def _paired(self, rows: range) -> list[int]:
        """transformers rotates each output of a head with the one half a head on, and llama.cpp with its neighbour."""
        config = self._config
        half = (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads) // 2
        return [first + n + side for first in rows[:: 2 * half] for n in range(half) for side in (0, half)]

"""Safetensors shards under mlx-lm's names. It stacks each layer's experts, and splits Granite's dense MLP."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...checkpoint import Spec
from ..pieces import Piece, View
from .safetensors import Safetensors

_EXPERT = re.compile(r"(.*)\.experts\.(\d+)\.(\w+)\.(\w+)")
_STACK = re.compile(r"(.*)\.switch_mlp\.(\w+\.\w+)")
_GRANITE = re.compile(r"(.*)\.shared_mlp\.(input_linear|output_linear)\.(\w+)")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_GRANITE_PARTS = {"input_linear": ("gate_proj", "up_proj"), "output_linear": ("down_proj",)}


def pieces_of(name: str, height: int, has_experts: bool) -> list[Piece]:
    if found := _EXPERT.fullmatch(name):
        parent, number, projection, part = found.groups()
        stack = f"{parent}.switch_mlp.{_PROJECTIONS.get(projection, projection)}.{part}"
        return [Piece(stack, int(number) * height, range(height))]
    if (found := _GRANITE.fullmatch(name)) and not has_experts:
        parts = [f"{found[1]}.mlp.{projection}.{found[3]}" for projection in _GRANITE_PARTS[found[2]]]
        each = height // len(parts)
        return [Piece(part, 0, range(n * each, (n + 1) * each)) for n, part in enumerate(parts)]
    return [Piece(name, 0, range(height))]


def views_of(specs: Mapping[str, Spec], config: Mapping[str, Any]) -> dict[str, View]:
    """The way back, for the tensors that have other names in transformers."""
    views: dict[str, View] = {}
    for name, spec in specs.items():
        if found := _STACK.fullmatch(name):
            views |= {f"{found[1]}.experts.{n}.{found[2]}": View([name], n) for n in range(spec.shape[0])}
        elif config.get("model_type") == "granitemoehybrid" and (found := re.fullmatch(r"(.*)\.mlp\.\w+\.(\w+)", name)):
            for linear, parts in _GRANITE_PARTS.items():
                views[f"{found[1]}.shared_mlp.{linear}.{found[2]}"] = View(
                    [f"{found[1]}.mlp.{x}.{found[2]}" for x in parts]
                )
    return views


class MlxShards(Safetensors):
    def __init__(self, folder: Path, layout: Mapping[str, Spec], max_bytes: int, shared: bool = False) -> None:
        has_experts = any("expert" in name or "moe" in name for name in layout)
        self._pieces: dict[str, list[Piece]] = {}
        stored: dict[str, Spec] = {}
        for name, spec in layout.items():
            pieces = pieces_of(name, spec.shape[0], has_experts) if spec.shape else []
            if not pieces or pieces[0].tensor == name:
                stored[name] = spec
                continue
            self._pieces[name] = pieces
            for piece in pieces:
                count = stored[piece.tensor].shape[0] + 1 if piece.tensor in stored else 1
                stack = (count,) if _EXPERT.fullmatch(name) else ()
                stored[piece.tensor] = Spec((*stack, len(piece.rows), *spec.shape[1:]), spec.dtype)
        super().__init__(folder, stored, max_bytes, shared)
        self._layout = layout

    def _store(self, name: str, tensor: Tensor) -> None:
        if name not in self._pieces:
            super()._store(name, tensor)
        for piece in self._pieces.get(name, ()):
            self._write_at(*self._place_of(name, piece), piece.cut_from(tensor))

    def _fetch(self, name: str) -> Tensor:
        if name not in self._pieces:
            return super()._fetch(name)
        (_, *rest), dtype = self._layout[name]
        pieces = self._pieces[name]
        return torch.cat([self._read_at(*self._place_of(name, x), Spec((len(x.rows), *rest), dtype)) for x in pieces])

    def _place_of(self, name: str, piece: Piece) -> tuple[Path, int]:
        (path, offset, _), spec = self._places[piece.tensor], self._layout[name]
        return path, offset + piece.start * (spec.nbytes // spec.shape[0])

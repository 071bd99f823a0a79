"""Writes safetensors shards as the tensors come.

Every name, shape and type is known before the first is computed, so each tensor has its place in a file from the
start and none has to wait in memory for the rest of its shard.
"""

import json
import re
import struct
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from . import SAFETENSORS_TYPES, Spec


class ShardWriter:
    def __init__(self, folder: Path, layout: Mapping[str, Spec], max_bytes: int) -> None:
        self._places: dict[str, tuple[Path, int, Spec]] = {}
        shards = _split(layout, max_bytes)
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else "model"
            self._begin(folder / f"{name}.safetensors", shard)
        index = {
            "metadata": {"total_size": sum(spec.nbytes for spec in layout.values())},
            "weight_map": {name: path.name for name, (path, _, _) in sorted(self._places.items())},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            path, offset, spec = self._places.pop(name)
            if spec != (tensor.shape, tensor.dtype):
                raise AssertionError(f"{name} was planned as {spec}, not {tensor.shape} {tensor.dtype}")
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(tensor.contiguous().cpu().as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)

    def finish(self) -> None:
        if self._places:
            raise AssertionError(f"{min(self._places)} was planned but never written")

    def _begin(self, path: Path, specs: Mapping[str, Spec]) -> None:
        starts, end = {}, 0
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        # The widest types come first, so that every tensor is aligned for readers that map the file.
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
            starts[name], end = end, end + spec.nbytes
            dtype = SAFETENSORS_TYPES[spec.dtype]
            entries[name] = {"dtype": dtype, "shape": spec.shape, "data_offsets": [starts[name], end]}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        data_start = path.write_bytes(struct.pack("<Q", len(header)) + header)
        self._places |= {name: (path, data_start + start, specs[name]) for name, start in starts.items()}


def _split(layout: Mapping[str, Spec], max_bytes: int) -> list[dict[str, Spec]]:
    """Fill shards in order. A tensor larger than `max_bytes` gets one to itself."""
    shards: list[dict[str, Spec]] = []
    room = 0
    # By layer and not by letter, so that a layer's tensors share a shard.
    for name, spec in sorted(layout.items(), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(9), item[0])):
        needed = spec.nbytes + len(name) + 128  # with its entry in the header
        if needed > room:
            shards.append({})
            room = max_bytes - 64
        shards[-1][name] = spec
        room -= needed
    return shards

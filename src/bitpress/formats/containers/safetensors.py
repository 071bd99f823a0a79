"""Writes safetensors shards as the tensors come."""

import json
import os
import re
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path

from torch import Tensor

from ...checkpoint import SAFETENSORS_TYPES, Spec
from .files import Files


class Safetensors(Files):
    def __init__(self, folder: Path, layout: Mapping[str, Spec], max_bytes: int, shared: bool = False) -> None:
        super().__init__(layout, shared)
        self._folder = folder
        self._places: dict[str, tuple[Path, int, Spec]] = {}
        self._files: dict[Path, tuple[bytes, int]] = {}
        """The header and the size of each."""
        shards = _split(layout, max_bytes)
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else "model"
            self._lay_out(folder / f"{name}.safetensors", shard)

    @property
    def paths(self) -> Iterable[Path]:
        return self._files

    @property
    def file_bytes(self) -> int:
        return sum(size for _, size in self._files.values())

    def create(self) -> None:
        """Make the files, with holes where the tensors go."""
        for path, (header, size) in self._files.items():
            path.write_bytes(header)
            os.truncate(path, size)
        index = {
            "metadata": {"total_size": sum(spec.nbytes for *_, spec in self._places.values())},
            "weight_map": {name: path.name for name, (path, _, _) in sorted(self._places.items())},
        }
        (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")

    def exists(self) -> bool:
        """Whether an earlier run has created these very files."""
        for path, (header, size) in self._files.items():
            if not path.is_file() or path.stat().st_size != size:
                return False
            with path.open("rb") as file:
                if file.read(len(header)) != header:
                    return False
        return True

    def _store(self, name: str, tensor: Tensor) -> None:
        path, offset, _ = self._places[name]
        self._write_at(path, offset, tensor)

    def _fetch(self, name: str) -> Tensor:
        return self._read_at(*self._places[name])

    def _lay_out(self, path: Path, specs: Mapping[str, Spec]) -> None:
        starts, end = {}, 0
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        # The widest types come first, so that every tensor is aligned for readers that map the file.
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
            starts[name], end = end, end + spec.nbytes
            dtype = SAFETENSORS_TYPES[spec.dtype]
            entries[name] = {"dtype": dtype, "shape": spec.shape, "data_offsets": [starts[name], end]}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        header = struct.pack("<Q", len(text)) + text
        self._files[path] = header, len(header) + end
        self._places |= {name: (path, len(header) + start, specs[name]) for name, start in starts.items()}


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

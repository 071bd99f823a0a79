"""Writes safetensors shards as the tensors come.

Every name, shape and type is known before the first is computed, so each tensor has its place in a file from the
start. None has to wait in memory for the rest of its shard, and a run that stops can fill in the rest later.
"""

import json
import os
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedRandom
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoint import SAFETENSORS_TYPES, Spec


class Safetensors:
    def __init__(self, folder: Path, layout: Mapping[str, Spec], max_bytes: int, shared: bool = False) -> None:
        self._folder, self._shared = folder, shared
        self._places: dict[str, tuple[Path, int, Spec]] = {}
        self._files: dict[Path, tuple[bytes, int]] = {}
        """The header and the size of each."""
        self._written: set[str] = set()
        self._unsynced: set[Path] = set()
        shards = _split(layout, max_bytes)
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else "model"
            self._lay_out(folder / f"{name}.safetensors", shard)

    @property
    def paths(self) -> Iterable[Path]:
        return self._files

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

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            path, _, spec = self._places[name]
            if spec != (tensor.shape, tensor.dtype) or name in self._written:
                raise AssertionError(f"{name} was planned once as {spec}, not as {tensor.shape} {tensor.dtype}")
            with self._opened_at(name) as file:
                file.write(_bytes_of(tensor.contiguous().cpu()))
            self._written.add(name)
            self._unsynced.add(path)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        tensors = {}
        for name in names:
            *_, spec = self._places[name]
            tensors[name] = torch.empty(spec.shape, dtype=spec.dtype)
            with self._opened_at(name) as file:
                file.readinto(_bytes_of(tensors[name]))
        return tensors

    def sync(self) -> None:
        while self._unsynced:
            with self._unsynced.pop().open("r+b") as file:
                os.fsync(file.fileno())

    def finish(self, written: int | None = None) -> None:
        """`written` counts the tensors of earlier runs and of other ranks too."""
        if (written or len(self._written)) != len(self._places):
            raise AssertionError(f"{written or len(self._written)} of {len(self._places)} tensors were written")

    @contextmanager
    def _opened_at(self, name: str) -> Iterator[BufferedRandom]:
        path, offset, spec = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset)
            if self._shared and spec.nbytes:  # without a lock, NFS caches whole pages, and so a neighbour's old bytes
                os.lockf(file.fileno(), os.F_LOCK, spec.nbytes)
            yield file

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


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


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

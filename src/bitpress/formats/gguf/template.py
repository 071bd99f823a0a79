"""Learns an arrangement from a 16-bit file that llama.cpp's converter made of the same model.

Each row of its matrices is found among the source's by a hash, which shows how they were named, split, stacked and
reordered. Its metadata and its float32 tensors, such as norms, are taken as they are.
"""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from ...errors import BitpressError
from ...model.ends import Ends
from ...model.lazy import LazyModel
from ..containers.gguf import FLOATS, GgufFiles
from ..pieces import Piece, as_rows
from .arrangement import Arrangement, compact
from .header import read_header

_OF_THAT_FILE = ("split.", "quantize.", "general.file_type", "general.alignment")
_CHUNK = 2**22  # values that are hashed at once


def by_template(lazy: LazyModel, ends: Ends, path: Path) -> Arrangement:
    header = read_header(path)
    halves = {entry.type for entry in header.tensors.values()} - {"F32"}
    if halves not in ({"F16"}, {"BF16"}) or "general.architecture" not in header.metadata:
        raise BitpressError(f"--gguf-template {path} is no 16-bit model. Make one with --outtype f16 or bf16.")
    metadata = {key: value for key, value in header.metadata.items() if not key.startswith(_OF_THAT_FILE)}
    found, file, dtype = Arrangement(metadata, None, dict(header.tensors)), GgufFiles(header), FLOATS[halves.pop()]

    layers: dict[int | None, list[str]] = {}
    for name, entry in header.tensors.items():
        found.constants[name] = partial(file.whole, name)
        if entry.type != "F32":
            layers.setdefault(int(n[1]) if (n := re.match(r"blk\.(\d+)\.", name)) else None, []).append(name)
    for layer, tensors in layers.items():
        names = lazy.sources(layer) if layer is not None else list(dict.fromkeys(filter(None, ends[:2])))
        matrices = (name for name in names if len(lazy.source.specs[name].shape) > 1)
        source = _Rows({name: lazy.source.read([name], mapped=True)[name] for name in matrices}, dtype)
        for tensor in tensors:
            for name, piece in source.find(tensor, _hashes(file.whole(tensor), dtype)):
                found.pieces.setdefault(name, []).append(piece)
                found.constants.pop(tensor, None)
    return found


class _Rows:
    """The rows of one layer's matrices in the source, by their hashes."""

    def __init__(self, matrices: Mapping[str, Tensor], dtype: torch.dtype) -> None:
        self._matrices, self._dtype = matrices, dtype
        self._places: dict[int, list[tuple[str, int]]] = {}
        for name, values in reversed(list(matrices.items())):
            for row, code in reversed(list(enumerate(_hashes(values, dtype)))):
                self._places.setdefault(code, []).append((name, row))

    def find(self, tensor: str, hashes: list[int]) -> Iterator[tuple[str, Piece]]:
        """The pieces of a tensor of the file, or none unless all its rows are found."""
        if all(code in self._places for code in hashes):
            # Equal rows, such as those of unused tokens, are taken in order.
            places = [own.pop() if len(own) > 1 else own[0] for own in map(self._places.__getitem__, hashes)]
            start = 0
            for name, run in groupby(places, lambda place: place[0]):
                rows = [row for _, row in run]
                yield name, Piece(tensor, start, compact(rows))
                start += len(rows)
            return
        for name, values in self._matrices.items():
            if values.shape[1:] == (len(hashes),) and _hashes(values.T, self._dtype) == hashes:
                yield name, Piece(tensor, 0, range(len(values)), turned=len(values))
                return


def _hashes(values: Tensor, dtype: torch.dtype) -> list[int]:
    rows = as_rows(values)
    factors = torch.randint(2**62, rows.shape[1:], generator=torch.Generator().manual_seed(0))
    chunks = rows.split(max(1, _CHUNK // rows.shape[1]))
    return torch.cat([chunk.to(dtype).view(torch.int16).long() @ factors for chunk in chunks]).tolist()

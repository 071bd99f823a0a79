"""GGUF files, filled and read under the model's own names. `gguf` writes their headers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import numpy as np
import torch
from torch import Tensor

from ...checkpoint import Spec
from ...checkpoint.source import Source
from ...errors import BitpressError
from ...grids import GGML_TYPES
from ...methods.rtn import searched
from ..gguf.blocks import pack, unpack
from ..gguf.header import Entry, Header, metadata_bytes, read_header
from ..pieces import Piece, assemble
from .files import Files

if TYPE_CHECKING:
    from ..gguf.blueprint import Blueprint

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_CHUNK = 2**22  # weights that are rounded at once
_ENTRY_BYTES, _FILE_BYTES = 88, 256  # beside a tensor's name and values, and beside a file's metadata and tensors


class GgufFiles(Files):
    """Reads a model's files. A tensor whose name ends in `.blocks` is bytes; any other is decoded."""

    def __init__(
        self,
        header: Header,
        pieces: Mapping[str, Sequence[Piece]] = {},
        layout: Mapping[str, Spec] = {},
        source: Source | None = None,
        shared: bool = False,
    ) -> None:
        """What the file takes from a template, or has no place for, is read as the `source` has it."""
        super().__init__(layout, shared)
        self._entries, self._pieces, self._source = header.tensors, pieces, source

    def whole(self, tensor: str) -> Tensor:
        """One of the file's own tensors."""
        entry = self._entries[tensor]
        return self._decoded(entry, self._rows(entry, 0, entry.height)).view(entry.shape)

    def chunks(self, tensor: str) -> Iterator[Tensor]:
        """The same, a few rows at a time."""
        entry = self._entries[tensor]
        for start in range(0, entry.height, step := max(1, _CHUNK // entry.row_bytes)):
            yield self._decoded(entry, self._rows(entry, start, min(step, entry.height - start)))

    def _fetch(self, name: str) -> Tensor:
        if self._source and name not in self._pieces:
            return self._source.read([name])[name]
        spec, parts = self._layout[name], []
        for piece in self._pieces[name]:
            rows = self._rows(entry := self._entries[piece.tensor], piece.start, piece.count(spec.shape[-1]))
            parts.append((piece, rows if name.endswith(".blocks") else self._decoded(entry, rows)))
        return assemble(torch.empty(spec.shape, dtype=spec.dtype), parts)

    def _rows(self, entry: Entry, start: int, count: int) -> Tensor:
        spec = Spec((count, entry.row_bytes), torch.uint8)
        return self._read_at(entry.path, entry.offset + start * entry.row_bytes, spec)

    @staticmethod
    def _decoded(entry: Entry, rows: Tensor) -> Tensor:
        return rows.view(FLOATS[entry.type]) if entry.type in FLOATS else unpack(rows, entry.type)


class Gguf(GgufFiles):
    """A `Container`. Floats that belong in a quantized tensor are rounded to nearest on their way in."""

    def __init__(self, folder: Path, layout: Mapping[str, Spec], blueprint: "Blueprint", shared: bool) -> None:
        super().__init__(Header({}, {}), blueprint.arrangement.pieces, layout, blueprint.source, shared)
        self._blueprint, self._metadata = blueprint, blueprint.metadata()
        self._stem, self.paths = folder / f"{blueprint.stem}.gguf", [folder / name for name in blueprint.files]

    @property
    def file_bytes(self) -> int:
        """At most, whatever padding its tensors need."""
        entries = sum(len(name) + _ENTRY_BYTES + entry.nbytes for name, entry in self._blueprint.tensors.items())
        return metadata_bytes(self._metadata) + entries + _FILE_BYTES * len(self.paths)

    def create(self) -> None:
        """Make the files, with holes where the tensors go."""
        writer = gguf.GGUFWriter(self._stem, self._blueprint.arrangement.architecture)
        writer.kv_data, writer.tensors = [dict(self._metadata)], []
        for tensors in self._blueprint.files.values():
            writer.tensors.append({})
            for name, entry in tensors.items():
                kind = gguf.GGMLQuantizationType[entry.type]
                writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), entry.nbytes, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        for path, tensors in zip(self.paths, self._blueprint.files.values(), strict=True):
            os.truncate(path, sum(map(_aligned, [path.stat().st_size, *(entry.nbytes for entry in tensors.values())])))
        self._entries = read_header(self.paths[0]).tensors
        for name, values in self._blueprint.arrangement.constants.items():
            self._write_at(self._entries[name].path, self._entries[name].offset, values())
        self.sync()

    def exists(self) -> bool:
        """Whether an earlier run has created these very files. If so, they are ready to be filled."""
        try:
            self._entries = self._entries or read_header(self.paths[0]).tensors
        except BitpressError:
            return False
        found = {name: Entry(entry.shape, entry.type) for name, entry in self._entries.items()}
        if found != self._blueprint.tensors:
            self._entries = {}
        return bool(self._entries)

    def _store(self, name: str, tensor: Tensor) -> None:
        for piece in self._pieces.get(name, ()):
            entry, rows = self._entries[piece.tensor], piece.cut_from(tensor)
            if entry.type in FLOATS:
                rows = rows.to(FLOATS[entry.type])
            elif rows.is_floating_point():
                chunks = rows.split(max(1, _CHUNK // rows.shape[1]))
                rows = torch.cat([pack(searched(chunk, GGML_TYPES[entry.type])) for chunk in chunks])
            self._write_at(entry.path, entry.offset + piece.start * entry.row_bytes, rows)


def _aligned(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT

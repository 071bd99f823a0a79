"""Files in which every tensor has its place from the start.

Every name, shape and type is known before the first is computed. So none has to wait in memory for the rest of its
file, and a run that stops can fill in the rest later.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedRandom, BufferedReader
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoint import Spec


class Files:
    """A subclass lays the files out, and says where each tensor of the `layout` goes."""

    def __init__(self, layout: Mapping[str, Spec], shared: bool) -> None:
        self._layout, self._shared = layout, shared
        self._written: set[str] = set()
        self._unsynced: set[Path] = set()

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if (spec := self._layout[name]) != (tensor.shape, tensor.dtype) or name in self._written:
                raise AssertionError(f"{name} was planned once as {spec}, not as {tensor.shape} {tensor.dtype}")
            self._store(name, tensor.cpu())
            self._written.add(name)

    def reopen(self) -> None:
        """Lets every tensor be written once more."""
        self._written.clear()

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._fetch(name) for name in names}

    def sync(self) -> None:
        while self._unsynced:
            with self._unsynced.pop().open("r+b") as file:
                os.fsync(file.fileno())

    def finish(self, written: int | None = None) -> None:
        """`written` counts the tensors of earlier runs and of other ranks too."""
        if (written or len(self._written)) != len(self._layout):
            raise AssertionError(f"{written or len(self._written)} of {len(self._layout)} tensors were written")

    def _store(self, name: str, tensor: Tensor) -> None:
        raise NotImplementedError

    def _fetch(self, name: str) -> Tensor:
        raise NotImplementedError

    def _write_at(self, path: Path, offset: int, tensor: Tensor) -> None:
        with self._opened_at(path, offset, tensor.nbytes, writing=True) as file:
            file.write(_bytes_of(tensor.contiguous()))
        self._unsynced.add(path)

    def _read_at(self, path: Path, offset: int, spec: Spec) -> Tensor:
        tensor = torch.empty(spec.shape, dtype=spec.dtype)
        with self._opened_at(path, offset, spec.nbytes) as file:
            file.readinto(_bytes_of(tensor))
        return tensor

    @contextmanager
    def _opened_at(
        self, path: Path, offset: int, size: int, writing: bool = False
    ) -> Iterator[BufferedRandom | BufferedReader]:
        with path.open("r+b") if writing or self._shared else path.open("rb") as file:
            file.seek(offset)
            if self._shared and size:  # without a lock, NFS caches whole pages, and so a neighbour's old bytes
                os.lockf(file.fileno(), os.F_LOCK, size)
            yield file


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data

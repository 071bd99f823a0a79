"""Keeps the activations of waiting batches off the device when they would crowd it: in host memory, then on disk.

A paused forward pass holds its embeddings and its hidden state in frames that are not ours. So the tensors stay where
they are, and their storage is emptied and filled again.
"""

import math
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import IO, Self

import torch
from torch import Tensor, UntypedStorage

from ..errors import reporting_disk_errors

Restore = Callable[[Tensor], object]
"""Fills a tensor of bytes."""


class ActivationOffload:
    """Gives each batch a place: the device, the host or the disk. Each counts for `copies` of its hidden state."""

    def __init__(self, on_device: float = math.inf, on_host: float = 0, copies: int = 1) -> None:
        self._on_device, self._on_host = on_device / copies, on_host / copies
        self._end = 0
        self._free: dict[int, list[int]] = {}

    def reserve(self, hidden_bytes: int) -> "Offloaded":
        if self._on_device >= hidden_bytes:
            self._on_device -= hidden_bytes
            return Offloaded(None)
        self._on_host -= hidden_bytes
        return Offloaded(self._to_host if self._on_host >= 0 else self._to_disk)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._end:
            self._file.close()

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()  # private and with no name, as activations reveal the prompts

    def _to_host(self, values: Tensor) -> Restore:
        kept = values.to("cpu", copy=True)
        return lambda into: into.copy_(kept)

    def _to_disk(self, values: Tensor) -> Restore:
        size, free = len(values), self._free.setdefault(len(values), [])
        start = free.pop() if free else self._end
        self._end = max(self._end, start + size)
        self._file.seek(start)
        with reporting_disk_errors(f"TMPDIR, where activations wait ({tempfile.gettempdir()}),"):
            self._file.write(values.to("cpu", copy=True).numpy().data)  # a storage that NumPy has seen cannot shrink

        def restore(into: Tensor) -> None:
            buffer = torch.empty(size, dtype=torch.uint8)
            self._file.seek(start)
            self._file.readinto(buffer.numpy().data)  # type: ignore[attr-defined]
            into.copy_(buffer)

        weakref.finalize(restore, free.append, start)
        return restore


class Offloaded:
    """The large tensors of one batch. If `save` is None, they stay on the device."""

    def __init__(self, save: Callable[[Tensor], Restore] | None) -> None:
        self._save = save
        self._saved: weakref.WeakKeyDictionary[UntypedStorage, tuple[int, Restore]] = weakref.WeakKeyDictionary()

    def add(self, tensor: Tensor) -> None:
        """Save the tensor as it is now. It is forgotten when the model lets go of it."""
        storage = tensor.untyped_storage()
        if self._save is not None and storage.resizable():
            self._saved[storage] = storage.nbytes(), self._save(_as_bytes(storage))

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Saves a copy where the batch's other tensors are, and returns a function that fetches it."""
        if self._save is None:
            kept = tensor.clone()
            return lambda: kept
        refill = self._save(tensor.contiguous().view(-1).view(torch.uint8))
        like, device = tensor.to("meta"), tensor.device

        def get() -> Tensor:
            values = torch.empty(like.shape, dtype=like.dtype, device=device)
            refill(values.view(-1).view(torch.uint8))
            return values

        return get

    def evict(self) -> None:
        for storage in list(self._saved):
            if storage.resizable():
                storage.resize_(0)

    def restore(self) -> None:
        for storage, (size, restore) in list(self._saved.items()):
            if not storage.nbytes():
                storage.resize_(size)
                restore(_as_bytes(storage))


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

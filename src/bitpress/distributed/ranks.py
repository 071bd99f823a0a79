"""The ranks that share a job. With one rank its collectives do nothing, so the loop is the same for any number."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..runtime.devices import CPU
from ..runtime.progress import Progress
from .watchdog import Watchdog

K = TypeVar("K")
T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Every rank has to make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    local_size: int = 1
    """The ranks on this machine."""
    control: Any = None
    """The process group for objects."""
    data: Any = None
    """The process group for tensors on the device."""
    watchdog: Watchdog | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def report_to(self, progress: Progress) -> None:
        """Lets the watchdog see where this rank stands, and stop it there."""
        if self.watchdog is not None:
            self.watchdog.progress, progress.check = progress, self.watchdog.check

    def owns(self, number: int) -> bool:
        return number % self.size == self.rank

    def rows(self, rows: Sequence[list[int]]) -> list[list[int]]:
        """This rank's rows, dealt out from the longest down, so that all get about as many tokens."""
        return sorted(rows, key=len, reverse=True)[self.rank :: self.size]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            with self._waiting():
                dist.all_gather_object(values, value, self.control)
        return values

    def gather_by_key(self, values: Mapping[K, T], device: torch.device) -> dict[K, list[T]]:
        """For each key, the values of the ranks that have it. Those that are tensors end up on `device`."""
        if self.size == 1:
            return {key: [value] for key, value in values.items()}
        found: dict[K, list[T]] = {}
        for theirs in self.all_gather({key: _moved(value, CPU) for key, value in values.items()}):
            for key, value in theirs.items():
                found.setdefault(key, []).append(_moved(value, device))
        return found

    def broadcast(self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        if self.size > 1:
            with self._waiting():
                dist.broadcast_object_list(box, 0, self.control)
        return box[0]

    def barrier(self) -> None:
        self.all_gather(None)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums in place."""
        if self.size > 1:
            whole = tensor.contiguous()
            with self._waiting():
                dist.all_reduce(whole, group=self.data)
            tensor.copy_(whole)
        return tensor

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Give so many of the `rows` to each rank in turn, and get so many from each."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with self._waiting():  # as bytes, since gloo knows few types
            into, source = result.view(torch.uint8), rows.contiguous().view(torch.uint8)
            dist.all_to_all_single(into, source, received, sent, self.data)
        return result

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        assert self.watchdog is not None
        with self.watchdog.waiting():
            yield


ONE_RANK = Ranks()


def _moved(value: Any, device: torch.device) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value

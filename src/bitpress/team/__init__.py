"""The ranks that share a job. A team of one does nothing, so the layer loop is the same for any number."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ..progress import Progress
from .watchdog import Watchdog

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Every rank has to make the same calls in the same order."""

    rank: int = 0
    size: int = 1
    neighbours: int = 1
    """The ranks on this machine."""
    control: Any = None
    """The process group for objects."""
    data: Any = None
    """That for tensors on the device."""
    watchdog: Watchdog | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def watch(self, progress: Progress) -> None:
        """Lets the watchdog see where this rank stands, and stop it there."""
        if self.watchdog is not None:
            self.watchdog.progress, progress.check = progress, self.watchdog.check

    def owns(self, number: int) -> bool:
        return number % self.size == self.rank

    def rows(self, rows: Sequence[list[int]]) -> list[list[int]]:
        """This rank's, dealt out from the longest down, so that all get about as many tokens."""
        return sorted(rows, key=len, reverse=True)[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every rank's value. Tensors in it must be on the CPU."""
        values = [value] * self.size
        if self.size > 1:
            with self._waiting():
                dist.all_gather_object(values, value, self.control)
        return values

    def leaders(self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        if self.size > 1:
            with self._waiting():
                dist.broadcast_object_list(box, 0, self.control)
        return box[0]

    def wait(self) -> None:
        self.gather(None)

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            whole = tensor.contiguous()
            with self._waiting():
                dist.all_reduce(whole, group=self.data)
            tensor.copy_(whole)
        return tensor

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Give so many of the `rows` to each rank in turn, and get so many from each."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        with self._waiting():  # as bytes, since gloo knows few types
            dist.all_to_all_single(
                result.view(torch.uint8), rows.contiguous().view(torch.uint8), received, sent, self.data
            )
        return result

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        assert self.watchdog is not None
        with self.watchdog.waiting():
            yield


ALONE = Team()

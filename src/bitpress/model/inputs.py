"""Linears that read the same tensor, such as query, key and value, and so share one observer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..methods.gptq import HessianFactor
from ..methods.observers import InputObserver, Statistics
from .linears import Linear, Slot

STARVED_BELOW = 1 / 8  # tokens for each input channel

K = TypeVar("K")


@dataclass(eq=False)
class SharedInput:
    linears: list[Linear]
    observer: InputObserver
    member: int = 0
    """Its place in the observer, which the experts of a stack share."""
    correct: Callable[[Tensor, slice, HessianFactor, Tensor | None], Tensor] | None = None
    """If set, it gives what to round in place of a weight, from that weight, its rows, `H` and the smoothing factor."""

    @property
    def slot(self) -> Slot:
        """The matmul whose input is observed for them all."""
        return self.linears[0].slot

    @property
    def tokens(self) -> int:
        return int(self.observer.tokens[self.member])

    @property
    def sampled(self) -> int:
        return int(self.observer.sampled[self.member])

    @property
    def starved(self) -> bool:
        return self.tokens < STARVED_BELOW * self.observer.width

    def split(self, key: Callable[[Linear], K]) -> dict[K, list[Linear]]:
        parts: dict[K, list[Linear]] = {}
        for linear in self.linears:
            parts.setdefault(key(linear), []).append(linear)
        return parts


def statistics_of(inputs: Sequence[SharedInput], *, keep: bool) -> Statistics:
    return Statistics.join([observer.statistics(members, keep=keep) for observer, members in _spans(inputs)])


def observed(inputs: Sequence[SharedInput], what: Callable[[InputObserver], Tensor]) -> Tensor:
    """A tensor that has an entry for each member of an observer, for these inputs."""
    parts = [what(observer)[members] for observer, members in _spans(inputs)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _spans(inputs: Sequence[SharedInput]) -> list[tuple[InputObserver, slice]]:
    """Neighbours in an observer are taken together, which copies nothing."""
    spans: list[tuple[InputObserver, slice]] = []
    for one in inputs:
        follows = spans and spans[-1][0] is one.observer and spans[-1][1].stop == one.member
        spans.append((one.observer, slice(spans.pop()[1].start if follows else one.member, one.member + 1)))
    return spans

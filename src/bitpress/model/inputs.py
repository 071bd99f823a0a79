"""Linears that read the same tensor, such as query, key and value, and so share one observer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from ..methods.gptq import HessianFactor
from ..methods.observers import InputObserver
from .linears import Linear, Slot

STARVED_BELOW = 1 / 8  # tokens for each input channel

K = TypeVar("K")


@dataclass(eq=False)
class SharedInput:
    linears: list[Linear]
    observer: InputObserver
    correct: Callable[[Tensor, slice, HessianFactor, Tensor | None], Tensor] | None = None
    """If set, it gives what to round in place of a weight, from that weight, its rows, `H` and the smoothing factor."""

    @property
    def slot(self) -> Slot:
        """The matmul whose input is observed for them all."""
        return self.linears[0].slot

    @property
    def starved(self) -> bool:
        return self.observer.tokens < STARVED_BELOW * self.observer.width

    def split(self, key: Callable[[Linear], K]) -> dict[K, list[Linear]]:
        parts: dict[K, list[Linear]] = {}
        for linear in self.linears:
            parts.setdefault(key(linear), []).append(linear)
        return parts

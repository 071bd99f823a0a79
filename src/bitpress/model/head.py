"""The logits of a paused batch, a few tokens at a time: all of them at once could outweigh a block."""

from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from ..errors import BitpressError
from .forward import Forward
from .lazy import LazyModel, Reader


class Unscorable(BitpressError):
    """The model makes its logits in a way that cannot be followed."""


class Head:
    def __init__(self, lazy: LazyModel, read: Reader, device: torch.device) -> None:
        self._lazy, self._read, self._device = lazy, read, device

    def __enter__(self) -> Self:
        self._lazy.load_head(self._read, self._device)
        return self

    def __exit__(self, *_: object) -> None:
        self._lazy.release_head()

    def logits(self, forward: Forward, step: int) -> Iterator[Tensor]:
        """`[step, vocabulary]` at a time, for every token that predicts another. This ends the forward pass."""
        states, finish = self.ended(forward)
        return (finish(self.product(chunk)).reshape(len(chunk), -1) for chunk in states.split(step))

    def product(self, states: Tensor) -> Tensor:
        head: Any = self._lazy.head
        return type(head).forward(head, states[None])

    def ended(self, forward: Forward) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The head's inputs for those tokens, and what the model does to its `product` to make logits."""
        head, call = self._lazy.head, forward.call
        name = type(self._lazy.model).__name__
        if head is None or call is None or len(call.args) != 1 or call.args[0].is_meta or call.args[0].dim() != 3:
            raise Unscorable(f"{name} does not hand its last hidden state to an output head, so it cannot be scored.")
        call.offloaded.restore()
        whole, states = call.args[0].shape[:2] == forward.padding.shape, call.args[0][0, :1].clone()
        if whole:
            states = torch.cat([row[: n - 1] for row, n in zip(call.args[0], forward.padding.lengths, strict=True)])
            states = states[forward.predicted]
        sample = self.product(states[:1].detach()).as_subclass(_Traced)
        sample.replay = lambda logits: logits
        finished = forward.finish(sample)
        if not (isinstance(finished, _Traced) and whole):
            raise Unscorable(f"What {name} does around its output head cannot be followed, so it cannot be scored.")
        return states, finished.replay


class _Traced(Tensor):
    """Remembers what the model does to its head's output, such as scaling or capping it, to do the same to others."""

    replay: Callable[[Tensor], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        steps = [arg.replay if isinstance(arg, cls) else (lambda _, arg=arg: arg) for arg in args]
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls):
            result.replay = lambda logits: func(*(step(logits) for step in steps), **kwargs or {})
        return result

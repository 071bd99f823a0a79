"""Keeps a batch's padding out of statistics and away from experts.

Rows are padded on the right, where no real token looks, so the real tokens come out as they would in a row alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ..methods.observers import Sequences
from ..runtime.devices import moved

_RUNNING: ContextVar["Padding | None"] = ContextVar("padding", default=None)


class Padding:
    """Where the real tokens lie, in a batch whose rows have these `lengths`."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.lengths, self.shape = lengths, (len(lengths), max(lengths))
        self.sequences = Sequences.of(lengths, device)
        """The rows, among the real tokens."""
        real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        self._slots, self._real = real.numel(), None if real.all() else moved(real.flatten().nonzero()[:, 0], device)

    def real_rows(self, x: Tensor) -> Tensor:
        """`[token, width]`, of the real tokens. A tensor that is not laid out by token keeps all its rows."""
        if self._real is not None:
            x = x.reshape(*(sides := tuple(side for side in x.shape[:-1] if side != 1)), x.shape[-1])
            if self.shape in (pairs := list(pairwise(sides))):
                x = x.flatten(place := pairs.index(self.shape), place + 1).index_select(place, self._real)
            elif self.shape == sides[1::-1]:
                x = x.transpose(0, 1).flatten(0, 1).index_select(0, self._real)
            elif self._slots in sides:
                x = x.index_select(sides.index(self._slots), self._real)
        return x.reshape(-1, x.shape[-1])

    def around(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Calls a function that treats each token alone, on the real ones. For the others it returns zeros."""
        if (real := self._real) is None:
            return forward(*args, **kwargs)

        def strip(x: Tensor) -> Tensor:
            if x.shape[:2] == self.shape:
                return x.flatten(0, 1).index_select(0, real)[None]
            return x.index_select(0, real) if x.shape[:1] == (self._slots,) else x

        def restore(x: Tensor) -> Tensor:
            if x.shape[:2] == (1, len(real)):
                return restore(x[0]).unflatten(0, self.shape)
            if x.shape[:1] == real.shape:
                return x.new_zeros(self._slots, *x.shape[1:]).index_copy_(0, real, x)
            return x

        args, kwargs = tree_map_only(Tensor, strip, (args, kwargs))
        with running(None):
            return tree_map_only(Tensor, restore, forward(*args, **kwargs))


@contextmanager
def running(padding: Padding | None) -> Iterator[None]:
    """Within this, the functions below go by this padding."""
    token = _RUNNING.set(padding)
    try:
        yield
    finally:
        _RUNNING.reset(token)


def real_rows(x: Tensor) -> Tensor:
    padding = _RUNNING.get()
    return padding.real_rows(x) if padding else x.reshape(-1, x.shape[-1])


def without_padding(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    padding = _RUNNING.get()
    return padding.around(forward, args, kwargs) if padding else forward(*args, **kwargs)

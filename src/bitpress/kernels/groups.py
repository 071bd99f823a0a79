"""Tokens that are sorted by expert, as the grouped kernels take them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.devices import moved


class Groups(NamedTuple):
    """So many tokens for each expert in turn, from the `first` on."""

    first: int
    sizes: Sequence[int]

    @property
    def members(self) -> slice:
        return slice(self.first, self.first + len(self.sizes))

    def runs(self, most_tokens: int) -> Iterator["Groups"]:
        """Neighbours that together have at most so many tokens, unless one alone has more. None is empty."""
        start, total = 0, 0
        for place, size in enumerate(self.sizes):
            if total and total + size > most_tokens:
                yield Groups(self.first + start, self.sizes[start:place])
                total = 0
            start, total = start if total else place, total + size
        if total:
            yield Groups(self.first + start, self.sizes[start:])

    def within(self, members: range, rows: Tensor) -> tuple["Groups", Tensor]:
        """The part that these experts have, counted from the first of them, and its `rows`."""
        start, stop = (max(edge - self.first, 0) for edge in (members.start, members.stop))
        own = Groups(self.first + start - members.start, self.sizes[start:stop])
        return own, rows[sum(self.sizes[:start]) : sum(self.sizes[:stop])]

    def by_token(self, values: Tensor) -> Tensor:
        """`values` has an entry for each of these experts, which is repeated for each of its tokens."""
        repeats = moved(torch.tensor(self.sizes), values.device)
        return values.repeat_interleave(repeats, 0, output_size=sum(self.sizes))

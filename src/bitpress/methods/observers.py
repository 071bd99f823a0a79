"""Observes a linear's input: its Hessian and its ranges, which are all that a method knows of the model.

With `X [token, in]` as the input and `H = XᵀX` as the Hessian, the output error of a weight change `E` is `tr(E H Eᵀ)`.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..kernels import kernels_for
from ..kernels.groups import Groups
from ..kernels.reference import strips
from ..runtime.devices import batch_tokens, moved

# Attention returns to a row's first token from every later one, so an error there spreads over the whole row.
# First tokens are weighted up until they make this share of the Hessian.
FIRST_TOKENS_SHARE = 0.03
# An early token's error reaches more later ones. Its weight is `(place + PLACE_OFFSET) ** PLACE_POWER`.
PLACE_POWER, PLACE_OFFSET = -0.35, 4
SINK_NORM = 4  # the norm that a sink row is cut down to, in times the median token's
SAMPLE_TOKENS = 256
LEAST_TOKENS = 1024  # in one addition to a Hessian; with fewer, going over its memory takes longer than the product


class Needs(NamedTuple):
    """What an observer has to collect."""

    hessian: bool = True
    ranges: bool = False


class Sequences(NamedTuple):
    """Where tokens stand, if they are whole sequences, one after another."""

    firsts: Tensor
    """Where each begins."""
    gains: Tensor
    """`[token, 1]`: the root of each token's weight in a Hessian. In each sequence the weights have a mean of one."""

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Sequences":
        weights = (torch.arange(max(lengths)) + PLACE_OFFSET) ** PLACE_POWER
        gains = torch.cat([weights[:length] / weights[:length].mean() for length in lengths]).sqrt()[:, None]
        return cls(moved(torch.tensor([0, *accumulate(lengths[:-1])]), device), moved(gains, device))

    def weighted(self, rows: Tensor) -> Tensor:
        rows = rows.bfloat16() if rows.dtype == torch.float16 else rows  # in which a sink could overflow
        return rows * self.gains.to(rows.dtype)


class Statistics(NamedTuple):
    """Sums over tokens, for a batch of inputs of one width."""

    hessian: Tensor
    """`[batch, in, in]`, with more weight on early tokens."""
    total: Tensor
    """The sum of the rows of `X`, `[batch, in]`."""
    tokens: Tensor
    """`[batch]`."""

    def divided(self, factor: Tensor | None, *, in_place: bool) -> "Statistics":
        """The statistics of `X / factor`, which is `[batch, in]`.

        The solver overwrites them, so unless `in_place` they are a copy.
        """
        hessian = self.hessian if in_place else self.hessian.clone()
        if factor is None:
            return self._replace(hessian=hessian)
        return Statistics(hessian.div_(factor[:, None]).div_(factor[..., None]), self.total / factor, self.tokens)

    @staticmethod
    def join(parts: Sequence["Statistics"]) -> "Statistics":
        return parts[0] if len(parts) == 1 else Statistics(*map(torch.cat, zip(*parts, strict=True)))


def observer_bytes(width: int, tokens: float, working: int) -> float:
    """What an observer holds for each member, if those get so many tokens on average, of `working` bytes a value."""
    return width * (working * min(tokens, LEAST_TOKENS) + 2 * SAMPLE_TOKENS + 4 * width * (tokens >= LEAST_TOKENS))


class InputObserver:
    """Observes `count` inputs of one width, its *members*: one for a dense linear, and one for each expert of a stack.

    Tokens wait until there are enough of them, so experts that get few cost just their tokens.
    """

    def __init__(self, width: int, device: torch.device, needs: Needs, count: int = 1) -> None:
        self.width, self.device, self.needs = width, device, needs
        self.tokens, self.sampled = np.zeros((2, count), np.int64)
        """For each member, the tokens in its Hessian, and those that its `sample` and `abs_sum` stand for."""
        self.amax, self.abs_sum = torch.zeros(2, count, width, device=device)
        """`[member, in]`: the largest magnitudes, and their sums."""
        self.sample = torch.zeros(count, SAMPLE_TOKENS, width, dtype=torch.bfloat16, device=device)
        """Rows of each `X`: the first, and others at random. Zeros stand in for those that have not come."""
        self._sums: tuple[Tensor, Tensor] | None = None
        self._waiting: list[list[Tensor]] = [[] for _ in range(count)]
        self._checksum = self.amax.new_zeros(())
        self._firsts: list[Tensor] = []
        self._finished, self._wanted = False, count

    def add_ranges(self, rows: Tensor, sink_rows: bool = False, groups: Groups | None = None) -> None:
        """`rows` is `[token, in]`. `sink_rows` says that each is a first token with nothing after it."""
        groups = groups or Groups(0, [len(rows)])
        typical = not (sink_rows and self.sampled.any())  # sink rows count toward the amax alone, if there is text
        if self.needs.ranges:
            abs_sum = self.abs_sum[groups.members] if typical else self.abs_sum[groups.members].clone()
            kernels_for(self.device).add_ranges(self.amax[groups.members], abs_sum, rows, groups.sizes)
        if typical:
            self._add_to_sample(rows, groups)

    def add_moments(
        self, rows: Tensor, whole: Sequences | None = None, sink_rows: bool = False, groups: Groups | None = None
    ) -> None:
        """Add `rows` to the Hessians."""
        groups = groups or Groups(0, [len(rows)])
        self.tokens[groups.members] += groups.sizes
        if not (self.needs.hessian and len(rows)):
            return
        if sink_rows:
            rows = self._held_down(rows, groups)
        elif whole:
            rows = whole.weighted(rows)
            self._firsts.append(rows[whole.firsts])
        self._add_or_wait(rows, groups)

    def merge(self, other: "InputObserver") -> None:
        """Add the Hessians of further tokens. Neither observer takes any more afterwards."""
        for own, theirs in zip(self.finish(), other.finish(), strict=True):
            own.add_(theirs)
        self.tokens += other.tokens
        other._sums = None

    def is_finite(self) -> Tensor:
        parts = [self.abs_sum, self._checksum, *([self._sums[0].diagonal(dim1=1, dim2=2)] if self._sums else [])]
        return torch.stack([part.sum() for part in parts]).isfinite().all()

    def statistics(self, members: slice = slice(None), *, keep: bool) -> Statistics:
        """Unless they are to be kept, the observer lets go of them, and is not asked for them again."""
        tokens = moved(torch.from_numpy(self.tokens[members]).float(), self.device)
        if self._sums or len(self.tokens) == 1:
            hessian, total = (part[members] for part in self.finish())
        else:
            hessian, total = sums = self._zeros(len(tokens))
            self._add_waiting(sums, members, skipped=members.start or 0)
            _mirror(hessian)
        self._wanted -= 0 if keep else len(tokens)
        if not self._wanted:
            self._sums, self._waiting = None, []
        return Statistics(hessian, total, tokens)

    def finish(self, all_reduce: Callable[[Tensor], object] = id) -> tuple[Tensor, Tensor]:
        """Weight first tokens up, and mirror the triangle that was summed. `all_reduce` adds other ranks' sums."""
        hessian, total = self._moments()
        if self._finished:
            return hessian, total
        self._flush(slice(None))
        if self._firsts:
            firsts = torch.cat(self._firsts).float()
            wanted = FIRST_TOKENS_SHARE * hessian[0].trace() / len(firsts)
            extra = (wanted / firsts.square().sum(1, keepdim=True)).nan_to_num(0, 0).sub(1).clamp_min(0)
            hessian[0].addmm_(firsts.T, firsts * extra)
        for part in (total, *(hessian[:, down, across] for down, across in strips(self.width))):
            all_reduce(part)
        _mirror(hessian)
        self._finished, self._firsts = True, []
        return hessian, total

    def _held_down(self, sinks: Tensor, groups: Groups) -> Tensor:
        """Sinks can be huge, and so many would drown out the text."""
        norms = self.sample[groups.members].norm(dim=2, dtype=torch.float32)
        usual = groups.by_token(norms.masked_fill(norms == 0, torch.nan).nanmedian(1).values)
        return sinks * (SINK_NORM * usual / sinks.norm(dim=1)).nan_to_num(1).clamp_max(1).to(sinks.dtype)[:, None]

    def _add_or_wait(self, rows: Tensor, groups: Groups) -> None:
        waiting = self._count_waiting(groups.members).sizes
        due = self.tokens.mean() >= LEAST_TOKENS <= (sum(waiting) + len(rows)) / len(waiting)
        if due and not any(waiting):
            self._add(self._moments(), groups, rows)
            return
        if not due:
            rows = rows.clone()  # the model may yet overwrite its own tensor
            self._checksum += rows.sum(dtype=torch.float32)
        for pieces, own in zip(self._waiting[groups.members], rows.split(list(groups.sizes)), strict=True):
            pieces += [own] if len(own) else []
        if due:
            self._flush(groups.members)

    def _add_to_sample(self, rows: Tensor, groups: Groups) -> None:
        """Reservoir sampling, with a hash of each token's number for its lot, so that batching does not matter."""
        sizes, room = np.array(groups.sizes), self.sample.shape[1]
        number = np.arange(len(rows)) + np.repeat(self.sampled[groups.members] - sizes.cumsum() + sizes, sizes)
        self.sampled[groups.members] += sizes
        slot = np.where(number < room, number, 1 + (_hashed(number) * number >> 31))
        taken = np.flatnonzero(slot < room)[::-1]
        slots = slot[taken] + room * (groups.first + sizes.cumsum().searchsorted(taken, "right"))
        slots, latest = np.unique(slots, return_index=True)
        into, source = moved(torch.from_numpy(np.stack([slots, taken[latest]])), self.device)
        self.sample.flatten(0, 1).index_copy_(0, into, rows.index_select(0, source).bfloat16())

    def _count_waiting(self, members: slice) -> Groups:
        return Groups(members.start or 0, [sum(x.shape[0] for x in pieces) for pieces in self._waiting[members]])

    def _flush(self, members: slice) -> None:
        self._add_waiting(self._moments(), members)
        for pieces in self._waiting[members]:
            pieces.clear()

    def _add_waiting(self, sums: tuple[Tensor, Tensor], members: slice, skipped: int = 0) -> None:
        """`sums` lack the first `skipped` members."""
        for groups in self._count_waiting(members).runs(batch_tokens(self.device) * (1 if sums[0].is_cpu else 8)):
            rows = torch.cat([piece for pieces in self._waiting[groups.members] for piece in pieces])
            self._add(sums, groups._replace(first=groups.first - skipped), rows)

    def _add(self, sums: tuple[Tensor, Tensor], groups: Groups, rows: Tensor) -> None:
        kernels_for(self.device).add_moments(sums[0][groups.members], sums[1][groups.members], rows, groups.sizes)

    def _moments(self) -> tuple[Tensor, Tensor]:
        self._sums = self._sums or self._zeros(len(self.tokens))
        return self._sums

    def _zeros(self, count: int) -> tuple[Tensor, Tensor]:
        return self.amax.new_zeros(count, self.width, self.width), self.amax.new_zeros(count, self.width)


def _hashed(numbers: NDArray[np.int64]) -> NDArray[np.int64]:
    """31 bits that look random. The products wrap around."""
    mixed = numbers * 0x2545F4914F6CDD1D
    return (mixed ^ mixed >> 29) * 0x2545F4914F6CDD1D >> 32 & 0x7FFFFFFF


def _mirror(hessians: Tensor) -> None:
    for down, _ in strips(hessians.shape[1]):
        square = hessians[:, down, down].triu_()
        square += square.triu(1).mT
        hessians[:, down.stop :, down] = hessians[:, down, down.stop :].mT

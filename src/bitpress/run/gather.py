"""Runs a loaded block on every batch, gathers what its linears read, and moves the batches on to the next block."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..model.linears import Linear, Slot
from ..model.share import Share
from ..model.stream import Forward, hidden_states
from ..model.watch import Integers, Watch
from ..stats import Accumulator, Needs, accumulator_bytes

STARVED_BELOW = 1 / 8  # tokens for each input channel

K = TypeVar("K")


class Twinned(NamedTuple):
    """For the best effort: the batches that run in the quantized model too. It gives their share of the Gram matrices
    at the block's `ends`."""

    sources: Container[Forward]
    ends: Container[Slot]


NO_TWINS = Twinned((), ())


@dataclass(eq=False)
class Group:
    """Linears that read the same tensor, such as query, key and value, and so share their statistics."""

    linears: list[Linear]
    inputs: Accumulator

    @property
    def slot(self) -> Slot:
        """The product whose input is gathered for them all."""
        return self.linears[0].slot

    @property
    def starved(self) -> bool:
        return self.inputs.tokens < STARVED_BELOW * self.inputs.width

    def split(self, key: Callable[[Linear], K]) -> dict[K, list[Linear]]:
        parts: dict[K, list[Linear]] = {}
        for linear in self.linears:
            parts.setdefault(key(linear), []).append(linear)
        return parts


class Gathering:
    """One block's turn. `report` is told the share that has run.

    A block whose statistics need more than `room` bytes is run several times, for a share of its experts each.
    """

    def __init__(
        self,
        share: Share,
        linears: Sequence[Linear],
        needs: Needs,
        room: int,
        integers: Integers,
        report: Callable[[float], None],
        twinned: Twinned,
    ) -> None:
        self._share, self._team, self._device = share, share.team, share.device
        self._model, self._halved = share.skeleton.model, share.skeleton.halved
        self._linears, self._needs, self._room = list(filter(share.holds, linears)), needs, room
        self._integers, self._report, self._twinned = integers, report, twinned
        self._slots: dict[Slot, list[Linear]] = {}
        # An expert's linears stay together, as smoothing one changes the others.
        for linear in sorted(self._linears, key=lambda linear: -1 if linear.number is None else linear.number):
            self._slots.setdefault(linear.slot, []).append(linear)
        self.outputs: dict[Forward, Callable[[], Tensor]] = {}
        """What the block returned for the batches that have twins."""

    def from_source(self, forwards: Sequence[Forward]) -> Iterator[list[Group]]:
        """Statistics of the unquantized model: one run gives them all, and the batches' next inputs too."""
        # Pooling makes every Gram matrix, however few its tokens.
        tokens = sum(forward.tokens for forward in forwards) if self._team.size == 1 else math.inf
        shares: list[list[Slot]] = [[]]
        room: float = self._room
        for _, together in groupby(self._slots, lambda slot: self._slots[slot][0].number):
            widths = {slot: self._slots[slot][0].shape[1] for slot in together}
            needed = sum(accumulator_bytes(width, tokens, self._device) for width in widths.values())
            if needed > room and shares[-1]:
                shares.append([])
                room = self._room
            shares[-1] += widths
            room -= needed
        shares += [[] for _ in range(max(self._team.gather(len(shares))) - len(shares))]
        for share in shares:
            yield self._gather(forwards, share, last=share is shares[-1], part=1 / len(shares))

    def pass_through(self, forwards: Sequence[Forward]) -> None:
        """Gather nothing, but move the batches on to exactly where gathering would have."""
        self._gather(forwards, [], last=True, part=1)

    def _gather(self, forwards: Sequence[Forward], slots: list[Slot], *, last: bool, part: float) -> list[Group]:
        """The groups of `slots`, in the order that the block uses them, and then those that it never does."""
        wanted = set(slots)
        groups: dict[Slot, Group] = {}
        readers = WeakIdKeyDictionary()  # for each input still alive: its group, and its version when it was read

        def join(slot: Slot, group: Group | None) -> None:
            groups[slot] = group or Group([], Accumulator(self._slots[slot][0].shape[1], self._device, self._needs))
            groups[slot].linears += self._slots[slot]

        def see(slot: Slot, x: Tensor) -> None:
            if slot not in wanted:
                return
            if slot not in groups:
                group, version = readers.get(x, (None, None))
                join(slot, group if version == x._version else None)
            if groups[slot].slot == slot:
                readers[x] = groups[slot], x._version
                inputs, rows = groups[slot].inputs, as_rows(x, self._halved)
                inputs.add_ranges(rows, openings)
                if not (slot in self._twinned.ends and forward in self._twinned.sources):
                    inputs.add_moments(rows, row_length(groups[slot].linears[0], rows, forward), openings)

        watch = Watch(self._model, self._linears, see, halved=self._halved, integers=self._integers)
        tokens = sum(forward.tokens for forward in forwards)
        forward: Forward | None = None
        for openings in (False, True):  # in turn, so that a rank knows of which kind another's tokens are
            with self._share.exchanging(watch):
                for forward in (one for one in forwards if (one.length == 1) == openings):
                    self._run(forward, watch, last=last)
                    self._report(part * forward.tokens / tokens)
                forward = None

        # A rank may not have seen what the others did, and they all have to pool the same groups in the same order.
        common = [slot for slot in groups if not self._share.owns(self._slots[slot][0])]
        order = dict(chain.from_iterable(self._team.gather([(slot, groups[slot].slot) for slot in common])))
        for slot in (slot for slot in [*order, *slots] if slot not in groups):
            join(slot, groups.get(order.get(slot, slot)))
        found = list(dict.fromkeys(groups[slot] for slot in [*order, *slots]))
        for group in (group for group in found if not self._share.owns(group.linears[0])):
            group.inputs.pool(self._team)
        return found

    def _run(self, forward: Forward, watch: Watch, *, last: bool) -> None:
        assert forward.call is not None
        with watch:
            output = forward.call.run(self._share.block, last=last)
        if last:
            if forward in self._twinned.sources:
                self.outputs[forward] = forward.call.shelf.keep(hidden_states(output))
            forward.resume(output)


def row_length(reader: Linear, rows: Tensor, forward: Forward | None) -> int | None:
    """If `rows` are the whole sequences of `forward`, which is the batch that this rank is running."""
    return forward.length if forward and len(rows) == forward.tokens and not reader.is_expert else None


def as_rows(x: Tensor, halved: bool) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows.bfloat16() if halved else rows

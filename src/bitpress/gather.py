"""Runs a loaded block on every batch, gathers what its linears read, and moves the batches on to the next block."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from .devices import batch_tokens, total_memory
from .grids import Quantized
from .model.linears import Linear, Slot
from .model.stream import Forward
from .model.watch import Watch
from .stats import Accumulator

STATISTICS_SHARE = 1 / 4  # of the device's memory; a block whose experts need more is run several times


@dataclass(eq=False)
class Group:
    """Linears that read the same tensor, such as query, key and value, and so share their statistics."""

    linears: list[Linear]
    inputs: Accumulator


class _Seen(BaseException):
    """Ends a run of a block once the input that we wanted is known."""


class Gathering:
    """One block's turn. `report` is told what share of the running has just been done."""

    def __init__(
        self,
        model: nn.Module,
        block: nn.Module,
        linears: Sequence[Linear],
        device: torch.device,
        autocast: bool,
        report: Callable[[float], None],
    ) -> None:
        self._model, self._block, self._linears, self._device = model, block, linears, device
        self._autocast, self._report = autocast, report
        self._slots: dict[Slot, list[Linear]] = {}
        for linear in linears:
            self._slots.setdefault(linear.slot, []).append(linear)
        self._rounded: dict[str, Tensor] | None = None

    def from_source(self, forwards: Sequence[Forward], slots: Iterable[Slot] | None = None) -> Iterator[list[Group]]:
        """Statistics of the unquantized model: one run gives them all, and the batches' next inputs too."""
        shares = self._shares(self._slots if slots is None else slots, sum(forward.tokens for forward in forwards))
        for share in shares:
            yield self._gather(forwards, share, last=share is shares[-1], part=1 / len(shares))

    def from_both(self, sources: Sequence[Forward], twins: Sequence[Forward]) -> Iterator[list[Group]]:
        """Statistics of the quantized model, whose batches are `twins`, and how far its inputs are from the source's.

        Each group must be solved and passed to `adopt` before the next is drawn, as the next one's input depends on
        it. The two models may route a token to different experts, so those get the source's statistics alone.
        """
        self._rounded = {}
        dense = [slot for slot, (linear, *_) in self._slots.items() if not linear.is_expert]
        stages = self._gather(sources[:1], dense, last=False, part=0) if sources else []
        solved = set()
        for stage in (stage for stage in stages if stage.inputs.tokens):
            group, slot = Group(stage.linears, Accumulator(stage.inputs.width, self._device)), stage.linears[0].slot
            for source, twin in zip(sources, twins, strict=True):
                wanted, got = self._input_of(slot, source, None), self._input_of(slot, twin, self._rounded)
                if got is not None:
                    group.inputs.add(got)
                    if wanted is not None and wanted.shape == got.shape:
                        group.inputs.add_drift(got, wanted)
            solved |= {linear.slot for linear in group.linears}
            yield [group]
        yield from self.from_source(sources, [slot for slot in self._slots if slot not in solved])
        watch = Watch(self._model, self._linears, lambda slot, x: None, self._rounded)
        for twin in twins:
            twin.resume(self._run(twin, watch, last=True))

    def adopt(self, linear: Linear, weight: Quantized) -> None:
        """Give the quantized model, if there is one, a solved weight."""
        if self._rounded is not None:
            if linear.parameter not in self._rounded:
                self._rounded[linear.parameter] = linear.stored(self._model).clone()
            linear.cut(self._rounded[linear.parameter]).copy_(weight.dequantize())

    def _gather(self, forwards: Sequence[Forward], slots: list[Slot], *, last: bool, part: float) -> list[Group]:
        groups: dict[Slot, Group] = {}
        readers = WeakIdKeyDictionary()  # for each tensor still alive: its group, and its version when it was read

        def new_group(slot: Slot) -> Group:
            return Group([], Accumulator(self._slots[slot][0].shape[1], self._device))

        def see(slot: Slot, x: Tensor) -> None:
            if slot not in groups:
                group, version = readers.get(x, (None, None))
                groups[slot] = group if version == x._version else new_group(slot)
                groups[slot].linears += self._slots[slot]
            group = groups[slot]
            if group.linears[0].slot == slot:
                readers[x] = group, x._version
                with torch.autocast(self._device.type, enabled=False):
                    group.inputs.add(self._as_rows(x))

        watch = Watch(self._model, (self._slots[slot][0] for slot in slots), see)
        tokens = sum(forward.tokens for forward in forwards)
        for forward in forwards:
            output = self._run(forward, watch, last=last)
            if last:
                forward.resume(output)
            self._report(part * forward.tokens / tokens)
        for slot in (slot for slot in slots if slot not in groups):
            groups[slot] = new_group(slot)
            groups[slot].linears += self._slots[slot]
        return list(dict.fromkeys(groups.values()))

    def _input_of(self, wanted: Slot, forward: Forward, rounded: dict[str, Tensor] | None) -> Tensor | None:
        found = []

        def see(slot: Slot, x: Tensor) -> None:
            if slot == wanted:
                found.append(self._as_rows(x))
                raise _Seen

        with suppress(_Seen):
            self._run(forward, Watch(self._model, self._linears, see, rounded), last=False)
        return found[0] if found else None

    def _run(self, forward: Forward, watch: Watch, *, last: bool) -> Any:
        assert forward.call is not None
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._autocast, cache_enabled=False), watch:
            return forward.call.run(self._block, last=last)

    def _as_rows(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        return rows.bfloat16() if self._autocast else rows

    def _shares(self, slots: Iterable[Slot], tokens: int) -> list[list[Slot]]:
        shares: list[list[Slot]] = [[]]
        room = budget = total_memory(self._device) * STATISTICS_SHARE
        chunk = batch_tokens(self._device)
        for slot in slots:
            width = self._slots[slot][0].shape[1]
            needed = 2 * width * min(tokens, chunk) + (4 * width**2 if tokens >= chunk else 0)
            if needed > room and shares[-1]:
                shares.append([])
                room = budget
            shares[-1].append(slot)
            room -= needed
        return shares

"""Runs a loaded block on every batch, and collects the Hessians and ranges of its linears' inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.pooling import pool
from ..distributed.shard import BlockShard
from ..errors import BitpressError
from ..kernels.groups import Groups
from ..methods.observers import InputObserver, Sequences
from ..model.forward import Forward
from ..model.inputs import SharedInput
from ..model.interception import MatmulInterceptor
from ..model.lazy import LazyModel
from ..model.linears import Linear, Slot
from ..model.padding import real_rows
from ..planning.schedule import Part
from .job import Job


def parts_of(job: Job, shard: BlockShard, batches: Sequence[Forward]) -> Iterator[tuple[Part, bool, float]]:
    """Each run of the block: what to observe in it, whether it is the last, and its share of the work."""
    parts = job.schedule.parts(shard, sum(batch.tokens for batch in batches), job.budget.statistics)
    count = max(job.ranks.all_gather(len(parts)))  # every rank takes part in every run
    return ((parts[place] if place < len(parts) else {}, place == count - 1, 1 / count) for place in range(count))


def collect_hessians(
    job: Job,
    shard: BlockShard,
    batches: Sequence[Forward],
    part: Part,
    report: Callable[[float], None],
    *,
    advancing: bool,
    counts: Callable[[Slot, Forward | None], bool] = lambda slot, batch: True,
    on_output: Callable[[Forward, Any], None] = lambda batch, output: None,
) -> list[SharedInput]:
    """The inputs of `part`, in the order that the block uses them. Stacked experts' and unused ones come last.

    If `advancing`, each batch takes its output, shows it to `on_output`, and goes on to the next block.
    `counts` says whether a batch goes into an input's Hessian.
    """
    lazy, needs, inputs = job.lazy, job.schedule.needs, dict[Slot, SharedInput]()
    readers = WeakIdKeyDictionary()  # for each input tensor still alive: its `SharedInput`, and its version then

    stacks = {x: (own, InputObserver(width, job.device, needs, len(own))) for x, (own, width) in _stacks(part).items()}

    def join(slot: Slot, shared: SharedInput | None) -> None:
        if slot[1] is not None:
            experts, observer = stacks[slot[0]]
            shared = SharedInput([], observer, experts.index(slot[1]))
        inputs[slot] = shared or SharedInput([], InputObserver(part[slot][0].shape[1], job.device, needs))
        inputs[slot].linears += part[slot]

    def observe(parameter: str, x: Tensor, groups: Groups | None) -> None:
        if groups and parameter in stacks:
            experts, observer = stacks[parameter]
            groups, rows = groups.within(experts, x)
            if len(rows):
                observer.add_ranges(rows := as_rows(rows, lazy.in_bf16), sink_rows, groups)
                observer.add_moments(rows, None, sink_rows, groups)
        if (slot := (parameter, None)) not in part:
            return
        if slot not in inputs:
            shared, version = readers.get(x, (None, None))
            join(slot, shared if version == x._version else None)
        if inputs[slot].slot == slot:
            readers[x] = inputs[slot], x._version
            observer, rows = inputs[slot].observer, as_rows(x, lazy.in_bf16)
            observer.add_ranges(rows, sink_rows)
            if counts(slot, batch):
                observer.add_moments(rows, sequences_in(part[slot][0], rows, batch), sink_rows)

    held, tokens = filter(shard.holds, job.schedule.linears(shard.index)), sum(one.tokens for one in batches)
    interceptor = MatmulInterceptor(lazy.model, held, observe, in_bf16=lazy.in_bf16, integers=job.schedule.integers)
    batch: Forward | None = None  # None while this rank's experts serve only other ranks' tokens
    for sink_rows in (False, True):  # in turn, so that a rank knows of which kind another's tokens are
        with shard.exchanging(interceptor):
            for batch in (one for one in batches if (one.length == 1) == sink_rows):
                output = batch.run_block(shard.block, interceptor, last=advancing)
                if advancing:
                    on_output(batch, output)
                    batch.resume(output)
                del output
                report(batch.tokens / tokens)
            batch = None

    # A rank may not have seen all that the others did, and all have to pool the same inputs in the same order.
    common = [(slot, shared.slot) for slot, shared in inputs.items() if not shard.owns(part[slot][0])]
    order = dict(chain.from_iterable(job.ranks.all_gather(common)))
    for slot in (slot for slot in [*order, *part] if slot not in inputs):
        join(slot, inputs.get(order.get(slot, slot)))
    found = list(dict.fromkeys(inputs[slot] for slot in [*order, *part]))
    observers = {shared.observer: shared.linears[0] for shared in found}
    for observer in (observer for observer, reader in observers.items() if not shard.owns(reader)):
        pool(observer, job.ranks)
    job.heap.trim()
    require_finite(lazy, {reader: observer.is_finite() for observer, reader in observers.items()})
    return found


def _stacks(part: Part) -> dict[str, tuple[range, int]]:
    """For each stack of experts, those that are to be observed, and the width of their input."""
    found: dict[str, tuple[range, int]] = {}
    for (parameter, expert), linears in part.items():
        if expert is not None:
            first = found[parameter][0].start if parameter in found else expert
            found[parameter] = range(first, expert + 1), linears[0].shape[1]
    return found


def run_through(job: Job, shard: BlockShard, batches: Sequence[Forward], seconds: float) -> None:
    """Advance the batches with the arithmetic of `collect_hessians`, so that a resumed run gives the same bytes."""
    collect_hessians(job, shard, batches, {}, job.reporter(seconds), advancing=True)


def require_finite(lazy: LazyModel, finite: Mapping[Linear, Tensor]) -> None:
    """All are asked at once, as each question makes the host wait for a GPU."""
    answers = torch.stack(list(finite.values())).tolist() if finite else []
    if reader := next((linear for linear, sound in zip(finite, answers, strict=True) if not sound), None):
        remedy = (
            "Use --dtype bfloat16." if lazy.dtype == torch.float16 else "Check that the source runs in transformers."
        )
        name = reader.name if reader.expert is None else reader.parameter
        raise BitpressError(f"The input of {name} is not finite in {lazy.dtype}. {remedy}")


def sequences_in(reader: Linear, rows: Tensor, batch: Forward | None) -> Sequences | None:
    """The batch's sequences, if `rows` are those, whole and in order. An expert gets only some tokens."""
    return batch.padding.sequences if batch and len(rows) == batch.tokens and not reader.is_expert else None


def as_rows(x: Tensor, in_bf16: bool) -> Tensor:
    return real_rows(x).bfloat16() if in_bf16 else real_rows(x)

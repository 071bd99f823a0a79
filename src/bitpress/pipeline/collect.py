"""Runs a loaded block on every batch, and collects the Hessians and ranges of its linears' inputs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.pooling import pool
from ..distributed.shard import BlockShard
from ..errors import BitpressError
from ..methods.observers import InputObserver
from ..model.forward import Forward
from ..model.inputs import SharedInput
from ..model.interception import MatmulInterceptor
from ..model.lazy import LazyModel
from ..model.linears import Linear, Slot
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
    """The inputs of `part`, in the order that the block uses them, and then those that it never uses.

    If `advancing`, each batch takes its output, shows it to `on_output`, and goes on to the next block.
    `counts` says whether a batch goes into an input's Hessian.
    """
    lazy, needs, inputs = job.lazy, job.schedule.needs, dict[Slot, SharedInput]()
    readers = WeakIdKeyDictionary()  # for each input tensor still alive: its `SharedInput`, and its version then

    def join(slot: Slot, shared: SharedInput | None) -> None:
        inputs[slot] = shared or SharedInput([], InputObserver(part[slot][0].shape[1], job.device, needs))
        inputs[slot].linears += part[slot]

    def observe(slot: Slot, x: Tensor) -> None:
        if slot not in part:
            return
        if slot not in inputs:
            shared, version = readers.get(x, (None, None))
            join(slot, shared if version == x._version else None)
        if inputs[slot].slot == slot:
            readers[x] = inputs[slot], x._version
            observer, rows = inputs[slot].observer, as_rows(x, lazy.in_bf16)
            observer.add_ranges(rows, sink_rows)
            if counts(slot, batch):
                observer.add_moments(rows, row_length(part[slot][0], rows, batch), sink_rows)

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
    for shared in (shared for shared in found if not shard.owns(shared.linears[0])):
        pool(shared.observer, job.ranks)
    job.heap.trim()
    for shared in found:
        require_finite(lazy, shared.linears[0], shared.observer.is_finite())
    return found


def run_through(job: Job, shard: BlockShard, batches: Sequence[Forward], seconds: float) -> None:
    """Advance the batches with the arithmetic of `collect_hessians`, so that a resumed run gives the same bytes."""
    collect_hessians(job, shard, batches, {}, job.reporter(seconds), advancing=True)


def require_finite(lazy: LazyModel, reader: Linear, finite: bool) -> None:
    if not finite:
        remedy = (
            "Use --dtype bfloat16." if lazy.dtype == torch.float16 else "Check that the source runs in transformers."
        )
        raise BitpressError(f"The input of {reader.name} is not finite in {lazy.dtype}. {remedy}")


def row_length(reader: Linear, rows: Tensor, batch: Forward | None) -> int | None:
    """The length of the batch's sequences, if `rows` are those, whole and in order. An expert gets only some tokens."""
    return batch.length if batch and len(rows) == batch.tokens and not reader.is_expert else None


def as_rows(x: Tensor, in_bf16: bool) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows.bfloat16() if in_bf16 else rows

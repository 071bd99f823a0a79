"""The quantized stream: the calibration rows, on their way through the blocks as those were saved."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ...distributed.shard import BlockShard
from ...evaluation.decoded import Decoded
from ...model.forward import Forward, advance, hidden_states, waiting_at
from ...model.inputs import SharedInput
from ...model.linears import Linear, Slot
from ...planning.costs.timing import Seconds
from ...transforms.tracer import Trace
from ..collect import collect_hessians, parts_of
from ..job import Job
from ..records import record_inputs
from ..solve import Solver
from ..writer import OutputWriter
from .errors import Measured, QuantizedBlock
from .linears import find_corrected


class QuantizedStream:
    def __init__(self, job: Job, writer: OutputWriter) -> None:
        self._job, self._schedule, self._writer = job, job.schedule, writer
        self._saved = Decoded(job.lazy, list(writer.plan.schemes), writer.saved, job.device)
        self._pairs: dict[Forward, Forward] = {}
        """From a batch of the source to the same rows in this stream."""

    def start(self, sources: list[Forward], own: list[Forward]) -> None:
        """`own` are the same batches as the `sources`, but for the sink rows."""
        self._pairs = dict(zip((source for source in sources if source.length > 1), own, strict=True))

    def advance(self, shard: BlockShard) -> None:
        self._job.progress.step("gathering")
        with self._saved.block(shard.index, integers=self._schedule.integers) as interceptor:
            waiting = waiting_at(shard.index, self._pairs.values())
            advance(waiting, shard.block, interceptor, lambda _: self._job.advance(0))

    def quantize_block(
        self,
        shard: BlockShard,
        batches: list[Forward],
        trace: Trace,
        solver: Solver,
        couplings: Mapping[Linear, Tensor],
        seconds: Seconds,
    ) -> None:
        """As the loop does, but with the residual linear solved last."""
        job, schedule, writer, smoothing = self._job, self._schedule, self._writer, solver.smoothing
        first, residual, gains = find_corrected(writer.plan, shard.index, trace.probe)
        pairs = {source: own for source, own in self._pairs.items() if waiting_at(shard.index, [own])}
        block, corrected = QuantizedBlock(schedule, shard, pairs), {x.slot for x in (first, residual) if x}
        running = seconds.run + seconds.gather
        of_source = running / 3  # the quantized stream runs twice
        outputs: dict[Forward, Callable[[], Tensor]] = {}

        def counts(slot: Slot, batch: Forward | None) -> bool:
            """A corrected linear takes these rows from the quantized stream instead."""
            return not (slot in corrected and batch in pairs)

        def keep(batch: Forward, output: Any) -> None:
            if batch in pairs and batch.call:
                outputs[batch] = batch.call.offloaded.keep(hidden_states(output))

        def solve(inputs: list[SharedInput]) -> None:
            job.progress.step("solving")
            record_inputs(job, writer, smoothing, inputs)
            for linear, weight in solver.solve(inputs, couplings, last=True):
                block.adopt(linear, smoothing.undo(linear, weight.dequantize()))
                block.round_input(linear, weight.input_scale, smoothing.factor(linear))
                writer.put_all([(linear, weight)], shard.writes)
            job.progress.step("gathering")

        measured = {first.slot: block.input_error(first)} if first else {}
        held_back: list[SharedInput] = []
        for part, last, share in parts_of(job, shard, batches):
            report = job.reporter(share * of_source)
            inputs = collect_hessians(job, shard, batches, part, report, advancing=last, counts=counts, on_output=keep)
            smoothing.choose(inputs)
            for shared in (shared for shared in inputs if shared.slot in measured):
                _correct(shared, measured.pop(shared.slot))
            held_back += [shared for shared in inputs if residual in shared.linears]
            solve([shared for shared in inputs if shared not in held_back])
        if residual and gains is not None:
            block.round_input(residual, None, smoothing.factor(residual))
            _correct(held_back[0], block.output_error(residual, gains, outputs, job.reporter(running - of_source)))
            solve(held_back)


def _correct(shared: SharedInput, measured: Measured) -> None:
    observer, shared.correct = measured
    shared.observer.merge(observer)

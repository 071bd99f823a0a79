"""The one loop over a model. `quantize`, `eval` and `check` all take it, and differ in their schedules."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate

import torch

from ..checkpoint.journal import DISTILLED, ENDS
from ..checkpoint.source import read_ahead
from ..distributed.shard import BlockShard
from ..evaluation.comparison import Comparison, Scores
from ..evaluation.decoded import Decoded
from ..model.batch import show_images
from ..model.cache import CacheObserver, caching_with
from ..model.forward import Forward, advance, waiting_at
from ..model.head import Unscorable
from ..model.lazy import open_model
from ..model.offload import ActivationOffload
from ..planning.costs.timing import Seconds
from ..transforms.smoothing import Smoothing
from ..transforms.tracer import Trace, Tracer
from .collect import collect_hessians, parts_of, run_through
from .coupling import measure_couplings
from .datafree import round_to_nearest, write_outside_blocks
from .distillation import distil
from .embedding import embed, without_sinks
from .ends import write_ends
from .job import Job
from .records import finish_block, record_inputs
from .sequential import QuantizedStream
from .solve import Factors, Solver
from .towers import solving_towers
from .writer import OutputWriter


def write_tensors(job: Job, writers: Sequence[OutputWriter]) -> None:
    """Take the pass for those `writers` that are its own, and leave each verdict with its writer."""
    own, comparison = [writer for writer in writers if writer.plan in job.schedule.plans], None
    judged = [writer for writer in writers if writer.plan in job.schedule.judges] or own
    if job.schedule.judged_models and (held := job.calibration.held):
        saved = [_saved_model(job, writer) for writer in judged]
        comparison = Comparison(job.schedule, saved, held, judged[0].plan.options.max_kl)
    try:
        if scores := walk(job, own, comparison):
            for writer, verdict in zip(judged, scores.verdicts, strict=True):
                writer.verdict = verdict
    except Unscorable as error:  # every tensor is written by now, so it is no reason to lose the run
        job.progress.warn(f"There is no verdict. {error}")
    for writer in (writer for writer in own if DISTILLED in writer.pending):
        distil(job, writer)


def _saved_model(job: Job, writer: OutputWriter) -> Decoded:
    """One whose embeddings, head or towers are quantized cannot share the source's."""
    if not job.schedule.judges:
        return Decoded(job.lazy, list(writer.plan.schemes), writer.saved, job.device)
    writer.flush()
    job.ranks.barrier()  # the first has written those
    lazy = open_model(job.lazy.source, writer.plan.options, job.device, untied=writer.plan.unties)
    return Decoded.of(lazy, writer.saved, job.device)


@torch.no_grad()
def walk(job: Job, writers: Sequence[OutputWriter], comparison: Comparison | None) -> Scores | None:
    """One pass: what lies outside the blocks, the embeddings, each block in turn, and the head."""
    schedule, timing, lazy, progress, budget = job.schedule, job.timing, job.lazy, job.progress, job.budget
    for writer in writers:
        write_outside_blocks(job, writer)
        if writer.dump and schedule.calibrates:
            writer.dump.add_rows(row.ids for row in job.calibration.rows)
    if writers and not schedule.calibrates:
        round_to_nearest(job, *writers)
    steps = schedule.steps({*schedule.layers, ENDS}.difference(*(writer.pending for writer in writers)))
    if not steps or (writers and not schedule.calibrates):
        with solving_towers(job, writers):  # on no images
            write_ends(job, writers)
        return None
    shards, tracer = [schedule.shard(step.block) for step in steps], Tracer(schedule)
    stream = QuantizedStream(job, *writers) if schedule.sequential else None
    done = list(accumulate(map(timing.total, steps), initial=0.0))

    with ExitStack() as stack:
        tensors = stack.enter_context(read_ahead([shard.read for shard in shards], job.device, budget.reads_ahead))
        offload = stack.enter_context(ActivationOffload(budget.on_device, budget.on_host, budget.copies))
        calibrating = stack.enter_context(ExitStack())  # closed early, to free the activations before the head loads

        judges_images = comparison is not None and show_images(comparison.held.rows)
        lazy.prepare_to_run(job.device, towers=job.calibrates_on_images or judges_images)
        if comparison:
            comparison.start(stack, offload, budget.batch_tokens)
        runs_rows = any(step.solves or step.feeds_next for step in steps)
        with solving_towers(job, writers):
            batches, probes = embed(job, stream, calibrating, offload) if runs_rows else ([], [])
        lazy.release_embeddings()

        progress.phase("Quantizing" if writers else "Comparing", total=done[-1] + timing.scoring())
        for step, shard in zip(steps, shards, strict=True):
            progress.layer(step.block, len(steps), done[step.block])
            progress.step("loading")
            shard.load(next(tensors))
            seconds = timing.layer(step)
            if step.solves or step.feeds_next:
                waiting = waiting_at(step.block, batches if step.with_sinks else without_sinks(batches))
                progress.step("smoothing" if step.solves else "running finished layers")
                trace = tracer.trace(shard, waiting_at(step.block, probes))
                if step.solves:
                    pending = [writer for writer in writers if step.block in writer.pending]
                    quantize_block(job, shard, waiting, trace, pending, stream, seconds)
                else:
                    run_through(job, shard, waiting, seconds.run)
                with shard.alone():
                    advance(waiting_at(step.block, probes), shard.block)
            if comparison:
                progress.step("judging")
                comparison.run_source(shard, job.reporter(seconds.verdict / schedule.judged_models))
            lazy.release_block(step.block)

            # What follows reads the block as it was saved, so every rank must have written its part.
            if comparison or stream:
                for writer in writers:
                    writer.flush()
                job.ranks.barrier()
            if stream and step.feeds_next:
                stream.advance(shard)
            if comparison:
                progress.step("judging")
                comparison.run_candidates(shard, job.reporter(seconds.verdict / schedule.judged_models))
            job.heap.trim()

        progress.reach(done[-1])
        write_ends(job, writers, batches)
        calibrating.close()
        return comparison.score(job.reporter(timing.scoring())) if comparison and schedule.scores_head else None


def quantize_block(
    job: Job,
    shard: BlockShard,
    batches: list[Forward],
    trace: Trace,
    writers: Sequence[OutputWriter],
    stream: QuantizedStream | None,
    seconds: Seconds,
) -> None:
    """Observe, transform, solve and write a loaded block for each output. The batches then wait at the next block."""
    step, plans = job.progress.step, job.schedule.plans
    per_weight = (seconds.smooth + seconds.solve) / (sum(x.count for p in plans for x in p.blocks[shard.index]) or 1)
    solvers = {one: Solver(job, shard, one.plan, Smoothing(shard, one.plan, trace), per_weight) for one in writers}
    caches = {x.module: CacheObserver() for one in writers for x in one.plan.attentions if x.block == shard.index}

    step("gathering")
    couplings = measure_couplings(job, shard, batches)
    with caching_with(job.lazy.model, caches):
        if stream:  # the best effort takes these steps in an order of its own
            stream.quantize_block(shard, batches, trace, solvers[writers[0]], couplings, seconds)
        for part, last, share in () if stream else parts_of(job, shard, batches):
            step("gathering")
            # One run of the block gives the Hessians and its outputs, so the last run also advances the batches.
            report = job.reporter(share * (seconds.run + seconds.gather))
            inputs = collect_hessians(job, shard, batches, part, report, advancing=last)
            factors: Factors | None = {} if job.schedule.shares_factors and not job.budget.level else None
            for writer, solver in solvers.items():
                step("smoothing")
                solver.smoothing.choose(inputs)
                step("solving")
                record_inputs(job, writer, solver.smoothing, inputs)
                weights = solver.solve(inputs, couplings, last=writer is writers[-1], factors=factors)
                writer.put_all(weights, shard.writes)
            if factors:
                factors.clear()
    step("writing")
    for writer, solver in solvers.items():
        finish_block(job, shard, writer, solver, caches)

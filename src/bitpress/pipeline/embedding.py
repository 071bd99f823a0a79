"""Puts this rank's calibration rows into batches, and takes them through the embeddings to the first block."""

from contextlib import ExitStack

from ..model.batch import Batch
from ..model.forward import Forward, paused
from ..model.offload import ActivationOffload
from .coupling import in_coupling_batches
from .job import Job
from .sequential import QuantizedStream

PROBE_TOKENS = 16


def embed(
    job: Job, stream: QuantizedStream | None, stack: ExitStack, offload: ActivationOffload
) -> tuple[list[Forward], list[Forward]]:
    """The calibration batches, and the one short batch that blocks are traced on if they need to be.

    Their forward passes end when `stack` closes.
    """
    rows, ranks, size = [row.ids for row in job.calibration.rows], job.ranks, job.budget.batch_tokens
    own, sinks = ranks.rows(rows), [[token] for token in job.calibration.sink_tokens(job.lazy)]
    in_batches = job.lazy.in_batches
    batches = in_coupling_batches(in_batches, own, size)
    batches += in_batches(sinks[ranks.rank :: min(ranks.size, len(rows))], size) if own else []
    traced = stream or any(plan.folds for plan in job.schedule.plans)
    probes = in_batches([(max(rows, key=len) * PROBE_TOKENS)[:PROBE_TOKENS]], size) if traced else []

    def start(some: list[Batch]) -> list[Forward]:
        return stack.enter_context(paused(job.lazy, some, job.device, offload, job.schedule.solves_head, job.advance))

    job.progress.phase("Embedding the calibration data", len(batches))
    forwards = start(batches)
    if stream:
        stream.start(forwards, start([batch for batch in batches if batch.ids.shape[1] > 1]))
    return forwards, start(probes)


def without_sinks(batches: list[Forward]) -> list[Forward]:
    """The batches of more than one token a row, or all of them if there are none."""
    return [batch for batch in batches if batch.length > 1] or batches

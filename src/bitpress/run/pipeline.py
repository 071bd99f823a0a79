"""The layer loop: load a block, quantize it, judge what was written, release it."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import accumulate

import torch
from torch import Tensor

from ..calibration import in_batches
from ..checkpoint.source import read_ahead
from ..heap import Heap
from ..model.head import Unscorable
from ..model.share import Share
from ..model.spill import Spill
from ..model.stream import Forward, move_on, paused
from ..verdict.comparison import Comparison
from ..verdict.decoded import Decoded
from .block import BlockQuantizer, Streams
from .coupling import gradient_rows
from .datafree import copy_unchanged, round_to_nearest
from .job import Job
from .target import Target
from .tuning import TUNING_TOKENS

PROBE_TOKENS = 16


def write_tensors(job: Job, targets: Sequence[Target]) -> None:
    passes: list[list[Target]] = [[]]
    for target in targets:
        if job.team.leads:
            copy_unchanged(job, target)
        if not target.plan.recipe.needs_data:
            round_to_nearest(job, target)
            continue
        if target.dump:
            target.dump.add_rows(row.ids for row in job.calibration.rows)
        if target.plan.runs_twice:  # with a quantized model of its own
            passes.append([target])
        else:
            passes[0].append(target)
    for together in filter(None, passes):
        Pipeline(job, together).run()


class Pipeline:
    """One pass over the model, which feeds any number of outputs.

    Layers that an earlier run finished are only run through, to get the next one's inputs.
    """

    def __init__(self, job: Job, targets: Sequence[Target]) -> None:
        self._job, self._targets, self._heap = job, targets, Heap(job.budget.slack)
        self._pending = {index for target in targets for index in target.pending if index >= 0}
        self._last = max(self._pending, default=-1)
        self._quantizer = BlockQuantizer(job, targets, self._heap)
        held, runs_twice = job.calibration.held, targets[0].plan.runs_twice
        saved = [
            Decoded(job.skeleton, list(t.plan.schemes), t.saved, job.device) for t in targets if held or runs_twice
        ]
        self._twin = saved[0] if runs_twice else None
        self._comparison = held and Comparison(job.skeleton, saved, job.budget.batch_tokens, held, job.device, job.team)

    @torch.no_grad()
    def run(self) -> None:
        job, skeleton, progress, comparison = self._job, self._job.skeleton, self._job.progress, self._comparison
        depth = len(skeleton.blocks) if comparison else self._last + 1
        if not depth:
            return
        seconds = [job.timing.layer(index) for index in range(depth)]
        before = [0, *accumulate(one.total(i in self._pending, i <= self._last) for i, one in enumerate(seconds))]
        with ExitStack() as stack:
            shares = [self._share(index) for index in range(depth)]
            blocks = stack.enter_context(read_ahead([one.read for one in shares], job.device, job.budget.reads_ahead))
            spill = stack.enter_context(Spill(job.budget.on_device, job.budget.on_host, job.budget.copies))
            calibrating = stack.enter_context(ExitStack())
            streams = self._start(calibrating, stack, spill)
            progress.phase("Quantizing", total=before[-1] + (job.timing.scoring() if comparison else 0))
            for index, share in enumerate(shares):
                progress.layer(index, depth, before[index])
                if index == len(skeleton.blocks) // 2 + 1:  # attention sinks have formed by now
                    streams = streams.without_openings()
                progress.step("loading")
                share.load(next(blocks))
                if index in self._pending:
                    self._quantizer.quantize(share, streams.at(index))
                elif index < self._last:
                    self._quantizer.pass_through(share, streams.at(index))
                if comparison:
                    progress.step("judging")
                    comparison.run_source(share)
                skeleton.release_block(index)
                self._run_saved(share, streams.at(index))
                self._heap.tidy()
            progress.reach(before[-1])
            calibrating.close()
            self._judge()

    def _share(self, index: int) -> Share:
        """Experts stay undivided where any output leaves them as they are, or needs them all in its quantized model."""
        plans = [target.plan for target in self._targets]
        everywhere = [linear for linear in plans[0].blocks[index] if all(linear in plan.schemes for plan in plans)]
        return Share(self._job.skeleton, index, [] if self._twin else everywhere, self._job.team, self._job.device)

    def _start(self, calibrating: ExitStack, judging: ExitStack, spill: Spill) -> Streams:
        """Take every batch to the first block. The stacks are what ends their forward passes."""
        job, skeleton, plans = self._job, self._job.skeleton, [target.plan for target in self._targets]
        size = job.budget.batch_tokens
        rows = [row.ids for row in job.calibration.rows] if self._pending else []
        openings = [[token] for token in job.calibration.opening_tokens if rows and not skeleton.scans_in_chunks]
        own = job.team.rows(rows)
        own_openings = openings[job.team.rank :: min(job.team.size, len(rows))] if own else []
        # Fine-tuning takes a step for each batch, so its batches are as small on a GPU as on a CPU.
        most = min(size, TUNING_TOKENS) if plans[0].tunes else size
        twinned, single = (_leading_apart(part, most) for part in _split(own, plans[0].twin_share))
        batches = twinned + single + in_batches(own_openings, size)
        short = [torch.tensor([(max(rows, key=len) * PROBE_TOKENS)[:PROBE_TOKENS]])] if rows else []
        every = [batches, twinned, short * any(plan.folds or plan.runs_twice for plan in plans)]

        job.progress.phase("Embedding the calibration data", sum(map(len, every)))
        skeleton.prepare_to_run(job.device)
        if self._comparison:
            self._comparison.start(judging, spill)

        def start(part: list[Tensor]) -> list[Forward]:
            moved = [batch.to(job.device) for batch in part]
            return calibrating.enter_context(
                paused(skeleton.model, skeleton.blocks, moved, spill, report=self._advance)
            )

        sources, twins, probes = map(start, every)
        skeleton.release_embeddings()
        return Streams(sources, dict(zip(sources, twins, strict=False)), probes)

    def _run_saved(self, share: Share, streams: Streams) -> None:
        """Take the rows that follow the quantized model through the block as it lies on disk."""
        if self._comparison or self._twin:
            for target in self._targets:
                target.flush()
            self._job.team.wait()
        if self._twin and share.index < self._last:
            self._job.progress.step("gathering")
            with self._twin.block(share.index, integers=self._quantizer.integers) as watch:
                move_on(list(streams.twins.values()), share.block, watch, lambda _: self._advance(0))
        if self._comparison:
            self._job.progress.step("judging")
            self._comparison.run_rivals(share)

    def _judge(self) -> None:
        if self._comparison:
            self._job.progress.step("judging")
            try:
                max_kl, seconds = self._targets[0].plan.options.max_kl, self._job.timing.scoring()
                _, verdicts = self._comparison.score(max_kl, lambda share: self._advance(share * seconds))
            except Unscorable as error:  # no reason to lose the run
                self._job.progress.warn(f"There is no verdict. {error}")
                return
            for target, verdict in zip(self._targets, verdicts, strict=True):
                target.verdict = verdict

    def _advance(self, work: float) -> None:
        self._job.progress.advance(work)
        self._heap.tidy()


def _leading_apart(rows: list[list[int]], size: int) -> list[Tensor]:
    """In batches, the first of which hold the rows that couplings are measured on."""
    count = gradient_rows(rows)
    return in_batches(rows[:count], size) + in_batches(rows[count:], size)


def _split(rows: list[list[int]], share: float) -> tuple[list[list[int]], list[list[int]]]:
    """An evenly spread share of the rows, and the rest. Rows of one token are as openings, which have no twins."""
    chosen = {place for place, row in enumerate(rows) if share and place % round(1 / share) == 0 and len(row) > 1}
    return [rows[place] for place in sorted(chosen)], [row for place, row in enumerate(rows) if place not in chosen]

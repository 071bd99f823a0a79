"""The last stage of the best effort at 2 bits: the saved model is distilled from the source, end to end.

Each step streams the model forward and back, one block at a time. What is learned waits on disk until the last step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from ..checkpoint.journal import DISTILLED
from ..checkpoint.source import read_ahead
from ..errors import BitpressError
from ..evaluation.decoded import Decoded
from ..grids import Quantized
from ..kernels import kernels_for
from ..methods.distillation import Learning, Prediction, tunable_parts
from ..model.batch import Batch, show_images
from ..model.forward import advance, paused, waiting_at
from ..model.gradients import BACKWARD_SHARE, Backward, NoGradients
from ..model.head import Head, Unscorable
from ..model.interception import MatmulInterceptor
from ..model.linears import Linear
from ..model.offload import ActivationOffload
from ..planning.schedule import HELD_OUT, distilling_steps
from ..runtime.devices import tokens_to_score
from .job import Job
from .writer import OutputWriter

FORWARD_WORK, STEP_WORK = 1, 4  # for each token
# The solver has fitted the held-out rows too, so their KL may rise a little while that of other text falls.
MOST_RISE = 1.2


class _Lesson(NamedTuple):
    """The rows of one step, and what the source predicts for them, in the pieces that the head takes."""

    batches: list[Batch]
    predictions: list[tuple[Callable[[], Tensor], Callable[[], Tensor]]]

    @property
    def tokens(self) -> int:
        return sum(sum(batch.lengths) for batch in self.batches)


@torch.no_grad()
def distil(job: Job, writer: OutputWriter) -> None:
    """What was learned goes into the journal before it replaces anything, so a kill cannot leave half of it."""
    writer.close()
    if not job.ranks.broadcast(writer.journal.tuned.exists()):
        job.ranks.barrier()  # every rank's blocks are on disk
        try:
            reason = _learn(job, writer)
        except (NoGradients, Unscorable) as error:
            if job.ranks.size > 1:  # a rank without rows would not know, and would wait for the others
                raise BitpressError(f"{error} So it cannot be distilled. Run again with --workers 1.") from error
            reason = str(error)  # the output is whole without it
        if reason:
            writer.record.warnings.append(warning := f"The output was not distilled. {reason}")
            job.progress.warn(warning)
    if job.ranks.is_main:
        for index in sorted({linear.block for linear in writer.plan.distilled}):
            writer.revise(_tuned(writer, index))
        writer.commit(DISTILLED)
    job.ranks.barrier()


def _tuned(writer: OutputWriter, index: int) -> Iterator[tuple[Linear, Quantized]]:
    if writer.journal.tuned.exists():
        tensors = load_file(writer.journal.tuned / f"{index}.safetensors")
        for linear in filter(writer.plan.distilled.__contains__, writer.plan.blocks[index]):
            weight = writer.saved.linear(linear.name)[1]
            parts: dict[str, Any] = {part: tensors[f"{linear.name}.{part}"] for part in tunable_parts(weight)}
            yield linear, replace(weight, **parts)


def _learn(job: Job, writer: OutputWriter) -> str | None:
    """Leaves the new scales and codebooks in the journal, or says why there are none."""
    rows = [row.ids for row in job.calibration.rows if len(row.ids) > 1]
    if len(rows) < 2:
        return "That takes two rows of calibration data or more."
    held, training = rows[::HELD_OUT], [row for place, row in enumerate(rows) if place % HELD_OUT]
    steps = distilling_steps(len(training), job.ranks.size)
    groups = [job.ranks.rows(held), *(job.ranks.rows(training[place::steps]) for place in range(steps))]
    test, *lessons = (_Lesson(job.lazy.in_batches(x, job.budget.batch_tokens // BACKWARD_SHARE), []) for x in groups)
    # The rows may come source by source, and the last steps should not all be of one.
    order = torch.randperm(steps, generator=torch.Generator().manual_seed(0)).tolist()
    tokens = sum(lesson.tokens for lesson in lessons)
    job.progress.phase("Distilling", FORWARD_WORK * (3 * test.tokens + tokens) + STEP_WORK * tokens)

    with ActivationOffload(0, 0) as disk:
        keep = disk.reserve(1).keep
        _ask_source(job, [test, *lessons], keep)
        student = _Student(job, writer, keep)
        before = student.loss(test)
        for step, place in enumerate(order):
            student.learn(lessons[place], step, steps)
        if not (after := student.loss(test)) <= MOST_RISE * before:
            return f"That raised the KL of held-out rows from {before:.3g} to {after:.3g}."
        if job.ranks.is_main:
            with writer.journal.tuning() as folder:
                student.save(folder)
    return None


def _ask_source(job: Job, lessons: Sequence[_Lesson], keep: Callable[[Tensor], Callable[[], Tensor]]) -> None:
    lazy, budget, schedule = job.lazy, job.budget, job.schedule
    batches = [batch for lesson in lessons for batch in lesson.batches]
    shards = [schedule.shard(index) for index in range(len(lazy.blocks))]
    lazy.prepare_to_run(job.device, towers=job.calibrates_on_images)
    with (
        ActivationOffload(budget.on_device, budget.on_host, budget.copies) as offload,
        paused(lazy, batches, job.device, offload, to_head=True) as forwards,
    ):
        lazy.release_embeddings()
        with read_ahead([shard.read for shard in shards], job.device, budget.reads_ahead) as tensors:
            for shard in shards:
                shard.load(next(tensors))
                linears = schedule.linears(shard.index)
                within = MatmulInterceptor(lazy.model, linears, in_bf16=lazy.in_bf16, integers=schedule.integers)
                waiting = waiting_at(shard.index, forwards)
                advance(waiting, shard.block, within, lambda x: job.advance(FORWARD_WORK * x.tokens / len(shards)))
                lazy.release_block(shard.index)
        with Head(lazy, lazy.source.read, job.device) as head:
            for lesson, forward in zip((one for one in lessons for _ in one.batches), forwards, strict=True):
                for logits in head.logits(forward, tokens_to_score(job.device, lazy.vocabulary)):
                    ids, chances = Prediction.of(logits)
                    lesson.predictions.append((keep(ids), keep(chances)))
                    job.advance(0)


class _Student:
    """The saved model, with its scales and codebooks shifted by what it has learned."""

    def __init__(self, job: Job, writer: OutputWriter, keep: Callable[[Tensor], Callable[[], Tensor]]) -> None:
        self._job, self._plan, self._keep = job, writer.plan, keep
        self._saved = Decoded(job.lazy, list(writer.plan.schemes), writer.saved, job.device, self._adjust)
        self._loaded: dict[Linear, Learning] = {}
        self._states: dict[Linear, Callable[[], Tensor]] = {}

    def loss(self, lesson: _Lesson) -> float:
        with self._run(lesson) as (_, loss):
            return sum(self._job.ranks.all_gather(loss)) / max(sum(self._job.ranks.all_gather(lesson.tokens)), 1)

    def learn(self, lesson: _Lesson, step: int, steps: int) -> None:
        job, depth = self._job, len(self._plan.blocks)
        with self._run(lesson) as (backward, _):
            for index in reversed(range(min(linear.block for linear in self._plan.distilled), depth)):
                with self._block(index) as (_, loaded):
                    for product in backward.backward(index, loaded):
                        for linear in (linear for linear in loaded if linear.parameter == product.parameter):
                            own = product.gradients[:, slice(*linear.rows)]
                            loaded[linear].add_gradient(
                                linear.weight(job.lazy), kernels_for(job.device).cross(own, product.rows)
                            )
                for linear, weight in loaded.items():
                    job.ranks.all_reduce(weight.gradient)
                    weight.step(step, steps)
                    self._states[linear] = self._keep(weight.state)
                job.advance((STEP_WORK - FORWARD_WORK) * lesson.tokens / depth, job.budget.per_batch)

    def save(self, folder: Path) -> None:
        for index in sorted({linear.block for linear in self._plan.distilled}):
            with self._block(index) as (_, loaded):
                parts = {x.name: weight.stored() for x, weight in loaded.items()}
            tensors = {f"{name}.{part}": x.contiguous() for name, own in parts.items() for part, x in own.items()}
            save_file(tensors, folder / f"{index}.safetensors")

    @contextmanager
    def _run(self, lesson: _Lesson) -> Iterator[tuple[Backward, float]]:
        """Goes forward. Yields the summed KL, and the batches as they are about to go back through the blocks."""
        job, lazy, losses = self._job, self._job.lazy, []
        backward, predictions = Backward(lazy, job.device), iter(lesson.predictions)

        def slope(logits: Tensor) -> Tensor:
            loss, gradient = Prediction(*(fetch() for fetch in next(predictions))).divergence(logits)
            losses.append(loss)
            return gradient

        lazy.prepare_to_run(job.device, towers=show_images(x.with_images or [] for x in lesson.batches))
        with backward.started(lesson.batches):
            lazy.release_embeddings()
            for index in range(len(lazy.blocks)):
                with self._block(index) as (interceptor, _):
                    backward.forward(index, interceptor)
                job.advance(FORWARD_WORK * lesson.tokens / len(lazy.blocks), job.budget.per_batch)
            for _ in backward.through_head(slope):
                job.advance(0)
            yield backward, float(sum(losses))

    @contextmanager
    def _block(self, index: int) -> Iterator[tuple[MatmulInterceptor, dict[Linear, Learning]]]:
        with self._saved.block(index, integers=self._job.schedule.integers) as interceptor:
            loaded, self._loaded = self._loaded, {}
            yield interceptor, loaded

    def _adjust(self, linear: Linear, weight: Quantized) -> Quantized:
        if linear not in self._plan.distilled:
            return weight
        fetch = self._states.get(linear)
        own = self._loaded[linear] = Learning(weight.to(self._job.device), fetch() if fetch else None)
        return own.weight

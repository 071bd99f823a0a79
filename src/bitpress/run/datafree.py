"""What needs no calibration goes from the source to the output tensor by tensor, with no block ever loaded."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

import torch

from ..checkpoint.journal import COPIES
from ..checkpoint.source import read_ahead
from ..costs.memory import READ_BYTES
from ..grids import Quantized
from ..heap import Heap
from ..methods.rtn import frame_of, rtn
from ..model.linears import Linear
from ..model.skeleton import Skeleton
from ..planning import Plan
from ..schemes import Scheme
from .job import Job
from .solve import error_rows, framing, relative_error, with_input_factor
from .target import Target

T = TypeVar("T")


def copy_unchanged(job: Job, target: Target) -> None:
    if COPIES not in target.pending:
        return
    skeleton, source, plan = job.skeleton, job.skeleton.source, target.plan
    names = [name for name in plan.copies if name not in plan.held_back]
    job.progress.phase("Copying what is not quantized", sum(source.specs[name].nbytes for name in names))
    for chunk, _ in _chunks(skeleton, [([name], [name]) for name in names]):
        target.copy(source.read(chunk, mapped=True))
        target.flush()  # the embeddings are the largest tensor, and should be gone before more is read
        job.progress.advance(sum(source.specs[name].nbytes for name in chunk))

    for name, scheme in plan.rounded.items():
        (weight,) = source.read([f"{name}.weight"]).values()
        parts = plan.format.encode(_nearest(plan, scheme, weight, frame_of(weight, scheme.grid)), scheme, plan.dtype)
        target.write({f"{name}.{part}": values for part, values in parts.items()})

    # Experts' biases that the source stacks are written one by one, as their weights are.
    for linears in plan.blocks:
        stacks = {one: skeleton.origins[one.stacked_bias][0].name for one in linears if one.stacked_bias}
        stacked = source.read(stacks.values())
        target.write({f"{one.name}.bias": one.cut_bias(stacked[stack]) for one, stack in stacks.items()})
    target.commit(COPIES)


@torch.no_grad()
def round_to_nearest(job: Job, target: Target) -> None:
    """Ranks take whole layers in turn, and need nothing from each other."""
    skeleton, plan, progress, heap = job.skeleton, target.plan, job.progress, Heap(job.budget.slack)
    matrices: dict[int, list[tuple[list[str], list[Linear]]]] = {
        index: [] for index in sorted(plan.layers & target.pending)[job.team.rank :: job.team.size]
    }
    for linears in plan.siblings.values():
        matrices.get(linears[0].block, []).append(([linear.origin for linear in linears], linears))
    layers = {index: list(_chunks(skeleton, own)) for index, own in matrices.items()}
    progress.phase("Quantizing", total=sum(linear.count for index in layers for linear in plan.blocks[index]))
    reads, done = (partial(skeleton.source.read, names, mapped=True) for own in layers.values() for names, _ in own), 0
    with read_ahead(reads, job.device) as read:
        for index, chunks in layers.items():
            progress.layer(index, len(skeleton.blocks), done)
            for _, linears in chunks:
                tensors = next(read)
                stacks = {linear.parameter for linear in linears if linear.stacked_in_source}
                tensors |= {stack: skeleton.converted(stack, tensors) for stack in stacks}
                weights = {linear: linear.cut_from(tensors).to(job.device) for linear in linears}
                del tensors
                _round(weights, target)
                progress.reach(done := done + sum(linear.count for linear in linears))
                weights.clear()
                heap.tidy()
            target.commit(index)


def _round(weights: dict[Linear, torch.Tensor], target: Target) -> None:
    frame = framing(target.plan, weights.__getitem__)
    for linear, weight in weights.items():
        solved = _nearest(target.plan, target.plan.schemes[linear], weight, frame(linear, weight))
        target.put(linear, solved)
        if not target.plan.options.no_eval:
            target.record.errors[linear.name] = relative_error(weight[error_rows(linear)], solved[error_rows(linear)])
        if target.dump:
            target.dump.add_ranges(linear, weight)


def _nearest(plan: Plan, scheme: Scheme, weight: torch.Tensor, frame: torch.Tensor | None) -> Quantized:
    solved = rtn(weight[None], scheme.grid, None if frame is None else frame[None])[0]
    return with_input_factor(solved, None) if plan.format.has_input_factor(scheme) else solved


def _chunks(skeleton: Skeleton, jobs: Sequence[tuple[list[str], list[T]]]) -> Iterator[tuple[list[str], list[T]]]:
    """Join jobs, each some source tensors and what is made of them, while they are small or need nothing more read."""
    origins: dict[str, None] = {}
    made: list[T] = []
    size = 0
    for needed, items in jobs:
        more = sum(skeleton.source.specs[name].nbytes for name in set(needed) - origins.keys())
        if origins and more and size + more > READ_BYTES:
            yield list(origins), made
            origins, made, size = {}, [], 0
        origins |= dict.fromkeys(needed)
        made += items
        size += more
    if origins:
        yield list(origins), made

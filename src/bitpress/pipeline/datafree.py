"""What needs no calibration goes from the source to the output tensor by tensor, with no block ever loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from ..checkpoint.journal import COPIES
from ..checkpoint.source import read_ahead
from ..config.schemes import Scheme
from ..grids import BlockGrid, Quantized
from ..methods.rtn import outer_scales_of, rtn, searched
from ..model.lazy import LazyModel
from ..model.linears import Linear
from ..planning.costs.memory import READ_BYTES
from ..planning.plan import Plan
from ..runtime.devices import moved
from .job import Job
from .solve import error_rows, input_factor, outer_scales_for, relative_error
from .writer import OutputWriter

T = TypeVar("T")


def write_outside_blocks(job: Job, writer: OutputWriter) -> None:
    """Embeddings, towers, the head and all else that no block changes. It is copied, or rounded if the engine needs."""
    if COPIES not in writer.pending or not job.ranks.is_main:
        return
    lazy, source, plan = job.lazy, job.lazy.source, writer.plan
    names = [name for name in plan.copies if name not in plan.held_back]
    job.progress.phase("Copying what is not quantized", sum(source.specs[name].nbytes for name in names))
    for chunk, _ in _chunks(lazy, [([name], [name]) for name in names]):
        writer.copy(source.read(chunk, mapped=True))
        writer.flush()  # the embeddings are the largest tensor, and should be gone before more is read
        job.progress.advance(sum(source.specs[name].nbytes for name in chunk))

    for name, scheme in plan.rounded.items():
        (weight,) = source.read([f"{name}.weight"]).values()
        solved = _nearest(plan, scheme, weight, outer_scales_of(weight[None], scheme.grid))
        parts = plan.format.encode(solved, scheme, plan.dtype)
        writer.write({f"{name}.{part}": values for part, values in parts.items()})

    # Experts' biases that the source stacks are written one by one, as their weights are.
    for linears in plan.blocks:
        stacks = {one: lazy.origins[one.stacked_bias][0].name for one in linears if one.stacked_bias}
        stacked = source.read(stacks.values())
        writer.write({f"{one.name}.bias": one.cut_bias(stacked[stack]) for one, stack in stacks.items()})
    writer.commit(COPIES)


def round_to_nearest(job: Job, writer: OutputWriter) -> None:
    """Ranks take whole layers in turn, and need nothing from each other."""
    lazy, plan, progress = job.lazy, writer.plan, job.progress
    own_layers = sorted(plan.layers & writer.pending)[job.ranks.rank :: job.ranks.size]
    matrices: dict[int, list[tuple[list[str], list[Linear]]]] = {index: [] for index in own_layers}
    for linears in plan.siblings.values():
        matrices.get(linears[0].block, []).append(([linear.origin for linear in linears], linears))
    layers = {index: list(_chunks(lazy, own)) for index, own in matrices.items()}
    progress.phase("Quantizing", total=sum(linear.count for index in layers for linear in plan.blocks[index]))
    reads, done = (partial(lazy.source.read, names, mapped=True) for own in layers.values() for names, _ in own), 0
    with read_ahead(reads, job.device) as read:
        for index, chunks in layers.items():
            progress.layer(index, len(lazy.blocks), done)
            for _, linears in chunks:
                tensors = next(read)
                stacks = {linear.parameter for linear in linears if linear.stacked_in_source}
                tensors |= {stack: lazy.converted(stack, tensors) for stack in stacks}
                weights = {linear: moved(linear.cut_from(tensors), job.device) for linear in linears}
                del tensors
                _round(weights, writer)
                progress.reach(done := done + sum(linear.count for linear in linears))
                weights.clear()
                job.heap.trim()
            writer.commit(index)


def _round(weights: dict[Linear, torch.Tensor], writer: OutputWriter) -> None:
    outer = outer_scales_for(writer.plan, weights.__getitem__)
    for linear, weight in weights.items():
        solved = _nearest(writer.plan, writer.plan.schemes[linear], weight, outer([linear], weight[None]))
        writer.put(linear, solved)
        if not writer.plan.options.no_eval:
            rows = error_rows(len(weight))
            writer.record.errors[linear.name] = relative_error(weight[rows], solved[rows])
        if writer.dump:
            writer.dump.add_ranges(linear, weight)


def _nearest(plan: Plan, scheme: Scheme, weight: torch.Tensor, outer: torch.Tensor | None) -> Quantized:
    if isinstance(scheme.grid, BlockGrid):  # as these formats' own tools search too
        return searched(weight, scheme.grid)
    solved = rtn(weight[None], scheme.grid, outer)[0]
    applies = plan.format.has_input_factor(scheme)
    return replace(solved, input_factor=input_factor(None, weight.shape[1], weight.device) if applies else None)


def _chunks(lazy: LazyModel, jobs: Sequence[tuple[list[str], list[T]]]) -> Iterator[tuple[list[str], list[T]]]:
    """Each job is some source tensors and what is made of them. Joins jobs into reads of about `READ_BYTES`."""
    origins: dict[str, None] = {}
    made: list[T] = []
    size = 0
    for needed, items in jobs:
        more = sum(lazy.source.specs[name].nbytes for name in set(needed) - origins.keys())
        if origins and more and size + more > READ_BYTES:
            yield list(origins), made
            origins, made, size = {}, [], 0
        origins |= dict.fromkeys(needed)
        made += items
        size += more
    if origins:
        yield list(origins), made

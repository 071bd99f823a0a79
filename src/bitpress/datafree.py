"""What needs no calibration goes from the source to the output tensor by tensor, with no block ever loaded."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import torch

from .heap import Heap
from .methods.rtn import rtn
from .model.linears import Linear
from .model.skeleton import Skeleton
from .progress import Progress
from .solve import framing
from .target import Target

READ_BYTES = 24 * 2**20  # of small tensors, read together

T = TypeVar("T")


def copy_unchanged(skeleton: Skeleton, target: Target, progress: Progress) -> None:
    source, plan = skeleton.source, target.plan
    names = [name for name in plan.copies if name not in plan.held_back]
    progress.phase("Copying what is not quantized", sum(source.specs[name].nbytes for name in names))
    for chunk, _ in _chunks(skeleton, [([name], [name]) for name in names]):
        target.copy(source.read(chunk, mapped=True))
        progress.advance(sum(source.specs[name].nbytes for name in chunk))

    # Experts' biases that the source stacks are written one by one, as their weights are.
    for linears in plan.blocks:
        stacks = {one: skeleton.origins[one.stacked_bias][0].name for one in linears if one.stacked_bias}
        stacked = source.read(stacks.values())
        target.write({f"{one.name}.bias": one.cut_bias(stacked[stack]) for one, stack in stacks.items()})
    target.flush()  # the embeddings are the largest tensor, and should be gone before more is read


@torch.no_grad()
def round_to_nearest(skeleton: Skeleton, target: Target, device: torch.device, progress: Progress) -> None:
    plan, heap = target.plan, Heap(slack=6 * READ_BYTES)
    matrices = [([linear.origin for linear in linears], linears) for linears in plan.siblings.values()]
    chunks = list(_chunks(skeleton, matrices))
    progress.phase("Quantizing", total=sum(linear.count for linear in plan.schemes))
    with skeleton.source.read_ahead((origins for origins, _ in chunks), device, mapped=True) as read:
        for _, linears in chunks:
            tensors = next(read)
            stacks = {linear.parameter for linear in linears if linear.stacked_in_source}
            tensors |= {stack: skeleton.converted(stack, tensors) for stack in stacks}
            weights = {linear: linear.cut_from(tensors).to(device) for linear in linears}
            del tensors
            _round(weights, target)
            progress.rename(f"Quantizing layer {linears[-1].block + 1} of {plan.depth}")
            progress.advance(sum(linear.count for linear in linears))
            weights.clear()
            heap.tidy()
    if target.dump:
        target.dump.save()


def _round(weights: dict[Linear, torch.Tensor], target: Target) -> None:
    frame_of = framing(target.plan, weights.__getitem__)
    for linear, weight in weights.items():
        scheme, frame = target.plan.schemes[linear], frame_of(linear, weight)
        solved = rtn(weight[None], scheme.grid, None if frame is None else frame[None])[0]
        if target.plan.format.has_input_factor(scheme):
            solved = replace(solved, input_factor=solved.scales.new_ones(linear.shape[1]))
        target.put(linear, solved)
        if target.dump:
            target.dump.add_ranges(linear, weight)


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

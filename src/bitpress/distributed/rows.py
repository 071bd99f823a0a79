"""Divides the solving of matrices whose Hessians every rank has, by output rows, so that all finish together."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..config.schemes import Scheme
from ..grids import BY_OUTPUT, CodebookGrid, Quantized
from ..methods.coupled import NEIGHBOURS
from ..model.inputs import SharedInput
from ..model.linears import Linear
from .shard import BlockShard

Solved = Iterator[tuple[Linear, Quantized]]

STEP = NEIGHBOURS  # rows
# Costs, in float32 operations. They are fixed rather than measured, so that a command gives the same bytes every time.
PER_WEIGHT, PER_INPUT, PER_CODEBOOK_WEIGHT = 1500, 1 / 4, 20000


class Task(NamedTuple):
    """Matrices that share a factorization, which each rank that takes any of their rows has to repeat."""

    inputs: int
    outputs: Sequence[int]
    divisible: bool
    """False for a matrix with codebooks, which all its rows share."""


def solve_divided(
    shard: BlockShard,
    parts: list[SharedInput],
    schemes: Mapping[Linear, Scheme],
    solve: Callable[[list[SharedInput], Mapping[Linear, slice]], Solved],
) -> Solved:
    """`solve` is given this rank's linears and their rows. What all ranks hold comes back whole on each."""
    ranks = shard.ranks
    common = [part.linears for part in parts if ranks.size > 1 and not shard.owns(part.linears[0])]
    pieces: dict[Linear, Quantized | None] = {linear: None for linears in common for linear in linears}
    rows = {linear: slice(0, linear.shape[0]) for part in parts for linear in part.linears if linear not in pieces}
    grids = [(linears, schemes[linears[0]].grid) for linears in common]
    tasks = [Task(x[0].shape[1], [one.shape[0] for one in x], not isinstance(grid, CodebookGrid)) for x, grid in grids]
    rows |= {common[task][place]: own for (task, place), own in share_rows(tasks, ranks.size)[ranks.rank].items()}

    own = (replace(part, linears=[linear for linear in part.linears if linear in rows]) for part in parts)
    for linear, weight in solve([part for part in own if part.linears], rows):
        if linear in pieces:
            pieces[linear] = weight
        else:
            yield linear, weight
    for linear, piece in pieces.items():  # every rank has zeros but in its own rows, so the sum is the whole
        blank = schemes[linear].grid.blank(*linear.shape, shard.device)
        whole: dict[str, Any] = {name: x.new_zeros(x.shape) for name, x in blank.tensors().items()}
        for name, values in whole.items():
            if piece is not None:
                values[rows[linear] if name in BY_OUTPUT else slice(None)] = getattr(piece, name)
            ranks.all_reduce(values)
        yield linear, replace(blank, **whole)


def share_rows(tasks: Sequence[Task], ranks: int) -> list[dict[tuple[int, int], slice]]:
    """For each rank, its rows by task and matrix."""
    low, high = 0.0, sum(_factorizing(task) + sum(task.outputs) * _row(task) for task in tasks) + 1
    for _ in range(12):
        middle = (low + high) / 2
        low, high = (low, middle) if len(_fill(tasks, middle)) <= ranks else (middle, high)
    shares = _fill(tasks, high)
    return shares + [{} for _ in range(ranks - len(shares))]


def _fill(tasks: Sequence[Task], most: float) -> list[dict[tuple[int, int], slice]]:
    """Gives each rank in turn up to `most` work, the widest inputs first."""
    shares: list[dict[tuple[int, int], slice]] = [{}]
    load = 0.0
    for number, task in sorted(enumerate(tasks), key=lambda item: -item[1].inputs):
        setup = _factorizing(task)
        for place, outputs in enumerate(task.outputs):
            step = STEP if task.divisible else outputs
            for start in range(0, outputs, step):
                stop = min(start + step, outputs)
                if load + setup + (stop - start) * _row(task) > most and shares[-1]:
                    shares.append({})
                    load, setup = 0, _factorizing(task)
                shares[-1][number, place] = slice(shares[-1].get((number, place), slice(start, 0)).start, stop)
                load, setup = load + setup + (stop - start) * _row(task), 0
    return shares


def _factorizing(task: Task) -> float:
    return task.inputs**3 / 2


def _row(task: Task) -> float:
    return task.inputs * ((PER_WEIGHT if task.divisible else PER_CODEBOOK_WEIGHT) + PER_INPUT * task.inputs)

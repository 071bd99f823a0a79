"""Divides the solving of matrices whose statistics every rank has, by output rows, so that all finish together."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..grids import CodebookGrid, Quantized
from ..methods.coupled import NEIGHBOURS
from ..model.linears import Linear
from ..schemes import Scheme
from ..team import Team

STEP = NEIGHBOURS  # rows
# In float32 operations. They are fixed rather than measured, so that a command gives the same bytes every time.
PER_WEIGHT, PER_INPUT, PER_CODEBOOK_WEIGHT = 1500, 1 / 4, 20000


class Task(NamedTuple):
    """Matrices that share a factorization, which each rank that takes any of their rows has to repeat."""

    inputs: int
    outputs: Sequence[int]
    divisible: bool
    """A matrix with codebooks of its own is not."""


def own_rows(parts: Sequence[tuple[list[Linear], Scheme]], team: Team) -> dict[Linear, slice]:
    """`parts` are linears that read one input."""
    tasks = [
        Task(linears[0].shape[1], [one.shape[0] for one in linears], not isinstance(scheme.grid, CodebookGrid))
        for linears, scheme in parts
    ]
    return {parts[task][0][place]: rows for (task, place), rows in share_rows(tasks, team.size)[team.rank].items()}


def put_together(blank: Quantized, piece: Quantized | None, rows: slice | None, team: Team) -> Quantized:
    """The whole matrix, on every rank, from the `rows` that each has solved."""
    whole = {}
    for name in ("codes", "scales", "zeros", "frame", "codebooks"):
        if (like := getattr(blank, name)) is not None:
            whole[name] = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
            if piece is not None:
                whole[name][slice(None) if name == "codebooks" else rows] = getattr(piece, name)
            team.add_up(whole[name])
    return replace(blank, **whole)  # type: ignore[arg-type]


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

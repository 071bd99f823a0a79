"""Quantizes the linears of towers, on the images that the rows show as they are embedded."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from torch import Tensor

from ..checkpoint.journal import TOWERS
from ..distributed.pooling import pool
from ..methods.observers import InputObserver, Needs
from ..model.batch import WithImages
from ..model.forward import paused
from ..model.interception import MatmulInterceptor
from ..model.linears import Linear, tower_linears
from ..model.offload import ActivationOffload
from ..model.siblings import matrix_name
from .collect import as_rows, require_finite
from .ends import encoded, factor_for
from .job import Job
from .writer import OutputWriter

Matrices = dict[str, list[Linear]]
"""Siblings, which read one input."""


@contextmanager
def solving_towers(job: Job, writers: Sequence[OutputWriter]) -> Iterator[None]:
    """The calibration rows are to be embedded within this. Hessians that do not fit beside it get runs of their own."""
    writers = [writer for writer in writers if TOWERS in writer.pending]
    *earlier, last = _parts(job, writers)
    rows = [row for row in job.ranks.rows([row.ids for row in job.calibration.rows]) if isinstance(row, WithImages)]
    for matrices in earlier:
        job.progress.phase("Showing the images to the tower", len(rows))
        with _solving(job, writers, matrices):
            for batch in job.lazy.in_batches(rows, 1):
                with paused(job.lazy, [batch], job.device, ActivationOffload()):
                    job.advance(1)
    with _solving(job, writers, last):
        yield
    for writer in writers if job.ranks.is_main else ():
        writer.commit(TOWERS)


def _parts(job: Job, writers: Sequence[OutputWriter]) -> list[Matrices]:
    matrices: Matrices = {}
    for linear in {linear.name: linear for writer in writers for linear in writer.plan.towers}.values():
        matrices.setdefault(matrix_name(linear.name), []).append(linear)
    parts, room = [Matrices()], job.budget.statistics
    for name, linears in matrices.items():
        needed = 4 * linears[0].shape[1] ** 2 * job.calibrates_on_images
        if needed > room and parts[-1]:
            parts.append({})
            room = job.budget.statistics
        parts[-1][name], room = linears, room - needed
    return parts


@contextmanager
def _solving(job: Job, writers: Sequence[OutputWriter], matrices: Matrices) -> Iterator[None]:
    lazy, firsts = job.lazy, [linears[0] for linears in matrices.values()] * job.calibrates_on_images
    observers = {first.parameter: InputObserver(first.shape[1], job.device, Needs()) for first in firsts}

    def observe(parameter: str, x: Tensor, _: object) -> None:
        if parameter in observers:
            observers[parameter].add_moments(as_rows(x, lazy.in_bf16))

    # The arithmetic is the same whatever is observed, so that a resumed run gives the same bytes.
    run = tower_linears(lazy) if job.calibrates_on_images else []
    interceptor = MatmulInterceptor(lazy.model, run, observe, in_bf16=lazy.in_bf16, integers=job.schedule.integers)
    with interceptor if run else nullcontext():
        yield
    for observer in observers.values():
        pool(observer, job.ranks)
    require_finite(lazy, {first: observers[first.parameter].is_finite() for first in firsts})
    if matrices and job.ranks.is_main:
        _write(job, writers, matrices, observers)


def _write(
    job: Job, writers: Sequence[OutputWriter], matrices: Matrices, observers: Mapping[str, InputObserver]
) -> None:
    job.progress.phase("Quantizing the towers", len(matrices))
    for linears in matrices.values():
        observer = observers.get(linears[0].parameter)
        inputs = observer.statistics(keep=False) if observer and observer.tokens.any() else None
        weights = job.lazy.source.read(linear.origin for linear in linears)
        for writer in writers:
            if scheme := writer.plan.outside.get(linears[0].name):
                cholesky = factor_for(scheme, inputs)
                for linear in linears:
                    parts = encoded(writer.plan, scheme, weights[linear.origin].to(job.device), cholesky)
                    writer.write({f"{linear.name}.{part}": values for part, values in parts.items()})
        job.advance(1)

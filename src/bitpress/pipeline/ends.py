"""Quantizes the embeddings and the head, in the formats that do. It comes last, as the head reads the last block."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..checkpoint.journal import ENDS
from ..config.schemes import Scheme
from ..distributed.pooling import pool
from ..grids import Quantized
from ..methods.gptq import HessianFactor, factorize, gptq
from ..methods.observers import InputObserver, Needs, Statistics
from ..methods.rtn import outer_scales_of, searched
from ..model.forward import Forward, waiting_at
from ..runtime.devices import for_packing, weights_at_once
from .job import Job
from .writer import OutputWriter


def write_ends(job: Job, writers: Sequence[OutputWriter], batches: Sequence[Forward] = ()) -> None:
    """`batches` wait at the head, if any output solves that. Outputs that give a matrix one grid share its solution."""
    writers = [writer for writer in writers if ENDS in writer.pending]
    inputs = _head_inputs(job, batches) if any(writer.plan.solves_head for writer in writers) else None
    if not (writers and job.ranks.is_main):
        return
    takers: dict[tuple[str, Scheme], list[OutputWriter]] = {}
    for writer in writers:
        for name, scheme in writer.plan.ends.items():
            takers.setdefault((name, replace(scheme, name=writer.plan.format.name)), []).append(writer)

    source = job.lazy.source
    job.progress.phase(
        "Quantizing the embeddings and the head", sum(source.specs[f"{x}.weight"].numel for x, _ in takers)
    )
    for (name, scheme), own in takers.items():
        plan, (outputs, width) = own[0].plan, source.specs[f"{name}.weight"].shape
        cholesky = factorize(inputs.divided(None, in_place=False), scheme.grid) if inputs and scheme.uses_gptq else None
        specs = plan.format.layout((outputs, width), scheme, plan.dtype)
        parts = {part: torch.empty(spec.shape, dtype=spec.dtype) for part, spec in specs.items()}
        for rows in _chunks(outputs, width, job.device):
            weight = _solve(source.read_part(f"{name}.weight", rows).to(job.device), scheme, cholesky)
            for part, values in plan.format.encode(weight.to(for_packing(job.device)), scheme, plan.dtype).items():
                parts[part][rows] = values
            job.advance(weight.codes.numel())
        for writer in own:
            writer.write({f"{name}.{part}": values for part, values in parts.items()})
            writer.flush()
    for writer in writers:
        writer.commit(ENDS)


def _chunks(outputs: int, width: int, device: torch.device) -> list[slice]:
    step = max(weights_at_once(device) // 2 // width, 1)  # the solver holds more for each than an encoder does
    return [slice(start, start + step) for start in range(0, outputs, step)]


def _solve(weight: Tensor, scheme: Scheme, cholesky: HessianFactor | None) -> Quantized:
    if cholesky is None:
        return searched(weight, scheme.grid)
    return gptq(weight[None], cholesky, scheme.grid, outer_scales_of(weight[None], scheme.grid))[0]


def _head_inputs(job: Job, batches: Sequence[Forward]) -> Statistics | None:
    """None if the model does not hand its last hidden states to a head."""
    width = job.lazy.model.get_output_embeddings().weight.shape[1]
    observer = InputObserver(width, job.device, Needs())
    for batch in waiting_at(len(job.lazy.blocks), batches):
        if batch.length > 1 and batch.call and batch.call.args and not batch.call.args[0].is_meta:
            batch.call.offloaded.restore()
            observer.add_moments(batch.padding.real_rows(batch.call.args[0]))
            batch.call.offloaded.evict()
    pool(observer, job.ranks)
    return observer.statistics(keep=False) if observer.tokens.any() and observer.is_finite() else None

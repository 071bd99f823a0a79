"""Quantizes the embeddings and the head, where the plan has them. It comes last, as the head reads the last block."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..checkpoint.journal import ENDS
from ..config.schemes import Scheme
from ..distributed.pooling import pool
from ..methods.gptq import HessianFactor, factorize, gptq
from ..methods.observers import InputObserver, Needs, Statistics
from ..methods.rtn import outer_scales_of, searched
from ..model.forward import Forward, waiting_at
from ..planning.plan import Plan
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

    source, specs = job.lazy.source, job.lazy.source.specs
    total = sum(specs[own[0].plan.tensor_of(name)].numel for (name, _), own in takers.items())
    job.progress.phase("Quantizing the embeddings and the head", total)
    for (name, scheme), own in takers.items():
        plan, cholesky, pieces = own[0].plan, factor_for(scheme, inputs), []
        outputs, width = specs[tensor := plan.tensor_of(name)].shape
        for rows in _chunks(outputs, width, job.device):
            weight = source.read_part(tensor, rows).to(job.device)
            pieces.append(encoded(plan, scheme, weight, cholesky))
            job.advance(weight.numel())
        parts = plan.format.stacked(pieces)
        del pieces
        for writer in own:
            writer.write({f"{name}.{part}": values for part, values in parts.items()})
            writer.flush()
    for writer in writers:
        writer.commit(ENDS)


def _chunks(outputs: int, width: int, device: torch.device) -> list[slice]:
    step = max(weights_at_once(device) // 2 // width, 1)  # the solver holds more for each than an encoder does
    return [slice(start, start + step) for start in range(0, outputs, step)]


def factor_for(scheme: Scheme, inputs: Statistics | None) -> HessianFactor | None:
    return factorize(inputs.divided(None, in_place=False), scheme.grid) if inputs and scheme.uses_gptq else None


def encoded(plan: Plan, scheme: Scheme, weight: Tensor, cholesky: HessianFactor | None) -> dict[str, Tensor]:
    """A matrix outside the blocks, on the host: by GPTQ if there is a factor, and otherwise with searched scales."""
    if cholesky is None:
        solved = searched(weight, scheme.grid)
    else:
        solved = gptq(weight[None], cholesky, scheme.grid, outer_scales_of(weight[None], scheme.grid))[0]
    parts = plan.format.encode(solved.to(for_packing(weight.device)), scheme, plan.dtype)
    return {part: values.cpu() for part, values in parts.items()}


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

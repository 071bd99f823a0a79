"""What a block leaves in an output besides its quantized weights: norms, cache scales, and figures for the report."""

from collections.abc import Mapping, Sequence

import torch

from ..checkpoint import rescaling
from ..distributed.shard import BlockShard
from ..errors import BitpressError, listing
from ..grids import WHOLE, Fp8Grid
from ..model.cache import CacheObserver
from ..model.inputs import SharedInput
from ..transforms.smoothing import Smoothing
from .job import Job
from .solve import Solver
from .writer import OutputWriter


def record_inputs(job: Job, writer: OutputWriter, smoothing: Smoothing, inputs: Sequence[SharedInput]) -> None:
    for shared in inputs:
        tokens = shared.tokens
        for linear in (linear for linear in shared.linears if linear in writer.plan.schemes):
            if linear.is_expert:
                writer.record.tokens[linear.name] = tokens
            if shared.starved:
                writer.record.starved[linear.name] = tokens
            if writer.plan.schemes[linear].static and not tokens and not linear.is_expert:
                raise BitpressError(f"No text reaches {linear.name}, so it can have no static scale. --skip it.")
            if writer.dump:
                weight = linear.weight(job.lazy)
                writer.dump.add_ranges(linear, weight, shared.observer.amax[shared.member], smoothing.factor(linear))
                if writer.plan.smooths:
                    writer.dump.add_smoothed({f"{linear.name}.weight": smoothing.weight(linear).to(weight.dtype)})


def finish_block(
    job: Job, shard: BlockShard, writer: OutputWriter, solver: Solver, caches: Mapping[str, CacheObserver]
) -> None:
    """Write the rest of the block, and enter it in the journal."""
    smoothing, plan, record = solver.smoothing, writer.plan, writer.record
    amax = job.ranks.gather_by_key({module: observer.amax for module, observer in caches.items()}, job.device)
    if job.ranks.is_main:
        changed = smoothing.carried_over()
        unchanged = [name for name in job.lazy.sources(shard.index) if name in plan.held_back and name not in changed]
        writer.copy(job.lazy.source.read(unchanged) | changed)
        for attention in (attention for attention in plan.attentions if attention.block == shard.index):
            keys, values = torch.stack(amax[attention.module]).amax(0)
            both = keys, values * smoothing.largest_gain(attention.module)
            for part, top in zip(plan.format.kv_scales or (), both, strict=True):
                scale = Fp8Grid(WHOLE, height=WHOLE).tensor_scale(top) if top else top + 1
                writer.write({f"{attention.name}.{part}": plan.format.encode_kv_scale(scale, plan.dtype)})
        if writer.dump:
            writer.dump.add_smoothed(changed)
    if smoothing.failed:
        record.warnings += [f"Smoothing through {', '.join(smoothing.failed)} changed the layer, so it was left out."]
    if unfactorized := solver.unfactorized():
        record.warnings += [f"{listing(unfactorized)} had unusable statistics, and were rounded to nearest."]
    for warning in record.warnings:
        job.progress.warn(warning)
    record.errors, record.weight_errors = solver.errors, solver.weight_errors
    record.rescaled, record.vectors = rescaling.encode(smoothing.folded())
    writer.commit(shard.index, job.ranks.rank, job.ranks.size)

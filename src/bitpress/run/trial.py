"""`plan --trial`: really quantizes, writes and reloads the first layer of each kind, and times the job from that."""

import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from ..checkpoint.journal import Journal
from ..checkpoint.shards import ShardWriter
from ..costs.workload import Workload
from ..options import Options, parse_size
from ..planning import Choice, Plan, lay_out
from ..verdict.decoded import Decoded
from .job import Job
from .pipeline import write_tensors
from .target import Target

BRIEF = 30  # seconds; a layer that takes less would be timed mostly by the loading of its kernels


def run_trial(job: Job, workload: Workload, options: Options) -> tuple[float, dict[int, dict[str, float]]]:
    """The seconds of the whole job, and what was found of each layer."""
    quantized = sorted({index for plan in workload.plans for index in plan.layers})
    firsts = {workload.layers[index]: index for index in reversed(quantized)}
    job = replace(job, calibration=replace(job.calibration, held=None))
    plans = [_cut_down(job, plan, set(firsts.values())) for plan in workload.plans]
    if any(job.timing.expected(index) < BRIEF for index in firsts.values()):
        _try(replace(job, calibration=replace(job.calibration, rows=job.calibration.rows[:4])), plans, options)
    found = _try(job, plans, options)

    speeds = {kind: found[index]["seconds"] / job.timing.expected(index) for kind, index in firsts.items()}
    more = sum(job.timing.expected(index) * (speeds[workload.layers[index]] - 1) for index in quantized)
    return job.timing.whole() + more, found


def _try(job: Job, plans: list[Plan], options: Options) -> dict[int, dict[str, float]]:
    with ExitStack() as stack:
        targets = []
        for plan in plans:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bitpress-")))
            writer, journal = ShardWriter(folder, plan.layout, parse_size(options.max_shard_size)), Journal(folder)
            writer.create()
            targets.append(stack.enter_context(Target(plan, writer, journal, None, job.device)))
        job.progress.layer_seconds.clear()
        write_tensors(job, targets)
        job.progress.phase("Reloading")
        found: dict[int, dict[str, float]] = {}
        for target in targets:
            target.close()
            errors = target.whole_record().errors
            saved = Decoded(job.skeleton, list(target.plan.schemes), target.saved, job.device)
            for index in sorted(target.plan.layers):
                with saved.block(index):
                    own = [errors[linear.name] for linear in target.plan.blocks[index] if linear.name in errors]
                found[index] = {"seconds": round(job.progress.layer_seconds[index], 3), "error": fmean(own or [0])}
        return found


def _cut_down(job: Job, plan: Plan, layers: Collection[int]) -> Plan:
    """A plan for these layers, which writes the blocks up to the last of them and nothing else."""
    skeleton = job.skeleton
    schemes = {linear: scheme for linear, scheme in plan.schemes.items() if linear.block in layers}
    recipe = replace(plan.recipe, options=replace(plan.options, kv_cache=None, dump=None, no_eval=False))
    small = lay_out(
        skeleton,
        Choice(
            recipe, schemes, plan.left, replace(plan.contents, schemes={one.name: x for one, x in schemes.items()}), {}
        ),
    )
    blocks = range(max(layers) + 1) if plan.runs_twice else layers
    kept = {name for index in blocks for name in skeleton.sources(index)}
    dropped = {new for name, new in small.copies.items() if name not in kept}
    copies = {name: new for name, new in small.copies.items() if name in kept}
    return replace(small, copies=copies, layout={name: x for name, x in small.layout.items() if name not in dropped})

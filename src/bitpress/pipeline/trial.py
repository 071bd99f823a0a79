"""`plan --trial`: really quantizes, writes and reloads the first layer of each kind, and times the job from that."""

import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from ..calibration import Calibration
from ..checkpoint.journal import Journal
from ..evaluation.decoded import Decoded
from ..planning.costs.timing import Timing, seconds_in_all
from ..planning.plan import Plan
from ..runtime.progress import Progress
from .job import Job
from .loop import write_tensors
from .writer import OutputWriter

BRIEF = 30  # seconds; a layer that takes less would be timed mostly by the loading of its kernels


def run_trial(
    whole: Sequence[Timing], calibration: Calibration, progress: Progress
) -> tuple[float, dict[int, dict[str, float]]]:
    """The seconds of the whole job, and what was found of each layer that was tried."""
    passes = [_unjudged(timing, timing.schedule.plans) for timing in whole]
    expected: Counter[int] = Counter()
    for timing in passes:
        expected.update({step.block: timing.total(step) for step in timing.schedule.steps() if step.solves})
    kinds = {index: tuple(timing.work.layers[index] for timing in passes) for index in expected}
    firsts = {kinds[index]: index for index in sorted(expected, reverse=True)}
    tried = set(firsts.values())
    small = [_unjudged(timing, [_cut_down(plan, tried) for plan in timing.schedule.plans]) for timing in passes]
    if any(expected[index] < BRIEF for index in tried):
        _try([Job(timing, replace(calibration, rows=calibration.rows[:4]), progress) for timing in small])
    found = _try([Job(timing, calibration, progress) for timing in small])
    speeds = {kind: found[index]["seconds"] / expected[index] for kind, index in firsts.items()}
    return seconds_in_all(whole) + sum(x * (speeds[kinds[index]] - 1) for index, x in expected.items()), found


def _try(jobs: Sequence[Job]) -> dict[int, dict[str, float]]:
    with ExitStack() as stack:
        job, writers = jobs[0], []
        for plan in (plan for one in jobs for plan in one.schedule.plans):
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bitpress-")))
            (container := plan.container(folder)).create()
            writer = OutputWriter(plan, container, Journal(folder), job.device, job.ranks, None)
            writers.append(stack.enter_context(writer))
        job.progress.layer_seconds.clear()
        for one in jobs:
            write_tensors(one, writers)
        job.progress.phase("Reloading")
        found: dict[int, dict[str, float]] = {}
        for writer in writers:
            writer.close()
            errors = writer.whole_record().errors
            saved = Decoded(job.lazy, list(writer.plan.schemes), writer.saved, job.device)
            for index in sorted(writer.plan.layers):
                with saved.block(index):
                    own = [errors[linear.name] for linear in writer.plan.blocks[index] if linear.name in errors]
                found[index] = {"seconds": round(job.progress.layer_seconds[index], 3), "error": fmean(own or [0])}
        return found


def _unjudged(timing: Timing, plans: Sequence[Plan]) -> Timing:
    work = replace(timing.work, schedule=replace(timing.schedule, plans=plans, judged_models=0))
    return Timing(work, timing.rates, timing.budget)


def _cut_down(plan: Plan, layers: Collection[int]) -> Plan:
    """The best effort reads every block before the last of these layers back, so those are written too."""
    schemes = {linear: scheme for linear, scheme in plan.schemes.items() if linear.block in layers}
    recipe = replace(plan.recipe, options=replace(plan.options, kv_cache=None, dump=None, no_eval=False))
    blocks = range(max(layers) + 1) if plan.sequential else layers
    return replace(plan, recipe=recipe, schemes=schemes, rounded={}, ends={}, towers={}, only_blocks=blocks)

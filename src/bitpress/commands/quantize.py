"""`bitpress.quantize`: one job from its options to finished folders."""

import shutil
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, cast, overload

import torch

from .. import __version__, devices, dump, engines
from .. import recipe as recipes
from ..calibration import Calibration, prepare
from ..calibration.sources import DataSource, find_sources
from ..checkpoint.location import Location, locate
from ..checkpoint.output import Output, claim
from ..checkpoint.shards import ShardWriter
from ..checkpoint.source import Source
from ..costs.memory import Budget, Caps, budget_for
from ..costs.rates import measure_rates
from ..costs.timing import Timing
from ..display import duration, size
from ..errors import BitpressError, QualityError, reporting_disk_errors
from ..job import Job, Planner
from ..options import Options, StrPath, parse_size
from ..pipeline import write_tensors
from ..planning import Plan
from ..progress import Progress
from ..publishing import publish
from ..result import Result
from ..target import Target
from . import P, show_options

BRIEFLY = 0.01  # seconds for each of the machine's rates; the first layers will correct them


class _Quantize(Protocol[P]):
    @overload
    def __call__(self, model: StrPath, out: StrPath, *, scheme: list[str], **options: Any) -> list[Result]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, model: StrPath, out: StrPath, *args: P.args, **kwargs: P.kwargs) -> Result: ...


def _with_keywords_of(options: Callable[P, Options]) -> Callable[[Callable[..., object]], _Quantize[P]]:
    return lambda function: cast(_Quantize[P], show_options(function, options))


@_with_keywords_of(Options)
def quantize(model: StrPath, out: StrPath, **options: Any) -> Result | list[Result]:
    """Quantize `model`, a hub id or a folder, into the folder `out`, or carry on where an earlier call stopped.

    The keywords are the command's flags; see `Options`. Foreseeable failures raise `BitpressError`, and an output that
    fails its verdict raises `QualityError`. A list of schemes gives a list of results, and if there are several, each
    has a folder of its own inside `out`.
    """
    began, folder = time.monotonic(), Path(out).expanduser()
    chosen, wanted = recipes.resolve(options)
    several = len(wanted) > 1
    with reporting_disk_errors(folder), Progress(chosen.log_level, chosen.progress) as progress, ExitStack() as claims:
        device = devices.choose(chosen.device)
        data = find_sources(chosen) if any(recipe.needs_data for recipe in wanted) else []
        if chosen.data is not None and not data:
            progress.warn("Rounding to nearest does not calibrate, so --data is not read.")
        progress.phase("Reading the model")
        location = locate(model, chosen.revision)
        folders = [folder / recipe.main.scheme.name if several else folder for recipe in wanted]
        outputs = [claims.enter_context(claim(path, location.folder)) for path in folders]
        if chosen.dump is not None:
            resuming = any(output.journal.job() for output in outputs)
            dump.check_folder(Path(chosen.dump).expanduser(), folder, location.folder, resuming)
        try:
            by_output = _run(location, data, chosen, dict(zip(outputs, wanted, strict=True)), device, progress)
        except torch.OutOfMemoryError as error:
            raise BitpressError(
                f"{device} ran out of memory. Run again with a lower --max-gpu-memory; finished layers are kept."
            ) from error
    seconds = time.monotonic() - began
    results = [replace(by_output[one], out=one.folder, seconds=seconds, notes=progress.notes) for one in outputs]
    _check_verdicts(results := [result.held_to(chosen.max_kl) for result in results])
    return results if several or isinstance(options.get("scheme"), list) else results[0]


def _run(
    location: Location,
    data: list[DataSource],
    options: Options,
    wanted: Mapping[Output, recipes.Recipe],
    device: torch.device,
    progress: Progress,
) -> dict[Output, Result]:
    source = Source(location)
    planner = Planner(source, options, list(wanted.values()), device)
    plans = {output: _plan(planner, recipe, progress) for output, recipe in wanted.items()}
    calibration = prepare(data, planner.skeleton, options, progress)
    records = {output: _record(source, plan, calibration) for output, plan in plans.items()}

    results: dict[Output, Result] = {}
    for output in wanted:
        if (manifest := output.finished(records[output])) and options.dump is None:
            results[output] = replace(Result.from_dict(manifest["result"]), reused=True)
            del plans[output]
    if not plans:
        return results

    caps, workload = Caps.of(options, device), planner.workload(list(plans.values()), calibration)
    earlier = filter(None, (output.unfinished(records[output]) for output in plans))
    budget = budget_for(workload, caps, device, first_rung=max((record["rung"] for record in earlier), default=0))
    timing = Timing(workload, measure_rates(device, BRIEFLY), budget.batch_tokens)
    job = Job(planner.skeleton, calibration, device, budget, timing, progress)
    side_files = location.side_files(private=[item.path.resolve() for item in data if item.path])
    _check_room(plans, budget, sum((location.folder / name).stat().st_size for name in side_files))

    with ExitStack() as writing:
        targets = {}
        for output, plan in plans.items():
            writer = ShardWriter(output.staging, plan.layout, parse_size(options.max_shard_size))
            output.begin(records[output] | {"rung": budget.rung}, writer, options.overwrite)
            output.copy_files(location.folder, side_files)
            dumped = _dump(plan, len(wanted) > 1)
            targets[output] = writing.enter_context(Target(plan, writer, output.journal, dumped, device))
        _announce(job, list(targets.values()))
        if absent := source.absent_bytes():
            progress.phase("Downloading", absent)
            source.download(progress.reach)
        writing.enter_context(devices.capped(device, caps.gpu))
        job = job.with_answers(options)
        write_tensors(job, list(targets.values()))
    return results | {output: publish(job, output, target, records[output]) for output, target in targets.items()}


def _plan(planner: Planner, recipe: recipes.Recipe, progress: Progress) -> Plan:
    plan = planner.plan(recipe, progress)
    engine = engines.Serving.of(recipe.options).engine
    if engine is None:
        engines.announce(plan.engines, progress)
    elif not (fit := planner.fitting.fit(recipe, plan, engine)).loads:
        raise BitpressError(f"{engine} {fit.objection}")
    progress.note(f"The quantized weights will take {plan.bits_per_weight:.2f} bits each, all told.")
    return plan


def _record(source: Source, plan: Plan, calibration: Calibration) -> dict[str, Any]:
    """All that shapes an output. It is stored there, so it holds no path and no text."""
    used = calibration if plan.recipe.needs_data else Calibration()
    return {
        "bitpress": __version__,
        "source": {"name": source.location.name, "identity": source.identity()},
        "recipe": plan.recipe.settings(),
        "data": used.sources,
        "tokens": used.digest(),
    }


def _check_room(plans: Mapping[Output, Plan], budget: Budget, side_bytes: int) -> None:
    needed = 0
    for output, plan in plans.items():
        needed += plan.contents.size_bytes + side_bytes - output.written_bytes()
        output.check_room(needed)
    if budget.on_disk and budget.on_disk > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise BitpressError(
            f"{size(budget.on_disk)} of activations do not fit in memory, and {tempfile.gettempdir()} has {size(free)} "
            "free. Set TMPDIR to a larger disk, raise --max-memory, or use fewer --samples."
        )


def _announce(job: Job, targets: Sequence[Target]) -> None:
    budget, resumed = job.budget, max(target.resumed for target in targets)
    needs = [f"{size(budget.host_peak)} of memory"]
    needs += [f"{size(budget.gpu_peak)} on the GPU"] if budget.gpu_peak else []
    needs += [f"{size(budget.on_disk + sum(target.plan.contents.size_bytes for target in targets))} of disk"]
    job.progress.note(f"The job should take about {duration(job.timing.whole())}, {', '.join(needs)}.")
    if resumed:
        job.progress.note(f"Carrying on after the {resumed} layers that an earlier run finished.")


def _dump(plan: Plan, several: bool) -> dump.Dump | None:
    if plan.options.dump is None:
        return None
    return dump.Dump(Path(plan.options.dump).expanduser() / (plan.recipe.main.scheme.name if several else ""))


def _check_verdicts(results: list[Result]) -> None:
    for result in results:
        if (verdict := result.verdict) and not verdict.passed:
            raise QualityError(
                f"{result.out} is whole, but its KL divergence of {verdict.kl:.3g} is above the limit of "
                f"{verdict.max_kl:g}. Use more bits, or --skip the worst layers "
                f"({', '.join(map(str, verdict.worst_layers))}). To accept it, raise --max-kl.",
                results,
            )

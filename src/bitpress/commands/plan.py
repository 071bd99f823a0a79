"""`bitpress.plan`: what `quantize` would make and cost, from the config and the tensor headers alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, cast, overload

import torch

from ..calibration import Calibration, assumed, prepare
from ..calibration.sources import find_sources
from ..calibration.tokens import NoTokenizer
from ..checkpoint.location import Location, NoWeights, locate
from ..checkpoint.source import Source
from ..config.options import Options, StrPath, parse_size
from ..distributed.ranks import Ranks
from ..errors import BitpressError, OptionError
from ..model.config_only import ConfigOnlySource
from ..model.merged import open_source
from ..pipeline.trial import run_trial
from ..planning import engines
from ..planning import recipe as recipes
from ..planning.costs.memory import GPU_SHARE, Budget, Caps, CapTooLow, budget_for
from ..planning.costs.rates import data_sheet_rates, measure_rates
from ..planning.costs.timing import Timing, seconds_in_all
from ..planning.costs.workload import Workload
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..planning.unused import check_options
from ..result import Forecast
from ..runtime import devices
from ..runtime.progress import Progress
from . import P, asks_for_list, running, show_options

RATE_SECONDS = 0.1  # to measure each of the machine's rates


class _Plan(Protocol[P]):
    @overload
    def __call__(self, model: StrPath, *, scheme: list[str], **options: Any) -> list[Forecast]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, model: StrPath, trial: bool = False, *args: P.args, **kwargs: P.kwargs) -> Forecast: ...


def _with_keywords_of(options: Callable[P, Options]) -> Callable[[Callable[..., object]], _Plan[P]]:
    return lambda function: cast(_Plan[P], show_options(function, options))


@_with_keywords_of(Options)
def plan(model: StrPath, trial: bool = False, **options: Any) -> Forecast | list[Forecast]:
    """Foresee `quantize(model, out, **options)`. Only a `trial` reads weights, those of the first layer of each kind.

    A list of schemes gives a list of forecasts, whose time, memory and disk are those of the whole run.
    """
    chosen, wanted = recipes.resolve(options)
    serving, ranks = engines.Serving.of(chosen), chosen.workers or 1
    if trial and ranks > 1:
        raise OptionError("--trial runs on one rank. Leave out --workers.")
    with running(chosen, "TMPDIR") as progress:
        device = devices.choose(chosen.device)
        check_options(chosen, wanted, device, progress)
        progress.phase("Reading the model")
        source = _source(replace(locate(model, chosen.revision), downloads=trial), chosen, progress)
        planner = Planner(source, chosen, wanted, device)
        plans = [planner.plan(recipe, progress) for recipe in wanted]
        calibration = _calibration(planner, wanted, chosen, progress, trial)
        workloads, obstacles = planner.passes(plans, calibration, Ranks(size=ranks)), []
        try:
            budget = budget_for(workloads, Caps.of(chosen, device, ranks), device)
        except CapTooLow as refusal:
            if trial:
                raise
            budget, obstacles = refusal.budget, [str(refusal)]
        obstacles += [*_without_vocabulary(plans), *(one.recipe.ruin for one in plans if one.recipe.ruin)]
        passes = [Timing(work, measure_rates(device, RATE_SECONDS).among(ranks), budget) for work in workloads]
        seconds, tried = seconds_in_all(passes), None
        if trial:
            seconds, tried = run_trial(passes, calibration, progress)
        if chosen.targets:
            seconds += passes[0].measuring()
            progress.note("The types for a target follow from a measurement, so these figures are for a guess at them.")
        fits = [planner.fitting.fits(recipe, one) for recipe, one in zip(wanted, plans, strict=True)]

    forecasts = [
        Forecast(
            **one.outcome(),
            tokens=sum(len(row.ids) + chosen.generate for row in calibration.rows),
            seconds=round(seconds, 1),
            memory_bytes=ranks * budget.host_peak,
            gpu_memory_bytes=budget.gpu_peak,
            disk_bytes=ranks * budget.on_disk + sum(each.contents.size_bytes for each in plans),
            download_bytes=source.absent_bytes(),
            engines=fit,
            loads=fit[serving.engine].loads if serving.engine else None,
            obstacles=obstacles,
            projection=_projection(workloads, serving.gpu, chosen),
            trial=tried,
            notes=progress.notes,
        )
        for one, fit in zip(plans, fits, strict=True)
    ]
    return forecasts if len(forecasts) > 1 or asks_for_list(options) else forecasts[0]


def _source(location: Location, options: Options, progress: Progress) -> Source:
    try:
        return open_source(location, options.base, options.trust_remote_code, progress)
    except NoWeights:
        if location.downloads:
            raise
    progress.note(
        "There is only a config, so tensors that the model does not load, such as MTP heads, are not counted."
    )
    return ConfigOnlySource(location, options.trust_remote_code)


def _without_vocabulary(plans: list[Plan]) -> list[str]:
    """Why a GGUF file could not be given its tokenizer. The rest of a forecast holds without one."""
    try:
        for blueprint in filter(None, (one.blueprint for one in plans)):
            blueprint.vocabulary()
    except BitpressError as error:
        return [str(error)]
    return []


def _calibration(
    planner: Planner, wanted: list[recipes.Recipe], options: Options, progress: Progress, real: bool
) -> Calibration:
    if not any(recipe.needs_data for recipe in wanted):
        return Calibration()
    if options.generate:
        progress.note("The time and memory leave out --generate, which loads the whole model.")
    try:
        return prepare(find_sources(options), planner.lazy, options, progress)
    except NoTokenizer:
        if real:
            raise
    progress.note("There is no tokenizer, so all --samples rows are taken to have the full --seq-len.")
    return assumed(planner.lazy, options)


def _projection(workloads: list[Workload], gpu: engines.Gpu | None, options: Options) -> dict[str, Any] | None:
    """The job on that GPU, beside a host with room to spare."""
    if gpu is None or gpu.gigabytes is None or (rates := data_sheet_rates(gpu)) is None:
        return None
    caps = Caps(2**60, parse_size(options.max_gpu_memory or int(GPU_SHARE * gpu.gigabytes * 2**30)))
    cuda = torch.device("cuda")
    workloads = [replace(work, schedule=replace(work.schedule, device=cuda), working=work.stored) for work in workloads]
    try:
        budget: Budget = budget_for(workloads, caps, cuda)
    except CapTooLow as refusal:
        budget = refusal.budget
    passes = [Timing(work, rates, budget) for work in workloads]
    return {
        "gpu": gpu.name,
        "workers": options.workers or 1,
        "seconds": round(seconds_in_all(passes) + passes[0].measuring() * bool(options.targets)),
        "gpu_memory_bytes": budget.gpu_peak,
        "bytes_sent_per_layer": round(max(one.moved(layer) for one in passes for layer in set(one.work.layers))),
    }

"""`bitpress.plan`: what `quantize` would make and cost, from the config and the tensor headers alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, cast, overload

import torch

from .. import devices, engines
from .. import recipe as recipes
from ..calibration import Calibration, assumed, prepare
from ..calibration.sources import find_sources
from ..calibration.tokens import NoTokenizer
from ..checkpoint.location import Location, NoWeights, locate
from ..checkpoint.source import Source
from ..costs.memory import GPU_SHARE, Budget, Caps, CapTooLow, budget_for
from ..costs.rates import data_sheet_rates, measure_rates
from ..costs.timing import Timing
from ..costs.workload import Workload
from ..errors import OptionError
from ..model.merged import open_source
from ..model.outline import Outline
from ..options import Options, StrPath, parse_size
from ..progress import Progress
from ..result import Forecast
from ..run.job import Job, Planner, outcome
from ..run.trial import run_trial
from ..unused import check_options
from . import P, running, show_options

CAREFULLY = 0.1  # seconds for each of the machine's rates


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
        workload, obstacles = planner.workload(plans, calibration, ranks), []
        try:
            budget = budget_for(workload, Caps.of(chosen, device, ranks), device)
        except CapTooLow as refusal:
            if trial:
                raise
            budget, obstacles = refusal.budget, [str(refusal)]
        timing = Timing(workload, measure_rates(device, CAREFULLY).among(ranks), budget)
        seconds, tried = timing.whole(), None
        if trial:
            job = Job(planner.skeleton, calibration, device, budget, timing, progress)
            seconds, tried = run_trial(job, workload, chosen)
        fits = [planner.fitting.fits(recipe, one) for recipe, one in zip(wanted, plans, strict=True)]

    forecasts = [
        Forecast(
            **outcome(source, one),
            tokens=sum(len(row.ids) + chosen.generate for row in calibration.rows),
            seconds=round(seconds, 1),
            memory_bytes=ranks * budget.host_peak,
            gpu_memory_bytes=budget.gpu_peak,
            disk_bytes=ranks * budget.on_disk + sum(each.contents.size_bytes for each in plans),
            download_bytes=source.absent_bytes(),
            engines=fit,
            loads=fit[serving.engine].loads if serving.engine else None,
            obstacles=obstacles,
            projection=_projection(workload, serving.gpu, chosen),
            trial=tried,
            notes=progress.notes,
        )
        for one, fit in zip(plans, fits, strict=True)
    ]
    return forecasts if len(forecasts) > 1 or isinstance(options.get("scheme"), list) else forecasts[0]


def _source(location: Location, options: Options, progress: Progress) -> Source:
    try:
        return open_source(location, options.base, options.trust_remote_code, progress)
    except NoWeights:
        if location.downloads:
            raise
    progress.note(
        "There is only a config, so tensors that the model does not load, such as MTP heads, are not counted."
    )
    return Outline(location, options.trust_remote_code)


def _calibration(
    planner: Planner, wanted: list[recipes.Recipe], options: Options, progress: Progress, real: bool
) -> Calibration:
    if not any(recipe.needs_data for recipe in wanted):
        return Calibration()
    if options.generate:
        progress.note("The time and memory leave out --generate, which loads the whole model.")
    try:
        return prepare(find_sources(options), planner.skeleton, options, progress)
    except NoTokenizer:
        if real:
            raise
    progress.note("There is no tokenizer, so all --samples rows are taken to have the full --seq-len.")
    return assumed(planner.skeleton, options)


def _projection(workload: Workload, gpu: engines.Gpu | None, options: Options) -> dict[str, Any] | None:
    """The job on that GPU, beside a host with room to spare."""
    if gpu is None or gpu.gigabytes is None or (rates := data_sheet_rates(gpu)) is None:
        return None
    caps = Caps(2**60, parse_size(options.max_gpu_memory or int(GPU_SHARE * gpu.gigabytes * 2**30)))
    workload = replace(workload, working=workload.stored)
    try:
        budget: Budget = budget_for(workload, caps, torch.device("cuda"))
    except CapTooLow as refusal:
        budget = refusal.budget
    timing = Timing(workload, rates, budget)
    return {
        "gpu": gpu.name,
        "workers": workload.ranks,
        "seconds": round(timing.whole()),
        "gpu_memory_bytes": budget.gpu_peak,
        "bytes_sent_per_layer": round(max(map(timing.moved, range(len(workload.layers))))),
    }

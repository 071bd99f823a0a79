"""`bitpress.quantize`: one job from its options to finished folders."""

import hashlib
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, Protocol, cast, overload

import torch

from .. import __version__
from ..calibration import Calibration, prepare
from ..calibration.sources import DataSource, find_sources
from ..checkpoint.changes import changes
from ..checkpoint.location import locate
from ..checkpoint.output import Output, check_apart, check_parent, claim, written_bytes
from ..checkpoint.side_files import side_files
from ..checkpoint.source import Source
from ..config.options import Options, StrPath, expanded
from ..distributed.joining import joined
from ..distributed.ranks import Ranks
from ..errors import BitpressError, OptionError, QualityError, reporting_disk_errors
from ..kernels import triton_failure
from ..model.merged import open_source
from ..pipeline import dump
from ..pipeline.job import Job
from ..pipeline.loop import write_tensors
from ..pipeline.publishing import publish, use_of
from ..pipeline.sensitivity import measure_harms
from ..pipeline.writer import OutputWriter
from ..planning import engines
from ..planning import recipe as recipes
from ..planning.costs.memory import Budget, Caps, budget_for
from ..planning.costs.rates import measure_rates
from ..planning.costs.timing import Timing, seconds_in_all
from ..planning.plan import Plan
from ..planning.planner import Planner
from ..planning.unused import check_options
from ..result import Result
from ..runtime import devices
from ..runtime.display import duration, size
from ..runtime.heap import use_one_arena
from ..runtime.progress import Progress
from . import P, asks_for_list, show_options

FIRST_RELEASE = "0.1.0"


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
    fails its verdict raises `QualityError`. A list of schemes or targets gives a list of results, and if there are
    several, each has a folder of its own inside `out`.
    """
    began, folder = time.monotonic(), expanded(out)
    chosen, wanted = recipes.resolve(options)
    if chosen.max_memory:
        use_one_arena()
    theirs = {name: value for name, value in options.items() if name not in ("data", "progress", "workers")}
    with (
        reporting_disk_errors(folder),
        devices.using_threads(torch.get_num_threads()),
        joined(chosen, partial(_work, model, out, theirs)) as (ranks, device),
    ):
        with Progress(chosen.log_level, chosen.progress) if ranks.is_main else Progress() as progress:
            ranks.report_to(progress)
            data = find_sources(chosen) if ranks.is_main and any(recipe.needs_data for recipe in wanted) else []
            check_options(chosen, wanted, device, progress)
            folders = [folder / recipe.name if len(wanted) > 1 else folder for recipe in wanted]
            if len(wanted) > 1 and ranks.is_main:
                check_parent(folder, folders)
            try:
                by_folder = dict(zip(folders, wanted, strict=True))
                found = _Run(chosen, data, device, progress, ranks)(model, folder, by_folder)
            except torch.OutOfMemoryError as error:
                raise BitpressError(
                    f"{device} ran out of memory. Run again with a lower --max-gpu-memory; finished layers are kept."
                ) from error
        seconds = time.monotonic() - began
        results = ranks.broadcast([replace(x, out=path, seconds=seconds, notes=progress.notes) for path, x in found])
    _check_verdicts(results := [result.held_to(chosen.max_kl) for result in results], chosen.max_kl)
    return results if len(wanted) > 1 or asks_for_list(options) else results[0]


def _work(model: StrPath, out: StrPath, options: dict[str, Any]) -> None:
    """What each worker runs."""
    quantize(model, out, **options)


@dataclass
class _Run:
    """Every rank plans the job. The first alone reads the data, and opens and publishes the outputs."""

    options: Options
    data: list[DataSource]
    device: torch.device
    progress: Progress
    ranks: Ranks

    def __call__(self, model: StrPath, out: Path, wanted: Mapping[Path, recipes.Recipe]) -> list[tuple[Path, Result]]:
        options, progress, ranks = self.options, self.progress, self.ranks
        progress.phase("Reading the model")
        location = locate(model, options.revision)
        with ExitStack() as claims:
            outputs = [claims.enter_context(claim(x, location.folder)) if ranks.is_main else Output(x) for x in wanted]
            if options.dump is not None:
                resuming = any(output.journal.job() for output in outputs)
                dump.check_folder(expanded(options.dump), out, location.folder, resuming)
            source = open_source(location, options.base, options.trust_remote_code, progress)
            for output, folder in product(outputs, source.folders):
                check_apart(output.folder, folder)
            planner = Planner(source, options, list(wanted.values()), self.device)
            plans = {output: self._plan(planner, wanted[output.folder], output) for output in outputs}
            self._check_same_job(plans.values())
            calibration = ranks.broadcast(prepare(self.data, planner.lazy, options, progress))
            records = {output: self._record(source, plan, calibration, output) for output, plan in plans.items()}
            for output in (output for output in outputs if plans[output].sizing):
                earlier = ranks.broadcast(ranks.is_main and output.earlier(options.overwrite))
                if earlier and not changes(earlier, records[output]):
                    plans[output] = self._with_choice(planner, plans[output], records[output], earlier["choice"])

            results: dict[Output, Result] = {}
            for output in outputs:
                anew = options.overwrite or options.dump is not None
                if manifest := ranks.broadcast(ranks.is_main and not anew and output.finished(records[output])):
                    current = use_of(plans.pop(output))
                    results[output] = replace(Result.from_dict(manifest["result"]), reused=True, **current)
            if plans:
                results |= self._make(planner, plans, calibration, records, len(wanted) > 1)
        return [(output.folder, results[output]) for output in outputs if ranks.is_main]

    def _make(
        self,
        planner: Planner,
        plans: Mapping[Output, Plan],
        calibration: Calibration,
        records: Mapping[Output, dict[str, Any]],
        several: bool,
    ) -> dict[Output, Result]:
        options, device, progress, ranks = self.options, self.device, self.progress, self.ranks
        source, caps = planner.lazy.source, Caps.of(options, device, ranks.local_size)
        answered = cache(partial(self._fetched, planner, calibration))

        def passes_of(plans: Mapping[Output, Plan]) -> list[Timing]:
            workloads = planner.passes(list(plans.values()), calibration, ranks)
            earlier = [record["rung"] for output in plans if (record := output.unfinished(records[output]))]
            budget = budget_for(workloads, caps, device, first_level=max(earlier, default=0))
            # It decides which Hessians are pooled in which run of a block, so all ranks need the same.
            budget = replace(budget, statistics=min(ranks.all_gather(budget.statistics)))
            return [Timing(work, measure_rates(device), budget) for work in workloads]

        if sizings := {output: plan.sizing for output, plan in plans.items() if plan.sizing}:
            for output in plans if ranks.is_main else ():
                output.check_free_for(records[output], options.overwrite)
            first, timing = next(iter(sizings)), passes_of(plans)[0]
            with devices.capped(device, caps.allocator):
                job = Job(timing, answered(), progress)
                harms = measure_harms(job, sizings[first].units, first.measurements, records[first])
            chosen = {x: self._with_choice(planner, plans[x], records[x], sizings[x].choose(harms)) for x in sizings}
            plans = {**plans, **chosen}
        passes = passes_of(plans)
        budget = passes[0].budget
        containers = {output: plan.container(output.staging, ranks.size > 1) for output, plan in plans.items()}
        _check_room_for_activations(budget)
        if ranks.is_main:
            files = side_files(source.location, [path.resolve() for item in self.data for path in item.paths])
            needed, side_bytes = 0, sum((source.location.folder / name).stat().st_size for name in files.needed)
            for output, plan in plans.items():
                needed += plan.contents.size_bytes + side_bytes - written_bytes(containers[output])
                output.check_room(needed)
            for output, container in containers.items():
                output.begin(records[output] | {"rung": budget.level}, container, options.overwrite)
                own = files.for_one_file() if plans[output].blueprint else files
                output.copy_files(source.location.folder, own, progress.note)
        ranks.barrier()
        if not all(container.exists() for container in containers.values()):
            raise BitpressError("It does not see the first rank's OUT. Put that on storage which all ranks share.")

        with ExitStack() as writing:
            writers = {}
            for output, plan in plans.items():
                writer = OutputWriter(plan, containers[output], output.journal, device, ranks, _dump(plan, several))
                writers[output] = writing.enter_context(writer)
            self._announce(passes, list(writers.values()))
            writing.enter_context(devices.capped(device, caps.allocator))
            for timing in passes:
                write_tensors(job := Job(timing, answered(), progress), list(writers.values()))
        ranks.barrier()
        return {output: publish(job, output, one, records[output]) for output, one in writers.items() if ranks.is_main}

    def _fetched(self, planner: Planner, calibration: Calibration) -> Calibration:
        """Downloads the weights. Returns the calibration with any answers, which need them."""
        source, progress = planner.lazy.source, self.progress
        if absent := source.absent_bytes():
            progress.phase("Downloading", absent)
            source.download(progress.reach)
        if not self.options.generate:
            return calibration
        answered = self.ranks.is_main and calibration.with_answers(planner.lazy, self.options, self.device, progress)
        return self.ranks.broadcast(answered or calibration)

    def _with_choice(self, planner: Planner, guess: Plan, record: dict[str, Any], choice: dict[str, Any]) -> Plan:
        """The plan with the types that were chosen for its target. The choice goes into the `record`."""
        assert guess.sizing is not None
        record["choice"], plan = choice, guess.sizing.retyped(choice["types"])
        self._vet(planner, plan.recipe, plan)
        return plan

    def _announce(self, passes: Sequence[Timing], writers: Sequence[OutputWriter]) -> None:
        budget, resumed = passes[0].budget, max(writer.resumed for writer in writers)
        needs = [f"{size(budget.host_peak * self.ranks.local_size)} of memory"]
        needs += [f"{size(budget.gpu_peak)} on the GPU"] if budget.gpu_peak else []
        needs += [f"{size(budget.on_disk + sum(writer.plan.contents.size_bytes for writer in writers))} of disk"]
        self.progress.note(f"The job should take about {duration(seconds_in_all(passes))}, {', '.join(needs)}.")
        if self.device.type == "cuda" and (failure := triton_failure(self.device)):
            self.progress.warn(
                f"Triton does not run here ({failure}), so slower kernels in plain torch take its place."
            )
        if resumed:
            self.progress.note(f"Carrying on after the {resumed} layers that an earlier run finished.")

    def _plan(self, planner: Planner, recipe: recipes.Recipe, output: Output) -> Plan:
        progress = self.progress
        earlier = self.ranks.broadcast(self.ranks.is_main and output.earlier(self.options.overwrite))
        if earlier and earlier.get("bitpress") == FIRST_RELEASE and _is_same_job(planner, recipe, earlier):
            recipe = recipe.in_first_release()
            progress.note(f"Keeping the method of the run that bitpress {FIRST_RELEASE} began here.")
        if recipe.ruin and not earlier:
            raise OptionError(recipe.ruin)
        self._vet(planner, recipe, plan := planner.plan(recipe, progress))
        return plan

    def _vet(self, planner: Planner, recipe: recipes.Recipe, plan: Plan) -> None:
        progress, engine = self.progress, engines.Serving.of(recipe.options).engine
        if engine is None:
            engines.announce(plan.format.name, plan.contents, engines.Serving.of(recipe.options), progress)
        elif (fit := planner.fitting.fit(recipe, plan, engine)).loads is None:
            progress.warn(f"{engine} is not checked with this model class and scheme. Nothing is known against it.")
        elif not fit.loads:
            otherwise = " Without --engine, bitpress.load gives the output as a transformers model."
            raise BitpressError(f"{engine} {fit.objection}{otherwise * (engine == 'transformers')}")
        if not plan.sizing:
            progress.note(f"The quantized weights will take {plan.bits_per_weight:.2f} bits each, all told.")

    def _record(self, source: Source, plan: Plan, calibration: Calibration, output: Output) -> dict[str, Any]:
        record = _record(source, plan, calibration)
        if plan.recipe.first_release:  # that release read less of some rows, so its tokens may differ
            earlier = self.ranks.broadcast(self.ranks.is_main and output.earlier(self.options.overwrite))
            if earlier and earlier.get("data") == record["data"]:
                record["tokens"] = earlier["tokens"]
        return record

    def _check_same_job(self, plans: Iterable[Plan]) -> None:
        if self.ranks.size > 1:
            whole = repr([(plan.recipe.settings(), plan.layout, self.options.no_eval) for plan in plans])
            if len(set(self.ranks.all_gather(hashlib.sha256(whole.encode()).digest()))) > 1:
                raise BitpressError("The ranks were given different jobs. To run each alone, pass --workers 1.")


def _is_same_job(planner: Planner, recipe: recipes.Recipe, earlier: dict[str, Any]) -> bool:
    """Whether the defaults of the first release give the source and the recipe that are on record."""
    try:
        plan = planner.plan(recipe.in_first_release(), Progress())
    except BitpressError:
        return False
    record = _record(planner.lazy.source, plan, Calibration())
    return not changes(earlier, earlier | {key: record[key] for key in ("source", "recipe")})


def _record(source: Source, plan: Plan, calibration: Calibration) -> dict[str, Any]:
    """All that shapes an output. It is stored there, so it holds no path and no text."""
    used = calibration if plan.recipe.needs_data else Calibration()
    return {
        "bitpress": FIRST_RELEASE if plan.recipe.first_release else __version__,  # the release whose defaults it has
        "source": {"name": source.location.name, "identity": source.identity()},
        "recipe": plan.recipe.settings(),
        "data": used.sources,
        "tokens": used.digest(),
    }


def _check_room_for_activations(budget: Budget) -> None:
    if budget.on_disk and budget.on_disk > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise BitpressError(
            f"{size(budget.on_disk)} of activations do not fit in memory, and {tempfile.gettempdir()} has {size(free)} "
            "free. Set TMPDIR to a larger disk, raise --max-memory, or use fewer --samples."
        )


def _dump(plan: Plan, several: bool) -> dump.Dump | None:
    if plan.options.dump is None:
        return None
    return dump.Dump(expanded(plan.options.dump) / (plan.recipe.name if several else ""))


def _check_verdicts(results: list[Result], max_kl: float | None) -> None:
    for result in results:
        if max_kl is not None and result.verdict is None:
            raise BitpressError(f"{result.out} is whole, but has no verdict to hold to --max-kl. Try `bitpress eval`.")
        if (verdict := result.verdict) and not verdict.passed:
            raise QualityError(
                f"{result.out} is whole, but {verdict.failure}. Use more bits, or --skip the worst layers "
                f"({', '.join(map(str, verdict.worst_layers))}). To accept it, raise --max-kl.",
                results,
            )

"""`bitpress.quantize`: one job from its options to finished folders."""

import hashlib
import inspect
import json
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, Protocol, cast, overload

import torch

from . import __version__, datafree, devices, dump
from . import recipe as recipes
from .calibration import Calibration, prepare
from .calibration.sources import DataSource, find_sources
from .checkpoint.card import model_card
from .checkpoint.location import locate
from .checkpoint.output import Output, claim
from .checkpoint.source import Source
from .configs import write_configs
from .errors import BitpressError, listing, reporting_disk_errors
from .model.linears import find_linears
from .model.skeleton import Skeleton
from .options import Options, StrPath
from .pipeline import Pipeline
from .plan import Plan, make_plan
from .progress import Progress
from .result import Result
from .target import Target

P = ParamSpec("P")


class _Job(Protocol[P]):
    @overload
    def __call__(self, model: StrPath, out: StrPath, *, scheme: list[str], **options: Any) -> list[Result]: ...  # type: ignore[overload-overlap]

    @overload
    def __call__(self, model: StrPath, out: StrPath, *args: P.args, **kwargs: P.kwargs) -> Result: ...


def _with_keywords_of(options: Callable[P, Options]) -> Callable[[Callable[..., object]], _Job[P]]:
    """Show `**options` as the fields of `Options`, to type checkers and to `help`."""

    def decorate(function: Callable[..., object]) -> _Job[P]:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keywords = inspect.signature(options).parameters.values()
        function.__signature__ = signature.replace(parameters=[*own, *keywords])  # type: ignore[attr-defined]
        return cast(_Job[P], function)

    return decorate


@_with_keywords_of(Options)
def quantize(model: StrPath, out: StrPath, **options: Any) -> Result | list[Result]:
    """Quantize `model`, a hub id or a folder, into the folder `out`.

    The keywords are the command's flags; see `Options`. Foreseeable failures raise `BitpressError`. A list of schemes
    gives a list of results, and if there are several, each has a folder of its own inside `out`.
    """
    began, folder = time.monotonic(), Path(out).expanduser()
    chosen, wanted = recipes.resolve(options)
    several = len(wanted) > 1
    with reporting_disk_errors(folder), Progress(chosen.log_level) as progress, ExitStack() as claims:
        device = devices.choose(chosen.device)
        data = find_sources(chosen) if any(recipe.needs_data for recipe in wanted) else []
        if chosen.data is not None and not data:
            progress.warn("Rounding to nearest does not calibrate, so --data is not read.")
        progress.phase("Reading the model")
        location = locate(model, chosen.revision)
        if chosen.dump is not None:
            dump.check_folder(Path(chosen.dump).expanduser(), folder, location.folder)
        folders = [folder / recipe.main.scheme.name if several else folder for recipe in wanted]
        outputs = [claims.enter_context(claim(path, location.folder)) for path in folders]
        try:
            by_output = _run(Source(location), data, chosen, dict(zip(outputs, wanted, strict=True)), device, progress)
        except torch.OutOfMemoryError as error:
            raise BitpressError(f"{device} ran out of memory. Use fewer --samples or a shorter --seq-len.") from error
    seconds = time.monotonic() - began
    results = [replace(by_output[one], out=one.folder, seconds=seconds, notes=progress.notes) for one in outputs]
    return results if several or isinstance(options.get("scheme"), list) else results[0]


def _run(
    source: Source,
    data: list[DataSource],
    options: Options,
    wanted: dict[Output, recipes.Recipe],
    device: torch.device,
    progress: Progress,
) -> dict[Output, Result]:
    stored = source.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    working = devices.working_dtype(device, stored) if options.dtype == "auto" and data else stored
    skeleton = Skeleton(source, working, options.trust_remote_code)
    found = find_linears(skeleton)
    plans = {output: make_plan(skeleton, found, recipe, stored, progress) for output, recipe in wanted.items()}
    if (options.alpha is not None or options.per_expert_smoothing) and not any(plan.smooths for plan in plans.values()):
        progress.warn("--alpha and --per-expert-smoothing have no effect unless --method has awq or smoothquant.")
    calibration = prepare(data, skeleton, options, progress)

    results: dict[Output, Result] = {}
    jobs = {output: _job(source, plan, _used(calibration, plan)) for output, plan in plans.items()}
    side_files = source.location.side_files(private=[item.path.resolve() for item in data if item.path])
    needed = 0
    for output, plan in list(plans.items()):
        manifest = output.finished(jobs[output]["fingerprint"])
        if manifest and options.dump is None:
            results[output] = replace(Result.from_dict(manifest["result"]), reused=True)
            del plans[output]
        else:
            needed += sum(spec.nbytes for spec in plan.layout.values())
            output.begin(needed, options.overwrite or bool(manifest), source.location.folder, side_files)

    if any(plan.recipe.needs_data for plan in plans.values()):
        calibration = calibration.with_answers(skeleton, options, device, progress)
    with ExitStack() as writing:
        targets = {
            output: writing.enter_context(
                Target(plan, output.staging, _dump(plan, calibration, len(wanted) > 1), device)
            )
            for output, plan in plans.items()
        }
        _write_tensors(skeleton, list(targets.values()), calibration, device, progress)
    for output, target in targets.items():
        results[output] = _publish(source, output, target, jobs[output], _used(calibration, target.plan), progress)
    return results


def _write_tensors(
    skeleton: Skeleton, targets: list[Target], calibration: Calibration, device: torch.device, progress: Progress
) -> None:
    passes: list[list[Target]] = [[]]
    for target in targets:
        datafree.copy_unchanged(skeleton, target, progress)
        if not target.plan.recipe.needs_data:
            datafree.round_to_nearest(skeleton, target, device, progress)
        elif target.plan.runs_twice:  # its statistics come from its own quantized model
            passes.append([target])
        else:
            passes[0].append(target)
    size = devices.batch_tokens(device)
    batches = calibration.batches(size) + ([] if skeleton.scans_in_chunks else calibration.openings(size))
    for together in filter(None, passes):
        Pipeline(skeleton, together, device, progress).run(batches)


def _used(calibration: Calibration, plan: Plan) -> Calibration:
    return calibration if plan.recipe.needs_data else Calibration()


def _job(source: Source, plan: Plan, calibration: Calibration) -> dict[str, Any]:
    job = {
        "source": {"name": source.location.name, "identity": source.identity()},
        "recipe": plan.recipe.settings(),
        "data": calibration.sources,
    }
    whole = json.dumps([job, calibration.digest()], sort_keys=True)
    return job | {"fingerprint": hashlib.sha256(whole.encode()).hexdigest()}


def _dump(plan: Plan, calibration: Calibration, several: bool) -> dump.Dump | None:
    if plan.options.dump is None:
        return None
    folder = Path(plan.options.dump).expanduser() / (plan.recipe.main.scheme.name if several else "")
    return dump.Dump(folder, (row.ids for row in _used(calibration, plan).rows))


def _publish(
    source: Source, output: Output, target: Target, job: dict[str, Any], calibration: Calibration, progress: Progress
) -> Result:
    plan = target.plan
    if target.starved:
        progress.warn(f"Few calibration tokens or none reached {listing(target.starved, 4)}. More data would help.")
    progress.phase("Saving")
    result = _result(source, plan, calibration, target.starved)
    write_configs(output.staging, source, plan.format, plan.contents, target.summaries)
    recipes.write(output.staging, plan.recipe, [item["name"] for item in job["data"] if item["kind"] != "built-in"])
    card = model_card(source.location, job["recipe"], job["data"], result)
    (output.staging / "README.md").write_text(card, encoding="utf-8", errors="replace")
    output.publish({"bitpress": __version__, **job, "result": result.to_dict()})
    return result


def _result(source: Source, plan: Plan, calibration: Calibration, starved: dict[str, int]) -> Result:
    """Holds no path and no time, as it is stored in the output."""
    scheme, count = plan.recipe.main.scheme, sum(linear.count for linear in plan.schemes)
    left: dict[str, list[str]] = {}
    for item in plan.left:
        left.setdefault(item.reason, []).append(item.name)
    return Result(
        out=Path(),
        scheme=scheme.name,
        method=scheme.method,
        format=plan.format.name,
        group_size=scheme.grid.group_size,
        weight_scales=scheme.weight_scales,
        linears=len(plan.schemes),
        quantized_share=count / (count + sum(source.specs[name].numel for name in plan.copies)),
        bits_per_weight=plan.bits_per_weight,
        size_bytes=sum(spec.nbytes for spec in plan.layout.values()),
        left=left,
        starved=starved,
        data=calibration.use(),
        engines=plan.format.engines(plan.contents),
    )

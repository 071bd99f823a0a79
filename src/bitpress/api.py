"""`bitpress.quantize`: one job from its options to a finished folder."""

import errno
import hashlib
import inspect
import json
import shutil
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ParamSpec, Protocol, cast

import torch

from . import __version__, devices
from .calibration import Calibration, prepare
from .calibration.sources import DataSource, find_sources
from .checkpoint.card import model_card
from .checkpoint.location import locate
from .checkpoint.output import Output, claim, write_json
from .checkpoint.shards import ShardWriter
from .checkpoint.source import Source
from .errors import BitpressError, listing
from .model.skeleton import Skeleton
from .options import Options, StrPath, parse_size
from .pipeline import Pipeline
from .plan import Plan, make_plan
from .progress import Progress
from .result import Result

P = ParamSpec("P")


class _Job(Protocol[P]):
    def __call__(self, model: StrPath, out: StrPath, *args: P.args, **kwargs: P.kwargs) -> Result: ...


def _with_keywords_of(options: Callable[P, Options]) -> Callable[[Callable[..., Result]], _Job[P]]:
    """Show `**options` as the fields of `Options`, to type checkers and to `help`."""

    def decorate(function: Callable[..., Result]) -> _Job[P]:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        keywords = inspect.signature(options).parameters.values()
        function.__signature__ = signature.replace(parameters=[*own, *keywords])  # type: ignore[attr-defined]
        return cast(_Job[P], function)

    return decorate


@_with_keywords_of(Options)
def quantize(model: StrPath, out: StrPath, **options: Any) -> Result:
    """Quantize `model`, a hub id or a folder, into the folder `out`.

    The keywords are the command's flags; see `Options`. Foreseeable failures raise `BitpressError`.
    """
    began = time.monotonic()
    chosen, folder = Options(**options), Path(out).expanduser()
    try:
        with Progress(chosen.log_level) as progress:
            device = devices.choose(chosen.device)
            data = find_sources(chosen, progress)
            progress.phase("Reading the model")
            location = locate(model, chosen.revision)
            with claim(folder, location.folder) as output:
                result = _run(Source(location), data, output, chosen, device, progress)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BitpressError(f"The disk of {folder} is full ({error.strerror}). Make room and run again.") from error
        raise BitpressError(f"{error}. Mend that and run again.") from error
    except torch.OutOfMemoryError as error:
        raise BitpressError(f"{device} ran out of memory. Use fewer --samples or a shorter --seq-len.") from error
    return replace(result, out=folder, seconds=time.monotonic() - began, notes=progress.notes)


def _run(
    source: Source, data: list[DataSource], output: Output, options: Options, device: torch.device, progress: Progress
) -> Result:
    stored = source.dtype if options.dtype == "auto" else getattr(torch, options.dtype)
    working = devices.working_dtype(device, stored) if options.dtype == "auto" and data else stored
    skeleton = Skeleton(source, working, options.trust_remote_code)
    plan = make_plan(skeleton, options, stored, progress)
    calibration = prepare(data, skeleton, options, progress)

    recipe = options.recipe() | {"group_size": plan.grid.group_size}
    job = {
        "source": {"name": source.location.name, "identity": source.identity()},
        "recipe": recipe,
        "data": calibration.sources,
    }
    fingerprint = hashlib.sha256(json.dumps([job, calibration.digest()], sort_keys=True).encode()).hexdigest()
    if manifest := output.finished(fingerprint):
        return replace(Result.from_dict(manifest["result"]), reused=True)

    side_files = source.location.side_files(private=[item.path.resolve() for item in data if item.path])
    size = sum(spec.nbytes for spec in plan.layout.values())
    output.begin(size + sum((source.location.folder / name).stat().st_size for name in side_files), options.overwrite)
    for name in side_files:
        (output.staging / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.location.folder / name, output.staging / name)

    calibration = calibration.with_answers(skeleton, options, device, progress)
    writer = ShardWriter(output.staging, plan.layout, parse_size(options.max_shard_size))
    pipeline = Pipeline(skeleton, plan, options, device, writer, progress)
    pipeline.run(calibration.batches(devices.batch_tokens(device)))
    if pipeline.starved:
        progress.warn(f"Few calibration tokens or none reached {listing(pipeline.starved, 4)}. More data would help.")
    if pipeline.unfactorized:
        progress.warn(f"{listing(pipeline.unfactorized)} had unusable statistics, and were rounded to nearest.")

    progress.phase("Saving")
    result = _result(source, plan, options, calibration, pipeline.starved)
    _write_configs(output.staging, source, plan)
    card = model_card(source.location, recipe, calibration.sources, result)
    (output.staging / "README.md").write_text(card, encoding="utf-8", errors="replace")
    output.publish({"bitpress": __version__, **job, "fingerprint": fingerprint, "result": result.to_dict()})
    return result


def _result(source: Source, plan: Plan, options: Options, calibration: Calibration, starved: dict[str, int]) -> Result:
    """Holds no path and no time, as it is stored in the output."""
    count = sum(linear.count for linear in plan.linears)
    specs = [spec for item in plan.linears for spec in plan.format.layout(*item.shape, plan.grid, plan.dtype).values()]
    left: dict[str, list[str]] = {}
    for item in plan.left:
        left.setdefault(item.reason, []).append(item.name)
    return Result(
        out=Path(),
        scheme=options.scheme,
        method=options.method,
        format=options.format,
        group_size=plan.grid.group_size,
        linears=len(plan.linears),
        quantized_share=count / (count + sum(source.specs[name].numel for name in plan.copies)),
        bits_per_weight=8 * sum(spec.nbytes for spec in specs) / count,
        size_bytes=sum(spec.nbytes for spec in plan.layout.values()),
        left=left,
        starved=starved,
        data=calibration.use(),
    )


def _write_configs(folder: Path, source: Source, plan: Plan) -> None:
    def revised(config: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if key != "quantization_config"}
        kept |= {
            key: revised(value) for key, value in kept.items() if key.endswith("_config") and isinstance(value, dict)
        }
        if plan.dtype != source.dtype:
            kept |= {key: str(plan.dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if key in kept}
        return kept

    config = revised(source.config)
    if "_name_or_path" in config and not source.location.commit:
        config["_name_or_path"] = source.location.name
    quantization = plan.format.config(plan.grid, plan.left_modules())
    write_json(folder / "config.json", config | {"quantization_config": quantization})
    if plan.format.SIDE_CONFIG:
        write_json(folder / plan.format.SIDE_CONFIG, quantization)

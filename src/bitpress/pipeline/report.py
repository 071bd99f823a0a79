"""`bitpress_report.json`, and the page that shows it. Both hold names and numbers only: no text, notes or paths."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, median
from typing import Any

import jinja2

from .. import __version__
from ..checkpoint.output import write_json
from ..config.schemes import Scheme
from ..model.linears import Linear
from ..model.siblings import in_any_expert
from ..planning.plan import Plan
from ..planning.types import unit_of
from ..result import Result
from ..runtime.devices import CPU, peak_memory
from ..runtime.display import size
from .job import Job
from .writer import OutputWriter, Record

VERSION = 1
NAME = "bitpress_report"
FAR, NEGLIGIBLE = 2.5, 0.05  # a relative error stands out above FAR times the median, unless it is below this
LEAST_KL = 1e-9
_SUMMARY = ("scheme", "method", "format", "group_size", "linears", "quantized_share", "bits_per_weight", "size_bytes")


def write_report(
    folder: Path, job: Job, writer: OutputWriter, record: Record, result: Result, choice: dict[str, Any] | None
) -> None:
    """`choice` is a target's, as `Sizing.choose` gives it."""
    job.progress.step(None)
    report = {
        "version": VERSION,
        "bitpress": __version__,
        "source": job.lazy.source.location.name,
        **{key: getattr(result, key) for key in _SUMMARY},
        "data": result.data and asdict(result.data),
        "verdict": result.verdict and asdict(result.verdict),
        "layers": [_layer(job, index, linears, record) for index, linears in enumerate(writer.plan.blocks)],
        "tensors": record.errors,
        "weight_errors": record.weight_errors or record.errors,
        "moved_far": moved_far(writer.plan, record),
        "target": choice and {key: value for key, value in choice.items() if key != "types"},
        "types": _types(writer.plan),
        "seconds": {phase.lower(): round(seconds, 2) for phase, seconds in job.progress.seconds.items()},
        "ranks": job.ranks.size,
        "resumed_layers": writer.resumed,
        "memory": {
            "peak_bytes": peak_memory(CPU),
            "planned_bytes": job.budget.host_peak,
            "gpu_peak_bytes": None if job.device == CPU else peak_memory(job.device),
            "gpu_planned_bytes": job.budget.gpu_peak,
            "spilled_bytes": job.budget.on_disk,
        },
    }
    write_json(folder / f"{NAME}.json", report)
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
    pages.filters |= {"size": size, "percent": "{:.1%}".format, "count": "{:,}".format}
    page = pages.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    projections = list(dict.fromkeys(name for layer in report["layers"] for name in layer["projections"]))
    html = page.render(
        report, projections=projections, plot=choice and _plot(choice), grade=result.verdict and result.verdict.grade
    )
    (folder / f"{NAME}.html").write_text(html, "utf-8", "replace")


def moved_far(plan: Plan, record: Record) -> dict[str, float]:
    """Linears whose weights moved far more than others of their scheme, with their relative errors.

    Error feedback can trade a matrix's weights for a few calibration tokens, which its outputs on those do not show.
    """
    by_scheme: dict[Scheme, dict[str, float]] = {}
    for linear, scheme in plan.schemes.items():
        if linear.name in record.weight_errors:
            by_scheme.setdefault(scheme, {})[linear.name] = record.weight_errors[linear.name]
    found: dict[str, float] = {}
    for errors in by_scheme.values():
        limit = max(FAR * median(errors.values()), NEGLIGIBLE)
        found |= {name: error for name, error in errors.items() if error > limit}
    return found


def _types(plan: Plan) -> dict[str, dict[str, Any]]:
    """The type and the bits of each unit that a recipe or a target gave one."""
    types, bits, weights = plan.recipe.all_types, Counter[str](), Counter[str]()
    for name, spec in plan.layout.items() if types else ():
        module, _, part = name.rpartition(".")
        bits[unit_of(plan.format, module)] += 8 * spec.nbytes * (part != "bias")
    for name, shape in plan.contents.shapes.items() if types else ():
        weights[unit_of(plan.format, name)] += math.prod(shape)
    return {x: {"type": types[x], "bits": round(bits[x] / weights[x], 3)} for x in weights if x in types}


def _plot(choice: dict[str, Any]) -> dict[str, Any]:
    """Places in percent of the picture: size to the right, and the KL's logarithm upward."""
    points = [(count, math.log10(max(kl, LEAST_KL))) for count, kl in choice["curve"]]
    (left, *_, right), heights = [count for count, _ in points], [height for _, height in points]
    low, high = math.floor(min(heights)), math.floor(max(heights)) + 1

    def place(count: float, height: float) -> tuple[float, float]:
        return round(100 * (count - left) / max(right - left, 1), 2), round(100 * (high - height) / (high - low), 2)

    return {
        "line": [place(*point) for point in points],
        "chosen": place(choice["size_bytes"], math.log10(max(choice["predicted_kl"], LEAST_KL))),
        "levels": {f"{10.0**height:g}": place(left, height)[1] for height in range(low, high + 1)},
        "sizes": {25 * step: size(left + (right - left) * step / 4) for step in range(5)},
    }


def _layer(job: Job, index: int, linears: Sequence[Linear], record: Record) -> dict[str, Any]:
    """The error of a projection of the experts is the root of the mean square over them."""
    errors: dict[str, list[float]] = {}
    tokens: dict[int, int] = {}
    for linear in linears:
        if linear.name in record.errors:
            role = in_any_expert(job.lazy.in_block(linear.module if linear.expert is not None else linear.parameter))
            errors.setdefault(role.removesuffix(".weight"), []).append(record.errors[linear.name] ** 2)
        if linear.name in record.tokens:
            tokens[linear.number or 0] = record.tokens[linear.name]
    return {
        "layer": index,
        "projections": {role: round(math.sqrt(fmean(squares)), 6) for role, squares in errors.items()},
        "tokens_per_expert": [tokens[number] for number in sorted(tokens)],
    }

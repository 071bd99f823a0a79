"""`bitpress_report.json`, and the page that shows it. Both hold names and numbers only: no text, notes or paths."""

import math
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
from ..result import Result
from ..runtime.devices import CPU, peak_memory
from ..runtime.display import size
from .job import Job
from .writer import OutputWriter, Record

VERSION = 1
NAME = "bitpress_report"
FAR, NEGLIGIBLE = 2.5, 0.05  # a relative error stands out above FAR times the median, unless it is below this
_SUMMARY = ("scheme", "method", "format", "group_size", "linears", "quantized_share", "bits_per_weight", "size_bytes")


def write_report(folder: Path, job: Job, writer: OutputWriter, record: Record, result: Result) -> None:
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
    html = page.render(report, projections=projections, grade=result.verdict and result.verdict.grade)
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

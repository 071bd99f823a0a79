"""The last step of a run: the configs, the recipe, the report and the card, and then the commit."""

import heapq
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import recipe as recipes
from ..checkpoint import rescaling
from ..checkpoint.card import model_card
from ..checkpoint.output import Output
from ..configs import write_configs
from ..engines import server_command
from ..errors import listing
from ..model.skeleton import Skeleton
from ..planning import Plan
from ..result import Result
from .job import Job, outcome
from .report import moved_far, write_report
from .target import Target

WORST_LINEARS = 5


def use_of(skeleton: Skeleton, plan: Plan) -> dict[str, Any]:
    """The fields of `Result` that follow from today's rules, even for an output that was made earlier."""
    return {
        "engines": plan.engines,
        "source_bytes": skeleton.source.stored_bytes(),
        "auto_class": skeleton.model.auto_class_name,
        "server": server_command(plan.engines, plan.options),
    }


def publish(job: Job, output: Output, target: Target, about: dict[str, Any]) -> Result:
    """`about` is the job as the manifest records it."""
    source, plan, progress = job.skeleton.source, target.plan, job.progress
    progress.phase("Saving")
    record = target.whole_record()
    for warning in (warning for warning in record.warnings if warning not in progress.notes):
        progress.warn(warning)
    if record.starved:
        layers = {job.skeleton.block_of(linear.parameter) for linear in plan.schemes if linear.name in record.starved}
        progress.warn(
            f"Few calibration tokens or none reached {len(record.starved):,} linears in {len(layers)} layers. "
            "More data would help."
        )
    if moved := moved_far(plan, record):
        progress.warn(
            f"The weights of {listing(moved, 4)} moved far more than the others'. --skip them if the KL is high."
        )
    result = Result(
        **outcome(source, plan),
        out=Path(),  # as it is stored in the output, it holds no path and no time
        verdict=target.verdict,
        worst_linears=dict(heapq.nlargest(WORST_LINEARS, record.errors.items(), key=lambda item: item[1])),
        starved=record.starved,
        data=job.calibration.use() if plan.recipe.needs_data else None,
        **use_of(job.skeleton, plan),
    )
    write_configs(output.staging, source, plan.format, plan.contents, record.summaries, plan.options.dtype != "auto")
    if plan.folds and not plan.recipe.first_release:  # whose finished layers have no factors on record
        rescaling.write(output.staging, record.rescaled, record.vectors)
        progress.note("Channels are rescaled. To fit an adapter of the source: bitpress convert ADAPTER NEW --for OUT")
    recipes.write(output.staging, plan.recipe, [item["name"] for item in about["data"] if item["kind"] != "built-in"])
    write_report(output.staging, job, target, record, result)
    card = model_card(source.location, about["recipe"], about["data"], result)
    (output.staging / "README.md").write_text(card, encoding="utf-8", errors="replace")
    output.publish(about | {"result": result.to_dict()})
    return replace(result, resumed_layers=target.resumed)

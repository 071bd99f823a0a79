"""The last step of a run: the configs, the recipe, the report and the card, and then the commit."""

import heapq
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..checkpoint import rescaling
from ..checkpoint.card import model_card
from ..checkpoint.output import Output
from ..errors import listing
from ..planning import recipe as recipes
from ..planning.engines import server_command
from ..planning.plan import Plan
from ..result import Result
from .configs import write_configs
from .job import Job
from .report import moved_far, write_report
from .writer import OutputWriter

WORST_LINEARS = 5


def use_of(plan: Plan) -> dict[str, Any]:
    """The fields of `Result` that follow from today's rules, even for an output that was made earlier."""
    server = server_command(plan.engines, plan.options)
    if blueprint := plan.blueprint:
        names = {"MODEL/FILE": f"MODEL/{next(iter(blueprint.files))}", "NAME": blueprint.name.lower()}
        server = [names.get(word, word) for word in server]
    return {
        "engines": plan.engines,
        "source_bytes": plan.lazy.source.stored_bytes(),
        "auto_class": plan.lazy.model.auto_class_name,
        "server": server,
    }


def publish(job: Job, output: Output, writer: OutputWriter, about: dict[str, Any]) -> Result:
    """`about` is the job as the manifest records it."""
    source, plan, progress = job.lazy.source, writer.plan, job.progress
    progress.phase("Saving")
    record = writer.whole_record()
    for warning in record.warnings:
        progress.warn(warning)
    if record.starved:
        layers = {job.lazy.block_of(linear.parameter) for linear in plan.schemes if linear.name in record.starved}
        progress.warn(
            f"Few calibration tokens or none reached {len(record.starved):,} linears in {len(layers)} layers. "
            "More data would help."
        )
    if moved := moved_far(plan, record):
        progress.warn(
            f"The weights of {listing(moved, 4)} moved far more than the others'. --skip them if the KL is high."
        )
    result = Result(
        **plan.outcome(),
        out=Path(),  # as it is stored in the output, it holds no path and no time
        verdict=writer.verdict,
        worst_linears=dict(heapq.nlargest(WORST_LINEARS, record.errors.items(), key=lambda item: item[1])),
        starved=record.starved,
        data=job.calibration.use() if plan.recipe.needs_data else None,
        **use_of(plan),
    )
    if plan.blueprint:
        (output.staging / "Modelfile").write_text(plan.blueprint.modelfile())
    else:
        write_configs(
            output.staging, source, plan.format, plan.contents, record.summaries, plan.options.dtype != "auto"
        )
    if plan.folds and not plan.recipe.first_release:  # that release recorded no factors
        rescaling.write(output.staging, record.rescaled, record.vectors)
        progress.note("Channels are rescaled. To fit an adapter of the source: bitpress convert ADAPTER NEW --for OUT")
    recipes.write(output.staging, plan.recipe, [item["name"] for item in about["data"] if item["kind"] != "built-in"])
    write_report(output.staging, job, writer, record, result, about.get("choice"))
    card = model_card(source.location, about["recipe"], about["data"], result)
    output.publish(about | {"result": result.to_dict()}, card)
    return replace(result, resumed_layers=writer.resumed)

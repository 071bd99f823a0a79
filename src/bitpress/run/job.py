"""All that is settled before any work: the plans, the calibration rows, the memory and the time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import devices, engines
from ..calibration import Calibration
from ..checkpoint.source import Source, Stored
from ..costs.memory import Budget
from ..costs.timing import Timing
from ..costs.workload import Workload, measure_workload
from ..fitting import Fitting
from ..formats.reader import QuantizedCheckpoint
from ..model.linears import Found, find_linears
from ..model.outline import Outline
from ..model.skeleton import Skeleton
from ..options import Options
from ..planning import Plan, choose, lay_out
from ..progress import Progress
from ..recipe import Recipe
from ..team import ALONE, Team
from ..verdict.decoded import Decoded


def open_model(
    source: Source, options: Options, device: torch.device, to_run: bool = True, config: Stored | None = None
) -> Skeleton:
    """Unless `--dtype` is given, a model that is to run does so in the fastest type that is safe.

    `config` is a checkpoint of the source, if the model is to be built as that describes it.
    """
    free, stored = options.dtype == "auto", stored_dtype(source, options)
    working = devices.working_dtype(device, stored) if free and to_run else stored
    halved = free and working == torch.float32 != devices.fast_float(device)
    return Skeleton(source, working, options.trust_remote_code, halved, config)


def open_alone(stored: QuantizedCheckpoint, options: Options) -> Decoded:
    """A checkpoint with no source at hand: its own config says where each tensor belongs."""
    outline = Outline(stored.location, options.trust_remote_code, stored.names)
    skeleton = open_model(outline, options, devices.CPU, to_run=False)
    return Decoded.of(skeleton, stored, devices.CPU)


def stored_dtype(source: Source, options: Options) -> torch.dtype:
    return source.dtype if options.dtype == "auto" else getattr(torch, options.dtype)


class Planner:
    def __init__(self, source: Source, options: Options, recipes: Sequence[Recipe], device: torch.device) -> None:
        self._options, self._dtype = options, stored_dtype(source, options)
        self.skeleton = open_model(source, options, device, any(recipe.needs_data for recipe in recipes))
        self.found: Found = find_linears(self.skeleton)
        self.fitting = Fitting(self.skeleton, self.found, self._dtype)

    def plan(self, recipe: Recipe, progress: Progress) -> Plan:
        picked = self.fitting.pick(recipe, engines.Serving.of(recipe.options))
        plan = lay_out(self.skeleton, choose(self.skeleton, self.found, picked, self._dtype, progress))
        if plan.format.name != recipe.format.name:
            progress.note(f"Using --format {plan.format.name}, which the engine reads.")
        if caveat := plan.format.caveat(plan.contents):
            progress.warn(caveat)
        if self._options.per_expert_smoothing and plan.smooths and not plan.contents.of_experts:
            progress.warn("--per-expert-smoothing has no effect: no experts are quantized.")
        return plan

    def workload(self, plans: Sequence[Plan], calibration: Calibration, ranks: int) -> Workload:
        rows = [len(row.ids) + self._options.generate for row in calibration.rows]
        openings = 0 if self.skeleton.scans_in_chunks else len(calibration.opening_tokens)
        held = [len(row) for row in calibration.held.rows] if calibration.held else []
        return measure_workload(self.skeleton, self.found[0], plans, rows, openings, held, ranks)


@dataclass(frozen=True)
class Job:
    skeleton: Skeleton
    calibration: Calibration
    device: torch.device
    budget: Budget
    timing: Timing
    progress: Progress
    team: Team = ALONE

    def with_answers(self, options: Options) -> "Job":
        if not options.generate:
            return self
        answered = self.team.leads and self.calibration.with_answers(self.skeleton, options, self.device, self.progress)
        return replace(self, calibration=self.team.leaders(answered or self.calibration))


def outcome(source: Source, plan: Plan) -> dict[str, Any]:
    """The fields of `Outcome`."""
    scheme, count = plan.recipe.main.scheme, plan.quantized_weights
    left: dict[str, list[str]] = {}
    for item in plan.left:
        left.setdefault(item.reason, []).append(item.name)
    return {
        "scheme": scheme.name,
        "method": scheme.method,
        "format": plan.format.name,
        "group_size": scheme.grid.group_size,
        "weight_scales": scheme.weight_scales,
        "linears": len(plan.contents.schemes),
        "quantized_share": count / (count + sum(source.specs[name].numel for name in plan.copies)),
        "bits_per_weight": plan.bits_per_weight,
        "size_bytes": plan.contents.size_bytes,
        "left": left,
    }

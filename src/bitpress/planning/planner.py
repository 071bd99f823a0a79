"""From a source and its recipes to plans, and from those and the calibration data to the work of each pass."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from ..calibration import Calibration
from ..checkpoint.source import Source
from ..config.options import Options
from ..distributed.ranks import Ranks
from ..errors import OptionError
from ..model.lazy import open_model, stored_dtype
from ..model.linears import find_linears
from ..runtime.progress import Progress
from .choosing import choose
from .costs.workload import Workload, measure_workload
from .engines import Serving
from .fitting import Fitting
from .plan import Plan
from .recipe import Recipe
from .schedule import schedule
from .sizing import Sizing

if TYPE_CHECKING:
    from .gguf import GgufPlanner


class Planner:
    def __init__(self, source: Source, options: Options, recipes: Sequence[Recipe], device: torch.device) -> None:
        self._options, self._dtype, self._device = options, stored_dtype(source, options), device
        self.lazy = open_model(source, options, device, any(recipe.needs_data for recipe in recipes))
        self._found = find_linears(self.lazy)
        self.fitting = Fitting(self.lazy, self._found, self._dtype)

    def plan(self, recipe: Recipe, progress: Progress) -> Plan:
        picked = self.fitting.pick(recipe, Serving.of(recipe.options))
        plan = self._laid_out(self.fitting.with_parts(picked) if recipe.options.targets else picked, progress)
        plan = self._for_target(plan, progress) if recipe.options.targets else plan
        if plan.format.name != recipe.format.name:
            progress.note(f"Using --format {plan.format.name}, which the engine reads.")
        if caveat := plan.format.caveat(plan.contents):
            progress.warn(caveat)
        if self._options.per_expert_smoothing and plan.smooths and not plan.contents.of_experts:
            progress.warn("--per-expert-smoothing has no effect: no experts are quantized.")
        return plan

    def _laid_out(self, recipe: Recipe, progress: Progress) -> Plan:
        plan = choose(self.lazy, self._found, recipe, self._dtype, progress)
        return self._gguf.typed(plan, progress) if plan.format.name == "gguf" else plan

    def _for_target(self, plan: Plan, progress: Progress) -> Plan:
        if self.lazy.head is None:
            raise OptionError("A target needs a language model, and this one writes no text. Choose a --scheme.")
        recipe = plan.recipe
        sizing = Sizing(
            plan,
            lambda types: self._laid_out(replace(recipe, chosen=types), progress),
            lambda types: plan.format.takes_any_mix or self.fitting.loads(replace(recipe, chosen=types)),
            progress,
        )
        return replace(sizing.retyped(sizing.guess()), sizing=sizing)

    @cached_property
    def _gguf(self) -> "GgufPlanner":
        from .gguf import GgufPlanner  # which takes a second to import

        return GgufPlanner(self.lazy, self._found[0], self._options)

    def passes(self, plans: Sequence[Plan], calibration: Calibration, ranks: Ranks) -> list[Workload]:
        schedules = schedule(self.lazy, plans, self._device, ranks, calibration.held is not None)
        return [measure_workload(one, self._found[0], calibration, self._options.generate) for one in schedules]

"""Fits a job to an engine: picks what the user left open, and finds the nearest options that work."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ..config.options import flag
from ..errors import BitpressError
from ..formats import FORMATS, Contents, holding
from ..model.lazy import LazyModel
from ..model.linears import Found
from ..result import NOT_CHECKED, EngineFit
from ..runtime.progress import Progress
from .choosing import choose
from .engines import VERSIONS, Serving, is_checked, refusal, support, usual_reader
from .plan import Plan
from .recipe import GGUF_DEFAULT, GROUP_SIZES, Recipe

TP_SIZES = (1, 2, 4, 8, 16)
MOST_REMEDIES = 3
_ONE_CHANGE: list[dict[str, Any]] = [
    {},
    *({"group_size": size} for size in GROUP_SIZES),
    {"format": None},
    {"format": None, "group_size": None},
    {"asymmetric": False},
    *({"activations": kind} for kind in ("dynamic", "static")),
    {"dtype": "bfloat16"},
]
_OTHER_SCHEMES = ("w4a16", "fp8", "w8a8", "w8a16", GGUF_DEFAULT)


class Fitting:
    def __init__(self, lazy: LazyModel, found: Found, dtype: torch.dtype) -> None:
        self._lazy, self._dtype = lazy, dtype
        # One expert stands for all, or trying a few dozen options on a large model would take a minute.
        self._found = [linear for linear in found[0] if not linear.number], found[1]
        self._tried: dict[str, Plan | None] = {}

    def pick(self, recipe: Recipe, serving: Serving) -> Recipe:
        """The recipe with the first format and group size that the engine loads, where the user left those open."""
        if serving.engine is None:
            return recipe
        # Failing that, with those that it would load on some GPU, so that the refusal is about the real obstacle.
        for asked in (serving, Serving(serving.engine)):
            for candidate in self._open_choices(recipe):
                if self._loads(candidate, asked):
                    return candidate
        return recipe

    def loads(self, recipe: Recipe) -> bool:
        """Whether the engine that was asked for does, or else the format's usual one."""
        return bool(self._loads(recipe, _serving(recipe)))

    def with_parts(self, recipe: Recipe) -> Recipe:
        """The recipe with all that `--also` can add, and that the engine's loader has read in a model of this class."""
        for part in recipe.format.adds:
            more = replace(recipe, options=replace(recipe.options, also=[*(recipe.options.also or ()), part]))
            plan = self._loads(more, serving := _serving(recipe))
            if plan and part in plan.draft.outside.values() and is_checked(str(serving.engine), plan.draft):
                recipe = more
        return recipe

    def fits(self, recipe: Recipe, plan: Plan) -> dict[str, EngineFit]:
        """`recipe` is what the user gave, and `plan` what became of it."""
        # GGUF and MLX have engines of their own, which are of no interest for the other formats, nor those for them.
        servers = {name for format in FORMATS.values() if not format.quantizes_ends for name in format.readers}
        shown = {*(plan.format.readers if plan.format.quantizes_ends else servers), Serving.of(recipe.options).engine}
        return {engine: self.fit(recipe, plan, engine) for engine in VERSIONS if engine in shown}

    def fit(self, recipe: Recipe, plan: Plan, engine: str) -> EngineFit:
        serving = replace(Serving.of(recipe.options), engine=engine)
        said = support(engine, plan.format.name, plan.contents, serving)
        reason, loads = (None, None) if said == NOT_CHECKED else (said, said is None)
        sizes = [tp for tp in TP_SIZES if not _refusal(plan.recipe, plan.contents, replace(serving, tp=tp, ep=None))]
        sizes = [] if plan.format.quantizes_ends else sizes
        found = list(islice(self._remedies(recipe, plan, serving), 2 * MOST_REMEDIES)) if reason else []
        least = dict.fromkeys(" ".join(one) for one in found if not any(set(other) < set(one) for other in found))
        return EngineFit(loads, reason, VERSIONS[engine], sizes, list(least)[:MOST_REMEDIES])

    def _remedies(self, recipe: Recipe, plan: Plan, serving: Serving) -> Iterator[list[str]]:
        ranks = max(serving.tp or 1, serving.ep or 1)
        by_expert = [{"tp": tp, "ep": ranks} for tp in (ranks, 1) if plan.contents.of_experts and ranks > 1]
        nearest = sorted(TP_SIZES, key=lambda tp: max(tp / ranks, ranks / tp))
        by_tensor = [{"tp": tp, "ep": serving.ep and 1} for tp in nearest if serving.tp or serving.ep]
        other_schemes = [{"scheme": name, "format": None, "group_size": None} for name in _OTHER_SCHEMES]
        for kind in (by_expert, _ONE_CHANGE, by_tensor, other_schemes):
            found = (self._remedy(recipe, plan, serving, changes) for changes in kind)
            yield from islice(filter(None, found), 1 if kind in (by_expert, by_tensor) else 2)

    def _remedy(self, recipe: Recipe, plan: Plan, serving: Serving, changes: dict[str, Any]) -> list[str] | None:
        """The flags that differ from the plan's, if with these changes the engine loads it."""
        try:
            changed = recipe.changed(**changes)
        except BitpressError:
            return None
        serving = replace(Serving.of(changed.options), engine=serving.engine)
        same_size = changed.options.schemes == recipe.options.schemes
        for candidate in self._open_choices(changed):
            if choice := self._loads(candidate, serving, plan.contents.size_bytes * same_size):
                old, new = (one.settings() | one.main.scheme.settings() for one in (plan.recipe, choice.recipe))
                names = [name for name in dict.fromkeys([*changes, "format", "group_size"]) if new[name] != old[name]]
                if not same_size and recipe.options.group_size is None:
                    names = [name for name in names if name != "group_size"]
                return [f"{flag(x)} {new[x]}" if new[x] else f"without {flag(x)}" for x in names]
        return None

    def _open_choices(self, recipe: Recipe) -> Iterator[Recipe]:
        options = recipe.options
        for name in [options.format] if options.format else holding(options.schemes[0]):
            with suppress(BitpressError):
                in_format = recipe.changed(format=name)
                settled = in_format.main.sized or in_format.main.scheme.has_fixed_groups
                sizes = GROUP_SIZES[:1] if settled else GROUP_SIZES
                yield from (replace(in_format, largest_group=size) for size in sizes)

    def _loads(self, recipe: Recipe, serving: Serving, size_bytes: int = 0) -> Plan | None:
        key = repr([recipe.largest_group, recipe.chosen, recipe.settings() | {"tp": None, "ep": None}])
        if key not in self._tried:
            self._tried[key] = None
            with suppress(BitpressError):
                dtype = self._dtype if recipe.options.dtype == "auto" else getattr(torch, recipe.options.dtype)
                self._tried[key] = choose(self._lazy, self._found, recipe, dtype, Progress())
        if (choice := self._tried[key]) is None:
            return None
        assert serving.engine is not None
        said = support(serving.engine, recipe.format.name, choice.draft, replace(serving, size_bytes=size_bytes))
        # Where some outputs of this class are known to load, one that was never tried is no choice and no remedy.
        refused = is_checked(serving.engine, choice.draft) if said == NOT_CHECKED else said
        return None if refused else replace(choice, recipe=replace(choice.recipe, options=recipe.options))


def _serving(recipe: Recipe) -> Serving:
    serving = Serving.of(recipe.options)
    return replace(serving, engine=serving.engine or usual_reader(recipe.format.name))


def _refusal(recipe: Recipe, contents: Contents, serving: Serving) -> str | None:
    assert serving.engine is not None
    return refusal(serving.engine, recipe.format.name, contents, serving)

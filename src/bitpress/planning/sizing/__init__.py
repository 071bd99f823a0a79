"""Fits an output to a size: the types that each unit may take, their bytes, and the best choice for given harms."""

import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from ...config.options import FIT, parse_size
from ...config.schemes import Scheme
from ...errors import OptionError
from ...model.linears import Linear
from ...model.siblings import is_expert
from ...runtime.display import size
from ...runtime.progress import Progress
from ..plan import Plan
from ..types import candidates, unit_of, with_type
from .allocation import Table, allocate, total, upgraded
from .serving_room import room_for_weights

CURVE_POINTS = 32
LEAST_HARM = 1 / 8  # of the median unit's, weight for weight
HEADER_SLACK = 16  # bytes for each tensor, by which its entry in a header may grow with its type

Types = Mapping[str, str]


class Unit(NamedTuple):
    linears: list[Linear]
    """Those in blocks."""
    schemes: dict[str, Scheme]
    """By type."""


class Sizing:
    """`plan` has the recipe's scheme. `retyped` gives it other types, and `loads` says if the engine takes those."""

    def __init__(
        self, plan: Plan, retyped: Callable[[Types], Plan], loads: Callable[[Types], bool], progress: Progress
    ) -> None:
        members = _members(plan)
        self.retyped, self.units = retyped, _units(plan, members, loads)
        layout = cache(
            lambda shape, scheme: sum(x.nbytes for x in plan.format.layout(shape, scheme, plan.dtype).values())
        )
        self._sizes: dict[str, dict[str, float]] = {}
        self._weights: dict[str, int] = {}
        planned = 0
        for name, (_, schemes) in self.units.items():
            shapes = [plan.draft.shapes[one] for one in members[name]]
            self._sizes[name] = {kind: sum(layout(x, scheme) for x in shapes) for kind, scheme in schemes.items()}
            self._weights[name] = sum(map(math.prod, shapes))
            planned += sum(layout(x, plan.draft.schemes[members[name][0]]) for x in shapes)

        self._fixed = plan.container(Path()).file_bytes + HEADER_SLACK * len(plan.layout) - planned
        self._room = self._room_for_units(plan, planned, progress)

    def guess(self) -> dict[str, str]:
        """Types of the right size for use before anything is measured. They take all weights to matter alike."""
        weights = self._weights
        harms = {
            name: {kind: weights[name] / 4 ** (8 * count / weights[name]) for kind, count in own.items()}
            for name, own in self._sizes.items()
        }
        return allocate(self._sizes, harms, self._room)

    def choose(self, measured: Table) -> dict[str, Any]:
        """The choice as an output records it: the types, their predicted KL, and that of other sizes."""
        sizes, harms = self._sizes, self._trusted(measured)
        types, (least, most) = allocate(sizes, harms, self._room), self._span()
        rooms = (least + (most - least) * (step / CURVE_POINTS) ** 1.5 for step in range(CURVE_POINTS + 1))
        tried = [types, *(upgraded(sizes, harms, room) for room in rooms)]
        # The least harm makes the choice cautious, and is no prediction.
        likely = {**harms, **{name: own for name, own in measured.items() if any(own.values())}}
        chosen, *curve = ([int(self._fixed + total(sizes, x)), float(f"{total(likely, x):.4g}")] for x in tried)
        return {"types": types, "size_bytes": chosen[0], "predicted_kl": chosen[1], "curve": curve}

    def _trusted(self, measured: Table) -> Table:
        """What the rows never reach, such as a tower, is taken to matter as much as the median unit.

        Gradients show only what small errors do, so no dense linear is believed to matter far less than that one. Nor
        to matter less at all, on a grid whose errors lean one way.
        """
        reached = {name: own for name, own in measured.items() if any(own.values())}

        @cache
        def typical(kind: str) -> float:
            return median([own[kind] / self._weights[name] for name, own in reached.items() if kind in own] or [0])

        def harm(name: str, kind: str) -> float:
            if name not in reached:
                return self._weights[name] * (typical(kind) or 1 / self._sizes[name][kind] ** 2)
            linears, schemes = self.units[name]
            share = 0 if not linears or is_expert(name) else 1 if schemes[kind].grid.biased else LEAST_HARM
            return max(reached[name][kind], share * self._weights[name] * typical(kind))

        return {name: {kind: harm(name, kind) for kind in own} for name, own in self._sizes.items()}

    def _span(self) -> tuple[float, float]:
        least, most = (sum(pick(own.values()) for own in self._sizes.values()) for pick in (min, max))
        return least, most

    def _room_for_units(self, plan: Plan, planned: int, progress: Progress) -> float:
        options, (least, most), count = plan.options, self._span(), plan.quantized_weights
        if isinstance(bits := options.target_bits, float):
            fixed = plan.bits_per_weight * count / 8 - planned
            room, flag = bits * count / 8 - fixed, "--target-bits"
            smallest, largest = (f"{math.ceil(800 * (fixed + x) / count) / 100:.2f}" for x in (least, most))
        else:
            asked = str(options.target_size)
            room = room_for_weights(plan.lazy, options, progress) if asked == FIT else parse_size(asked)
            room, flag = room - self._fixed, "--target-size"
            smallest, largest = (f"{self._fixed + x:.0f}B ({size(self._fixed + x)})" for x in (least, most))
        if room < least:
            others = "" if plan.ends else " GGUF and MLX go lower, as they quantize the embeddings too."
            raise OptionError(f"That size cannot be reached. The least is {flag} {smallest}.{others}")
        if room > most:
            progress.note(f"The largest types come to only {flag} {largest}.")
        return room


def _members(plan: Plan) -> dict[str, list[str]]:
    """The matrices of each unit that the recipe gives no type."""
    members: dict[str, list[str]] = {}
    for name in plan.draft.schemes:
        if (unit := unit_of(plan.format, name)) not in plan.recipe.types:
            members.setdefault(unit, []).append(name)
    if not members:
        raise OptionError("The recipe's [types] leaves a target nothing to choose. Remove the table, or lines of it.")
    return members


def _units(plan: Plan, members: Mapping[str, list[str]], loads: Callable[[Types], bool]) -> dict[str, Unit]:
    format, contents, linears = plan.format, plan.draft, {linear.name: linear for linear in plan.schemes}
    # Engines have other limits for experts than for dense linears, and for each part outside the layers.
    roles = {unit: contents.outside.get(names[0]) or is_expert(unit) for unit, names in members.items()}
    # If the engine is not known to load the plain scheme either, that is said elsewhere.
    able = cache(lambda kind, role: not loads({}) or loads({unit: kind for unit in members if roles[unit] == role}))
    units = {}
    for unit, names in members.items():
        scheme, inputs = contents.schemes[names[0]], contents.shapes[names[0]][1]
        own = [linears[name] for name in names if name in linears]
        typed = {kind: with_type(format, scheme, kind, inputs) for kind in candidates(format, inputs)}
        # Errors that lean one way are cancelled only in the blocks. In the embeddings they ruin the model.
        sound = {kind: one for kind, one in typed.items() if own or not one.grid.biased}
        units[unit] = Unit(own, {kind: one for kind, one in sound.items() if able(kind, roles[unit])})
    return units

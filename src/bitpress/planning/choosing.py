"""Chooses the scheme of each linear, and those to leave, from the recipe, their shapes and the engine's rules."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from glob import escape
from typing import Any

import torch
from torch import nn

from ..config.options import Options
from ..config.schemes import Scheme, make_scheme
from ..errors import BitpressError, OptionError, listing
from ..formats import check_contents
from ..model import linears as kinds
from ..model.lazy import LazyModel
from ..model.linears import Found, Left, Linear, matcher
from ..model.siblings import fused_name, kind_of
from ..runtime.progress import Progress
from .engines import Serving, to_add, to_leave, usual_reader
from .outside import Outside
from .plan import FOR_ENGINE, ODD_SHAPE, SKIPPED, Plan
from .recipe import GROUP_SIZES, Recipe, Rule, scale_dtype
from .types import unit_of, with_type

ODD_SHARE = 0.05  # at most this share of the weights is left for its shape, unless the user chose the group size
_UNASKED = (kinds.OUTSIDE, kinds.SHARED, kinds.NOT_LINEAR, kinds.CONVERTED, kinds.UNUSED, ODD_SHAPE)


def choose(lazy: LazyModel, found: Found, recipe: Recipe, dtype: torch.dtype, progress: Progress) -> Plan:
    options, format = recipe.options, recipe.format
    linears, left = list(found[0]), list(found[1])

    def leave(chosen: set[Linear], reason: str) -> None:
        left.extend(Left(linear.name, linear.module, linear.count, reason) for linear in linears if linear in chosen)
        linears[:] = [linear for linear in linears if linear not in chosen]

    leave(_unwanted(linears, left, options, progress), SKIPPED)
    outside = Outside(lazy, recipe, left)
    rules = _rules(linears, outside.items, recipe, progress)
    # GGUF has narrower types to fall back on, so there each matrix gets its own once all are known.
    grouped = [] if format.name == "gguf" else linears
    odd = _with_siblings(linears, [linear for linear in grouped if _is_odd(linear, rules[linear])])
    if _count(odd) <= ODD_SHARE * _count(linears) and format.skips:
        leave(odd, ODD_SHAPE)
    _check_coverage(linears, left, options)

    stored, settled = scale_dtype(format, options.scale_dtype, dtype), {}
    for rule in dict.fromkeys([recipe.main, *recipe.layers, *rules.values()]):
        scheme = _with_group_size(rule, [linear for linear in grouped if rules[linear] is rule], recipe, progress)
        settled[rule] = replace(rule, scheme=replace(scheme, scale_dtype=stored))
    recipe = replace(recipe, main=settled[recipe.main], layers=[settled[rule] for rule in recipe.layers])
    schemes = {linear: settled[rules[linear]].scheme for linear in linears}

    plan = Plan(lazy, recipe, dtype, found[0], schemes, left)
    plan = outside.added_to(plan, progress)
    plan = _with_types(plan) if recipe.all_types else plan
    check_contents(format, plan.draft)
    if recipe.first_release or "*" in options.only:
        return plan
    engine = Serving.of(options).engine or usual_reader(format.name)
    return _with_added(_without_misread(plan, engine, progress), engine, progress)


def _with_types(plan: Plan) -> Plan:
    format, types = plan.format, plan.recipe.all_types
    units = {linear: unit_of(format, linear.name) for linear in plan.schemes | plan.towers}
    if unknown := sorted(plan.recipe.types.keys() - {*units.values(), *plan.ends}):
        raise OptionError(
            f"The recipe's [types] names {listing(unknown, 3)}, but no such matrices are quantized in this model and "
            f"format. Remove those lines, or spell them like {next(iter(units.values()))}."
        )

    def typed(unit: str, scheme: Scheme, inputs: int) -> Scheme:
        return with_type(format, scheme, types[unit], inputs) if unit in types else scheme

    schemes, towers = (
        {linear: typed(units[linear], scheme, linear.shape[1]) for linear, scheme in own.items()}
        for own in (plan.schemes, plan.towers)
    )
    ends = {x: typed(x, scheme, plan.lazy.source.specs[plan.tensor_of(x)].shape[1]) for x, scheme in plan.ends.items()}
    return replace(plan, schemes=schemes, towers=towers, ends=ends)


def _without_misread(plan: Plan, engine: str, progress: Progress) -> Plan:
    """Leaves the linears that the engine reads only in floating point."""
    misread, linears = to_leave(engine, plan.format.name, plan.draft), list(plan.schemes)
    if not misread:
        return plan
    lost = _with_siblings(linears, (one for one in linears if (kind_of(one.name), plan.schemes[one]) in misread))
    obstacle = f"{engine} does not load {next(iter(misread.values()))}"
    if len(lost) == len(linears):
        raise OptionError(f"{obstacle}, which leaves nothing to quantize. Loosen --skip or --only.")
    progress.warn(
        f"{obstacle}, so {_count(lost) / _count(linears):.0%} of the linears' weights stay in floating point: "
        f"{listing((one.name for one in linears if one in lost), 4)}. To quantize them all the same, pass --only '*'."
    )
    left = plan.left + [Left(one.name, one.module, one.count, FOR_ENGINE) for one in linears if one in lost]
    return replace(plan, schemes={one: scheme for one, scheme in plan.schemes.items() if one not in lost}, left=left)


def _with_added(plan: Plan, engine: str, progress: Progress) -> Plan:
    """Adds the matrices that the engine reads only quantized, such as a tower's."""
    entries, scheme = to_add(engine, plan.draft.model), replace(plan.recipe.main.scheme, method="rtn")
    names = [item.name for item in plan.left if any(_is_added(plan.lazy, item, entry) for entry in entries)]
    if not names:
        return plan
    widths = (plan.lazy.source.specs[f"{name}.weight"].shape[1] for name in names)
    if scheme.static or any(width % scheme.grid.group_width(width) for width in widths):
        raise OptionError(
            f"{engine} reads {listing(names, 4)} only quantized, and no calibration reaches them. "
            "Use --activations dynamic and --weight-scales channel."
        )
    progress.note(f"{engine} reads {listing(names, 4)} only quantized, so they are rounded to nearest.")
    rounded = dict.fromkeys(names, scheme)
    return replace(plan, left=[item for item in plan.left if item.name not in rounded], rounded=rounded)


def _is_added(lazy: LazyModel, item: Left, entry: Mapping[str, Any]) -> bool:
    """Whether this entry of the engine's `quantized_too` names the matrix."""
    spec = lazy.source.specs.get(f"{item.name}.weight")
    if item.reason != entry["reason"] or spec is None or any(matcher(glob)(item) for glob in entry.get("but", ())):
        return False
    if item.reason != kinds.TOWER:
        return True
    owner, _, attribute = item.module.rpartition(".")
    parent = lazy.model.get_submodule(owner)
    multiple = entry.get("multiples", {}).get(type(parent).__name__, 1)
    return isinstance(getattr(parent, attribute), nn.Linear) and not any(side % multiple for side in spec.shape)


def _unwanted(linears: list[Linear], left: list[Left], options: Options, progress: Progress) -> set[Linear]:
    skipped = _matched("--skip", options.skip, linears, left, progress)
    return skipped | (set(linears) - _matched("--only", options.only, linears, (), progress) if options.only else set())


def _rules(linears: list[Linear], outside: list[Left], recipe: Recipe, progress: Progress) -> dict[Linear, Rule]:
    rules = dict.fromkeys(linears, recipe.main)
    if dense := recipe.format.for_dense():
        dictated = Rule((), make_scheme(dense, method=recipe.main.scheme.method), sized=True)
        rules |= {linear: dictated for linear in linears if not linear.is_expert}
    for rule in reversed(recipe.layers):
        rules |= dict.fromkeys(_matched("The recipe's match", rule.globs, linears, outside, progress), rule)
    return rules


def _matched(
    flag: str, globs: Sequence[str], linears: list[Linear], others: Sequence[Left], progress: Progress
) -> set[Linear]:
    found: set[Linear] = set()
    for glob in globs:
        matches = matcher(glob)
        hits = set(filter(matches, linears))
        if not hits and not any(map(matches, others)):
            example = f" Globs match whole names, such as {linears[-1].name}; try '*{glob}*'." if linears else ""
            raise OptionError(f"{flag} {glob!r} matches no linear that can be quantized.{example}")
        found |= hits
    widened = _with_siblings(linears, found)
    if added := [linear.name for linear in linears if linear in widened and linear not in found]:
        progress.warn(f"{flag} also takes {listing(added)}, which engines fuse with what it names.")
    return widened


def _with_siblings(linears: list[Linear], some: Iterable[Linear]) -> set[Linear]:
    fused = {fused_name(linear.name) for linear in some}
    return {linear for linear in linears if fused_name(linear.name) in fused} if fused else set()


def _count(items: Iterable[Linear | Left]) -> int:
    return sum(item.count for item in items)


def _check_coverage(linears: list[Linear], left: list[Left], options: Options) -> None:
    unasked = [item for item in left if item.reason in _UNASKED]
    if options.skip:
        matchers = [matcher(glob) for glob in options.skip]
        unasked = [item for item in unasked if not any(matches(item) for matches in matchers)]
    asked = _count(item for item in left if item.reason == SKIPPED)
    if _count(unasked) > _count(linears) + asked and not options.only:
        largest = max(unasked, key=lambda item: item.count).reason
        names = listing(item.name for item in unasked if item.reason == largest)
        raise BitpressError(
            f"Most of this model's linear weights cannot be quantized ({largest}: {names}). "
            "To quantize the rest all the same, pass --only '*'."
        )
    if not linears:
        raise OptionError("Nothing is left to quantize. Loosen --skip or --only.")


def _is_odd(linear: Linear, rule: Rule) -> bool:
    """Whether no usual group size fits it."""
    scheme = rule.scheme
    if scheme.weight_scales != "group" or (rule.sized and not scheme.has_fixed_groups):
        return False
    return linear.shape[0] < 32 or linear.shape[1] % (scheme.grid.group_size if scheme.has_fixed_groups else 32) != 0


def _with_group_size(rule: Rule, linears: list[Linear], recipe: Recipe, progress: Progress) -> Scheme:
    scheme, format, widths = rule.scheme, recipe.format, {linear.shape[1] for linear in linears}
    if scheme.weight_scales != "group" or not linears:
        return scheme
    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
    size = scheme.grid.group_size
    if not (rule.sized or scheme.has_fixed_groups):
        size = next(
            (size for size in fitting if size <= min(recipe.largest_group, format.largest_group)), GROUP_SIZES[-1]
        )
        if fitting:
            suits = "" if size == fitting[0] else " and suits the engine"
            progress.note(f"Using groups of {size}, the largest of 128, 64 and 32 that divides every width{suits}.")
    if misfits := [linear for linear in linears if linear.shape[1] % size]:
        sizes = ", ".join(str(width) for width in sorted(widths) if width % size)
        globs = dict.fromkeys(f"--skip '*.{escape(linear.name.rpartition('.')[2])}'" for linear in misfits)
        other = "another --scheme" if scheme.has_fixed_groups else f"--group-size {fitting[0] if fitting else -1}"
        raise OptionError(
            f"A group size of {size} does not divide the input width ({sizes}) of "
            f"{listing((linear.name for linear in misfits), 20)}. Use {other}"
            + ("." if len(misfits) == len(linears) else f", or {' '.join(globs)}.")
        )
    return scheme.with_group_size(size, format.rounds_scales_to_fp8)

"""Decides what becomes of every tensor, from the config and the tensor headers, before any work is done."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import translate
from functools import cache, cached_property
from glob import escape
from typing import Any, cast

import torch
from torch import nn

from .checkpoint import Spec
from .engines import Serving, readers, to_add, to_leave, usual_reader
from .errors import BitpressError, OptionError, listing
from .formats import Contents, Format, check_contents
from .grids import Fp8ScaledIntGrid
from .model import linears as kinds
from .model.architecture import architecture_of
from .model.cache import Attention, find_attention
from .model.linears import Found, Left, Linear
from .model.siblings import fused_name, kind_of, matrix_name
from .model.skeleton import Skeleton
from .options import Options
from .progress import Progress
from .recipe import GROUP_SIZES, Recipe, Rule, scale_dtype
from .schemes import Scheme, make_scheme
from .stats import Needs

ODD_SHARE = 0.05  # so few weights may be left for their shape, unless the user chose the group size
TWIN_SHARE = 1 / 3  # all rows would give 6% less KL, in 1.6 times the time

SKIPPED = "by --skip or --only"
ODD_SHAPE = "odd shape"
FOR_ENGINE = "as the engine needs"
_UNASKED = (kinds.OUTSIDE, kinds.SHARED, kinds.NOT_LINEAR, kinds.CONVERTED, kinds.UNUSED, ODD_SHAPE)


@dataclass(frozen=True)
class Plan:
    recipe: Recipe
    """With the group sizes that were chosen."""
    schemes: dict[Linear, Scheme]
    blocks: list[list[Linear]]
    """What to quantize in each block."""
    left: list[Left]
    attentions: list[Attention]
    """Those that get scales for their cache."""
    contents: Contents
    rounded: dict[str, Scheme]
    """Matrices that no calibration reaches, but that the engine reads only quantized, by their modules' names."""
    copies: dict[str, str]
    """Source tensors that are carried over, and their names in the output."""
    held_back: set[str]
    """Those of them that smoothing or tuning may change."""
    layout: dict[str, Spec]
    """Every tensor of the output."""

    @property
    def options(self) -> Options:
        return self.recipe.options

    @property
    def format(self) -> Format:
        return self.recipe.format

    @property
    def dtype(self) -> torch.dtype:
        return self.contents.dtype

    @cached_property
    def layers(self) -> set[int]:
        """The blocks in which there is something to do."""
        return {item.block for items in (self.schemes, self.attentions) for item in items}

    @cached_property
    def engines(self) -> dict[str, str | None]:
        return readers(self.format.name, self.contents, Serving.of(self.options))

    @cached_property
    def quantized_weights(self) -> int:
        return sum(outputs * inputs for outputs, inputs in self.contents.shapes.values())

    @cached_property
    def bits_per_weight(self) -> float:
        copied = set(self.copies.values())
        own = (spec.nbytes for name, spec in self.layout.items() if name not in copied and not name.endswith(".bias"))
        return 8 * sum(own) / self.quantized_weights

    @cached_property
    def siblings(self) -> dict[str, list[Linear]]:
        """The linears in each matrix of the engine."""
        matrices: dict[str, list[Linear]] = {}
        for linear in self.schemes:
            matrices.setdefault(matrix_name(linear.name), []).append(linear)
        return matrices

    @cached_property
    def smooths(self) -> bool:
        return any(scheme.smoothing for scheme in self.schemes.values())

    @cached_property
    def folds(self) -> bool:
        return any(map(self.format.folds, set(self.schemes.values())))

    @cached_property
    def twin_share(self) -> float:
        """Of the rows, those that go through the quantized model too."""
        return 0 if not self.runs_twice else 1 if self.tunes else TWIN_SHARE

    @cached_property
    def runs_twice(self) -> bool:
        """Whether a quantized copy of the activations runs beside the source's."""
        return self.options.effort == "best" and any(scheme.makes_up_for_errors for scheme in self.schemes.values())

    def couples(self, linear: Linear) -> bool:
        """Whether its outputs are solved together, where it is known how they are coupled. That takes longer."""
        scheme, effort = self.schemes.get(linear), self.options.effort
        if scheme is None or not scheme.uses_gptq or linear.is_expert:
            return False
        return effort == "best" or (effort == "balanced" and scheme.bits <= 4)

    @cached_property
    def tunes(self) -> bool:
        return self.runs_twice and any(scheme.tunable for scheme in self.schemes.values())

    @cached_property
    def needs(self) -> Needs:
        schemes = set(self.schemes.values())
        gram = any(scheme.makes_up_for_errors or scheme.smoothing == "awq" for scheme in schemes)
        inputs = any(scheme.static or self.format.has_input_factor(scheme) for scheme in schemes)
        return Needs(gram, ranges=inputs or self.smooths or self.options.dump is not None or not gram)


@dataclass(frozen=True)
class Choice:
    """What becomes of each linear."""

    recipe: Recipe
    """With the group sizes that were chosen."""
    schemes: dict[Linear, Scheme]
    left: list[Left]
    contents: Contents
    rounded: dict[str, Scheme]


def choose(skeleton: Skeleton, found: Found, recipe: Recipe, dtype: torch.dtype, progress: Progress) -> Choice:
    options, format = recipe.options, recipe.format
    linears, left = list(found[0]), list(found[1])

    def leave(chosen: set[Linear], reason: str) -> None:
        left.extend(Left(linear.name, linear.module, linear.count, reason) for linear in linears if linear in chosen)
        linears[:] = [linear for linear in linears if linear not in chosen]

    leave(_unwanted(linears, left, options, progress), SKIPPED)
    rules = _rules(linears, recipe, progress)
    odd = _with_siblings(linears, [linear for linear in linears if _is_odd(linear, rules[linear])])
    if _count(odd) <= ODD_SHARE * _count(linears) and format.skips:
        leave(odd, ODD_SHAPE)
    _check_coverage(linears, left, options)

    stored, settled = scale_dtype(format, options.scale_dtype, dtype), {}
    for rule in dict.fromkeys([recipe.main, *recipe.layers, *rules.values()]):
        scheme = _with_group_size(rule, [linear for linear in linears if rules[linear] is rule], recipe, progress)
        settled[rule] = replace(rule, scheme=replace(scheme, scale_dtype=stored))
    recipe = replace(recipe, main=settled[recipe.main], layers=[settled[rule] for rule in recipe.layers])
    schemes = {linear: settled[rules[linear]].scheme for linear in linears}

    contents = describe(skeleton, found[0], schemes, left, dtype, kv_cache=options.kv_cache is not None)
    check_contents(format, contents)
    choice = Choice(recipe, schemes, left, contents, {})
    if recipe.first_release or "*" in options.only:
        return choice
    engine = Serving.of(options).engine or usual_reader(format.name)
    return _with_added(skeleton, found, _without_misread(skeleton, found, choice, engine, progress), engine, progress)


def _without_misread(skeleton: Skeleton, found: Found, choice: Choice, engine: str, progress: Progress) -> Choice:
    """Leaves the linears that the engine reads only in floating point."""
    misread, linears = to_leave(engine, choice.recipe.format.name, choice.contents), list(choice.schemes)
    if not misread:
        return choice
    lost = _with_siblings(linears, (one for one in linears if (kind_of(one.name), choice.schemes[one]) in misread))
    obstacle = f"{engine} does not load {next(iter(misread.values()))}"
    if len(lost) == len(linears):
        raise OptionError(f"{obstacle}, which leaves nothing to quantize. Loosen --skip or --only.")
    progress.warn(
        f"{obstacle}, so {_count(lost) / _count(linears):.0%} of the linears' weights stay in floating point: "
        f"{listing((one.name for one in linears if one in lost), 4)}. To quantize them all the same, pass --only '*'."
    )
    left = choice.left + [Left(one.name, one.module, one.count, FOR_ENGINE) for one in linears if one in lost]
    schemes = {linear: scheme for linear, scheme in choice.schemes.items() if linear not in lost}
    contents = describe(skeleton, found[0], schemes, left, choice.contents.dtype, choice.contents.kv_cache)
    return replace(choice, schemes=schemes, left=left, contents=contents)


def _with_added(skeleton: Skeleton, found: Found, choice: Choice, engine: str, progress: Progress) -> Choice:
    """Adds the matrices that the engine reads only quantized, such as a tower's."""
    entries, scheme = to_add(engine, choice.contents.model), replace(choice.recipe.main.scheme, method="rtn")
    names = [item.name for item in choice.left if any(_is_added(skeleton, item, entry) for entry in entries)]
    if not names:
        return choice
    shapes = {name: cast(tuple[int, int], skeleton.source.specs[f"{name}.weight"].shape) for name in names}
    if scheme.static or any(inputs % scheme.grid.group_width(inputs) for _, inputs in shapes.values()):
        raise OptionError(
            f"{engine} reads {listing(names, 4)} only quantized, and no calibration reaches them. "
            "Use --activations dynamic and --weight-scales channel."
        )
    progress.note(f"{engine} reads {listing(names, 4)} only quantized, so they are rounded to nearest.")
    left, rounded = [item for item in choice.left if item.name not in shapes], dict.fromkeys(names, scheme)
    contents = describe(skeleton, found[0], choice.schemes, left, choice.contents.dtype, choice.contents.kv_cache)
    contents = replace(contents, schemes={**contents.schemes, **rounded}, shapes={**contents.shapes, **shapes})
    return replace(choice, left=left, contents=contents, rounded=rounded)


def _is_added(skeleton: Skeleton, item: Left, entry: Mapping[str, Any]) -> bool:
    """Whether this entry of the engine's `quantized_too` names the matrix."""
    spec = skeleton.source.specs.get(f"{item.name}.weight")
    if item.reason != entry["reason"] or spec is None or any(_matcher(glob)(item) for glob in entry.get("but", ())):
        return False
    if item.reason != kinds.TOWER:
        return True
    owner, _, attribute = item.module.rpartition(".")
    parent = skeleton.model.get_submodule(owner)
    multiple = entry.get("multiples", {}).get(type(parent).__name__, 1)
    return isinstance(getattr(parent, attribute), nn.Linear) and not any(side % multiple for side in spec.shape)


def lay_out(skeleton: Skeleton, choice: Choice) -> Plan:
    recipe, schemes, format = choice.recipe, choice.schemes, choice.recipe.format
    blocks: list[list[Linear]] = [[] for _ in skeleton.blocks]
    for linear in schemes:
        blocks[linear.block].append(linear)
    attentions = find_attention(skeleton) if recipe.options.kv_cache else []
    copies = _copies(skeleton, list(schemes))
    for name in choice.rounded:
        del copies[f"{name}.weight"]
    changing = {scheme for scheme in set(schemes.values()) if format.folds(scheme) or scheme.tunable}
    changed = {linear.block for linear, scheme in schemes.items() if scheme in changing}
    held_back = {name for index in changed for name in _own_sources(skeleton, index) if name in copies}
    layout = _layout(skeleton, schemes, attentions, copies, format, choice.contents)
    contents = replace(choice.contents, size_bytes=sum(spec.nbytes for spec in layout.values()))
    return Plan(recipe, schemes, blocks, choice.left, attentions, contents, choice.rounded, copies, held_back, layout)


def _unwanted(linears: list[Linear], left: list[Left], options: Options, progress: Progress) -> set[Linear]:
    skipped = _matched("--skip", options.skip, linears, left, progress)
    return skipped | (set(linears) - _matched("--only", options.only, linears, (), progress) if options.only else set())


def _rules(linears: list[Linear], recipe: Recipe, progress: Progress) -> dict[Linear, Rule]:
    rules = dict.fromkeys(linears, recipe.main)
    if dense := recipe.format.for_dense():
        dictated = Rule((), make_scheme(dense, method=recipe.main.scheme.method), sized=True)
        rules |= {linear: dictated for linear in linears if not linear.is_expert}
    for rule in reversed(recipe.layers):
        rules |= dict.fromkeys(_matched("The recipe's match", rule.globs, linears, (), progress), rule)
    return rules


def _matched(
    flag: str, globs: Sequence[str], linears: list[Linear], others: Sequence[Left], progress: Progress
) -> set[Linear]:
    found: set[Linear] = set()
    for glob in globs:
        matches = _matcher(glob)
        hits = set(filter(matches, linears))
        if not hits and not any(map(matches, others)):
            example = f" Globs match whole names, such as {linears[-1].name}; try '*{glob}*'." if linears else ""
            raise OptionError(f"{flag} {glob!r} matches no linear that can be quantized.{example}")
        found |= hits
    widened = _with_siblings(linears, found)
    if added := [linear.name for linear in linears if linear in widened and linear not in found]:
        progress.warn(f"{flag} also takes {listing(added)}, which engines fuse with what it names.")
    return widened


def _matcher(glob: str) -> Callable[[Linear | Left], bool]:
    pattern = re.compile(translate(glob))
    return lambda item: any(pattern.match(name + end) for name in (item.name, item.module) for end in ("", ".weight"))


def _with_siblings(linears: list[Linear], some: Iterable[Linear]) -> set[Linear]:
    fused = {fused_name(linear.name) for linear in some}
    return {linear for linear in linears if fused_name(linear.name) in fused} if fused else set()


def _count(items: Iterable[Linear | Left]) -> int:
    return sum(item.count for item in items)


def _check_coverage(linears: list[Linear], left: list[Left], options: Options) -> None:
    unasked = [item for item in left if item.reason in _UNASKED]
    if options.skip:
        matchers = [_matcher(glob) for glob in options.skip]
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
        size = next((size for size in fitting if size <= recipe.largest_group), GROUP_SIZES[-1])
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
    if scheme.name == "w4a8" and size == 128 and format.rounds_scales_to_fp8:
        return replace(scheme, grid=Fp8ScaledIntGrid(size, 4))
    return replace(scheme, grid=replace(scheme.grid, group_size=size))


def _own_sources(skeleton: Skeleton, block: int) -> list[str]:
    return [skeleton.origins[name][0].name for name in skeleton.parameters(block) if name not in skeleton.tied]


def describe(
    skeleton: Skeleton,
    linears: Sequence[Linear],
    schemes: Mapping[Linear, Scheme],
    left: list[Left],
    dtype: torch.dtype,
    kv_cache: bool,
) -> Contents:
    """`linears` are all that could be quantized, and `schemes` has those that are."""
    names = [name for item in left if item.reason != kinds.EMBEDDING for name in (item.name, item.module)]
    return Contents(
        schemes={linear.name: scheme for linear, scheme in schemes.items()},
        left=list(dict.fromkeys(names + [whole for whole in map(fused_name, names) if whole.endswith("experts")])),
        dtype=dtype,
        spellings={linear.name: linear.module for linear in schemes},
        skipped=[item.name for item in left if item.reason in (SKIPPED, ODD_SHAPE, FOR_ENGINE)],
        kv_cache=kv_cache,
        shapes={linear.name: linear.shape for linear in schemes},
        model=architecture_of(skeleton, linears, schemes),
    )


def _copies(skeleton: Skeleton, linears: list[Linear]) -> dict[str, str]:
    """Driven by the source's own list, so that tensors which the model class ignores are kept too."""
    replaced = {linear.origin for linear in linears}
    replaced |= {skeleton.origins[linear.stacked_bias][0].name for linear in linears if linear.stacked_bias}
    copies = {name: name for name in skeleton.source.specs if name not in replaced}

    # Engines want tied embeddings once, under the embedding's name.
    for head, embedding in skeleton.model.all_tied_weights_keys.items():
        if skeleton.in_head(head) and head in skeleton.origins:
            as_head, as_embedding = (skeleton.origins[name][0].name for name in (head, embedding))
            if as_head == as_embedding:
                if as_head.endswith(".".join(head.split(".")[-2:])):
                    copies[as_head] = embedding
            elif skeleton.source.same(as_head, as_embedding):
                del copies[as_head]
    return copies


def _layout(
    skeleton: Skeleton,
    schemes: Mapping[Linear, Scheme],
    attentions: list[Attention],
    copies: dict[str, str],
    format: Format,
    contents: Contents,
) -> dict[str, Spec]:
    source, dtype, layout = skeleton.source, contents.dtype, {}
    parameters = {origin.name: name for name, origins in skeleton.origins.items() for origin in origins}
    for name, new_name in copies.items():
        spec = source.specs[name]
        recast = dtype != source.dtype == spec.dtype
        keep = not recast or skeleton.needs_float32(parameters.get(name, name), dtype)
        layout[new_name] = spec if keep else Spec(spec.shape, dtype)
    parts_of, biased = cache(format.layout), {linear.name for linear in schemes if linear.stacked_bias}
    for name, scheme in contents.schemes.items():
        layout |= {f"{name}.{part}": spec for part, spec in parts_of(contents.shapes[name], scheme, dtype).items()}
        if name in biased:
            layout[f"{name}.bias"] = Spec(contents.shapes[name][:1], dtype)
    scale = format.encode_kv_scale(torch.ones(()), dtype)
    for attention in attentions:
        layout |= {f"{attention.name}.{part}": Spec(tuple(scale.shape), scale.dtype) for part in format.kv_scales or ()}
    return layout

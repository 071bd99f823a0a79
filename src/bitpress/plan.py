"""Decides what becomes of every tensor, from the config and the tensor headers, before any work is done."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fnmatch import translate
from glob import escape

import torch

from .checkpoint import Spec
from .errors import BitpressError, OptionError, listing
from .formats import FORMATS, Format
from .grids import IntGrid
from .model import linears as kinds
from .model.linears import Left, Linear, find_linears
from .model.siblings import fused_name
from .model.skeleton import Skeleton
from .options import Options
from .progress import Progress

GROUP_SIZES = (128, 64, 32)
ODD_SHARE = 0.05  # so few weights may be left for their shape, unless the user chose the group size

SKIPPED = "by --skip or --only"
ODD_SHAPE = "odd shape"
_UNASKED = (kinds.OUTSIDE, kinds.SHARED, kinds.NOT_LINEAR, kinds.CONVERTED, kinds.UNUSED, ODD_SHAPE)


@dataclass(frozen=True)
class Plan:
    grid: IntGrid
    format: Format
    dtype: torch.dtype
    blocks: list[list[Linear]]
    """What to quantize in each block."""
    left: list[Left]
    copies: dict[str, str]
    """Source tensors that are carried over, and their names in the output."""
    layout: dict[str, Spec]
    """Every tensor of the output."""

    @property
    def linears(self) -> list[Linear]:
        return [linear for block in self.blocks for linear in block]

    def left_modules(self) -> list[str]:
        """What the quantization config must exempt, in the source's spelling and in transformers'."""
        names = [name for item in self.left if item.reason != kinds.EMBEDDING for name in (item.name, item.module)]
        experts = [whole for whole in map(fused_name, names) if whole.endswith("experts")]
        return list(dict.fromkeys(names + experts))


def make_plan(skeleton: Skeleton, options: Options, dtype: torch.dtype, progress: Progress) -> Plan:
    format = FORMATS[options.format]
    linears, left = find_linears(skeleton)

    def leave(chosen: set[Linear], reason: str) -> None:
        left.extend(Left(linear.name, linear.module, linear.count, reason) for linear in linears if linear in chosen)
        linears[:] = [linear for linear in linears if linear not in chosen]

    leave(_unwanted(linears, left, options, progress), SKIPPED)
    if options.group_size is None:
        odd = _with_siblings(linears, [linear for linear in linears if linear.shape[1] % 32 or linear.shape[0] < 32])
        if _count(odd) <= ODD_SHARE * _count(linears):
            leave(odd, ODD_SHAPE)
    _check_coverage(linears, left, options)

    grid = IntGrid(options.bits, _group_size(linears, options, progress), not options.asymmetric, options.signed_scales)
    _check_format(linears, format, grid, options)
    if caveat := format.caveat(grid):
        progress.warn(caveat)
    if options.format == "compressed-tensors" and (what := _beyond_transformers(linears, left, grid)):
        progress.warn(f"transformers' own loader (5.27) cannot read {what}. Serve this output with vLLM or SGLang.")

    blocks: list[list[Linear]] = [[] for _ in skeleton.blocks]
    for linear in linears:
        blocks[linear.block].append(linear)
    copies = _copies(skeleton, linears)
    return Plan(grid, format, dtype, blocks, left, copies, _layout(skeleton, linears, copies, format, grid, dtype))


def _unwanted(linears: list[Linear], left: list[Left], options: Options, progress: Progress) -> set[Linear]:
    def matched(flag: str, globs: Sequence[str], others: Sequence[Left]) -> set[Linear]:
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

    skipped = matched("--skip", options.skip, left)
    return skipped | (set(linears) - matched("--only", options.only, ()) if options.only else set())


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


def _group_size(linears: list[Linear], options: Options, progress: Progress) -> int:
    widths = {linear.shape[1] for linear in linears}
    fitting = [size for size in GROUP_SIZES if not any(width % size for width in widths)]
    if options.group_size is None and fitting:
        progress.note(f"Using groups of {fitting[0]}, the largest of 128, 64 and 32 that divides every width.")
        return fitting[0]
    size = options.group_size or GROUP_SIZES[-1]
    if size != -1 and (misfits := [linear for linear in linears if linear.shape[1] % size]):
        sizes = ", ".join(str(width) for width in sorted(widths) if width % size)
        globs = dict.fromkeys(f"--skip '*.{escape(linear.name.rpartition('.')[2])}'" for linear in misfits)
        raise OptionError(
            f"A group size of {size} does not divide the input width ({sizes}) of "
            f"{listing((linear.name for linear in misfits), 20)}. Use --group-size {fitting[0] if fitting else -1}"
            + ("." if len(misfits) == len(linears) else f", or {' '.join(globs)}.")
        )
    return size


def _check_format(linears: list[Linear], format: Format, grid: IntGrid, options: Options) -> None:
    multiple = format.multiple(grid)
    if misfits := [linear.name for linear in linears if linear.shape[0] % multiple or linear.shape[1] % multiple]:
        raise OptionError(
            f"--format {options.format} cannot hold {options.scheme} for {listing(misfits)}: both sides of a matrix "
            f"must be multiples of {multiple}. Use --format compressed-tensors, or --skip them."
        )


def _beyond_transformers(linears: list[Linear], left: list[Left], grid: IntGrid) -> str | None:
    """Sound outputs that it fails on, or worse, loads with random weights in their place."""
    experts = [linear for linear in linears if linear.expert is not None]
    if any(linear.origin != f"{linear.name}.weight" for linear in experts):
        return "quantized experts of a model that stores them in 3-D tensors"
    if any(linear.rearranged or (linear.transposed and linear.expert is None) for linear in linears):
        return "quantized linears that it transposes or splits on loading"
    if experts and not grid.symmetric:
        return "asymmetric experts"
    if any(fused_name(item.name).endswith("experts") for item in left if item.reason == SKIPPED):
        return "experts that were left unquantized"
    return None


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
            elif torch.equal(*skeleton.source.read([as_head, as_embedding]).values()):
                del copies[as_head]
    return copies


def _layout(
    skeleton: Skeleton, linears: list[Linear], copies: dict[str, str], format: Format, grid: IntGrid, dtype: torch.dtype
) -> dict[str, Spec]:
    source, layout = skeleton.source, {}
    parameters = {origin.name: name for name, origins in skeleton.origins.items() for origin in origins}
    for name, new_name in copies.items():
        spec = source.specs[name]
        recast = dtype != source.dtype == spec.dtype
        keep = not recast or skeleton.needs_float32(parameters.get(name, name), dtype)
        layout[new_name] = spec if keep else Spec(spec.shape, dtype)
    for linear in linears:
        layout |= {f"{linear.name}.{part}": spec for part, spec in format.layout(*linear.shape, grid, dtype).items()}
        if linear.stacked_bias:
            layout[f"{linear.name}.bias"] = Spec(linear.shape[:1], dtype)
    # By layer and not by letter, so that a layer's tensors share a shard.
    return dict(sorted(layout.items(), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(9), item[0])))

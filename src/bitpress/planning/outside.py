"""Chooses the schemes of the embeddings, the head and towers, where the format or `--also` has them quantized."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..config.options import EMBEDDINGS, HEAD, TOWERS
from ..config.scheme_table import WIDTHS
from ..config.schemes import Scheme, make_scheme
from ..errors import OptionError
from ..model import linears as kinds
from ..model.ends import ends_of, untied_head
from ..model.lazy import LazyModel
from ..model.linears import Left, Linear, matcher, tower_linears
from ..model.siblings import matrix_name
from ..runtime.progress import Progress
from .plan import FOR_ENGINE, ODD_SHAPE, SKIPPED, Plan
from .recipe import GROUP_SIZES, Recipe

LEAST_BITS = 3  # as these are symmetric
EMBEDDING_BITS = (4, 8)  # vLLM looks rows up in whole words


class _Unit(NamedTuple):
    """Matrices that are quantized together or not at all: tied embeddings and head, or a tower's siblings."""

    parts: dict[str, str]
    """By module."""
    items: list[Left]
    width: int
    linears: Sequence[Linear] = ()


class Outside:
    def __init__(self, lazy: LazyModel, recipe: Recipe, left: Sequence[Left]) -> None:
        self._lazy, self._format, self._asked = lazy, recipe.format, recipe.options.also or ()
        unasked = [EMBEDDINGS, HEAD] * self._format.quantizes_ends
        wanted = {*self._asked, *unasked}
        if unable := [part for part in self._asked if part not in (*self._format.adds, *unasked)]:
            raise OptionError(
                f"--format {self._format.name} cannot hold quantized {unable[0]}. "
                "Leave out --also, or use --format compressed-tensors."
            )
        found = [*(self._ends(left) if wanted - {TOWERS} else ()), *(self._towers(left) if TOWERS in wanted else ())]
        self._units = [unit for unit in found if not wanted.isdisjoint(unit.parts.values())]
        self.items = [item for unit in self._units for item in unit.items]

    def added_to(self, plan: Plan, progress: Progress) -> Plan:
        options, recipe, taken = plan.options, plan.recipe, set(self.items)
        ends, towers = dict[str, Scheme](), dict[Linear, Scheme]()
        left = [item for item in plan.left if item not in taken]
        for unit in self._units:
            usual = next((rule for rule in recipe.layers if _names_any(rule.globs, unit.items)), recipe.main).scheme
            schemes = {name: self._scheme(usual, part, unit.width) for name, part in unit.parts.items()}
            reason = None
            if _names_any(options.skip, unit.items) or (options.only and not _names_any(options.only, unit.items)):
                reason = SKIPPED
            elif any(unit.width % scheme.grid.group_width(unit.width) for scheme in schemes.values()):
                reason = ODD_SHAPE
            elif self._is_under_heads_name(unit):
                reason = FOR_ENGINE
            if reason:
                left += unit.items if unit.linears else [replace(item, reason=reason) for item in unit.items]
            elif unit.linears:
                towers |= {linear: schemes[linear.name] for linear in unit.linears}
            else:
                ends |= schemes
        plan = replace(plan, ends=ends, towers=towers, left=left)
        for part in self._asked if self._format.adds else ():
            if part not in plan.draft.outside.values():
                progress.warn(f"--also {part} has no effect: the model has none that these options can quantize.")
        return plan

    def _ends(self, left: Sequence[Left]) -> Iterator[_Unit]:
        lazy, (embedding, head, _) = self._lazy, ends_of(self._lazy)
        for tensor in dict.fromkeys(filter(None, [embedding, head])):
            name = tensor.removesuffix(".weight")
            parts = {name: HEAD if tensor == head else EMBEDDINGS}
            if head == embedding and self._format.adds:
                parts = {name: EMBEDDINGS, untied_head(lazy): HEAD}
            own = [item for item in left if item.name == name or (tensor == head and item.reason == kinds.HEAD)]
            yield _Unit(parts, own, lazy.source.specs[tensor].shape[1])

    def _towers(self, left: Sequence[Left]) -> Iterator[_Unit]:
        items, siblings = {item.name: item for item in left}, dict[str, list[Linear]]()
        for linear in tower_linears(self._lazy):
            siblings.setdefault(matrix_name(linear.name), []).append(linear)
        for own in siblings.values():
            yield _Unit({one.name: TOWERS for one in own}, [items[one.name] for one in own], own[0].shape[1], own)

    def _is_under_heads_name(self, unit: _Unit) -> bool:
        """Some sources keep tied embeddings so, and only a copy gets their own name back."""
        tensor = ends_of(self._lazy).embedding if not unit.linears else ""
        misnamed = tensor.removesuffix(".weight") in unit.parts and self._lazy.in_head(self._lazy.renamed(tensor))
        return misnamed and self._format.name != "gguf"

    def _scheme(self, usual: Scheme, part: str, width: int) -> Scheme:
        """Engines take few schemes here, so all but integer weights give way to 8 bits."""
        method = "gptq" if usual.uses_gptq and part != EMBEDDINGS else "rtn"
        if not self._format.adds:
            return replace(usual, method=method)
        bits = max(WIDTHS.get(usual.name, 8), LEAST_BITS)
        bits = next(able for able in EMBEDDING_BITS if able >= bits) if part == EMBEDDINGS else bits
        most = (
            usual.grid.group_size if usual.name in WIDTHS and usual.grid.group_size in GROUP_SIZES else GROUP_SIZES[0]
        )
        size = next((size for size in GROUP_SIZES if size <= most and not width % size), most)
        plain = make_scheme(f"w{bits}a16", method=method, group_size=size, signed_scales=usual.signed_scales)
        return replace(plain, scale_dtype=usual.scale_dtype)


def _names_any(globs: Iterable[str], items: Sequence[Left]) -> bool:
    return any(matcher(glob)(item) for glob in globs for item in items)

"""How one linear is quantized: a row of `scheme_table`, with the user's options applied."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from .. import grids
from ..errors import OptionError
from ..grids import GGML_TYPES, WHOLE, BlockGrid, CodebookGrid, Grid, IntGrid
from .scheme_table import CODEBOOKS, SCHEMES, GridName, Row, family


@dataclass(frozen=True)
class Scheme:
    name: str
    grid: Grid
    activations: Grid | None = None
    """Their grid, on which a token takes the place of an output."""
    method: str = "rtn"
    scale_dtype: torch.dtype = torch.float32

    @property
    def bits(self) -> float:
        """The bits of one weight, without the scales."""
        grid = self.grid
        return grid.books * grid.bits / grid.group_size if isinstance(grid, CodebookGrid) else grid.levels.bits

    @property
    def static(self) -> bool:
        """Whether the activations have a scale that is measured beforehand."""
        return self.activations is not None and self.activations.spans_siblings

    @property
    def smoothing(self) -> str | None:
        first = self.method.partition("+")[0]
        return first if first in ("awq", "smoothquant") else None

    @property
    def uses_gptq(self) -> bool:
        return self.method.endswith("gptq")

    @property
    def compensates_errors(self) -> bool:
        """Whether its rounding needs the Hessian factorized."""
        return self.uses_gptq or self.method == "aqlm"

    @property
    def tunable(self) -> bool:
        """Whether distillation pays."""
        if isinstance(self.grid, BlockGrid):  # whose scales and offsets are not free to move
            return False
        return self.method == "aqlm" or (self.uses_gptq and self.grid.levels.bits == 2)

    @property
    def needs_data(self) -> bool:
        return self.method != "rtn" or self.static

    @property
    def has_fixed_groups(self) -> bool:
        return bool(SCHEMES[family(self.name)].group_sizes)

    @property
    def asymmetric(self) -> bool:
        return isinstance(self.grid, IntGrid) and not self.grid.symmetric

    @property
    def signed_scales(self) -> bool:
        return isinstance(self.grid, IntGrid) and self.grid.signed_scales

    @property
    def weight_scales(self) -> str:
        return "tensor" if self.grid.height == WHOLE else "channel" if self.grid.group_size == WHOLE else "group"

    def with_group_size(self, size: int, fp8_scales: bool) -> "Scheme":
        """`fp8_scales` says that the engine rounds scales to FP8, in the schemes where any does."""
        special = _build(name) if (name := SCHEMES[family(self.name)].with_fp8_scales) and fp8_scales else None
        plain = replace(self.grid, group_size=size)
        return replace(self, grid=special if special and special.group_size == size else plain)

    def settings(self) -> dict[str, object]:
        """The options that give this scheme, whatever the defaults."""
        return {
            "scheme": self.name,
            "method": self.method,
            "group_size": self.grid.group_size,
            "weight_scales": self.weight_scales,
            "activations": "static" if self.static else "dynamic" if self.activations else "none",
            "asymmetric": self.asymmetric,
            "signed_scales": self.signed_scales,
        }


def make_scheme(
    scheme: str,
    *,
    method: str | None = None,
    group_size: int | None = None,
    weight_scales: str | None = None,
    activations: str | None = None,
    asymmetric: bool = False,
    signed_scales: bool = False,
    smoothed: bool = False,
) -> Scheme:
    """The keywords are the options of the same names. Groups of no given size get 128.

    If `smoothed`, the default method may rescale channels even with 16-bit activations.
    """
    row = SCHEMES[family(scheme)]
    choices = _activation_choices(row)
    if activations is not None and activations not in choices:
        raise OptionError(f"{scheme} has no --activations {activations}; it takes {' or '.join(choices)}.")
    inputs, changes = choices[activations or next(iter(choices))], dict[str, Any]()
    if asymmetric or signed_scales:
        if "asymmetric" not in row.takes:
            flag = "--asymmetric" if asymmetric else "--signed-scales"
            raise OptionError(
                f"Engines take {flag} only for integer weights with 16-bit activations, not for {scheme}."
            )
        changes = {"symmetric": not asymmetric, "signed_scales": signed_scales}

    fits = group_size in (None, *row.group_sizes) and weight_scales in (None, "group")
    if sizes := CODEBOOKS.fullmatch(scheme):
        if not fits or method not in (None, row.method):
            raise OptionError(f"{scheme} takes --group-size 8 or 16, and no other --method or --weight-scales.")
        changes = {"group_size": group_size or row.group_sizes[0]} | {k: int(n) for k, n in sizes.groupdict().items()}
    elif method == "aqlm":
        raise OptionError(f"--method aqlm is for --scheme aqlm-1x16, aqlm-2x8 and the like, not for {scheme}.")
    elif not row.group_sizes:
        if weight_scales is None and group_size is not None:
            weight_scales = "channel" if group_size == WHOLE else "group"
        usual = row.static_weight_scales if inputs and inputs.spans_siblings else None
        weight_scales = weight_scales or usual or ("group" if "group_size" in row.takes else "channel")
        if group_size is not None and (group_size == WHOLE) == (weight_scales == "group"):
            raise OptionError(f"--group-size {group_size} contradicts --weight-scales {weight_scales}; give one.")
        if weight_scales == "tensor" and changes:
            raise OptionError("A scale for the whole tensor is symmetric and positive. Use --weight-scales channel.")
        changes["group_size"] = group_size or 128 if weight_scales == "group" else WHOLE
        changes["height"] = WHOLE if weight_scales == "tensor" else 1
    elif not fits:
        raise OptionError(
            f"{scheme} always has groups of {row.group_sizes[0]}. Leave out --group-size and --weight-scales."
        )
    default = f"{row.smoothing}+{row.method}" if row.smoothing and (inputs or smoothed) else row.method
    return Scheme(scheme, _build(row.weights, **changes), inputs, method or default)


def name_of(grid: Grid, activations: Grid | None) -> str | None:
    """The scheme that has these grids, if there is one."""
    kind = {name: _build(row.weights) for name, row in SCHEMES.items() if row.weights[0] == type(grid).__name__}
    exact = [name for name, own in kind.items() if SCHEMES[name].group_sizes and own == grid]
    alike = [name for name, own in kind.items() if not SCHEMES[name].group_sizes and own.levels == grid.levels]
    return next((name for name in exact or alike if activations in _activation_choices(SCHEMES[name]).values()), None)


def _activation_choices(row: Row) -> dict[str, Grid | None]:
    """The grid for each value of `--activations`, with the default first."""
    quantized = {name: _build(grid) for name, grid in (("dynamic", row.dynamic), ("static", row.static)) if grid}
    return quantized | ({"none": None} if row.weight_only else {})


def _build(name: GridName, **changes: Any) -> Grid:
    kind, size, bits, height = name
    if kind in GGML_TYPES:
        return GGML_TYPES[kind]
    return getattr(grids, kind)(**{"group_size": size, "height": height} | ({"bits": bits} if bits else {}) | changes)

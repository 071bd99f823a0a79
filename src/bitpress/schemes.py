"""What a scheme's name stands for: a grid for the weights, perhaps one for the activations, and a default method."""

from dataclasses import dataclass

import torch

from .errors import OptionError
from .grids import WHOLE, CodebookGrid, Fp8Grid, Grid, IntGrid, Mxfp4Grid, Nf4Grid, Nvfp4Grid

# The smoothing that gives each scheme its least KL (docs/schemes.md). It changes what an adapter sees, so with 16-bit
# activations it is used only if asked for.
_SMOOTHED = {
    **dict.fromkeys(["w3a16", "w4a16", "w4a8", "nvfp4"], "awq+gptq"),
    **dict.fromkeys(["w8a8", "mxfp4"], "smoothquant+gptq"),
}
_FIXED_GRIDS: dict[str, Grid] = {
    "fp8-block": Fp8Grid(128, height=128),
    "nvfp4": Nvfp4Grid(),
    "mxfp4": Mxfp4Grid(),
    "nf4": Nf4Grid(),
}
# For each scheme with quantized activations: their grid when it is dynamic, and when it is static.
_ACTIVATIONS: dict[str, tuple[Grid | None, Grid | None]] = {
    "w8a8": (IntGrid(WHOLE, 8), IntGrid(WHOLE, 8, height=WHOLE)),
    "w4a8": (Fp8Grid(WHOLE), Fp8Grid(WHOLE, height=WHOLE)),
    "fp8": (Fp8Grid(WHOLE), Fp8Grid(WHOLE, height=WHOLE)),
    "fp8-block": (Fp8Grid(128), None),
    "nvfp4": (None, Nvfp4Grid()),
    "mxfp4": (Mxfp4Grid(), None),
}


@dataclass(frozen=True)
class Scheme:
    """How one linear is quantized."""

    name: str
    grid: Grid
    activations: Grid | None = None
    """A token is a row of it."""
    method: str = "rtn"
    scale_dtype: torch.dtype = torch.float32

    @property
    def bits(self) -> float:
        """Of a weight's code."""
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
    def makes_up_for_errors(self) -> bool:
        """Whether its rounding needs the Gram matrix factorized."""
        return self.uses_gptq or self.method == "aqlm"

    @property
    def tunable(self) -> bool:
        """Whether fine-tuning pays."""
        return self.method == "aqlm" or (self.uses_gptq and self.grid.levels.bits == 2)

    @property
    def needs_data(self) -> bool:
        return self.method != "rtn" or self.static

    @property
    def has_fixed_groups(self) -> bool:
        return self.name in _FIXED_GRIDS or self.method == "aqlm"

    @property
    def asymmetric(self) -> bool:
        return isinstance(self.grid, IntGrid) and not self.grid.symmetric

    @property
    def signed_scales(self) -> bool:
        return isinstance(self.grid, IntGrid) and self.grid.signed_scales

    @property
    def weight_scales(self) -> str:
        return "tensor" if self.grid.height == WHOLE else "channel" if self.grid.group_size == WHOLE else "group"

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
    inputs = _activations(scheme, activations)
    if (asymmetric or signed_scales) and not scheme.endswith("a16"):
        flag = "--asymmetric" if asymmetric else "--signed-scales"
        raise OptionError(f"Engines take {flag} only for integer weights with 16-bit activations, not for {scheme}.")

    if scheme.startswith("aqlm-"):
        if group_size not in (None, 8, 16) or weight_scales not in (None, "group") or method not in (None, "aqlm"):
            raise OptionError(f"{scheme} takes --group-size 8 or 16, and no other --method or --weight-scales.")
        books, bits = map(int, scheme.removeprefix("aqlm-").split("x"))
        return Scheme(scheme, CodebookGrid(group_size or 8, books, bits), method="aqlm")
    if method == "aqlm":
        raise OptionError(f"--method aqlm is for --scheme aqlm-1x16, aqlm-2x8 and the like, not for {scheme}.")

    if grid := _FIXED_GRIDS.get(scheme):
        if group_size not in (None, grid.group_size) or weight_scales not in (None, "group"):
            raise OptionError(
                f"{scheme} always has groups of {grid.group_size}. Leave out --group-size and --weight-scales."
            )
    else:
        if weight_scales is None and group_size is not None:
            weight_scales = "channel" if group_size == WHOLE else "group"
        static_fp8 = scheme == "fp8" and inputs is not None and inputs.spans_siblings
        weight_scales = weight_scales or (
            "tensor" if static_fp8 else "channel" if scheme in ("fp8", "w8a8") else "group"
        )
        if group_size is not None and (group_size == WHOLE) == (weight_scales == "group"):
            raise OptionError(f"--group-size {group_size} contradicts --weight-scales {weight_scales}; give one.")
        if weight_scales == "tensor" and (asymmetric or signed_scales):
            raise OptionError("A scale for the whole tensor is symmetric and positive. Use --weight-scales channel.")
        size, height = (
            group_size or 128 if weight_scales == "group" else WHOLE,
            WHOLE if weight_scales == "tensor" else 1,
        )
        if scheme == "fp8":
            grid = Fp8Grid(size, height=height)
        else:
            grid = IntGrid(size, int(scheme[1]), not asymmetric, signed_scales, height=height)
    plain = "rtn" if scheme == "nf4" else "gptq"  # NF4 is mostly a base for training, and so needs no data
    return Scheme(scheme, grid, inputs, method or (_SMOOTHED.get(scheme, plain) if inputs or smoothed else plain))


def name_of(grid: Grid, activations: Grid | None) -> str | None:
    """The scheme that has these grids, if there is one."""
    fixed = [name for name, known in _FIXED_GRIDS.items() if known == grid]
    if isinstance(grid, IntGrid):
        name = f"w{grid.bits}a{16 if activations is None else 8}"
    else:
        name = fixed[0] if fixed else "fp8"
    return name if activations is None or activations in _ACTIVATIONS.get(name, ()) else None


def _activations(scheme: str, kind: str | None) -> Grid | None:
    dynamic, static = _ACTIVATIONS.get(scheme, (None, None))
    choices: dict[str, Grid | None] = {name: grid for name, grid in [("dynamic", dynamic), ("static", static)] if grid}
    if not scheme.endswith("a8"):
        choices["none"] = None
    if kind is not None and kind not in choices:
        raise OptionError(f"{scheme} has no --activations {kind}; it takes {' or '.join(choices)}.")
    return choices[kind or next(iter(choices))]

"""Each quantized linear by itself: its tensors against the config, its scales and its zero points."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..config.schemes import Scheme
from ..formats.reader import QuantizedCheckpoint
from ..grids import CodebookGrid, IntGrid, OffsetGrid, Quantized
from ..result import Finding

OFF_CENTRE = 0.6  # steps; weights have a mean near zero, and a wrong convention moves it by a whole step
STRAY_SCALE = 50  # times what its row and column lead one to expect
SAMPLE_ROWS = 256


@dataclass(frozen=True)
class Summary:
    """What is kept of a linear, to compare it with others."""

    scheme: Scheme
    shape: tuple[int, int]
    size: float
    """The magnitude of a typical weight."""
    shared: dict[str, list[float]]
    """What an engine keeps once for all siblings."""
    act_order: bool
    signed: bool


def summarize(scheme: Scheme, weight: Quantized, parts: Mapping[str, Tensor]) -> Summary:
    whole = (
        None
        if not scheme.grid.spans_siblings
        else weight.scales[0, 0]
        if weight.outer_scales is None
        else weight.outer_scales[0, 0]
    )
    shared = {
        "scale for the whole tensor": parts.get("weight_scale_2", whole),
        "static activation scale": weight.input_scale,
        "smoothing vector": weight.input_factor,
        "order of groups": weight.places,
    }
    if isinstance(grid := scheme.grid, IntGrid):
        scheme = replace(scheme, grid=replace(grid, symmetric=bool((weight.zeros == grid.middle).all())))
    return Summary(
        scheme,
        weight.shape,
        weight[:: -(-len(weight.codes) // 16)].effective().abs().mean(1).median().item(),
        {what: values.flatten().tolist() for what, values in shared.items() if values is not None},
        act_order=weight.places is not None,
        signed=bool((weight.scales < 0).any()),
    )


def against_config(
    stored: QuantizedCheckpoint, name: str, scheme: Scheme, weight: Quantized, shape: tuple[int, int]
) -> Iterator[Finding]:
    """`shape` is the one that the model needs."""
    said, grid = stored.format.declared(stored.quantization, name) or {}, scheme.grid
    layout = stored.layout(shape, scheme, torch.float32)
    codes = max(layout, key=lambda part: layout[part].nbytes)
    for part, wanted in layout.items():
        if (found := stored.specs.get(f"{name}.{part}")) is None or part in stored.format.optional:
            continue
        if [side for side in found.shape if side != 1] != [side for side in wanted.shape if side != 1]:
            yield Finding(f"{name}.{part}", f"is {list(found.shape)}, but the config implies {list(wanted.shape)}.")
        elif part == codes and found.dtype != wanted.dtype and not isinstance(grid, CodebookGrid):
            yield Finding(f"{name}.{part}", f"is {found.dtype}, but the config implies {wanted.dtype}.")
    if weight.shape != shape:
        yield Finding(name, f"decodes to {list(weight.shape)}, but the model needs {list(shape)}.")
    for key, value in {"bits": scheme.bits, "group_size": grid.group_size}.items():
        if said.get(key, value) != value:
            yield Finding(name, f"has {key} {value}, but the config says {said[key]}.")
    if weight.places is not None and said.get("desc_act") is False:
        yield Finding(f"{name}.g_idx", "scatters the groups, but desc_act is false, so engines would ignore it.")
    if said.get("sym") and isinstance(grid, IntGrid) and (weight.zeros != grid.middle).any():
        yield Finding(
            f"{name}.qzeros",
            f"decodes to {weight.zeros[weight.zeros != grid.middle][0]}, but a symmetric zero point is {grid.middle}. "
            "It follows the other GPTQ convention; see checkpoint_format in the config.",
        )


def bad_numbers(name: str, scheme: Scheme, weight: Quantized, parts: Mapping[str, Tensor]) -> Iterator[Finding]:
    floats = {part: values.float() for part, values in parts.items() if values.is_floating_point()}
    if broken := [part for part, values in floats.items() if not values.isfinite().all()]:
        yield from (Finding(f"{name}.{part}", "holds NaN or infinity.") for part in broken)
        return
    grid, scaling = scheme.grid, [part for part in parts if "scale" in part or "absmax" in part]
    own = max(scaling, key=lambda part: (parts[part].numel(), "input" not in part))
    may_mirror = isinstance(grid, CodebookGrid | OffsetGrid) or (isinstance(grid, IntGrid) and grid.height == 1)
    for part in (part for part in scaling if part in floats):
        if part == own and (floats[part] < 0).any() and not (may_mirror and scheme.activations is None):
            yield Finding(f"{name}.{part}", "holds a negative scale, which this scheme's kernels misread.")
        elif part != own and part != "weight.nested_absmax" and (floats[part] <= 0).any():
            yield Finding(f"{name}.{part}", "holds a scale that is zero or negative.")
    if isinstance(grid, CodebookGrid | OffsetGrid):
        return

    def steps(rows: Tensor | slice) -> Tensor:
        """The levels, `[row, group, input]`, before they are scaled."""
        some = weight[rows]
        unscaled = replace(some, scales=torch.ones_like(some.scales))
        return grid.dequantize(unscaled).unflatten(1, (some.scales.shape[1], -1))

    if (zero := weight.scales == 0).any() and steps(rows := zero.any(1))[zero[rows]].any():
        yield Finding(f"{name}.{own}", "holds a scale of zero for weights that are not.")
    sample = steps(slice(None, None, -(-len(weight.codes) // SAMPLE_ROWS)))
    if isinstance(grid, IntGrid) and grid.bits <= 4 and abs(mean := sample.mean().item()) > OFF_CENTRE:
        zeros = next((f"{name}.{part}" for part in parts if "zero" in part), name)
        yield Finding(zeros, f"leaves the weights {round(mean):+} steps off centre: the wrong zero-point convention.")

    # An outlier weight has a large scale too, but then the other codes of its group are near zero.
    sizes = weight.scales.abs()
    relative = sizes / sizes.median(1, keepdim=True).values
    stray = (relative / relative.median(0).values > STRAY_SCALE) & (sizes > STRAY_SCALE * sizes.median())
    if stray.any() and (steps(rows := stray.any(1))[stray[rows]].abs().mean(1) > 0.6 * sample.abs().mean()).any():
        yield Finding(f"{name}.{own}", f"holds a scale over {STRAY_SCALE} times those around it, for no large weight.")

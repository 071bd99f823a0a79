"""compressed-tensors, which vLLM, SGLang and transformers load."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...config.options import EMBEDDINGS, HEAD, PARTS
from ...config.scheme_table import WIDTHS
from ...config.schemes import Scheme, make_scheme, name_of
from ...grids import WHOLE, Fp8Grid, Grid, IntGrid, Mxfp4Grid, Nvfp4Grid, Quantized
from ...kernels.reference import unpack
from ...model.siblings import fused_name, is_expert
from ..base import TIED, Contents, Format, Json, Parts, Unreadable
from ..packing import (
    distinct_scales,
    flip_sign,
    pack_columns,
    pack_rows,
    pair_nibbles,
    split_nibbles,
    symmetric,
    unpack_rows,
)

_PACKED, _INT8, _FP8 = "pack-quantized", "int-quantized", "float-quantized"
_LAYOUTS = {Fp8Grid: _FP8, Nvfp4Grid: "nvfp4-pack-quantized", Mxfp4Grid: "mxfp4-pack-quantized"}


class CompressedTensors(Format):
    readers = ("vLLM", "SGLang", "transformers", "TensorRT-LLM")
    marker = "weight_scale"
    holds = (*WIDTHS, "w4a8", "w8a8", "fp8", "fp8-block", "nvfp4", "mxfp4")
    mixes_schemes = rounds_scales_to_fp8 = True
    lists_head = True
    adds = PARTS
    optional = ("weight_g_idx",)
    kv_scales = ("k_scale", "v_scale")

    def objection(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        unknown = "group" if _layout(scheme) in (_INT8, _FP8) and scheme.grid.height <= 1 else "tensor"
        return f"a scale per {unknown}; use --weight-scales channel" if scheme.weight_scales == unknown else None

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        parts, bits = {"weight_scale": distinct_scales(weight).to(scheme.scale_dtype)}, scheme.grid.levels.bits
        if _layout(scheme) == _INT8:
            parts["weight"] = flip_sign(weight.codes, 8).view(torch.int8)
        elif isinstance(scheme.grid, Fp8Grid):
            parts["weight"] = weight.codes.view(torch.float8_e4m3fn)
        elif isinstance(scheme.grid, IntGrid):
            parts |= {"weight_packed": pack_rows(weight.codes, bits), "weight_shape": torch.tensor(weight.codes.shape)}
            if scheme.asymmetric:
                parts["weight_zero_point"] = pack_columns(weight.zeros, bits)
        else:
            parts["weight_packed"] = pair_nibbles(weight.codes)

        if isinstance(scheme.grid, Mxfp4Grid):
            parts["weight_scale"] = (weight.scales.log2().round() + 127).byte()
        if isinstance(scheme.grid, Nvfp4Grid):  # here its global scales are divisors
            assert weight.outer_scales is not None
            parts["weight_global_scale"] = 1 / weight.outer_scales[0, 0]
            parts["weight_scale"] = (weight.scales / weight.outer_scales[0, 0]).to(torch.float8_e4m3fn)
            if weight.input_scale is not None:
                parts["input_global_scale"] = 1 / weight.input_scale[None]
        elif weight.input_scale is not None:
            parts["input_scale"] = weight.input_scale[None].to(scheme.scale_dtype)
        return parts

    def stacked(self, pieces: Sequence[Parts]) -> dict[str, Tensor]:
        parts = super().stacked(pieces)
        return parts | {"weight_shape": torch.tensor([len(parts["weight_packed"]), parts["weight_shape"][1]])}

    def row_by_row(self, scheme: Scheme) -> bool:
        return _layout(scheme) == _PACKED and scheme.grid.height == 1 and not scheme.asymmetric

    def encode_kv_scale(self, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return scale[None].to(dtype)

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        scales, bits, more = parts["weight_scale"], scheme.grid.levels.bits, {}
        if "weight" in parts:
            codes = parts["weight"].view(torch.uint8)
            codes = flip_sign(codes, 8) if _layout(scheme) == _INT8 else codes
        elif isinstance(scheme.grid, IntGrid):
            codes = unpack_rows(parts["weight_packed"], bits, int(parts["weight_shape"][1]))
        else:
            codes = split_nibbles(parts["weight_packed"])

        if isinstance(scheme.grid, Mxfp4Grid):
            scales = (scales.view(torch.uint8).float() - 127).exp2()
        if isinstance(scheme.grid, Nvfp4Grid):
            unit = 1 / parts["weight_global_scale"].float()
            scales, more = scales.float() * unit, {"outer_scales": unit.expand(*scales.shape, 1)}
        if scheme.static:
            stored = 1 / parts["input_global_scale"] if isinstance(scheme.grid, Nvfp4Grid) else parts["input_scale"]
            more["input_scale"] = stored.float().reshape(())
        weight = symmetric(codes, scales, scheme, **more)
        if scheme.asymmetric:
            return replace(weight, zeros=unpack(parts["weight_zero_point"], bits, len(codes)))
        return weight

    def config(self, contents: Contents) -> Json:
        several = len(contents.distinct) > 1
        members = {scheme: [] if several else ["Linear"] for scheme in contents.distinct}
        for name, scheme in contents.schemes.items():
            if (part := contents.outside.get(name)) in (EMBEDDINGS, HEAD) or several:
                own = members[replace(scheme, method="rtn")]
                own += _targets(name, part) + _targets(contents.spellings.get(name, name), part)
        groups = [_group(scheme, list(dict.fromkeys(names))) for scheme, names in members.items()]
        layouts = {group["format"] for group in groups}
        named = {f"group_{number}": group for number, group in enumerate(groups)}
        if sum(group["format"] == _PACKED for group in groups) > 1:
            # With `dequantize=True`, transformers unpacks all linears by the first group, and gives wrong weights where
            # their bits differ. A first group that matches nothing and has another layout makes it raise instead.
            named = {"_do_not_pass_dequantize_true": _group(make_scheme("w8a8"), ["re:(?!)"])} | named
        config = {
            "quant_method": self.name,
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": named,
            # Engines ask about each expert's projections, also where the checkpoint has them stacked.
            "ignore": [
                *contents.left,
                *(rf"re:{re.escape(name)}\." for name in contents.left if name.endswith("experts")),
            ],
        }
        if contents.kv_cache:
            config["kv_cache_scheme"] = _arguments(Fp8Grid(WHOLE, height=WHOLE), of_weights=False)
        return config

    def revised(self, config: Json, contents: Contents) -> Json:
        if HEAD not in contents.outside.values():
            return config
        text = {"text_config": config["text_config"] | {TIED: False}} if config.get("text_config") else {}
        return config | text | {TIED: False}

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        groups = list(config["config_groups"].values())
        named = (group for group in groups if any(_matches(target, name) for target in group["targets"]))
        group = next(named, None) or next((group for group in groups if "Linear" in group["targets"]), groups[0])
        grid = _grid(group["weights"])
        inputs = _grid(group["input_activations"]) if group.get("input_activations") else None
        found = name_of(grid, inputs)
        if found is None or ("weight" in parts) != (_layout(Scheme(found, grid, inputs)) in (_INT8, _FP8)):
            raise Unreadable("a mix of weight and activation types that is none of bitpress's schemes")
        if group.get("output_activations") or config.get("transform_config") or config.get("sparsity_config"):
            raise Unreadable("quantized outputs, transforms or sparsity")
        return Scheme(found, grid, inputs)

    def declared(self, config: Json, name: str) -> Json | None:
        targets = (target for group in config["config_groups"].values() for target in group["targets"])
        ignored = any(_matches(target, name) for target in config.get("ignore") or ())
        return {} if not ignored and any(target == "Linear" or _matches(target, name) for target in targets) else None


def _layout(scheme: Scheme) -> str:
    return _INT8 if isinstance(scheme.activations, IntGrid) else _LAYOUTS.get(type(scheme.grid), _PACKED)


def _group(scheme: Scheme, targets: list[str]) -> Json:
    return {
        "targets": targets,
        "format": _layout(scheme),
        "weights": _arguments(scheme.grid, of_weights=True),
        "input_activations": scheme.activations and _arguments(scheme.activations, of_weights=False),
    }


def _arguments(grid: Grid, *, of_weights: bool) -> Json:
    if grid.height != 1:
        strategy = "tensor" if grid.height == WHOLE else "block"
    elif grid.group_size == WHOLE:
        strategy = "channel" if of_weights else "token"
    else:
        strategy = "tensor_group" if grid.spans_siblings else "group"
    arguments = {
        "num_bits": grid.levels.bits,
        "type": "int" if isinstance(grid, IntGrid) else "float",
        "symmetric": not isinstance(grid, IntGrid) or grid.symmetric,
        "strategy": strategy,
        "group_size": grid.group_size if "group" in strategy else None,
        "dynamic": not of_weights and {"tensor": False, "tensor_group": "local"}.get(strategy, True),
    }
    if strategy == "block":
        arguments["block_structure"] = [grid.height, grid.group_size]
    if isinstance(grid, Nvfp4Grid | Mxfp4Grid):
        arguments["scale_dtype"] = str(torch.float8_e4m3fn if grid.spans_siblings else torch.uint8)
    return arguments


def _grid(arguments: Json) -> Grid:
    """The inverse of `_arguments`."""
    bits, strategy = arguments["num_bits"], arguments["strategy"]
    grouped = "group" in strategy and arguments["group_size"]
    height, size = arguments.get("block_structure") or (WHOLE if strategy == "tensor" else 1, grouped or WHOLE)
    if not (strategy == "tensor" and arguments.get("dynamic")):
        if arguments["type"] == "int":
            return IntGrid(size, bits, arguments["symmetric"], height=height)
        if bits == 8 and (size, height) in ((WHOLE, 1), (WHOLE, WHOLE), (128, 1), (128, 128)):
            return Fp8Grid(size, height=height)
        if (bits, size) in ((4, 16), (4, 32)):
            return Nvfp4Grid() if size == 16 else Mxfp4Grid()
    raise Unreadable(f"{bits}-bit {arguments['type']} values by {strategy}")


def _targets(name: str, part: str | None) -> list[str]:
    """One pattern for a layer's experts, as loaders try every target on every module.

    Engines respell the start of plain names but not of patterns. SGLang may look a linear up by its fused name alone,
    and TensorRT-LLM refuses a target that matches no tensor, so one pattern has both.
    """
    fused = fused_name(name)
    if part == EMBEDDINGS:  # many of vLLM's classes give theirs no name
        return [name, "VocabParallelEmbedding"]
    if part == HEAD:
        return [rf"re:(.*\.)?{re.escape(name.rpartition('.')[2])}$"]
    if is_expert(name):
        from_layer = re.sub(r"^.*?(\w+\.\d+\.)", r"\1", fused)
        return [rf"re:(.*\.)?{re.escape(from_layer)}(\.|$)"]
    return [name] if fused == name else [name, f"re:({re.escape(name)}|{re.escape(fused)})$"]


def _matches(target: str, name: str) -> bool:
    return bool(re.match(target[3:], name)) if target.startswith("re:") else target == name

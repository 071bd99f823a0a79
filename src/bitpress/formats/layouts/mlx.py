"""MLX's affine layout: `scale * code + bias`, with a free bias for each group."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ...checkpoint import Spec
from ...config.scheme_table import WIDTHS
from ...config.schemes import Scheme
from ...grids import IntGrid, OffsetGrid, Quantized
from ..base import Contents, Format, Json, Parts, Unreadable, first_reason
from ..containers.mlx import MlxShards, pieces_of, views_of
from ..packing import pack_rows, unpack_rows
from ..pieces import View

_GROUP_SIZES = (32, 64, 128)


class Mlx(Format):
    readers = ("MLX",)
    marker = "scales"
    holds = tuple(WIDTHS)
    container = MlxShards
    scale_dtypes = (None,)  # MLX computes in the type of the scales
    largest_group = 64
    mixes_schemes = quantizes_ends = takes_any_mix = True

    def adapted(self, scheme: Scheme) -> Scheme:
        """Its offsets can do all that zero points and signed scales can."""
        if not isinstance(grid := scheme.grid, IntGrid) or scheme.activations or grid.height != 1:
            return scheme
        return replace(scheme, grid=OffsetGrid(grid.group_size, grid.bits, either_half=True))

    def objection(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        return first_reason(
            (scheme.grid.group_size not in _GROUP_SIZES, "groups of another size than 32, 64 or 128"),
            (not isinstance(scheme.grid, OffsetGrid), "zero points in place of offsets; quantize the source for it"),
        )

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        assert weight.offsets is not None
        words = pack_rows(weight.codes, int(scheme.bits)).contiguous().view(torch.uint32)
        return {"weight": words, "scales": weight.scales.to(dtype), "biases": weight.offsets.to(dtype)}

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        scales = parts["scales"].float()
        codes = unpack_rows(
            parts["weight"].view(torch.int32), int(scheme.bits), scales.shape[1] * scheme.grid.group_size
        )
        zeros = torch.zeros_like(scales, dtype=torch.uint8)
        return Quantized(codes, scales, zeros, scheme.grid, offsets=parts["biases"].float())

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        said = next((config[module] for module in _modules(name) if module in config), config)
        if "biases" not in parts:
            raise Unreadable(f"MLX's {said.get('mode', 'floating-point')} mode")
        return Scheme(f"w{said['bits']}a16", OffsetGrid(said["group_size"], said["bits"], either_half=True))

    def views(self, specs: Mapping[str, Spec], config: Json) -> dict[str, View]:
        return views_of(specs, config)

    def config(self, contents: Contents) -> Json:
        settings = {name: {"group_size": x.grid.group_size, "bits": x.bits} for name, x in contents.schemes.items()}
        usual = next(iter(settings.values()))
        others = {module: own for name, own in settings.items() if own != usual for module in _modules(name)}
        return {"quant_method": self.name, **usual, "mode": "affine", **others}

    def revised(self, config: Json, contents: Contents) -> Json:
        settings = {key: value for key, value in self.config(contents).items() if key != "quant_method"}
        text = {"text_config": _spelled_out(config["text_config"])} if config.get("text_config") else {}
        return _spelled_out(config) | text | {"quantization": settings}


def _spelled_out(config: Json) -> Json:
    """mlx-lm reads settings as transformers 4 saved them, and would take its own defaults for those of version 5."""
    kind, ropes = config.get("model_type"), config.get("rope_parameters") or {}
    rope: Json = ropes.get("full_attention") or ropes
    older: Json = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    if "rope_type" in rope:
        older["rope_scaling"] = None if rope["rope_type"] == "default" else rope | {"type": rope["rope_type"]}
    if kind == "gemma3_text" and "sliding_attention" in ropes:
        older["rope_local_base_freq"] = ropes["sliding_attention"]["rope_theta"]
    if kind in ("qwen3_moe", "glm4_moe"):
        older["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    if kind == "qwen3_moe" and "num_local_experts" in config:
        older["num_experts"] = config["num_local_experts"]
    if kind == "granitemoehybrid" and config.get("layer_types"):
        names = {"full_attention": "attention", "linear_attention": "mamba"}
        config = config | {"layer_types": [names.get(layer, layer) for layer in config["layer_types"]]}
    return config | {key: value for key, value in older.items() if key not in config}


def _modules(name: str) -> list[str]:
    """What mlx-lm may call a linear."""
    pieces = (piece for experts in (False, True) for piece in pieces_of(f"{name}.weight", 2, experts))
    return list(dict.fromkeys(piece.tensor.removesuffix(".weight") for piece in pieces))

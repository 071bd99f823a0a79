"""Cambricon vllm-mlu's SmoothQuant and weight-only layouts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...config.schemes import Scheme, make_scheme
from ...grids import WHOLE, Quantized
from ..base import Contents, Format, Json, Parts, Unreadable, first_reason
from ..packing import flip_sign, pair_nibbles, split_nibbles, symmetric


class Mlu(Format):
    readers = ("vllm-mlu",)
    quant_methods = ("smoothquant", "weightonly")
    marker = "qweight"
    holds = ("w8a8", "w8a16", "w4a16")
    scale_dtypes = (torch.float32, torch.bfloat16, torch.float16)
    skips = False
    optional = ("qzeros",)

    def defaults(self, scheme: str) -> Json:
        return {"weight_scales": "channel"}

    def has_input_factor(self, scheme: Scheme) -> bool:
        return scheme.activations is not None

    def objection(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        return first_reason(
            (scheme.asymmetric, "zero points; leave out --asymmetric"),
            (scheme.signed_scales, "negative scales; leave out --signed-scales"),
            (scheme.weight_scales == "group" and not scheme.activations, "groups; use --weight-scales channel"),
            (scheme.bits == 4 and shape[1] % 2, "an odd input width"),
        )

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        bits = scheme.grid.levels.bits
        signed, scales = flip_sign(weight.codes, bits), weight.scales
        scales = scales if scheme.weight_scales == "group" else scales[:, 0]
        if weight.input_factor is None:
            floats = {"scales": scales}
        elif weight.input_scale is None:
            floats = {"per_channel_scale": scales, "smooth": weight.input_factor}
        else:
            step = weight.input_scale
            floats = {"per_channel_scale": scales * step, "scale_to_int": weight.input_factor / step}
        parts = {name: values.to(scheme.scale_dtype) for name, values in floats.items()}
        parts["qweight"] = (signed if bits == 8 else pair_nibbles(signed)).view(torch.int8)
        return parts | {"qzeros": torch.zeros_like(scales, dtype=torch.int32)} if self.qzeros else parts

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        bits = scheme.grid.levels.bits
        codes = flip_sign(parts["qweight"] if bits == 8 else split_nibbles(parts["qweight"]), bits)
        if scheme.activations is None:
            return symmetric(codes, parts["scales"], scheme)
        # The static scale is inside the two vectors.
        factor, step = (parts["scale_to_int"], torch.ones(())) if scheme.static else (parts["smooth"], None)
        return symmetric(codes, parts["per_channel_scale"], scheme, input_factor=factor.float(), input_scale=step)

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        if config["quant_method"] == "weightonly":
            return make_scheme(f"w{config['bits']}a16", method="rtn", group_size=WHOLE)
        if any(value != "int8" for key, value in config.items() if key.endswith("_precision")):
            raise Unreadable("SmoothQuant in another type than int8")
        scales = parts["per_channel_scale"]
        size = parts["qweight"].shape[1] // scales.shape[1] if scales.numel() > len(scales) else WHOLE
        activations = "static" if "scale_to_int" in parts else "dynamic"
        return make_scheme("w8a8", method="rtn", group_size=size, activations=activations)

    def config(self, contents: Contents) -> Json:
        (scheme,) = contents.distinct
        if scheme.activations is None:
            return {"bits": scheme.grid.levels.bits, "quant_method": "weightonly", "quant_mode": "WeightOnly"}
        return {
            "bits": 8,
            "quant_method": "smoothquant",
            "quant_mode": "SmoothQuant",
            "input_quant_method": "per_tensor" if scheme.static else "per_token",
            "smooth_value": self.alpha,
            "group_size": max(scheme.grid.group_size, 1),
        }

    def summary(self, weight: Quantized) -> list[float] | None:
        if weight.input_amax is None:
            return None
        largest, step = weight.scales.max().item(), weight.input_amax.item() / 127
        return [largest, step, largest / step if step else 0.0]

    def files(self, contents: Contents, summaries: Mapping[str, Any]) -> dict[str, Json]:
        files = {"quantize_config.json": self.config(contents)}
        if contents.distinct[0].activations:
            rows = {f"{name}.weight": row for name, row in summaries.items()}
            files["smooth_info.json"] = {"title": ["largest weight scale, activation scale, their ratio"], **rows}
        return files

"""NVIDIA ModelOpt's export of W4A8_AWQ, FP8 and NVFP4, which TensorRT-LLM loads."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor

from ...config.schemes import Scheme, make_scheme
from ...grids import Fp8Grid, IntGrid, Nvfp4Grid, Quantized
from ...grids.levels import E4M3
from ...model.siblings import fused_name
from ..base import Contents, Format, Json, Parts, Unreadable, first_reason
from ..packing import flip_sign, pair_nibbles, split_nibbles, symmetric

_ALGORITHMS = {"w4a8": "W4A8_AWQ", "fp8": "FP8", "nvfp4": "NVFP4"}
_PRODUCER = {"name": "modelopt", "version": "0.49.0"}  # the layout's version: loaders tell the format by this entry


class ModelOpt(Format):
    readers = ("TensorRT-LLM", "vLLM", "SGLang")
    marker = "weight_scale"
    holds = tuple(_ALGORITHMS)
    scale_dtypes = (torch.float32,)
    optional = ("pre_quant_scale",)
    kv_scales = ("k_proj.k_scale", "v_proj.v_scale")

    def defaults(self, scheme: str) -> Json:
        return {"activations": "static"}

    def has_input_factor(self, scheme: Scheme) -> bool:
        return isinstance(scheme.grid, IntGrid)

    def objection(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        scales = "tensor" if isinstance(scheme.grid, Fp8Grid) else "group"
        return first_reason(
            (not scheme.static, "activations with no static scale; use --activations static"),
            (scheme.weight_scales != scales, f"a scale per {scheme.weight_scales}; use --weight-scales {scales}"),
            (isinstance(scheme.grid, IntGrid) and shape[0] % 2, "an odd output width; --skip them"),
        )

    def overall_objection(self, contents: Contents) -> str | None:
        return contents.mistaken_by_substring()

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        assert weight.input_scale is not None
        parts = {"input_scale": weight.input_scale}
        if isinstance(scheme.grid, Fp8Grid):
            return parts | {"weight": weight.codes.view(torch.float8_e4m3fn), "weight_scale": weight.scales[0, 0]}
        if isinstance(scheme.grid, Nvfp4Grid):
            assert weight.outer_scales is not None
            unit = weight.outer_scales[0, 0, 0]
            scales = (weight.scales / unit).to(torch.float8_e4m3fn)
            return parts | {"weight": pair_nibbles(weight.codes), "weight_scale": scales, "weight_scale_2": unit}
        assert weight.input_factor is not None
        signed = flip_sign(weight.codes, 4)
        return parts | {
            "weight": signed[::2] | signed[1::2] << 4,
            "weight_scale": weight.scales,
            # This cancels out: the kernel divides by it to reach FP8's range, and multiplies the result by it.
            "weight_scale_2": 8 * weight.scales.max() / E4M3.largest,
            "pre_quant_scale": weight.input_factor.to(dtype),
        }

    def reconcile(self, siblings: Sequence[dict[str, Tensor]]) -> None:
        if "pre_quant_scale" in siblings[0]:
            shared = torch.stack([parts["weight_scale_2"] for parts in siblings]).max()
            for parts in siblings:
                parts["weight_scale_2"] = shared

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        stored, scales, more = parts["weight"], parts["weight_scale"], {"input_scale": parts["input_scale"].reshape(())}
        if isinstance(scheme.grid, Fp8Grid):
            return symmetric(stored.view(torch.uint8), scales, scheme, **more)
        if isinstance(scheme.grid, Nvfp4Grid):
            unit = parts["weight_scale_2"]
            outer = unit.expand(*scales.shape, 1)
            return symmetric(split_nibbles(stored), scales.float() * unit, scheme, outer_scales=outer, **more)
        codes = flip_sign(split_nibbles(stored.T.contiguous()), 4).T
        factor = parts["pre_quant_scale"].float() if "pre_quant_scale" in parts else None
        return symmetric(codes, scales, scheme, input_factor=factor, **more)

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        schemes = {algorithm: scheme for scheme, algorithm in _ALGORITHMS.items()}
        layers = config.get("quantized_layers") or {}
        algorithm = (layers.get(name) or layers.get(fused_name(name)) or config)["quant_algo"]
        if (found := schemes.get(algorithm)) is None:
            raise Unreadable(f"the algorithm {algorithm}")
        size = parts["weight"].shape[1] // parts["weight_scale"].shape[1] if algorithm == "W4A8_AWQ" else None
        return make_scheme(found, method="rtn", activations="static", group_size=size)

    def declared(self, config: Json, name: str) -> Json | None:
        left = config.get("ignore") or config.get("exclude_modules") or ()
        if any(fnmatchcase(name, glob) for glob in left):
            return None
        grouped = config["quant_algo"] == "W4A8_AWQ" and "group_size" in config
        return {"group_size": config["group_size"]} if grouped else {}

    def config(self, contents: Contents) -> Json:
        details = self._details(contents)
        config = {"quant_method": self.name, "producer": _PRODUCER, "ignore": details.pop("exclude_modules")}
        if details.pop("kv_cache_quant_algo"):
            config["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        return config | details

    def files(self, contents: Contents, summaries: Mapping[str, Any]) -> dict[str, Json]:
        return {"hf_quant_config.json": {"producer": _PRODUCER, "quantization": self._details(contents)}}

    def _details(self, contents: Contents) -> Json:
        (scheme,) = contents.distinct
        details = {
            "quant_algo": _ALGORITHMS[scheme.name],
            "kv_cache_quant_algo": "FP8" if contents.kv_cache else None,
            "exclude_modules": contents.left_and_fused,
        }
        if isinstance(scheme.grid, IntGrid):
            details |= {"has_zero_point": False, "pre_quant_scale": True}  # type: ignore[dict-item]
        return details if isinstance(scheme.grid, Fp8Grid) else details | {"group_size": scheme.grid.group_size}

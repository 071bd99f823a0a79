"""The GPTQ layout of AutoGPTQ and GPTQModel. We write its first version, which every reader of it takes."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...config.schemes import Scheme
from ...grids import WHOLE, IntGrid, Quantized
from ...kernels.reference import unpack
from ..base import Contents, Format, Json, Parts, Unreadable, auto_round_settings
from ..packing import pack_columns, pack_rows, unpack_rows


class Gptq(Format):
    readers = ("vLLM", "SGLang", "transformers with GPTQModel")
    marker = "qweight"
    holds = ("w2a16", "w3a16", "w4a16", "w8a16")
    scale_dtypes = (torch.float16,)
    optional = ("g_idx",)

    def objection(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        bits = scheme.grid.levels.bits
        multiple = 32 if bits == 3 else 32 // bits
        if shape[0] % multiple or shape[1] % multiple:
            return f"sides that are not multiples of {multiple}; --skip them"
        return "a scale per tensor; use --weight-scales channel" if scheme.weight_scales == "tensor" else None

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        bits, inputs = scheme.grid.levels.bits, weight.codes.shape[1]
        return {
            "qweight": pack_rows(weight.codes, bits).T,
            "qzeros": pack_columns(weight.zeros.clamp_min(1) - 1, bits).T,  # readers add the one back
            "scales": weight.scales.T.half(),
            "g_idx": torch.arange(inputs, dtype=torch.int32) // weight.grid.group_width(inputs),
        }

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        scales, bits = parts["scales"].T.float(), scheme.grid.levels.bits
        codes = unpack_rows(parts["qweight"].T, bits, len(parts["qweight"]) * 32 // bits)
        zeros = unpack(parts["qzeros"].T, bits, len(scales))
        if config.get("checkpoint_format", config.get("format")) != "gptq_v2":
            if (zeros == 2**bits - 1).any():
                raise Unreadable("a zero point on which readers of the GPTQ format disagree")
            zeros += 1
        return Quantized(codes, scales, zeros, scheme.grid)

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        if config.get("checkpoint_format", "gptq") not in ("gptq", "gptq_v2") or parts["qweight"].dtype != torch.int32:
            raise Unreadable("weights that were repacked for one kernel")
        groups, outputs = parts["scales"].shape
        bits = parts["qzeros"].shape[1] * 32 // outputs
        inputs = len(parts["qweight"]) * 32 // bits
        if config["group_size"] != -1 and inputs % config["group_size"]:
            raise Unreadable("groups of uneven size")
        grid = IntGrid(WHOLE if config["group_size"] == -1 else inputs // groups, bits, symmetric=False)
        return Scheme(f"w{bits}a16", grid)

    def declared(self, config: Json, name: str) -> Json | None:
        own: Json = {}
        for pattern, changes in (config.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), name):
                own = {"bits": 16} if pattern.startswith("-:") else changes
                break
        said = {"desc_act": False} | config | own | auto_round_settings(config, name)
        listed = [part for parts in config.get("modules_in_block_to_quantize") or () for part in _as_list(parts)]
        if said["bits"] >= 16 or (listed and not any(part in name for part in listed)):
            return None
        return {key: said[key] for key in ("bits", "group_size", "sym", "desc_act") if key in said}

    def config(self, contents: Contents) -> Json:
        (scheme,) = contents.distinct
        return {
            "quant_method": self.name,
            "checkpoint_format": "gptq",
            "bits": scheme.grid.levels.bits,
            "group_size": scheme.grid.group_size,
            "sym": not scheme.asymmetric,
            "desc_act": False,  # groups stay contiguous, whatever order they were solved in
            "lm_head": False,
            "dynamic": {f"-:{re.escape(name)}$": {} for name in contents.left_and_fused},
        }

    def files(self, contents: Contents, summaries: Mapping[str, Any]) -> dict[str, Json]:
        return {"quantize_config.json": self.config(contents)}


def _as_list(names: str | list[str]) -> list[str]:
    return [names] if isinstance(names, str) else names

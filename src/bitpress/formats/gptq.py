"""The GPTQ layout of AutoGPTQ and GPTQModel, in its first version, which every reader of it takes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import Spec
from ..grids import IntGrid, Quantized
from ..kernels import kernels_for
from ..kernels.reference import packed_length, unpack
from ..model.siblings import fused_name

SIDE_CONFIG: str | None = "quantize_config.json"


def caveat(grid: IntGrid) -> str | None:
    if grid.bits < 4 or not grid.symmetric:
        return "vLLM and SGLang load the gptq format only with symmetric 4 or 8-bit weights; this one needs GPTQModel."
    return None


def multiple(grid: IntGrid) -> int:
    return 32 if grid.bits == 3 else 32 // grid.bits


def layout(outputs: int, inputs: int, grid: IntGrid, dtype: torch.dtype) -> dict[str, Spec]:
    groups = inputs // grid.group_width(inputs)
    return {
        "qweight": Spec((packed_length(inputs, grid.bits), outputs), torch.int32),
        "qzeros": Spec((groups, packed_length(outputs, grid.bits)), torch.int32),
        "scales": Spec((groups, outputs), torch.float16),
        "g_idx": Spec((inputs,), torch.int32),
    }


def encode(weight: Quantized, dtype: torch.dtype) -> dict[str, Tensor]:
    pack, bits = kernels_for(weight.codes.device).pack, weight.grid.bits
    inputs = weight.codes.shape[1]
    return {
        "qweight": pack(weight.codes.T, bits),
        "qzeros": pack(weight.zeros - 1, bits).T,  # readers add the one back
        "scales": weight.scales.T.half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // weight.grid.group_width(inputs),
    }


def decode(tensors: Mapping[str, Tensor], grid: IntGrid) -> Quantized:
    scales = tensors["scales"].T.float()
    codes = unpack(tensors["qweight"], grid.bits, len(tensors["g_idx"])).T
    return Quantized(codes, scales, unpack(tensors["qzeros"].T, grid.bits, len(scales)) + 1, grid)


def config(grid: IntGrid, left: Sequence[str]) -> dict[str, Any]:
    # Engines match these rules against their own modules, in which siblings are already fused.
    skipped = dict.fromkeys([*left, *map(fused_name, left)])
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": grid.bits,
        "group_size": grid.group_size,
        "sym": grid.symmetric,
        "desc_act": False,  # groups stay contiguous, whatever order they were solved in
        "lm_head": False,
        "dynamic": {f"-:{re.escape(name)}$": {} for name in skipped},
    }

"""compressed-tensors' `pack-quantized` layout, which vLLM, SGLang and transformers load."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..checkpoint import Spec
from ..grids import IntGrid, Quantized
from ..kernels import kernels_for
from ..kernels.reference import packed_length, unpack

SIDE_CONFIG: str | None = None


def caveat(grid: IntGrid) -> str | None:
    if grid.bits < 4:
        return f"SGLang does not load {grid.bits}-bit weights, and vLLM needs its Humming kernels for them."
    return None


def multiple(grid: IntGrid) -> int:
    return 1  # the last word of a row is padded


def layout(outputs: int, inputs: int, grid: IntGrid, dtype: torch.dtype) -> dict[str, Spec]:
    groups = inputs // grid.group_width(inputs)
    specs = {
        "weight_packed": Spec((outputs, packed_length(inputs, grid.bits)), torch.int32),
        "weight_scale": Spec((outputs, groups), dtype),
        "weight_shape": Spec((2,), torch.int64),
    }
    if not grid.symmetric:
        specs["weight_zero_point"] = Spec((packed_length(outputs, grid.bits), groups), torch.int32)
    return specs


def encode(weight: Quantized, dtype: torch.dtype) -> dict[str, Tensor]:
    pack, bits = kernels_for(weight.codes.device).pack, weight.grid.bits
    tensors = {
        "weight_packed": pack(weight.codes.T, bits).T,
        "weight_scale": weight.scales.to(dtype),
        "weight_shape": torch.tensor(weight.codes.shape),
    }
    if not weight.grid.symmetric:
        tensors["weight_zero_point"] = pack(weight.zeros, bits)
    return tensors


def decode(tensors: Mapping[str, Tensor], grid: IntGrid) -> Quantized:
    outputs, inputs = tensors["weight_shape"].tolist()
    scales = tensors["weight_scale"].float()
    if grid.symmetric:
        zeros = torch.full_like(scales, grid.middle, dtype=torch.uint8)
    else:
        zeros = unpack(tensors["weight_zero_point"], grid.bits, outputs)
    return Quantized(unpack(tensors["weight_packed"].T, grid.bits, inputs).T, scales, zeros, grid)


def config(grid: IntGrid, left: Sequence[str]) -> dict[str, Any]:
    grouped = grid.group_size != -1
    weights = {
        "num_bits": grid.bits,
        "type": "int",
        "symmetric": grid.symmetric,
        "strategy": "group" if grouped else "channel",
        "group_size": grid.group_size if grouped else None,
        "dynamic": False,
    }
    group = {"targets": ["Linear"], "format": "pack-quantized", "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": list(left),
    }

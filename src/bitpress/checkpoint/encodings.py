"""Sources that ship in FP8 or MXFP4: which stored tensors make up a weight, and how to decode them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import BitpressError
from . import Spec

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# Scales of activations and of the KV cache, which only the source's own scheme used.
_RUN_TIME_SCALES = (
    *("input_scale", "input_scale_ub", "output_scale", "activation_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"),
)


@dataclass(frozen=True)
class Encoded:
    shape: tuple[int, ...]
    parts: tuple[str, str]
    """The stored codes and scales."""
    decode: Callable[[Tensor, Tensor], Tensor]


def quantization_in(config: Mapping[str, Any]) -> Any:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def accepted_quantization(
    config: Mapping[str, Any], folder: Path, stored: Mapping[str, Spec]
) -> tuple[Mapping[str, Any], list[str]]:
    """The source's quantization config, empty if it has none, and notes. Kinds that we cannot decode are refused."""
    found = quantization_in(config)
    method = found.get("quant_method")
    if method == "compressed-tensors":
        method = "fp8" if found.get("format") == "float-quantized" else f"{method} ({found.get('format')})"
    elif method == "modelopt":
        method = "fp8" if found.get("quant_algo") == "FP8" else f"{method} ({found.get('quant_algo')})"
    elif method is None and (folder / "quantize_config.json").exists():
        method = "GPTQ (it has a quantize_config.json)"
    elif method is None and (found or config.get("quantization")):
        method = "bitsandbytes" if "load_in_8bit" in found else "a method that its config does not name"
    if method in (None, "fp8", "fbgemm_fp8", "mxfp4"):
        return found, []
    if any(_is_packed(name, spec) for name, spec in stored.items()):
        raise BitpressError(f"The source is already quantized with {method}. Use its 16-bit, FP8 or MXFP4 original.")
    return {}, [f"The source's config speaks of {method}, but its weights are not quantized, so that is ignored."]


def _is_packed(name: str, spec: Spec) -> bool:
    """bitsandbytes may keep its codes in floats, but then has their scales beside them."""
    buffer = name.endswith(("position_ids", "attn.bias", "attention.bias"))
    is_codes = len(spec.shape) > 1 and (spec.dtype.itemsize == 1 or not spec.dtype.is_floating_point) and not buffer
    return is_codes or name.endswith((".absmax", "weight_scale"))


def find(stored: Mapping[str, Spec], quantization: Mapping[str, Any]) -> tuple[dict[str, Encoded], set[str]]:
    """The encoded weights by the names that they have once decoded, and the stored tensors that they replace."""
    encoded = {}
    for name, spec in stored.items():
        if spec.dtype in _FP8 and not name.endswith(("_scale", "_scale_inv")):
            encoded[name] = _fp8(name, stored, quantization)
        elif quantization.get("quant_method") == "mxfp4" and name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            experts, outputs, blocks, _ = spec.shape
            parts = name, _scale_name(name, [f"{weight}_scales"], stored)
            encoded[weight] = Encoded((experts, blocks * 32, outputs), parts, _decode_mxfp4)
        elif not spec.dtype.is_floating_point and {f"{name}_scale", f"{name}_scale_inv"} & stored.keys():
            raise BitpressError(f"{name} is packed in {spec.dtype}. Use the model's 16-bit, FP8 or MXFP4 original.")
    consumed = {part for weight in encoded.values() for part in weight.parts}
    if encoded:
        consumed |= {name for name in stored if name.endswith(_RUN_TIME_SCALES)}
    return encoded, consumed


def _scale_name(weight: str, spellings: list[str], stored: Mapping[str, Spec]) -> str:
    for name in spellings:
        if name in stored:
            return name
    raise BitpressError(f"{weight} is quantized, but its scale {spellings[0]} is missing. Download the source again.")


def _fp8(name: str, stored: Mapping[str, Spec], quantization: Mapping[str, Any]) -> Encoded:
    scale = _scale_name(name, [f"{name}_scale_inv", f"{name}_scale"], stored)
    shape, scale_shape = stored[name].shape, stored[scale].shape
    *experts, rows, columns = shape
    groups = (group.get("weights") or {} for group in quantization.get("config_groups", {}).values())
    declared = [quantization.get("weight_block_size"), *(weights.get("block_structure") for weights in groups)]
    for height, width in [*filter(None, declared), (rows, columns), (1, columns), (128, 128)]:
        tiles = (*experts, -(-rows // height), -(-columns // width))
        if [n for n in tiles if n != 1] == [n for n in scale_shape if n != 1]:
            return Encoded(shape, (name, scale), partial(_decode_fp8, tiles=tiles, block=(height, width)))
    raise BitpressError(
        f"{scale} has the shape {list(scale_shape)}, which fits no known block size for {name} {list(shape)}. "
        "Check weight_block_size in config.json."
    )


def _decode_fp8(codes: Tensor, scales: Tensor, tiles: tuple[int, ...], block: tuple[int, int]) -> Tensor:
    """Both `weight_scale` and `weight_scale_inv` multiply. The last block of a side may be partial."""
    scales = (_power_of_two(scales) if scales.dtype == torch.uint8 else scales.float()).view(tiles)
    weight = codes.float()
    for strip, row in zip(weight.split(block[0], -2), scales.split(1, -2), strict=True):
        strip *= row.repeat_interleave(block[1], -1)[..., : weight.shape[-1]]
    return weight


def _decode_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """`[expert, out, in / 32, 16]` bytes, low nibble first, to `[expert, in, out]`."""
    values = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.bfloat16)
    pairs = torch.cartesian_prod(values, values).flip(1)  # the two values of each byte
    experts, outputs, count, _ = blocks.shape
    weight = torch.empty(experts, count * 32, outputs, dtype=torch.bfloat16)
    for expert in range(experts):
        decoded = torch.nn.functional.embedding(blocks[expert].int(), pairs)
        weight[expert] = (decoded * _power_of_two(scales[expert]).bfloat16()[..., None, None]).flatten(1).T
    return weight


def _power_of_two(exponents: Tensor) -> Tensor:
    return torch.exp2(exponents.view(torch.uint8).float() - 127)

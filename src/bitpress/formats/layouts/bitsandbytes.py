"""bitsandbytes' NF4 with double quantization, which transformers loads and PEFT trains on."""

import json
import re

import torch
from torch import Tensor

from ...config.schemes import Scheme
from ...grids import Nf4Grid, Quantized
from ...grids.levels import TableLevels
from ...grids.normal import NF4, RUN, scale_codes, scale_levels
from ..base import Contents, Format, Json, Parts, Unreadable
from ..packing import split_nibbles, symmetric

_STATE = "weight.quant_state.bitsandbytes__nf4"
_STATE_BYTES = 200  # padded with spaces, as every size is fixed before any number is known


class BitsAndBytes(Format):
    readers = ("transformers", "vLLM with vllm-bnb-plugin", "SGLang")
    marker = "weight.absmax"
    holds = ("nf4",)
    scale_dtypes = (torch.float32,)
    stays_packed = True
    optional = ("weight.nested_absmax", "weight.nested_quant_map", _STATE, _STATE.replace("nf4", "fp4"))

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        assert weight.outer_scales is not None
        state = {
            "quant_type": "nf4",
            "blocksize": scheme.grid.group_size,
            "dtype": str(dtype).removeprefix("torch."),
            "shape": list(weight.codes.shape),
            "nested_blocksize": RUN,
            "nested_dtype": "float32",
            "nested_offset": weight.outer_scales[0, 0, 1].item(),
        }
        pairs = weight.codes.contiguous().view(torch.int16)
        return {
            "weight": (pairs >> 8).add_(pairs, alpha=16).to(torch.uint8).view(-1, 1),  # the first value high
            "weight.absmax": scale_codes(weight.scales, weight.outer_scales).byte().flatten(),
            "weight.quant_map": torch.tensor(NF4.constants),
            "weight.nested_absmax": weight.outer_scales[..., 0].flatten()[::RUN],
            "weight.nested_quant_map": scale_levels(weight.codes.device),
            _STATE: torch.tensor(list(json.dumps(state).ljust(_STATE_BYTES).encode()), dtype=torch.uint8),
        }

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        state = _state(parts)
        codes = split_nibbles(parts["weight"]).view(-1, 2).flip(1).view(state["shape"])
        if "weight.nested_absmax" not in parts:
            return symmetric(codes, parts["weight.absmax"].view(len(codes), -1), scheme)
        shares = parts["weight.nested_quant_map"][parts["weight.absmax"].int()].view(len(codes), -1)
        ranges = parts["weight.nested_absmax"].repeat_interleave(RUN)[: shares.numel()].view_as(shares)
        outer = torch.stack([ranges, torch.full_like(ranges, state["nested_offset"])], 2)
        return symmetric(codes, shares * ranges + outer[..., 1], scheme, outer_scales=outer)

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        state = _state(parts)
        if state["shape"][1] % state["blocksize"] or state.get("nested_blocksize", RUN) != RUN:
            raise Unreadable("blocks that cross from one row to the next")
        return Scheme("nf4", Nf4Grid(state["blocksize"], TableLevels(tuple(parts["weight.quant_map"].tolist()))))

    def declared(self, config: Json, name: str) -> Json | None:
        left = config.get("llm_int8_skip_modules") or ()
        return None if any(re.match(rf"(?:{key})(\.|$)", name) or name.endswith(key) for key in left) else {}

    def config(self, contents: Contents) -> Json:
        return {
            "quant_method": self.name,
            "load_in_4bit": True,
            "load_in_8bit": False,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": str(contents.dtype).removeprefix("torch."),
            "bnb_4bit_quant_storage": "uint8",
            "llm_int8_skip_modules": contents.left_and_fused,
        }


def _state(parts: Parts) -> Json:
    return json.loads(bytes(parts[_STATE if _STATE in parts else _STATE.replace("nf4", "fp4")].tolist()))

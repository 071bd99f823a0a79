"""bitsandbytes' NF4 with double quantization, which transformers loads and PEFT trains on."""

import json

import torch
from torch import Tensor

from ..grids import Nf4Grid, Quantized
from ..grids.normal import NF4, RUN, scale_codes, scale_levels
from ..schemes import Scheme
from .base import (
    SGLANG,
    TRANSFORMERS,
    VLLM,
    Contents,
    Format,
    Json,
    Parts,
    Unreadable,
    first_reason,
    split_nibbles,
    symmetric,
)

_STATE = "weight.quant_state.bitsandbytes__nf4"
_STATE_BYTES = 200  # padded with spaces, as every size is fixed before any number is known


class BitsAndBytes(Format):
    name = "bitsandbytes"
    quant_methods = (name,)
    marker = "weight.absmax"
    holds = ("nf4",)
    scale_dtypes = (torch.float32,)

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        assert weight.frame is not None
        state = {
            "quant_type": "nf4",
            "blocksize": scheme.grid.group_size,
            "dtype": str(dtype).removeprefix("torch."),
            "shape": list(weight.codes.shape),
            "nested_blocksize": RUN,
            "nested_dtype": "float32",
            "nested_offset": weight.frame[0, 0, 1].item(),
        }
        pairs = weight.codes.contiguous().view(torch.int16)
        return {
            "weight": (pairs >> 8).add_(pairs, alpha=16).to(torch.uint8).view(-1, 1),  # the first value high
            "weight.absmax": scale_codes(weight.scales, weight.frame).byte().flatten(),
            "weight.quant_map": torch.tensor(NF4.constants),
            "weight.nested_absmax": weight.frame[..., 0].flatten()[::RUN],
            "weight.nested_quant_map": scale_levels(weight.codes.device),
            _STATE: torch.tensor(list(json.dumps(state).ljust(_STATE_BYTES).encode()), dtype=torch.uint8),
        }

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        state = _state(parts)
        codes = split_nibbles(parts["weight"]).view(-1, 2).flip(1).view(state["shape"])
        shares = parts["weight.nested_quant_map"][parts["weight.absmax"].int()].view(len(codes), -1)
        ranges = parts["weight.nested_absmax"].repeat_interleave(RUN)[: shares.numel()].view_as(shares)
        frame = torch.stack([ranges, torch.full_like(ranges, state["nested_offset"])], 2)
        return symmetric(codes, shares * ranges + frame[..., 1], scheme, frame=frame)

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        state = _state(parts) if _STATE in parts else {}
        if (state.get("blocksize"), state.get("nested_blocksize")) != (64, RUN) or state["shape"][1] % 64:
            raise Unreadable("another type than NF4 with double quantization and whole blocks of 64 in each row")
        return Scheme("nf4", Nf4Grid())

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

    def engines(self, contents: Contents) -> dict[str, str | None]:
        # vllm-bnb-plugin reads one state for each projection of each expert, which is how we write them.
        experts = "NF4 experts (for a mixture of experts in transformers, use --scheme w4a16)"
        return {
            TRANSFORMERS: first_reason((contents.of_experts, experts), (True, contents.unlike_transformers)),
            f"{VLLM} with vllm-bnb-plugin": None,
            SGLANG: "NF4 experts, as far as we know" if contents.of_experts else None,
        }


def _state(parts: Parts) -> Json:
    return json.loads(bytes(parts[_STATE].tolist()))

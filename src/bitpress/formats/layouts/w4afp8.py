"""SGLang's `w4afp8`, which vLLM reads too: int4 routed experts, and block FP8 everywhere else."""

import torch
from torch import Tensor

from ...config.schemes import Scheme, make_scheme
from ...grids import Quantized
from ...model.siblings import is_expert
from ..base import Contents, Format, Json, Parts, first_reason
from ..packing import distinct_scales, flip_sign, pair_nibbles, split_nibbles, symmetric


class W4afp8(Format):
    readers = ("SGLang", "vLLM")
    marker = "weight_scale_inv"
    holds = ("w4a8",)
    scale_dtypes = (torch.float32, torch.bfloat16)
    mixes_schemes = rounds_scales_to_fp8 = True
    optional = ("input_scale",)
    skips = False  # SGLang reads no list of exceptions, and would cast a skipped linear to FP8 with no scale

    def defaults(self, scheme: str) -> Json:
        return {"activations": "static", "group_size": 128} if scheme in self.holds else {}

    def for_dense(self) -> str:
        return "fp8-block"

    def overall_objection(self, contents: Contents) -> str | None:
        def is_right(scheme: Scheme, expert: bool) -> bool:
            wanted = self._scheme(of_expert=expert)
            alike = (scheme.bits, scheme.grid.group_size, scheme.grid.height) == (wanted.bits, 128, wanted.grid.height)
            return alike and scheme.activations == wanted.activations

        kinds = {(scheme, is_expert(name)) for name, scheme in contents.schemes.items()}
        right = all(is_right(*kind) for kind in kinds)
        return first_reason(
            (not contents.of_experts, "a model with no routed experts"),
            (not right, "anything but experts in w4a8 (groups of 128, static activations) and the rest in fp8-block"),
        )

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        parts = {"weight_scale_inv": distinct_scales(weight).to(scheme.scale_dtype)}  # despite the name, it multiplies
        if weight.input_scale is None:
            return parts | {"weight": weight.codes.view(torch.float8_e4m3fn)}
        packed = pair_nibbles(flip_sign(weight.codes, 4)).view(torch.int8)
        return parts | {"weight": packed, "input_scale": weight.input_scale[None].to(scheme.scale_dtype)}

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        stored, scales = parts["weight"], parts["weight_scale_inv"]
        if not scheme.static:
            return symmetric(stored.view(torch.uint8), scales, scheme)
        input_scale = parts.get("input_scale", torch.ones(())).float().reshape(())
        return symmetric(flip_sign(split_nibbles(stored), 4), scales, scheme, input_scale=input_scale)

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        return self._scheme(of_expert=parts["weight"].dtype == torch.int8)

    def _scheme(self, *, of_expert: bool) -> Scheme:
        name = self.holds[0] if of_expert else self.for_dense()
        return make_scheme(name, method="rtn", **self.defaults(name))

    def config(self, contents: Contents) -> Json:
        return {
            "quant_method": self.name,
            "group_size": 128,
            "weight_block_size": [128, 128],
            "ignored_layers": list(contents.left),
        }

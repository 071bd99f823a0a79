"""AutoAWQ's GEMM layout. It says nothing of the method, so it is also a way to serve asymmetric GPTQ with vLLM."""

import torch
from torch import Tensor

from ...config.schemes import Scheme
from ...grids import WHOLE, IntGrid, Quantized
from ...kernels.reference import unpack
from ..base import Contents, Format, Json, Parts, Unreadable, auto_round_settings
from ..packing import pack_columns

_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the outputs in each word, from its lowest nibble


class Awq(Format):
    readers = ("vLLM", "SGLang", "transformers with GPTQModel")
    marker = "qweight"
    holds = ("w4a16",)
    scale_dtypes = (torch.float16,)

    def objection(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        if shape[0] % 8:
            return "an output width that is not a multiple of 8; --skip them"
        return "a scale per tensor; use --weight-scales channel" if scheme.weight_scales == "tensor" else None

    def overall_objection(self, contents: Contents) -> str | None:
        return contents.mistaken_by_substring()

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        return {"qweight": _pack(weight.codes), "qzeros": _pack(weight.zeros), "scales": weight.scales.T.half()}

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        return Quantized(_unpack(parts["qweight"]), parts["scales"].T.float(), _unpack(parts["qzeros"]), scheme.grid)

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        if config["bits"] != 4 or config.get("version", "gemm").lower() != "gemm" or "qzeros" not in parts:
            raise Unreadable("another AWQ layout than 4-bit GEMM with zero points")
        size = WHOLE if config["group_size"] == -1 else len(parts["qweight"]) // len(parts["scales"])
        return Scheme("w4a16", IntGrid(size, 4, symmetric=False))

    def declared(self, config: Json, name: str) -> Json | None:
        said = config | auto_round_settings(config, name)
        left = said["bits"] >= 16 or any(part in name for part in config.get("modules_to_not_convert") or ())
        return None if left else {"group_size": said["group_size"]}

    def config(self, contents: Contents) -> Json:
        return {
            "quant_method": self.name,
            "bits": 4,
            "group_size": contents.distinct[0].grid.group_size,
            "zero_point": True,
            "version": "gemm",
            "modules_to_not_convert": contents.left_and_fused,
        }


def _pack(values: Tensor) -> Tensor:
    return pack_columns(values.unflatten(0, (-1, 8))[:, _ORDER].flatten(0, 1), 4).T


def _unpack(words: Tensor) -> Tensor:
    shuffled = unpack(words.T, 4, 8 * words.shape[1]).unflatten(0, (-1, 8))
    return shuffled[:, [_ORDER.index(output) for output in range(8)]].flatten(0, 1)

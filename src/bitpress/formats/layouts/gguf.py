"""llama.cpp's blocks. `formats/gguf` has all else that its files need."""

import torch
from torch import Tensor

from ...checkpoint import Spec
from ...config.scheme_table import GGUF_LABELS
from ...config.schemes import Scheme
from ...grids import GGML_TYPES, WHOLE, DecodedGrid, Quantized
from ..base import Contents, Format, Json, Parts, Unreadable
from ..gguf.blocks import TYPE_OF, pack, row_bytes, unpack


class Gguf(Format):
    """Its config is not stored, and only says which type each matrix has."""

    readers = ("llama.cpp", "Ollama")
    marker = "blocks"
    holds = tuple(GGUF_LABELS)
    scale_dtypes = (torch.float16,)
    mixes_schemes = quantizes_ends = takes_any_mix = True

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        return {"blocks": pack(weight)}

    def layout(self, shape: tuple[int, int], scheme: Scheme, dtype: torch.dtype) -> dict[str, Spec]:
        return {"blocks": Spec((shape[0], row_bytes(shape[1], scheme.grid)), torch.uint8)}

    def config(self, contents: Contents) -> Json:
        return {"quant_method": self.name, "types": {name: TYPE_OF[x.grid] for name, x in contents.schemes.items()}}

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        """A type that bitpress does not write is judged as the one of its own that is nearest in bits."""
        kind = config["types"][name]
        bits = next((digit for digit in kind if digit.isdigit()), "4")
        like = {"1": "Q2_K", "2": "Q2_K", "3": "Q3_K"}.get(bits, "Q4_0")
        return Scheme(kind, GGML_TYPES.get(kind, GGML_TYPES[like]))

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        try:
            return DecodedGrid(WHOLE).holding(unpack(parts["blocks"], scheme.name))
        except NotImplementedError:
            raise Unreadable(f"the type {scheme.name}") from None

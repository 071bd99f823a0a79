"""The layout of the `aqlm` package, which transformers loads."""

import torch
from torch import Tensor

from ...config.schemes import Scheme, make_scheme
from ...grids import CodebookGrid, Quantized
from ..base import Contents, Format, Json, Parts, Unreadable, first_reason

_FAST_ON_CUDA = {(1, 16, 8), (1, 16, 16), (2, 8, 8), (1, 8, 8)}  # books, bits, group size


class Aqlm(Format):
    readers = ("transformers with aqlm",)
    marker = "codebooks"
    holds = ("aqlm-KxB",)
    scale_dtypes = (None,)

    def objection(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        grid = _grid(scheme)
        if (values := grid.books * 2**grid.bits * grid.group_size) > shape[0] * shape[1]:
            return f"codebooks of {values:,} numbers, which outweigh the matrix; use fewer bits, as aqlm-2x8 does"
        return None

    def overall_objection(self, contents: Contents) -> str | None:
        return first_reason(
            (contents.of_experts, "experts, which its only loader leaves at random values; use --scheme w2a16"),
            (contents.model.rearranged, "linears that its only loader transposes or splits; use --scheme w2a16"),
        )

    def caveat(self, contents: Contents) -> str | None:
        grid = _grid(contents.distinct[0])
        slow = (grid.books, grid.bits, grid.group_size) not in _FAST_ON_CUDA
        advice = "1x16, and 2x8 and 1x8 with groups of 8, have one."
        return f"The aqlm package has no fast CUDA kernel for this setting. Only {advice}" if slow else None

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        assert weight.codebooks is not None
        bits = _grid(scheme).bits
        signed = weight.codes - (weight.codes >> (bits - 1) << bits)
        return {
            "codes": signed.to(torch.int8 if bits <= 8 else torch.int16),
            "codebooks": weight.codebooks[:, :, None].to(dtype),
            "scales": weight.scales[..., None, None].to(dtype),
        }

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        codes, scales = parts["codes"].long() % 2 ** _grid(scheme).bits, parts["scales"].float().view(-1, 1)
        zeros = torch.zeros_like(scales, dtype=torch.uint8)
        return Quantized(codes, scales, zeros, scheme.grid, codebooks=parts["codebooks"][:, :, 0].float())

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        if config["out_group_size"] != 1:
            raise Unreadable("groups that span several outputs")
        found = f"aqlm-{config['num_codebooks']}x{config['nbits_per_codebook']}"
        return make_scheme(found, group_size=config["in_group_size"])

    def declared(self, config: Json, name: str) -> Json | None:
        left = config.get("linear_weights_not_to_quantize") or ()
        return None if name in left or f"{name}.weight" in left else {}

    def config(self, contents: Contents) -> Json:
        grid = _grid(contents.distinct[0])
        return {
            "quant_method": self.name,
            "num_codebooks": grid.books,
            "nbits_per_codebook": grid.bits,
            "in_group_size": grid.group_size,
            "out_group_size": 1,
            # transformers 4 compares the names of parameters, and 5 those of modules.
            "linear_weights_not_to_quantize": [name + end for name in contents.left for end in ("", ".weight")],
        }


def _grid(scheme: Scheme) -> CodebookGrid:
    assert isinstance(scheme.grid, CodebookGrid)
    return scheme.grid

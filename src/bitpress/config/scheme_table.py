"""All that a scheme's name stands for. Grids are named by their classes, so that `--help` need not import torch."""

import re
from typing import NamedTuple

GridName = tuple[str, int, int | None, int]
"""A class in `grids` or a type of llama.cpp, its group size, any bits, and its height. -1 is the whole side."""


class Row(NamedTuple):
    weights: GridName
    takes: tuple[str, ...] = ("method",)
    """The options that suit it, of those that may differ from layer to layer."""
    method: str = "gptq"
    smoothing: str | None = None
    """The one with the least KL. It changes what an adapter sees, so it is a default only with rounded activations."""
    dynamic: GridName | None = None
    static: GridName | None = None
    """The two kinds of quantized activations. The first that it has is the default."""
    weight_only: bool = True
    """Whether it can do with 16-bit activations."""
    group_sizes: tuple[int, ...] = ()
    """The only ones that it takes, if it does not take any."""
    static_weight_scales: str | None = None
    """The default with static activations, if that is another."""
    with_fp8_scales: GridName | None = None
    """The grid for an engine that rounds the scales to FP8, if the group size is this one's."""


def _grid(kind: str, group_size: int = -1, bits: int | None = None, height: int = 1) -> GridName:
    return kind, group_size, bits, height


_INTEGER = ("method", "group_size", "weight_scales", "asymmetric", "signed_scales")
_EIGHT = ("method", "weight_scales", "activations")
_FP8, _FP8_TENSOR = _grid("Fp8Grid"), _grid("Fp8Grid", height=-1)
_INT8, _INT8_TENSOR = _grid("IntGrid", bits=8), _grid("IntGrid", bits=8, height=-1)
_INT4, _FP8_SCALED = _grid("IntGrid", 128, 4), _grid("Fp8ScaledIntGrid", 128, 4)
_NVFP4, _MXFP4 = _grid("Nvfp4Grid", 16), _grid("Mxfp4Grid", 32)

# llama.cpp's labels, each with the type of most of its matrices.
GGUF_LABELS = {
    **{"q8_0": "Q8_0", "q6_k": "Q6_K", "q5_k_m": "Q5_K", "q5_k_s": "Q5_K", "q4_k_m": "Q4_K", "q4_k_s": "Q4_K"},
    **{"q4_0": "Q4_0", "iq4_nl": "IQ4_NL", "iq4_xs": "IQ4_XS", "q3_k_m": "Q3_K", "q2_k": "Q2_K"},
}

SCHEMES = {
    "w2a16": Row(_grid("IntGrid", 128, 2), _INTEGER),
    "w3a16": Row(_grid("IntGrid", 128, 3), _INTEGER, smoothing="awq"),
    "w4a16": Row(_INT4, _INTEGER, smoothing="awq"),
    "w5a16": Row(_grid("IntGrid", 128, 5), _INTEGER),
    "w6a16": Row(_grid("IntGrid", 128, 6), _INTEGER),
    "w8a16": Row(_grid("IntGrid", 128, 8), _INTEGER),
    "w8a8": Row(_INT8, _EIGHT, "gptq", "smoothquant", _INT8, _INT8_TENSOR, weight_only=False),
    "w4a8": Row(_INT4, (*_EIGHT, "group_size"), "gptq", "awq", _FP8, _FP8_TENSOR, False, with_fp8_scales=_FP8_SCALED),
    "fp8": Row(_FP8, _EIGHT, dynamic=_FP8, static=_FP8_TENSOR, static_weight_scales="tensor"),
    "fp8-block": Row(_grid("Fp8Grid", 128, height=128), dynamic=_grid("Fp8Grid", 128), group_sizes=(128,)),
    "nvfp4": Row(_NVFP4, smoothing="awq", static=_NVFP4, group_sizes=(16,)),
    "mxfp4": Row(_MXFP4, smoothing="smoothquant", dynamic=_MXFP4, group_sizes=(32,)),
    "nf4": Row(_grid("Nf4Grid", 64), method="rtn", group_sizes=(64,)),  # mostly for training, so it asks for no data
    "aqlm-KxB": Row(_grid("CodebookGrid", 8), (), "aqlm", group_sizes=(8, 16)),
    **{
        label: Row(_grid(kind), group_sizes=(16 if kind in ("Q2_K", "Q3_K", "Q6_K") else 32,))
        for label, kind in GGUF_LABELS.items()
    },
}
WIDTHS = {name: int(name[1]) for name in SCHEMES if name.endswith("a16")}
"""The bits of the integer schemes with 16-bit activations."""
CODEBOOKS = re.compile(r"aqlm-(?P<books>[1-8])x(?P<bits>[2-9]|1[0-6])")


def family(scheme: str) -> str:
    """The name of its row."""
    return "aqlm-KxB" if CODEBOOKS.fullmatch(scheme) else scheme

"""The values that a quantized weight can take, and weights that lie on them."""

from .base import BY_OUTPUT, WHOLE, Grid, Quantized, in_either_half, storable
from .blocks import GGML_TYPES, BlockGrid, DecodedGrid, OffsetGrid, SignedGrid
from .codebooks import CodebookGrid
from .floating import Fp8Grid, Mxfp4Grid, Nvfp4Grid
from .integer import Fp8ScaledIntGrid, IntGrid
from .normal import Nf4Grid

__all__ = [
    "BY_OUTPUT",
    "GGML_TYPES",
    "WHOLE",
    "BlockGrid",
    "CodebookGrid",
    "DecodedGrid",
    "Fp8Grid",
    "Fp8ScaledIntGrid",
    "Grid",
    "IntGrid",
    "Mxfp4Grid",
    "Nf4Grid",
    "Nvfp4Grid",
    "OffsetGrid",
    "Quantized",
    "SignedGrid",
    "in_either_half",
    "storable",
]

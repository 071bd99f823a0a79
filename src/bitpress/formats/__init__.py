"""How quantized weights lie on disk. A format is one module with the functions of `Format`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from ..checkpoint import Spec
from ..grids import IntGrid, Quantized
from . import compressed_tensors, gptq


class Format(Protocol):
    SIDE_CONFIG: str | None
    """A file that repeats the quantization config."""

    def caveat(self, grid: IntGrid) -> str | None:
        """Which engines will not load this grid."""

    def multiple(self, grid: IntGrid) -> int:
        """What both sides of a matrix must be a multiple of."""

    def layout(self, outputs: int, inputs: int, grid: IntGrid, dtype: torch.dtype) -> dict[str, Spec]:
        """The tensors of one linear, by the last part of their names."""

    def encode(self, weight: Quantized, dtype: torch.dtype) -> dict[str, Tensor]: ...

    def decode(self, tensors: Mapping[str, Tensor], grid: IntGrid) -> Quantized: ...

    def config(self, grid: IntGrid, left: Sequence[str]) -> dict[str, Any]:
        """The quantization config. `left` names the modules that stay in floating point."""


FORMATS: dict[str, Format] = {"compressed-tensors": compressed_tensors, "gptq": gptq}

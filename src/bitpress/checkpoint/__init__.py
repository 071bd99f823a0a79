"""Model folders: reading the source and writing the output. Nothing here knows what the tensors mean."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Spec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


class Container(Protocol):
    """Files with a place for each tensor of `layout`, to be filled in any order; by other processes too if `shared`."""

    def __init__(self, folder: Path, layout: Mapping[str, Spec], max_bytes: int, shared: bool = False) -> None: ...
    @property
    def paths(self) -> Iterable[Path]: ...
    @property
    def file_bytes(self) -> int: ...
    def create(self) -> None: ...
    def exists(self) -> bool: ...
    def write(self, tensors: Mapping[str, Tensor]) -> None: ...
    def reopen(self) -> None: ...
    def read(self, names: Iterable[str]) -> dict[str, Tensor]: ...
    def sync(self) -> None: ...
    def finish(self, written: int | None = None) -> None: ...


SAFETENSORS_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

"""The hot loops. `reference` defines them in plain torch; `cpu` (Numba) and `cuda` (Triton) are held to it by tests."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor

from ..errors import gist
from ..grids.levels import Levels


class Kernels(Protocol):
    def add_moments(self, hessians: Tensor, totals: Tensor, rows: Tensor, sizes: Sequence[int]) -> None: ...
    def cross(self, left: Tensor, right: Tensor) -> Tensor: ...
    def add_ranges(self, amax: Tensor, abs_sums: Tensor, rows: Tensor, sizes: Sequence[int]) -> None: ...
    def grouped_product(self, rows: Tensor, weights: Tensor, sizes: Sequence[int]) -> Tensor: ...
    def add_rows(self, into: Tensor, places: Tensor, rows: Tensor) -> None: ...
    def cholesky(self, matrices: Tensor) -> Tensor: ...
    def extremes(self, rows: Tensor, size: int) -> tuple[Tensor, Tensor]: ...
    def encode(self, rows: Tensor, scales: Tensor, zeros: Tensor, levels: Levels) -> Tensor: ...
    def best_candidate(
        self, values: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, levels: Levels
    ) -> Tensor: ...
    def sweep(
        self,
        weight: Tensor,
        target: Tensor,
        feed: Tensor,
        weights: Tensor,
        scales: Tensor,
        zeros: Tensor,
        levels: Levels,
    ) -> tuple[Tensor, Tensor, Tensor]: ...
    def nearest_vectors(self, points: Tensor, book: Tensor, parts: int) -> Tensor: ...
    def beam_search(self, points: Tensor, codebooks: Tensor, beam: int) -> tuple[Tensor, Tensor]: ...
    def sum_by_code(self, values: Tensor, codes: Tensor, count: int) -> Tensor: ...
    def pack(self, codes: Tensor, bits: int) -> Tensor: ...


@cache
def kernels_for(device: torch.device) -> Kernels:
    has_own = device.type == "cpu" or (device.type == "cuda" and triton_failure(device) is None)
    return import_module(f"{__name__}.{device.type if has_own else 'reference'}")


@cache
def triton_failure(device: torch.device) -> str | None:
    """Why Triton cannot run on this GPU, if it cannot. Its first launch needs a C compiler and Python's headers."""
    try:
        import_module(f"{__name__}.cuda").pack(torch.zeros(8, 1, dtype=torch.uint8, device=device), 4)
    except Exception as error:  # it fails in whatever way its compiler does
        return gist(error)
    return None

"""Additive codebooks: each group of inputs is a sum of learned vectors, times one scale for its output."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .base import Grid, Quantized


@dataclass(frozen=True)
class CodebookGrid(Grid):
    """Its codes are `[out, group, book]`, int64, and its scales `[out, 1]`. There are no levels to round to."""

    books: int
    bits: int

    def dequantize(self, weight: Quantized) -> Tensor:
        assert weight.codebooks is not None
        return add_vectors(weight.codes, weight.codebooks).flatten(-2) * weight.scales

    def blank(self, outputs: int, inputs: int, device: torch.device | None = None) -> Quantized:
        codes = torch.zeros(outputs, inputs // self.group_size, self.books, dtype=torch.int64, device=device)
        scales = torch.ones(outputs, 1, device=device)
        codebooks = scales.new_zeros(self.books, 2**self.bits, self.group_size)
        return Quantized(codes, scales, torch.zeros_like(scales, dtype=torch.uint8), self, codebooks=codebooks)


def add_vectors(codes: Tensor, codebooks: Tensor) -> Tensor:
    """`codes [..., book]` and `codebooks [book, code, size]` give `[..., size]`."""
    first, *others = (book.index_select(0, codes[..., place].flatten()) for place, book in enumerate(codebooks))
    return sum(others, first).view(*codes.shape[:-1], -1)

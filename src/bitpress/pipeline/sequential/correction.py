"""Moves a weight toward the matrix that would give the source's outputs from the quantized model's inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...methods.gptq import HessianFactor, take_rows

STRENGTH = 0.5  # how far it goes; the whole way overfits the calibration data


@dataclass(frozen=True)
class Correction:
    """With `X` as the quantized model's input and `D` as what the outputs lack, the best change is `DᵀX H⁻¹`."""

    error: Tensor
    """`DᵀX`, `[out, in]`. If it is `of_input`, `(S - X)ᵀX`, where `S` is the source's input and so `D = (S - X) Wᵀ`."""
    of_input: bool

    def __call__(self, weight: Tensor, rows: slice, cholesky: HessianFactor, factor: Tensor | None) -> Tensor:
        """`weight` is a batch of one, and these `rows` of its matrix. Smoothing divides `X` by `factor`."""
        error = self.error[None] if factor is None else self.error[None] / factor
        if self.of_input:
            error = weight.float() @ (error if factor is None else error / factor[:, None])
        else:
            error = error[:, rows]
        half = torch.linalg.solve_triangular(cholesky.upper.mT, take_rows(error.mT, cholesky.order), upper=False)
        shift = torch.linalg.solve_triangular(cholesky.upper, half, upper=True)
        return weight + STRENGTH * take_rows(shift, cholesky.order.argsort(1)).mT

"""What the Numba kernels share. Numba compiles each on first use, and keeps the result on disk."""

from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

TILE = 64
MATH = {"reassoc", "contract", "nsz", "arcp"}  # fast, but a NaN stays a NaN
kernel = numba.njit(parallel=True, cache=True, nogil=True, error_model="numpy", fastmath=MATH)
task_body = numba.njit(cache=True, error_model="numpy", fastmath=MATH)  # what a kernel calls for one tile
inline = numba.njit(inline="always")


def array(tensor: Tensor) -> Array:
    return tensor.contiguous().numpy()


def halves_of(tensor: Tensor) -> Array:
    """The tensor's bfloat16 bits, as NumPy has no such type."""
    return array(tensor.bfloat16().view(torch.uint16))


@inline
def widen(half: np.uint16) -> np.float32:
    """bfloat16 is the upper half of a float32."""
    return np.uint32(np.uint32(half) << np.uint32(16)).view(np.float32)

"""The kernels of `reference` for CUDA, in Triton. None of them waits for the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import reference

SEARCH_TILE = (32, 64)  # inputs, outputs
SWEEP_OUTPUTS = 16  # narrow tiles: a sweep is a chain of dependent steps, so it needs many programs
PACK_COLUMNS = 512

cholesky = reference.cholesky


def add_moments(gram: Tensor, total: Tensor, rows: Tensor) -> None:
    """16-bit products on the tensor cores, summed in float32."""
    if rows.dtype == torch.float32 or torch.cuda.get_device_capability(rows.device) < (8, 0):
        reference.add_moments(gram, total, rows)
        return
    total += rows.sum(0, dtype=torch.float32)
    for down, across in reference.strips(len(gram)):
        gram[down, across] += torch.mm(rows[:, down].T, rows[:, across], out_dtype=torch.float32)


def best_candidate(values: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, top: int) -> Tensor:
    batch, inputs, outputs = values.shape
    best = values.new_empty(batch, outputs, dtype=torch.int64)
    tensors = (tensor.contiguous() for tensor in (values, weights, scales, zeros))
    with torch.cuda.device_of(values):
        best_candidate_kernel[triton.cdiv(outputs, SEARCH_TILE[1]), batch](
            best, *tensors, float(top), outputs, inputs, scales.shape[1], *SEARCH_TILE
        )
    return best


def sweep(weight: Tensor, target: Tensor, feed: Tensor, scale: Tensor, zero: Tensor, top: int) -> tuple[Tensor, Tensor]:
    batch, inputs, outputs = weight.shape
    codes, error = weight.new_empty(weight.shape, dtype=torch.uint8), weight.new_empty(weight.shape)
    tensors = (tensor.contiguous() for tensor in (weight, target, feed.mT, scale, zero))
    with torch.cuda.device_of(weight):
        sweep_kernel[triton.cdiv(outputs, SWEEP_OUTPUTS), batch](
            codes, error, *tensors, float(top), outputs, inputs, triton.next_power_of_2(inputs), SWEEP_OUTPUTS
        )
    return codes, error


def pack(codes: Tensor, bits: int) -> Tensor:
    count, columns = codes.shape
    words = codes.new_empty(reference.packed_length(count, bits), columns, dtype=torch.int32)
    with torch.cuda.device_of(codes):
        pack_kernel[len(words), triton.cdiv(columns, PACK_COLUMNS)](
            words, codes.contiguous(), count, columns, bits, PACK_COLUMNS
        )
    return words


@triton.jit
def _nearest(values: tl.tensor, scale: tl.tensor, zero: tl.tensor, top: tl.tensor) -> tl.tensor:
    # Adding and removing 1.5 * 2**23 rounds a float32 to the nearest even whole number.
    rounded = (values / scale + 12582912.0) - 12582912.0
    return tl.minimum(tl.maximum(rounded + zero, 0.0), top)


@triton.jit
def best_candidate_kernel(
    best: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    top: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    b = tl.program_id(1).to(tl.int64)
    n = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    live = n < outputs
    least = tl.full([WIDTH], float("inf"), tl.float32)
    chosen = tl.zeros([WIDTH], tl.int32)
    for c in range(CANDIDATES):
        scale = tl.load(scales + (b * CANDIDATES + c) * outputs + n, live, 1.0)[None, :]
        zero = tl.load(zeros + (b * CANDIDATES + c) * outputs + n, live, 0.0)[None, :]
        losses = tl.zeros([HEIGHT, WIDTH], tl.float32)
        for start in range(0, INPUTS, HEIGHT):
            k = start + tl.arange(0, HEIGHT)
            inside = (k < INPUTS)[:, None] & live[None, :]
            value = tl.load(values + (b * INPUTS + k)[:, None] * outputs + n[None, :], inside, 0.0)
            miss = value - (_nearest(value, scale, zero, top) - zero) * scale
            losses += tl.load(weights + b * INPUTS + k, k < INPUTS, 0.0)[:, None] * miss * miss
        loss = tl.sum(losses, 0)
        chosen = tl.where(loss < least, c, chosen)
        least = tl.minimum(loss, least)
    tl.store(best + b * outputs + n, chosen.to(tl.int64), live)


@triton.jit
def sweep_kernel(
    codes: tl.tensor,
    error: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    feed_transposed: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    top: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Holds the aims of one tile in registers, and adds each error to those still to be rounded."""
    b = tl.program_id(1).to(tl.int64)
    n = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    k = tl.arange(0, HEIGHT)
    live = n < outputs
    scale = tl.load(scales + b * outputs + n, live, 1.0)
    zero = tl.load(zeros + b * outputs + n, live, 0.0)
    inside = (k < INPUTS)[:, None] & live[None, :]
    aims = tl.load(target + (b * INPUTS + k)[:, None] * outputs + n[None, :], inside, 0.0)
    for step in range(INPUTS):
        j = INPUTS - 1 - step
        row = (b * INPUTS + j) * outputs + n
        code = _nearest(tl.sum(tl.where(k[:, None] == j, aims, 0.0), 0), scale, zero, top)
        miss = tl.load(weight + row, live, 0.0) - (code - zero) * scale
        tl.store(codes + row, code.to(tl.uint8), live)
        tl.store(error + row, miss, live)
        aims += tl.load(feed_transposed + (b * INPUTS + j) * INPUTS + k, k < j, 0.0)[:, None] * miss[None, :]


@triton.jit
def pack_kernel(
    words: tl.tensor, codes: tl.tensor, count: tl.tensor, columns: tl.tensor, BITS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    word = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    packed = tl.zeros([WIDTH], tl.int64)
    for offset in tl.static_range(32 // BITS + (2 if 32 % BITS else 0)):
        index = word * 32 // BITS + offset
        field = tl.load(codes + index * columns + n, n < tl.where(index < count, columns, 0), 0).to(tl.int64)
        # Packed 8 bits too high, so that a field which began in the word before needs no negative shift.
        packed |= field << (index * BITS - word * 32 + 8)
    tl.store(words + word * columns + n, (packed >> 8).to(tl.int32), n < columns)

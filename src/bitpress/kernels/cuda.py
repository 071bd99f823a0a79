"""The kernels of `reference` for CUDA, in Triton. None of them waits for the host."""

from collections.abc import Sequence
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..grids.levels import Levels
from . import cuda_moments, reference

SEARCH_TILE = (32, 64)  # inputs, outputs
SWEEP_OUTPUTS = 16  # narrow tiles: a sweep is a chain of dependent steps, so it needs many programs
PACK_COLUMNS = 512
VECTOR_TILE = (64, 128)  # points, codes
VECTOR_RUN = 4096  # codes for one program: a large book is shared out, to fill the device

cross, add_rows, cholesky = reference.cross, reference.add_rows, reference.cholesky
extremes, encode, sum_by_code = reference.extremes, reference.encode, reference.sum_by_code
add_moments, add_ranges = cuda_moments.add_moments, cuda_moments.add_ranges


def grouped_product(rows: Tensor, weights: Tensor, sizes: Sequence[int]) -> Tensor:
    """Torch has one kernel for this on Hopper and later data-centre GPUs. Elsewhere it would wait for the sizes."""
    native = rows.dtype == weights.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device)[0] in (
        9,
        10,
    )
    if not native or rows.requires_grad or any(side % 8 for side in weights.shape[1:]) or len(sizes) >= 1024:
        return reference.grouped_product(rows, weights, sizes)
    ends = cuda_moments.bounds(sizes, rows.device)[1:]
    return torch.nn.functional.grouped_mm(rows.contiguous(), weights, offs=ends)


def best_candidate(values: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, levels: Levels) -> Tensor:
    batch, inputs, outputs = values.shape
    best = values.new_empty(batch, outputs, dtype=torch.int64)
    tensors = (tensor.contiguous() for tensor in (values, weights, scales, zeros, _constants(levels, best.device)))
    with torch.cuda.device_of(values):
        best_candidate_kernel[triton.cdiv(outputs, SEARCH_TILE[1]), batch](
            best, *tensors, outputs, len(levels.constants), inputs, scales.shape[1], *SEARCH_TILE
        )
    return best


def sweep(
    weight: Tensor, target: Tensor, feed: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, levels: Levels
) -> tuple[Tensor, Tensor, Tensor]:
    batch, inputs, outputs = weight.shape
    _, groups, candidates, _ = scales.shape
    codes, error = weight.new_empty(weight.shape, dtype=torch.uint8), weight.new_empty(weight.shape)
    best = weight.new_empty(batch, groups, outputs, dtype=torch.int64)
    given = weight, target, feed.mT, weights, scales, zeros, _constants(levels, codes.device)
    step = min(inputs // groups, reference.WIDEST_SEARCH)
    sizes = len(levels.constants), inputs, groups, candidates, step, max(16, triton.next_power_of_2(step))
    with torch.cuda.device_of(weight):
        sweep_kernel[triton.cdiv(outputs, SWEEP_OUTPUTS), batch](
            codes, error, best, *(x.contiguous() for x in given), outputs, *sizes, SWEEP_OUTPUTS
        )
    return codes, error, best


def beam_search(points: Tensor, codebooks: Tensor, beam: int) -> tuple[Tensor, Tensor]:
    return reference.beam_search(points, codebooks, beam, nearest_vectors)


def nearest_vectors(points: Tensor, book: Tensor, parts: int) -> Tensor:
    run = min(len(book) // parts, VECTOR_RUN)
    scores = points.new_empty(len(points), len(book) // run)
    found = torch.empty_like(scores, dtype=torch.int64)
    with torch.cuda.device_of(points):
        nearest_vectors_kernel[triton.cdiv(len(points), VECTOR_TILE[0]), scores.shape[1]](
            found, scores, points.contiguous(), book.contiguous(), len(points), run, book.shape[1], *VECTOR_TILE
        )
    best = scores.unflatten(1, (parts, -1)).argmin(2, keepdim=True)
    return found.unflatten(1, (parts, -1)).gather(2, best)[..., 0]


def pack(codes: Tensor, bits: int) -> Tensor:
    count, columns = codes.shape
    words = codes.new_empty(reference.packed_length(count, bits), columns, dtype=torch.int32)
    with torch.cuda.device_of(codes):
        pack_kernel[len(words), triton.cdiv(columns, PACK_COLUMNS)](
            words, codes.contiguous(), count, columns, bits, PACK_COLUMNS
        )
    return words


@cache
def _constants(levels: Levels, device: torch.device) -> Tensor:
    return torch.tensor(levels.constants, dtype=torch.float32, device=device)


@triton.jit
def _rint(values: tl.tensor) -> tl.tensor:
    # Adding and removing 1.5 * 2**23 rounds a float32 to the nearest even whole number.
    return (values + 12582912.0) - 12582912.0


@triton.jit
def _nearest(steps: tl.tensor, zero: tl.tensor, levels: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The nearest code, and its value in steps. `KIND` is the number of constants at `levels`."""
    if KIND == 1:
        code = tl.minimum(tl.maximum(_rint(steps + zero), 0.0), tl.load(levels))
        value = code - zero
    elif KIND == 4:
        least_normal, per_binade = tl.load(levels), tl.load(levels + 1)
        size = tl.minimum(tl.abs(steps), tl.load(levels + 2))
        power = tl.maximum(size, least_normal).to(tl.int32, bitcast=True) & 0x7F800000
        binade = (power - least_normal.to(tl.int32, bitcast=True)) >> 23
        spacing = power.to(tl.float32, bitcast=True) / per_binade
        count = _rint(size / spacing)
        code = binade * per_binade + count + tl.where(steps < 0, tl.load(levels + 3), 0.0)
        value = tl.where(steps < 0, -count, count) * spacing
    else:
        code = tl.zeros_like(steps)
        value = code + tl.load(levels)
        for index in tl.static_range(1, KIND):
            above = steps > (tl.load(levels + index - 1) + tl.load(levels + index)) * 0.5
            code, value = code + above.to(tl.float32), tl.where(above, tl.load(levels + index), value)
    return code, value


@triton.jit
def best_candidate_kernel(
    best: tl.tensor,
    values: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    KIND: tl.constexpr,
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
            _, steps = _nearest(value / scale, zero, levels, KIND)
            miss = value - steps * scale
            losses += tl.load(weights + b * INPUTS + k, k < INPUTS, 0.0)[:, None] * miss * miss
        loss = tl.sum(losses, 0)
        chosen = tl.where(loss < least, c, chosen)
        least = tl.minimum(loss, least)
    tl.store(best + b * outputs + n, chosen.to(tl.int64), live)


@triton.jit
def sweep_kernel(
    codes: tl.tensor,
    error: tl.tensor,
    best: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    feed_transposed: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    levels: tl.tensor,
    outputs: tl.tensor,
    KIND: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
    CANDIDATES: tl.constexpr,
    STEP: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Holds the aims of `STEP` inputs in registers, and adds each error to those of them that are still to come."""
    b = tl.program_id(1).to(tl.int64)
    n = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    live, feed = n < outputs, feed_transposed + b * INPUTS * INPUTS
    for start in range((INPUTS - 1) // STEP * STEP, -1, -STEP):
        k = start + tl.arange(0, HEIGHT)
        own = (k < start + STEP) & (k < INPUTS)
        tile, inside = (b * INPUTS + k)[:, None] * outputs + n[None, :], own[:, None] & live[None, :]
        aims = tl.load(target + tile, inside, 0.0)
        for later in range(start + STEP, INPUTS, 32):
            i = later + tl.arange(0, 32)
            shares = tl.load(feed + i[None, :] * INPUTS + k[:, None], own[:, None] & (i < INPUTS)[None, :], 0.0)
            rows = (b * INPUTS + i)[:, None] * outputs + n[None, :]
            missed = tl.load(error + rows, (i < INPUTS)[:, None] & live[None, :], 0.0)
            aims += tl.dot(shares, missed, input_precision="tf32x3")

        group = b * GROUPS + start // (INPUTS // GROUPS)
        importance = tl.load(weights + b * INPUTS + k, own, 0.0)[:, None]
        least, chosen = tl.full([WIDTH], float("inf"), tl.float32), tl.zeros([WIDTH], tl.int32)
        for c in range(CANDIDATES):
            tried = tl.load(scales + (group * CANDIDATES + c) * outputs + n, live, 1.0)
            offset = tl.load(zeros + (group * CANDIDATES + c) * outputs + n, live, 0.0)
            values = aims * (1 / tried)[None, :]
            off = values - _nearest(values, offset[None, :], levels, KIND)[1]
            loss = tl.sum(importance * off * off, 0) * tried * tried
            chosen, least = tl.where(loss < least, c, chosen), tl.minimum(loss, least)
        tl.store(best + group * outputs + n, chosen.to(tl.int64), live)
        scale = tl.load(scales + (group * CANDIDATES + chosen) * outputs + n, live, 1.0)
        zero = tl.load(zeros + (group * CANDIDATES + chosen) * outputs + n, live, 0.0)

        exact = tl.load(weight + tile, inside, 0.0)
        for j in range(min(start + STEP, INPUTS) - 1, start, -1):
            _, steps = _nearest(tl.sum(tl.where(k[:, None] == j, aims, 0.0), 0) / scale, zero, levels, KIND)
            miss = tl.load(weight + (b * INPUTS + j) * outputs + n, live, 0.0) - steps * scale
            aims += tl.load(feed + j * INPUTS + k, k < j, 0.0)[:, None] * miss[None, :]
        code, value = _nearest(aims / scale[None, :], zero[None, :], levels, KIND)
        tl.store(codes + tile, code.to(tl.uint8), inside)
        tl.store(error + tile, exact - value * scale[None, :], inside)
        tl.debug_barrier()  # other threads of this program read these errors next


@triton.jit
def nearest_vectors_kernel(
    found: tl.tensor,
    scores: tl.tensor,
    points: tl.tensor,
    book: tl.tensor,
    count: tl.tensor,
    RUN: tl.constexpr,
    SIZE: tl.constexpr,
    POINTS: tl.constexpr,
    CODES: tl.constexpr,
) -> None:
    """Products on the tensor cores. Each lane keeps its own best, so the loop has no reduction in it."""
    n = tl.program_id(0).to(tl.int64) * POINTS + tl.arange(0, POINTS)
    d, lanes, first = tl.arange(0, 16), tl.arange(0, CODES), tl.program_id(1) * RUN
    tile = tl.load(points + n[:, None] * SIZE + d[None, :], (n < count)[:, None] & (d < SIZE)[None, :], 0.0)
    least, best = tl.full([POINTS, CODES], float("inf"), tl.float32), tl.zeros([POINTS, CODES], tl.int32)
    for start in range(0, RUN, CODES):
        inside = start + lanes < RUN
        vectors = tl.load(
            book + (first + start + lanes)[None, :] * SIZE + d[:, None], inside[None, :] & (d < SIZE)[:, None], 0.0
        )
        score = tl.where(inside, tl.sum(vectors * vectors, 0) * 0.5, float("inf"))[None, :] - tl.dot(tile, vectors)
        least, best = tl.minimum(score, least), tl.where(score < least, start, best)
    lowest = tl.min(least, 1)
    chosen = tl.min(tl.where(least == lowest[:, None], best + lanes[None, :], RUN - 1), 1)
    place = n * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + place, lowest, n < count)
    tl.store(found + place, (first + chosen).to(tl.int64), n < count)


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

"""The kernels of `reference` for CPUs.

Each task copies a tile of output channels into a small array of fixed width, which stays in the L1 cache and lets
the compiler unroll the inner loop into whole vectors. No sum depends on the number of threads.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numba.extending import overload
from torch import Tensor

from ..grids.levels import Levels
from ..runtime.devices import CPU, batch_tokens, cpu_has_fast_int8, cpu_has_fast_int16
from . import avx2, int8_avx2, int16, reference
from .cpu_codebooks import beam_search as beam_search
from .cpu_codebooks import nearest_vectors as nearest_vectors
from .cpu_codebooks import sum_by_code as sum_by_code
from .jit import MATH, TILE, Array, array, halves_of, inline, kernel, task_body, widen

Constants = tuple[np.float32, ...]

ROWS_PER_TASK = 128
# Tokens with more than this many times the median squared norm would leave no int8 resolution for the others.
HUGE = 16

grouped_product, add_rows = reference.grouped_product, reference.add_rows


@reference.each_group
def add_moments(hessian: Tensor, total: Tensor, rows: Tensor) -> None:
    """Multiplies in integers with a step for each channel, which is faster and as good for the solver."""
    large = len(rows) >= ROWS_PER_TASK and len(hessian) >= 16
    for part in rows.tensor_split(-(-len(rows) // batch_tokens(CPU))):
        if large and cpu_has_fast_int8():
            _add_moments_in_int8(hessian, total, part)
        elif large and cpu_has_fast_int16():
            _add_moments_with_avx2(hessian, total, part)
        else:
            reference.add_own_moments(hessian, total, part)


def cross(left: Tensor, right: Tensor) -> Tensor:
    if cpu_has_fast_int16():
        return avx2.products(int16.columns_of(left), int16.columns_of(right))
    return reference.cross(left, right)


def _add_moments_in_int8(hessian: Tensor, total: Tensor, rows: Tensor) -> None:
    halves = halves_of(rows)
    ordinary = _add_huge_tokens(hessian, total, rows, _squared_norms(halves))
    amax, sums = _column_peaks_and_sums(halves, ordinary, False)
    total += torch.from_numpy(sums.sum(0))
    step = np.maximum(amax.max(0), np.float32(1e-30)) / np.float32(127)
    # A few lengths only, because oneDNN compiles a product anew for each.
    small = torch.empty(len(rows) + -len(rows) % ROWS_PER_TASK, len(hessian), dtype=torch.int8)
    small[len(rows) :] = 0
    _to_int8(small.numpy(), halves, ordinary, 1 / step)
    for down, across in reference.strips(len(hessian)):
        products = torch._int_mm(small[:, down].T, small[:, across])
        _add_scaled(hessian.numpy(), products.numpy(), step, down.start)


def _add_moments_with_avx2(hessian: Tensor, total: Tensor, rows: Tensor) -> None:
    rows = rows.float()
    ordinary = _add_huge_tokens(hessian, total, rows, rows.norm(dim=1).square().numpy())
    total.addmv_(rows.T, torch.from_numpy(ordinary).float())
    int8_avx2.add_hessian(hessian, rows, ordinary)


def _add_huge_tokens(hessian: Tensor, total: Tensor, rows: Tensor, squared_norms: Array) -> Array:
    """Those are multiplied in float32. Returns which of the rows are left."""
    ordinary = np.isfinite(squared_norms) & (squared_norms <= HUGE * np.median(squared_norms))
    if not ordinary.all():
        reference.add_own_moments(hessian, total, rows[torch.from_numpy(~ordinary)])
    return ordinary


@reference.each_group
def add_ranges(amax: Tensor, abs_sum: Tensor, rows: Tensor) -> None:
    found = _column_peaks_and_sums(halves_of(rows), np.ones(len(rows), np.bool_), True)
    amax.clamp_min_(torch.from_numpy(found[0].max(0)))
    abs_sum += torch.from_numpy(found[1].sum(0))


def cholesky(matrices: Tensor) -> Tensor:
    """Works in strips, nearly all in matmuls: twice as fast as LAPACK on the small matrices of experts."""
    width = matrices.shape[1]
    height = 64 if width <= 2048 else 128
    failed = torch.zeros(len(matrices), dtype=torch.bool)
    for start in range(0, width, height):
        above, strip = matrices[:, :start, start:], matrices[:, start : start + height, start:]
        strip.baddbmm_(above[:, :, :height].mT, above, alpha=-1)
        lower, info = torch.linalg.cholesky_ex(strip[:, :, :height])
        inverse = torch.linalg.solve_triangular(lower, torch.eye(lower.shape[1], dtype=lower.dtype), upper=False)
        strip[:, :, height:], strip[:, :, :height] = inverse @ strip[:, :, height:], lower.mT
        matrices[:, start : start + height, :start] = 0
        failed |= info != 0
    return failed


def extremes(rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
    below, above = torch.from_numpy(_extremes(*_bits(rows.reshape(-1, size)))).view(rows.dtype).float()
    return below.neg_().view(len(rows), -1), above.view(len(rows), -1)


def encode(rows: Tensor, scales: Tensor, zeros: Tensor, levels: Levels) -> Tensor:
    values = rows.view(torch.uint16) if rows.dtype == torch.bfloat16 else rows.float()
    codes = torch.empty(rows.shape, dtype=torch.uint8)
    groups = (array(part).reshape(scales.numel(), -1) for part in (codes, values))
    _encode(*groups, array(scales).ravel(), array(zeros).ravel(), _constants(levels))
    return codes


def best_candidate(values: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, levels: Levels) -> Tensor:
    return torch.from_numpy(_best_candidate(*map(array, (values, weights, scales, zeros)), _constants(levels)))


def sweep(
    weight: Tensor, target: Tensor, feed: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, levels: Levels
) -> tuple[Tensor, Tensor, Tensor]:
    codes, error, best = _sweep(*map(array, (weight, target, feed, weights, scales, zeros)), _constants(levels))
    return torch.from_numpy(codes), torch.from_numpy(error), torch.from_numpy(best)


def pack(codes: Tensor, bits: int) -> Tensor:
    words = torch.zeros(reference.packed_length(len(codes), bits), codes.shape[1], dtype=torch.int32)
    _pack(words.numpy(), array(codes), bits)
    return words


def _bits(values: Tensor) -> tuple[Array, Any]:
    """Floats as integers, and the mask of their magnitude. These sort as the floats do, and make a faster maximum."""
    bits = array(values.view(torch.int16 if values.dtype.itemsize == 2 else torch.int32))
    return bits, bits.dtype.type(np.iinfo(bits.dtype).max)


def _constants(levels: Levels) -> Constants:
    return tuple(map(np.float32, levels.constants))


def _nearest_int(steps: Any, zero: Any, levels: Any) -> Any:
    code = min(max(np.rint(steps + zero), np.float32(0)), levels[0])
    return code, code - zero


def _nearest_float(steps: Any, zero: Any, levels: Any) -> Any:
    least_normal, per_binade, largest, sign = levels
    size = min(abs(steps), largest)
    power = np.int32(np.float32(max(size, least_normal)).view(np.int32) & 0x7F800000)
    binade = np.float32(np.int32(power - np.float32(least_normal).view(np.int32))) * np.float32(2.0**-23)
    count = np.rint(size * np.int32(0x7F000000 - power).view(np.float32) * per_binade)  # the first factor is 1 / power
    value = count * np.int32(power).view(np.float32) / per_binade
    return binade * per_binade + count + (sign if steps < 0 else np.float32(0)), -value if steps < 0 else value


def _nearest_in_table(steps: Any, zero: Any, levels: Any) -> Any:
    """A binary search in which no index varies, or the compiler would not use vectors on AVX2."""
    upper, eight = _half(steps, levels[:8], levels[8:])
    second, four = _half(steps, eight[:4], eight[4:])
    third, two = _half(steps, four[:2], four[2:])
    fourth, (value,) = _half(steps, two[:1], two[1:])
    return np.float32(np.int32(8 * upper + 4 * second + 2 * third + fourth)), value


@inline
def _half(steps: np.float32, low: Constants, high: Constants) -> tuple[np.int32, Constants]:
    above = steps > (low[-1] + high[0]) * np.float32(0.5)
    return np.int32(above), high if above else low


def _nearest(steps: np.float32, zero: np.float32, levels: Constants) -> tuple[np.float32, np.float32]:
    """The nearest code, and its value in steps. Numba picks the version when it compiles a kernel."""
    raise NotImplementedError


@overload(_nearest, strict=False, jit_options={"forceinline": True, "error_model": "numpy", "fastmath": MATH})
def _nearest_for(steps: Any, zero: Any, levels: Any) -> Any:
    return {1: _nearest_int, 4: _nearest_float, 16: _nearest_in_table}[len(levels)]


@inline
def _copy(into: Array, source: Array, count: int) -> None:
    for n in range(count):
        into[n] = source[n]


@kernel
def _squared_norms(halves: Array) -> Array:
    norms = np.empty(len(halves), np.float32)
    for t in prange(len(halves)):
        norm = np.float32(0)
        for k in range(halves.shape[1]):
            norm += widen(halves[t, k]) * widen(halves[t, k])
        norms[t] = norm
    return norms


@kernel
def _column_peaks_and_sums(halves: Array, ordinary: Array, absolute: bool) -> tuple[Array, Array]:
    tokens, width = halves.shape
    tasks = -(-tokens // ROWS_PER_TASK)
    amax, sums = np.empty((tasks, width), np.int32), np.empty((tasks, width), np.float32)
    summed = np.int32(0x7FFFFFFF if absolute else -1)
    for task in prange(tasks):
        for k in range(width):
            amax[task, k] = sums[task, k] = 0
        for t in range(task * ROWS_PER_TASK, min(tokens, (task + 1) * ROWS_PER_TASK)):
            if ordinary[t]:
                for k in range(width):
                    bits = np.int32(np.int32(halves[t, k]) << 16)  # which make a faster maximum, as in `_bits`
                    amax[task, k] = max(amax[task, k], np.int32(bits & 0x7FFFFFFF))
                    sums[task, k] += np.int32(bits & summed).view(np.float32)
    return amax.view(np.float32), sums


@kernel
def _to_int8(small: Array, halves: Array, ordinary: Array, inverse: Array) -> None:
    for t in prange(len(halves)):
        if ordinary[t]:
            for k in range(halves.shape[1]):
                small[t, k] = np.int32(np.rint(widen(halves[t, k]) * inverse[k]))
        else:
            for k in range(halves.shape[1]):
                small[t, k] = 0


@kernel
def _add_scaled(hessian: Array, products: Array, step: Array, start: int) -> None:
    steps = step[start:]
    for i in prange(len(products)):
        row, own = hessian[start + i, start:], steps[i]
        for j in range(len(steps)):
            row[j] += np.float32(products[i, j]) * own * steps[j]


@kernel
def _extremes(bits: Array, magnitude: Any) -> Array:
    found, whole = np.empty((2, len(bits)), bits.dtype), bits.dtype.type
    for group in prange(len(bits)):
        below = above = whole(0)
        for k in range(bits.shape[1]):
            below, above = max(below, whole(bits[group, k] ^ ~magnitude)), max(above, bits[group, k])
        found[0, group], found[1, group] = below, above
    return found


@kernel
def _encode(codes: Array, values: Array, scales: Array, zeros: Array, levels: Constants) -> None:
    for group in prange(len(values)):
        inverse, zero = np.float32(1) / scales[group], zeros[group]
        for k in range(values.shape[1]):
            value = widen(values[group, k]) if values.itemsize == 2 else np.float32(values[group, k])
            codes[group, k] = np.int32(_nearest(value * inverse, zero, levels)[0])


@task_body
def _search(
    best: Array, tile: Array, weights: Array, scales: Array, zeros: Array, first: int, levels: Constants
) -> None:
    """Fills `best [out]` for the outputs of `tile [in, TILE]`, which begin at `first`."""
    count, lanes = min(TILE, len(best) - first), np.ones((4, TILE), np.float32)
    inverse, zero, loss, least = 0, 1, 2, 3
    for c in range(len(scales)):
        steps, offsets, chosen = scales[c, first:], zeros[c, first:], best[first:]
        for n in range(count):
            lanes[inverse, n], lanes[zero, n], lanes[loss, n] = np.float32(1) / steps[n], offsets[n], 0
        for k in range(len(tile) if len(scales) > 1 else 0):
            importance = weights[k]
            for n in range(TILE):
                value = tile[k, n] * lanes[inverse, n]
                miss = value - _nearest(value, lanes[zero, n], levels)[1]
                lanes[loss, n] += importance * miss * miss
        for n in range(count):
            found = lanes[loss, n] * steps[n] * steps[n]
            if c == 0 or found < lanes[least, n]:
                lanes[least, n], chosen[n] = found, c


@kernel
def _best_candidate(values: Array, weights: Array, scales: Array, zeros: Array, levels: Constants) -> Array:
    batch, inputs, outputs = values.shape
    tiles = -(-outputs // TILE)
    best = np.empty((batch, outputs), np.int64)
    for task in prange(batch * tiles):
        b, first = np.int64(task) // tiles, np.int64(task) % tiles * TILE
        tile = np.zeros((inputs, TILE), np.float32)
        for k in range(inputs):
            _copy(tile[k], values[b, k, first:], min(TILE, outputs - first))
        _search(best[b], tile, weights[b], scales[b], zeros[b], first, levels)
    return best


@inline
def _feed(aim: Array, shares: Array, missed: Array, start: int, stop: int) -> None:
    """Adds the errors of these inputs to `aim`, four at a time, or storing it would set the pace."""
    for i in range(start, start + (stop - start) % 4):
        for n in range(TILE):
            aim[n] += shares[i] * missed[i, n]
    for i in range(stop - 4, start - 1, -4):
        p, q, r, s = shares[i], shares[i + 1], shares[i + 2], shares[i + 3]
        for n in range(TILE):
            aim[n] += p * missed[i, n] + q * missed[i + 1, n] + r * missed[i + 2, n] + s * missed[i + 3, n]


@kernel
def _sweep(
    weight: Array, target: Array, feed: Array, weights: Array, scales: Array, zeros: Array, levels: Constants
) -> tuple[Array, Array, Array]:
    batch, inputs, outputs = weight.shape
    groups, tiles = scales.shape[1], -(-outputs // TILE)
    size = inputs // groups
    codes, error = np.empty(weight.shape, np.uint8), np.empty(weight.shape, np.float32)
    best = np.empty((batch, groups, outputs), np.int64)
    for task in prange(batch * tiles):
        b, first = np.int64(task) // tiles, np.int64(task) % tiles * TILE
        count = min(TILE, outputs - first)
        missed, aims = np.zeros((inputs, TILE), np.float32), np.zeros((size, TILE), np.float32)
        aim, steps, offsets = np.zeros(TILE, np.float32), np.empty(TILE, np.float32), np.empty(TILE, np.float32)
        for group in range(groups - 1, -1, -1):
            start, stop = group * size, (group + 1) * size
            for j in range(start, stop):
                _copy(aim, target[b, j, first:], count)
                _feed(aim, feed[b, j], missed, stop, inputs)
                _copy(aims[j - start], aim, TILE)
            _search(best[b, group], aims, weights[b, start:], scales[b, group], zeros[b, group], first, levels)
            for n in range(count):
                taken = best[b, group, first + n]
                steps[n], offsets[n] = scales[b, group, taken, first + n], zeros[b, group, taken, first + n]
            for j in range(stop - 1, start - 1, -1):
                _copy(aim, aims[j - start], TILE)
                _feed(aim, feed[b, j], missed, j + 1, stop)
                exact, chosen = weight[b, j, first:], codes[b, j, first:]
                for n in range(count):
                    code, value = _nearest(aim[n] / steps[n], offsets[n], levels)
                    chosen[n] = np.int32(code)
                    missed[j, n] = exact[n] - value * steps[n]
                _copy(error[b, j, first:], missed[j], count)
    return codes, error, best


@kernel
def _pack(words: Array, codes: Array, bits: int) -> None:
    for task in prange(len(words)):
        word: Any = np.int64(task)  # Numba's parallel index is unsigned
        for index in range(word * 32 // bits, min(len(codes), (word * 32 + 31) // bits + 1)):
            shift = index * bits - word * 32  # negative for a field that began in the word before
            left, right = max(shift, 0), max(-shift, 0)
            for n in range(codes.shape[1]):
                words[word, n] |= np.int32(codes[index, n]) << left >> right

"""The part of `cpu` that AQLM needs."""

import numpy as np
import torch
from numba import prange
from torch import Tensor

from . import reference
from .jit import TILE, Array, array, inline, kernel, task_body

MOST_PAIRS = 2**16  # so that their table stays in the L2 cache


def nearest_vectors(points: Tensor, book: Tensor, parts: int) -> Tensor:
    # The length of a tuple is known when compiling, so the loop over a vector is unrolled.
    return torch.from_numpy(_nearest_vectors(array(points), array(book), parts, (0,) * book.shape[1]))


def sum_by_code(values: Tensor, codes: Tensor, count: int) -> Tensor:
    return torch.from_numpy(_sum_by_code(array(values), array(codes), count, (0,) * values.shape[1]))


def has_table(books: int, count: int) -> bool:
    """With two small books, a table of all pairs leaves one addition for each sum that is tried."""
    return books == 2 and count**2 <= MOST_PAIRS


def beam_search(points: Tensor, codebooks: Tensor, beam: int) -> tuple[Tensor, Tensor]:
    books, count, size = codebooks.shape
    if not has_table(books, count):
        return reference.beam_search(points, codebooks, beam, nearest_vectors)
    first, second = codebooks
    # `‖p - a - b‖² = ‖p - a‖² - 2 p·b + (2 a·b + ‖b‖²)`
    table = second.square().sum(1).addmm(first, second.T, alpha=2)
    starts = nearest_vectors(points, first, min(beam, count))
    codes, left = _complete_pairs(*map(array, (points, starts, first, second.T, table)), (0,) * size)
    return torch.from_numpy(codes), torch.from_numpy(left)


@kernel
def _complete_pairs(
    points: Array, starts: Array, first: Array, second: Array, table: Array, vector: tuple[int, ...]
) -> tuple[Array, Array]:
    codes, left = np.empty((len(points), 2), np.int64), np.empty(len(points), np.float32)
    for task in prange(-(-len(points) // TILE)):
        tile = slice(np.int64(task) * TILE, np.int64(task) * TILE + TILE)
        _complete_in_tile(codes[tile], left[tile], points[tile], starts[tile], first, second, table, vector)
    return codes, left


@task_body
def _complete_in_tile(
    codes: Array,
    left: Array,
    points: Array,
    starts: Array,
    first: Array,
    second: Array,
    table: Array,
    vector: tuple[int, ...],
) -> None:
    pulls = np.empty(len(table), np.float32)
    for n in range(len(points)):
        for b in range(len(pulls)):
            pull = np.float32(0)
            for d in range(len(vector)):
                pull += points[n, d] * second[d, b]
            pulls[b] = pull + pull
        least, best, best_rest = np.int32(0), starts[n, 0], np.float32(0)
        for place in range(starts.shape[1]):
            a, rest, lowest = starts[n, place], np.float32(0), np.int32(2**31 - 1)
            for d in range(len(vector)):
                rest += (points[n, d] - first[a, d]) * (points[n, d] - first[a, d])
            for b in range(len(pulls)):
                lowest = min(lowest, _ordered(rest + table[a, b] - pulls[b]))
            if place == 0 or lowest < least:
                least, best, best_rest = lowest, a, rest
        both = np.int64(2**63 - 1)  # the distance in the upper half and the code in the lower
        for b in range(len(pulls)):
            both = min(both, np.int64(_ordered(best_rest + table[best, b] - pulls[b])) << 32 | b)
        codes[n, 0], codes[n, 1], left[n] = best, both & 0xFFFFFFFF, np.int32(both >> 32).view(np.float32)


@inline
def _ordered(distance: np.float32) -> np.int32:
    """The float's bits, which sort as it does and make a faster minimum. Rounding may have taken it just below zero."""
    return np.int32(np.float32(distance).view(np.int32) & 0x7FFFFFFF)


@kernel
def _nearest_vectors(points: Array, book: Array, parts: int, vector: tuple[int, ...]) -> Array:
    found, each = np.empty((len(points), parts), np.int64), len(book) // parts
    halves = np.empty(len(book), np.float32)  # of the squared lengths
    for code in prange(len(book)):
        length = np.float32(0)
        for d in range(len(vector)):
            length += book[code, d] * book[code, d]
        halves[code] = length / 2
    for task in prange(-(-len(points) // TILE)):
        first = np.int64(task) * TILE
        _nearest_in_tile(found[first : first + TILE], points[first : first + TILE], book, halves, each, vector)
    return found


@task_body
def _nearest_in_tile(
    found: Array, points: Array, book: Array, halves: Array, each: int, vector: tuple[int, ...]
) -> None:
    size = len(vector)
    lanes = np.zeros((size + 2, TILE), np.float32)
    least, best = size, size + 1
    for n in range(len(points)):
        for d in range(size):
            lanes[d, n] = points[n, d]
    for part in range(found.shape[1]):
        for n in range(TILE):
            lanes[least, n], lanes[best, n] = np.inf, part * each
        for code in range(part * each, (part + 1) * each):
            half, number = halves[code], np.float32(code)
            for n in range(TILE):
                score = half
                for d in range(size):
                    score -= lanes[d, n] * book[code, d]
                closer = score < lanes[least, n]
                lanes[least, n], lanes[best, n] = (score, number) if closer else (lanes[least, n], lanes[best, n])
        for n in range(len(points)):
            found[n, part] = np.int64(lanes[best, n])


@kernel
def _sum_by_code(values: Array, codes: Array, count: int, vector: tuple[int, ...]) -> Array:
    sums = np.zeros((len(codes), count, len(vector)), np.float32)
    for book in prange(len(codes)):
        for point in range(len(values)):
            for d in range(len(vector)):
                sums[book, codes[book, point], d] += values[point, d]
    return sums

"""What each kernel computes, in plain torch. It also runs on devices that have no kernels of their own.

The solver's weights come transposed, `[batch, in, out]`: outputs are independent, so they lie along the vector lanes.
A *grouped* kernel takes the tokens of several experts one after another, `sizes` of each, with one matrix for each.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ..grids.levels import FloatLevels, IntLevels, Levels
from ..runtime.devices import fast_float

WIDEST_SEARCH = 128  # inputs in a group whose scale `sweep` can search


def strips(width: int) -> Iterator[tuple[slice, slice]]:
    """Rows and columns of a few rectangles that cover the upper triangle of a square matrix."""
    height = max(192, width // 1024 * 128)
    for start in range(0, width, height):
        yield slice(start, start + height), slice(start, width)


def each_group(
    add: Callable[[Tensor, Tensor, Tensor], None],
) -> Callable[[Tensor, Tensor, Tensor, Sequence[int]], None]:
    """Makes a grouped kernel of one that adds `rows` to two sums."""

    def grouped(first: Tensor, second: Tensor, rows: Tensor, sizes: Sequence[int]) -> None:
        for member, own in enumerate(rows.split(list(sizes))):
            if len(own):
                add(first[member], second[member], own)

    return grouped


def add_own_moments(hessian: Tensor, total: Tensor, rows: Tensor) -> None:
    """Add `rowsᵀ rows` to `hessian [in, in]`, if only above its diagonal and on it, and `rows` to `total [in]`."""
    rows = rows.float()
    total += rows.sum(0)
    for down, across in strips(len(hessian)):
        hessian[down, across].addmm_(rows[:, down].T, rows[:, across])


add_moments = each_group(add_own_moments)


def cross(left: Tensor, right: Tensor) -> Tensor:
    """`leftᵀ right` of two `[token, width]`, as exact as 16 bits make it."""
    fast = fast_float(left.device)
    return left.to(fast).T @ right.to(fast)


@each_group
def add_ranges(amax: Tensor, abs_sum: Tensor, rows: Tensor) -> None:
    """Raise `amax [in]` to the largest magnitude in each column of `rows [token, in]`, and add them to `abs_sum`."""
    magnitudes = rows.abs()
    amax.clamp_min_(magnitudes.amax(0))
    abs_sum += magnitudes.sum(0, dtype=torch.float32)


def grouped_product(rows: Tensor, weights: Tensor, sizes: Sequence[int]) -> Tensor:
    """Each group of `rows [token, in]` times its own of `weights [group, in, out]`."""
    return torch.cat([x @ weights[member].to(x.dtype) for member, x in enumerate(rows.split(list(sizes))) if len(x)])


def add_rows(into: Tensor, places: Tensor, rows: Tensor) -> None:
    """`into[places] += rows`, where a place may come several times. The order of adding is always the same."""
    if into.is_cpu:
        into.index_add_(0, places, rows)
    else:
        into.index_put_((places,), rows, accumulate=True)


def cholesky(matrices: Tensor) -> Tensor:
    """Overwrite each symmetric `H` of a batch with the upper triangular `U` of `H = UᵀU`. Returns which had none."""
    info = matrices.new_empty(len(matrices), dtype=torch.int32)
    torch.linalg.cholesky_ex(matrices.mT, out=(matrices.mT, info))  # LAPACK's order of memory, so nothing is copied
    return info != 0


def extremes(rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The least and the greatest of zero and each group of `size` values in `rows [out, in]`: `[out, group]`."""
    low, high = rows.unflatten(1, (-1, size)).aminmax(dim=2)
    return low.float().clamp_max(0), high.float().clamp_min(0)


def encode(rows: Tensor, scales: Tensor, zeros: Tensor, levels: Levels) -> Tensor:
    """The nearest codes (uint8) for `rows [out, in]`, with `scales` and `zeros` `[out, group]`."""
    groups = rows.unflatten(1, (scales.shape[1], -1))
    return nearest(groups, scales[..., None], zeros[..., None], levels)[0].flatten(1).byte()


def best_candidate(values: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, levels: Levels) -> Tensor:
    """For each output channel, the candidate with the least weighted squared rounding error: `[batch, out]`.

    `values` is `[batch, in, out]`, `weights [batch, in]`, and `scales` and `zeros` `[batch, candidate, out]`.
    """
    losses = []
    for scale, zero in zip(scales.split(1, 1), zeros.split(1, 1), strict=True):
        error = values - nearest(values, scale, zero, levels)[1]
        losses.append(weights[:, None] @ error.square())
    return torch.cat(losses, 1).argmin(1)


def sweep(
    weight: Tensor, target: Tensor, feed: Tensor, weights: Tensor, scales: Tensor, zeros: Tensor, levels: Levels
) -> tuple[Tensor, Tensor, Tensor]:
    """Round the inputs of one block from last to first, each making up for the errors of those after it.

    Input `j` aims at `target[j] + Σ feed[j, i] * error[i]` over `i > j`, where `error = weight - rounded`.
    `weight` and `target` are `[batch, in, out]`, and `feed [batch, in, in]`. `scales` and `zeros` are
    `[batch, group, candidate, out]`, and a group takes the `best_candidate` for its aims when its turn comes.
    Returns the codes (uint8), the errors, and the candidates taken, `[batch, group, out]`.
    """
    codes, error = torch.empty_like(weight, dtype=torch.uint8), torch.empty_like(weight)
    best, size = torch.empty_like(scales[:, :, 0], dtype=torch.int64), weight.shape[1] // scales.shape[1]
    for group in reversed(range(scales.shape[1])):
        start, stop, own = group * size, (group + 1) * size, (scales[:, group], zeros[:, group])
        aims = target[:, start:stop] + feed[:, start:stop, stop:] @ error[:, stop:]
        best[:, group] = best_candidate(aims, weights[:, start:stop], *own, levels)
        scale, zero = (part.gather(1, best[:, group, None])[:, 0] for part in own)
        for j in reversed(range(start, stop)):
            aim = aims[:, j - start] + (feed[:, j, None, j + 1 : stop] @ error[:, j + 1 : stop])[:, 0]
            codes[:, j], value = nearest(aim, scale, zero, levels)
            error[:, j] = weight[:, j] - value
    return codes, error, best


def nearest(values: Tensor, scale: Tensor, zero: Tensor, levels: Levels) -> tuple[Tensor, Tensor]:
    """The nearest codes, and the values that they stand for."""
    steps = values / scale
    if isinstance(levels, IntLevels):
        codes = steps.add_(zero).round_().clamp_(0, levels.top)
        return codes, (codes - zero) * scale
    if isinstance(levels, FloatLevels):
        least_normal, per_binade, largest, sign = levels.constants
        size = steps.abs().clamp_max(largest)
        binade = levels.binade(size)
        spacing = 2.0**binade * (least_normal / per_binade)
        count = (size / spacing).round()
        return binade * per_binade + count + sign * (steps < 0), (count * spacing).copysign(steps) * scale
    listed = steps.new_tensor(levels.constants)
    codes = torch.bucketize(steps.contiguous(), (listed[1:] + listed[:-1]) / 2)
    return codes, listed[codes] * scale


def nearest_vectors(points: Tensor, book: Tensor, parts: int) -> Tensor:
    """For each of `points [point, size]`, the nearest row in each of the equal `parts` of `book`: `[point, part]`."""
    lengths, starts = book.square().sum(1), torch.arange(0, len(book), len(book) // parts, device=book.device)
    chunks = (lengths.addmm(chunk, book.T, alpha=-2) for chunk in points.split(2**24 // len(book)))
    return torch.cat([distances.unflatten(1, (parts, -1)).argmin(2) for distances in chunks]) + starts


def beam_search(
    points: Tensor, codebooks: Tensor, beam: int, nearest: Callable[[Tensor, Tensor, int], Tensor] = nearest_vectors
) -> tuple[Tensor, Tensor]:
    """Codes `[point, book]` whose vectors add up to nearly each point, and the squared distance that is left.

    The beam is the best code from each of so many parts of a book, which needs no sorting.
    """
    count = len(points)
    rests, codes = points[:, None], points.new_empty(count, 1, 0, dtype=torch.int64)
    every = torch.arange(count, device=points.device)[:, None]
    for place, book in enumerate(codebooks, 1):
        width = 1 if place == len(codebooks) else min(beam, len(book))
        found = nearest(rests.flatten(0, 1), book, width).view(count, -1, width)
        rests = (rests[:, :, None] - book.index_select(0, found.flatten()).view(*found.shape, -1)).flatten(1, 2)
        codes = torch.cat([codes[:, :, None].expand(-1, -1, width, -1), found[..., None]], 3).flatten(1, 2)
        if rests.shape[1] > width:
            distances = torch.linalg.vecdot(rests, rests)
            kept = distances.argmin(1, keepdim=True) if width == 1 else distances.topk(width, largest=False).indices
            rests, codes = rests[every, kept], codes[every, kept]
    return codes[:, 0], rests[:, 0].square().sum(1)


def sum_by_code(values: Tensor, codes: Tensor, count: int) -> Tensor:
    """For each book of `codes [book, point]`, the sum of the `values [point, size]` under each of its `count` codes."""
    # Unlike index_add_, this adds in a fixed order on a GPU too.
    return torch.stack([values.new_zeros(count, values.shape[1]).index_put_((one,), values, True) for one in codes])


def pack(codes: Tensor, bits: int) -> Tensor:
    """Write each column of `codes` (uint8) as a little-endian stream of `bits`-wide fields, cut into int32 words."""
    count, columns = codes.shape
    runs = torch.nn.functional.pad(codes, (0, 0, 0, -count % 32)).view(-1, 32, columns)  # 32 codes fill `bits` words
    words = torch.zeros(len(runs), bits, columns, dtype=torch.int32, device=codes.device)
    for index in range(32):
        word, shift = divmod(index * bits, 32)
        field = runs[:, index].int()
        words[:, word] |= field << shift
        if shift + bits > 32:
            words[:, word + 1] |= field >> (32 - shift)
    return words.flatten(0, 1)[: packed_length(count, bits)]


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each column; the inverse of `pack`."""
    runs = torch.nn.functional.pad(words, (0, 0, 0, -len(words) % bits)).reshape(-1, bits, words.shape[1])
    codes = runs.new_empty(len(runs), 32, words.shape[1], dtype=torch.uint8)
    for index in range(32):
        word, shift = divmod(index * bits, 32)
        field = runs[:, word] >> shift
        if shift + bits > 32:
            field = field & (2 ** (32 - shift) - 1) | runs[:, word + 1] << (32 - shift)
        codes[:, index] = field & (2**bits - 1)
    return codes.flatten(0, 1)[:count]


def packed_length(count: int, bits: int) -> int:
    return -(-count * bits // 32)

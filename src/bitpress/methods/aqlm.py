"""AQLM (Egiazarian et al., arXiv:2401.06118), in a few passes.

The loss is GPTQ's, `tr(E H Eᵀ)`. With the codebooks fixed, codes are chosen as GPTQ chooses them, a group of inputs at
a time. With the codes fixed, the loss is quadratic in the codebooks and in the scales, so those are solved for.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ..grids import CodebookGrid, Quantized, in_either_half, storable
from ..grids.codebooks import add_vectors
from ..kernels import kernels_for
from ..runtime.devices import fast_float
from .gptq import HessianFactor, backwards

BLOCK = 128  # inputs whose errors reach the others in one product
SAMPLE = 32  # vectors for each code, in k-means
KMEANS_STEPS = 5
SPREAD = 1.1  # a sweep's targets spread wider than the weights
REFIT_STEPS = 4
MOST_PASSES = 30


@dataclass(frozen=True)
class Search:
    beam: int
    tolerance: float | None
    """Passes go on while each takes this share off the loss. None makes one pass."""


def aqlm(
    weight: Tensor, cholesky: HessianFactor, grid: CodebookGrid, search: Search, report: Callable[[float], None]
) -> Quantized:
    """One matrix `[out, in]`, with a `cholesky` for a batch of one. `report` is told the share that is done."""
    assert cholesky.hessian is not None
    order, upper, hessian = cholesky.order[0], cholesky.upper[0], cholesky.hessian[0]
    weight = weight.float()[:, order]
    fit = _Fit(weight, hessian, grid, search.beam)

    loss, sweeping = torch.inf, True
    for done in range(1 if search.tolerance is None else MOST_PASSES):

        def report_pass(share: float, done: int = done) -> None:  # how many passes there will be is not known
            report(share if search.tolerance is None else 1 - 0.75 ** (done + share))

        if sweeping:
            fit.assign(lambda block: upper[block], report_pass, triangular=True)
        else:
            fit.assign(partial(_with_the_rest_fixed, hessian, size=grid.group_size), report_pass, triangular=False)
        loss, before = fit.refit(), loss
        if not loss < before * (1 - (search.tolerance or 0)):
            if not sweeping:
                break
            sweeping = False

    codes = fit.codes[:, order[:: grid.group_size].argsort()]
    scales, codebooks = storable(fit.scales), in_either_half(fit.codebooks)
    return Quantized(codes, scales, torch.zeros_like(scales, dtype=torch.uint8), grid, codebooks=codebooks)


class _Fit:
    """`weight ≈ scales * add_vectors(codes, codebooks)`."""

    def __init__(self, weight: Tensor, hessian: Tensor, grid: CodebookGrid, beam: int) -> None:
        self._weight, self._size, self._beam, self._fast = weight, grid.group_size, beam, fast_float(weight.device)
        self._power, self._hessian = hessian.diagonal(), hessian.to(self._fast)
        self.scales = weight.square().mean(1, keepdim=True).sqrt().clamp_min(1e-12)
        self.codebooks = SPREAD * _cluster((weight / self.scales).view(-1, self._size), grid)
        self.codes = weight.new_zeros(len(weight), weight.shape[1] // self._size, grid.books, dtype=torch.int64)

    def assign(self, rows_of: Callable[[slice], Tensor], report: Callable[[float], None], *, triangular: bool) -> None:
        """Give each group, from last to first, the codes with the least `‖F E‖²`, where `F` is its `rows_of`."""
        size, width = self._size, self._weight.shape[1]
        vectors, search = add_vectors(self.codes, self.codebooks), kernels_for(self._weight.device).beam_search
        error = (self._weight / self.scales - vectors.flatten(1)).to(self._fast)
        for block in backwards(0, width, BLOCK):
            rows = rows_of(block)
            used = slice(block.start * triangular, None)
            misses, own = (error[:, used] @ rows[:, used].to(self._fast).T).float(), rows[:, block].T.contiguous()
            for inputs in backwards(0, block.stop - block.start, size):
                group, root, miss = (block.start + inputs.start) // size, own[inputs, inputs], misses[:, inputs]
                codes, left = search(miss.addmm(vectors[:, group], root), self.codebooks @ root, self._beam)
                codes = torch.where((left < miss.square().sum(1))[:, None], codes, self.codes[:, group])
                chosen = add_vectors(codes, self.codebooks)
                misses.addmm_(vectors[:, group] - chosen, own[inputs])
                self.codes[:, group], vectors[:, group] = codes, chosen
            settled = vectors[:, block.start // size : block.stop // size].flatten(1)
            error[:, block] = self._weight[:, block] / self.scales - settled
            report(1 - block.start / width)

    def refit(self) -> float:
        """Conjugate gradients on the codebooks, then each output's best scale. Returns the loss."""
        by_book = self.codes.flatten(0, 1).T.contiguous()

        def spread(codebooks: Tensor) -> Tensor:
            return add_vectors(by_book.T, codebooks).view_as(self._weight).mul_(self.scales)

        def collect(values: Tensor) -> Tensor:
            """The transpose of `spread`."""
            return kernels_for(values.device).sum_by_code((values * self.scales).view(-1, self._size), by_book, count)

        count = self.codebooks.shape[1]
        diagonal = collect(self.scales * self._power).clamp_min(1e-30)
        slope = self._times_hessian(self._weight - spread(self.codebooks)).float()  # E H, kept up to date
        residual = collect(slope)
        direction = residual / diagonal
        size = (residual * direction).sum()
        for _ in range(REFIT_STEPS):
            product = collect(bend := self._times_hessian(spread(direction)))
            step = (size / (direction * product).sum()).nan_to_num(0, 0, 0)
            self.codebooks += step * direction
            residual -= step * product
            slope.addcmul_(bend, step, value=-1)
            size, before = (residual.square() / diagonal).sum(), size
            direction = residual / diagonal + (size / before).nan_to_num(0, 0, 0) * direction

        rounded = spread(self.codebooks)
        along, power = (slope * rounded).sum(1), (self._times_hessian(rounded) * rounded).sum(1)
        growth = (along / power).nan_to_num(0, 0, 0).clamp(-0.5, 1)
        self.scales *= 1 + growth[:, None]
        return ((slope * (self._weight - rounded)).sum(1) - growth * (2 * along - growth * power)).sum().item()

    def _times_hessian(self, values: Tensor) -> Tensor:
        return values.to(self._fast) @ self._hessian


def _with_the_rest_fixed(hessian: Tensor, block: slice, size: int) -> Tensor:
    """`R⁻ᵀ H` for each group of the block, where `RᵀR` is the group's own square of `H`."""
    rows = hessian[block].unflatten(0, (-1, size))
    squares = rows[:, :, block].unflatten(2, (-1, size)).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(squares).L, rows, upper=False).flatten(0, 1)


def _cluster(vectors: Tensor, grid: CodebookGrid) -> Tensor:
    """k-means on a sample, for each book on what the earlier ones leave. It may cost about as much as one pass."""
    kernels, count, books = kernels_for(vectors.device), 2**grid.bits, []
    shuffled = torch.randperm(len(vectors), generator=torch.Generator().manual_seed(0))
    sample = vectors[shuffled[: SAMPLE * count].to(vectors.device)]
    for place in range(grid.books):
        centres = sample.roll(place * count, 0)[:count]
        for _ in range(min(KMEANS_STEPS, 2 * len(vectors) // (SAMPLE * count))):
            codes = kernels.nearest_vectors(sample, centres, 1).T
            sums = kernels.sum_by_code(torch.nn.functional.pad(sample, (0, 1), value=1), codes, count)[0]
            centres = torch.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:], centres)
        books.append(centres)
        if place + 1 < grid.books:
            sample = sample - centres[kernels.nearest_vectors(sample, centres, 1)[:, 0]]
    return torch.stack(books)

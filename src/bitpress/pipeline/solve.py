"""Turns one block's Hessians into quantized weights, for one output."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from ..config.schemes import Scheme
from ..distributed.rows import Solved, solve_divided
from ..distributed.shard import BlockShard
from ..grids import BlockGrid, CodebookGrid, Grid, Quantized, storable
from ..methods.aqlm import Search, aqlm
from ..methods.coupled import NEIGHBOURS, coupled_gptq
from ..methods.gptq import HessianFactor, factorize, gptq
from ..methods.observers import Statistics
from ..methods.rtn import outer_scales_of, rtn
from ..model.inputs import SharedInput, observed, statistics_of
from ..model.linears import Linear
from ..model.siblings import in_any_expert, matrix_name
from ..planning.plan import Plan
from ..runtime.progress import by_share
from ..transforms.factors import importance
from ..transforms.smoothing import Smoothing
from .job import Job

ERROR_ROWS = 64  # a linear's error is measured on between this many outputs and twice as many
ERROR_TOKENS = 32  # and on this many of the observer's sample

StatisticsOf = Callable[[Sequence[SharedInput]], Statistics]
Factors = dict[object, HessianFactor]
"""Those that the solvers of several outputs share."""


def error_rows(outputs: int) -> slice:
    """The step is odd, so that it does not pick the same place in every head."""
    return slice(None, None, (outputs // ERROR_ROWS - 1) | 1 if outputs > ERROR_ROWS else 1)


def relative_error(exact: Tensor, solved: Quantized, inputs: Tensor | None = None) -> Tensor:
    """For each matrix, the error of its outputs for `inputs [..., token, in]`, or without any, of its weights."""
    both = torch.stack([solved.dequantize() - exact, exact.float()])
    miss, size = (both if inputs is None else both @ inputs.mT).flatten(-2).norm(dim=-1)
    return (miss / size).nan_to_num(0, 0)


def outer_scales_for(
    plan: Plan, weight_of: Callable[[Linear], Tensor]
) -> Callable[[Sequence[Linear], Tensor], Tensor | None]:
    """A function from linears and their stacked weights to outer scales, which may depend on their siblings'."""

    @cache
    def amax(matrix: str) -> Tensor:
        extremes = [x for linear in plan.siblings[matrix] for x in weight_of(linear).aminmax()]
        return torch.stack(extremes).abs().max()

    def outer_scales(linears: Sequence[Linear], weights: Tensor) -> Tensor | None:
        grid = plan.schemes[linears[0]].grid
        largest = torch.stack([amax(matrix_name(x.name)) for x in linears]).float() if grid.spans_siblings else None
        return outer_scales_of(weights, grid, largest)

    return outer_scales


def input_factor(factor: Tensor | None, width: int, device: torch.device) -> Tensor:
    """For an engine that divides the input by the smoothing factor itself, and wants one even if there is none."""
    return torch.ones(width, device=device) if factor is None else storable(1 / factor)


class Solver:
    def __init__(self, job: Job, shard: BlockShard, plan: Plan, smoothing: Smoothing, seconds: float) -> None:
        """`seconds` is what one weight is expected to take."""
        self._job, self._shard, self._plan, self._seconds = job, shard, plan, seconds * job.ranks.size
        self.smoothing, self._outer_scales = smoothing, outer_scales_for(plan, smoothing.weight)
        self._rows: Mapping[Linear, slice] = {}
        """The outputs that this rank solves."""
        self._amax: dict[str, Tensor] = {}
        """The amax of each fused matrix's input. Engines keep one for all experts, chosen by a token or not."""
        self._couplings: dict[Linear, Tensor] = {}
        self._shared: Factors | None = None
        self.errors: dict[str, Tensor] = {}
        self.weight_errors: dict[str, Tensor] = {}
        self._failed: list[tuple[list[list[Linear]], Tensor]] = []
        self._input_factor = cache(input_factor)  # experts share both
        self._input_scale = cache(lambda grid, key: grid.tensor_scale(self._amax[key]))

    def solve(
        self,
        inputs: Sequence[SharedInput],
        couplings: Mapping[Linear, Tensor],
        *,
        last: bool,
        factors: Factors | None = None,
    ) -> Solved:
        """Yields each weight as it is done. The `last` solver to use the Hessians may overwrite them."""
        self._shared = None if self._plan.smooths else factors
        self._couplings = {linear: x for linear, x in couplings.items() if self._plan.couples(linear)}
        parts = [replace(one, linears=own) for one in inputs for kind, own in one.split(self._kind).items() if kind]
        if self._plan.needs.ranges:
            self._measure_amax(parts)
        solved = solve_divided(self._shard, parts, self._plan.schemes, lambda own, rows: self._solve(own, rows, last))
        return ((linear, self._finished(linear, weight)) for linear, weight in solved)

    def unfactorized(self) -> list[str]:
        """The linears so far whose Hessians had no factor."""
        failed = torch.cat([flags for _, flags in self._failed]).tolist() if self._failed else []
        pairs = zip((linears for batch, _ in self._failed for linears in batch), failed, strict=True)
        return [linear.name for linears, bad in pairs if bad for linear in linears]

    def _solve(self, parts: list[SharedInput], rows: Mapping[Linear, slice], last: bool) -> Solved:
        self._rows, users = rows, Counter((part.observer, part.member) for part in parts)

        def statistics(batch: Sequence[SharedInput]) -> Statistics:
            keys = [(part.observer, part.member) for part in batch]
            keep = not last or any(users[key] > 1 for key in keys)
            users.subtract(keys)
            return statistics_of(batch, keep=keep).divided(self._factors(batch), in_place=not keep)

        for scheme, batch in self._of_one_width(parts):
            if isinstance(scheme.grid, CodebookGrid):
                for part in batch:
                    yield from self._fit_codebooks(part, scheme.grid, statistics)
                continue
            # First, so that no copy of the weights is held beside it.
            cholesky = self._factorize(batch, statistics, scheme.grid) if scheme.uses_gptq else None
            start = 0
            for alike in (list(own) for _, own in groupby(batch, self._shape)):
                members, start = slice(start, start + len(alike)), start + len(alike)
                yield from self._round(alike, scheme, cholesky and cholesky[members], statistics)
            del cholesky

    def _round(
        self,
        batch: list[SharedInput],
        scheme: Scheme,
        cholesky: HessianFactor | None,
        statistics: StatisticsOf,
    ) -> Solved:
        """The linears of each input are joined into one matrix, and the matrices stacked into one batch."""
        columns = list(zip(*(part.linears for part in batch), strict=True))  # such as every gate, and every up
        weights, outers = [], []
        for linears in columns:
            whole, rows = self.smoothing.weights(linears), self._rows[linears[0]]
            weights.append(whole[:, rows])
            outers += [] if (found := self._outer_scales(linears, whole)) is None else [found[:, rows]]
        weight, outer = torch.cat(weights, 1), torch.cat(outers, 1) if outers else None
        samples = [x[:, error_rows(x.shape[1])].clone() for x in weights]
        del weights, whole

        if cholesky:
            weight = self._corrected(batch[0], batch[0].linears[0], weight, cholesky)
            if self._is_coupled(batch[0]):
                coupling = torch.cat([self._coupling(one) for one in batch[0].linears])
                solved = coupled_gptq(weight, coupling, cholesky, scheme.grid, outer)
            else:
                solved = gptq(weight, cholesky, scheme.grid, outer)
        elif scheme.method == "awq":
            solved = rtn(weight, scheme.grid, outer, importance(statistics(batch).hessian.diagonal(dim1=1, dim2=2)))
        else:
            solved = rtn(weight, scheme.grid, outer)
        del weight

        start, own = 0, []
        for linears, sample in zip(columns, samples, strict=True):
            outputs = self._outputs(linears[0])
            own.append(solved[:, start : start + outputs])
            self._note_errors(batch, linears, sample, own[-1][:, error_rows(outputs)])
            start += outputs
        for place, part in enumerate(batch):
            for linear, stack in zip(part.linears, own, strict=True):
                self._job.advance(self._outputs(linear) * linear.shape[1] * self._seconds)
                yield linear, stack[place]

    def _fit_codebooks(self, part: SharedInput, grid: CodebookGrid, statistics: StatisticsOf) -> Solved:
        """The linears share the factorization, but each has codebooks of its own."""
        options, cholesky = self._plan.options, self._factorize([part], statistics, grid)
        search = Search(options.beam, None if options.effort == "fast" else options.tolerance)
        for linear in part.linears:
            exact, rows = self.smoothing.weights([linear]), error_rows(linear.shape[0])
            report = by_share(self._job.advance, linear.count * self._seconds)
            solved = aqlm(self._corrected(part, linear, exact, cholesky)[0], cholesky, grid, search, report)
            self._note_errors([part], [linear], exact[:, rows], solved[None, rows])
            yield linear, solved
            report(1)

    def _factorize(self, batch: list[SharedInput], statistics: StatisticsOf, grid: Grid) -> HessianFactor:
        """A factor depends on the grid only through the width of its groups, so a ladder of labels needs just two."""
        keeps = isinstance(grid, BlockGrid) and not batch[0].linears[0].is_expert  # all experts' would be too large
        known = self._shared if self._shared is not None and keeps else {}
        key = grid.group_size, *((part.observer, part.member) for part in batch)
        cholesky = known[key] = known.get(key) or factorize(statistics(batch), grid)
        self._failed.append(([part.linears for part in batch], cholesky.failed))
        return cholesky

    def _note_errors(
        self, batch: Sequence[SharedInput], linears: Sequence[Linear], exact: Tensor, solved: Quantized
    ) -> None:
        """On a few tokens, each normalized, so that the sinks do not decide it."""
        if self._plan.options.no_eval:
            return
        inputs = torch.nn.functional.normalize(observed(batch, lambda x: x.sample[:, :ERROR_TOKENS]).float(), dim=2)
        inputs = inputs if (factors := self._factors(batch)) is None else inputs / factors[:, None]
        of_outputs, of_weights = relative_error(exact, solved, inputs), relative_error(exact, solved)
        for part, linear, *errors in zip(batch, linears, of_outputs, of_weights, strict=True):
            self.errors[linear.name], self.weight_errors[linear.name] = errors if part.sampled else [errors[1]] * 2

    def _factors(self, batch: Sequence[SharedInput]) -> Tensor | None:
        return self.smoothing.factors([part.linears[0] for part in batch])

    def _corrected(self, part: SharedInput, linear: Linear, weight: Tensor, cholesky: HessianFactor) -> Tensor:
        factor = self.smoothing.factor(linear)
        return part.correct(weight, self._rows[linear], cholesky, factor) if part.correct else weight

    def _outputs(self, linear: Linear) -> int:
        return self._rows[linear].stop - self._rows[linear].start

    def _is_coupled(self, part: SharedInput) -> bool:
        return self._couplings.keys() >= set(part.linears)

    def _coupling(self, linear: Linear) -> Tensor:
        """The coupling of the outputs that this rank solves, once they are smoothed."""
        rows, coupling = self._rows[linear], self._couplings[linear]
        if (divisors := self.smoothing.divisors(linear)) is not None:
            coupling = coupling * divisors.view(-1, NEIGHBOURS, 1) * divisors.view(-1, 1, NEIGHBOURS)
        return coupling[rows.start // NEIGHBOURS : rows.stop // NEIGHBOURS]

    def _kind(self, linear: Linear) -> tuple[Scheme, int] | None:
        """Linears that read one input are solved as one matrix, if they have the same scheme and factor."""
        scheme = self._plan.schemes.get(linear)
        return None if scheme is None else (scheme, id(self.smoothing.factor(linear)))

    def _shape(self, part: SharedInput) -> object:
        """Equal for inputs that can be solved in one batch, which in practice are a layer's experts."""
        alone = part if part.correct or self._is_coupled(part) else None
        return alone, tuple((x.shape, self._rows[x].start, self._rows[x].stop) for x in part.linears)

    def _of_one_width(self, parts: list[SharedInput]) -> Iterator[tuple[Scheme, list[SharedInput]]]:
        """Batches that are factorized together. Within each, inputs of one `_shape` are neighbours."""
        kinds: dict[tuple[Scheme, int], dict[object, list[SharedInput]]] = {}
        for part in parts:
            shapes = kinds.setdefault((self._plan.schemes[part.linears[0]], part.observer.width), {})
            shapes.setdefault(self._shape(part), []).append(part)
        # The widest input first: its Hessian is the largest, and is freed once it is solved.
        for (scheme, width), shapes in sorted(kinds.items(), key=lambda item: -item[0][1]):
            batch, room = list[SharedInput](), self._job.budget.solver
            for part in (part for alike in shapes.values() for part in alike):
                needed = 4 * width * (width + sum(map(self._outputs, part.linears)))
                if batch and needed > room:
                    yield scheme, batch
                    batch, room = [], self._job.budget.solver
                batch.append(part)
                room -= needed
            yield scheme, batch

    def _measure_amax(self, parts: list[SharedInput]) -> None:
        readers: dict[str, list[SharedInput]] = {}
        for part in parts:
            for key in dict.fromkeys(map(_input_key, part.linears)):
                readers.setdefault(key, []).append(part)
        for key, own in readers.items():
            channels, factors = observed(own, lambda x: x.amax), self._factors(own)
            amax = (channels if factors is None else channels / factors).max()
            self._amax[key] = torch.maximum(self._amax.get(key, amax), amax)
        every = self._job.ranks.gather_by_key(self._amax, self._job.device)
        self._amax = {key: torch.stack(own).max() for key, own in every.items()}
        self._input_scale.cache_clear()

    def _finished(self, linear: Linear, weight: Quantized) -> Quantized:
        """Add what the engine has to know of the weight's input."""
        scheme, key = self._plan.schemes[linear], _input_key(linear)
        scale = self._input_scale(scheme.activations, key) if scheme.static else None
        applies = self._plan.format.has_input_factor(scheme)
        factor = (
            self._input_factor(self.smoothing.factor(linear), linear.shape[1], self._job.device) if applies else None
        )
        return replace(weight, input_amax=self._amax.get(key), input_scale=scale, input_factor=factor)


def _input_key(linear: Linear) -> str:
    return in_any_expert(matrix_name(linear.name))

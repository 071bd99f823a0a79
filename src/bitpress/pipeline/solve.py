"""Turns one block's Hessians into quantized weights, for one output."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..config.schemes import Scheme
from ..distributed.rows import Solved, solve_divided
from ..distributed.shard import BlockShard
from ..grids import CodebookGrid, Grid, Quantized, storable
from ..methods.aqlm import Search, aqlm
from ..methods.coupled import NEIGHBOURS, coupled_gptq
from ..methods.gptq import HessianFactor, factorize, gptq
from ..methods.observers import Statistics
from ..methods.rtn import outer_scales_of, rtn
from ..model.inputs import SharedInput
from ..model.linears import Linear
from ..model.siblings import in_any_expert, matrix_name
from ..planning.plan import Plan
from ..runtime.progress import by_share
from ..transforms.factors import importance
from ..transforms.smoothing import Smoothing
from .job import Job

ERROR_ROWS = 64  # a linear's error is measured on between this many outputs and twice as many


def error_rows(linear: Linear) -> slice:
    """The step is odd, so that it does not pick the same place in every head."""
    return slice(None, None, (linear.shape[0] // ERROR_ROWS - 1) | 1 if linear.shape[0] > ERROR_ROWS else 1)


def relative_error(exact: Tensor, solved: Quantized, inputs: Tensor | None = None) -> Tensor:
    """The error of the outputs for `inputs [token, in]`, or without any, of the weights."""
    both = torch.stack([solved.dequantize() - exact, exact.float()])
    miss, size = (both if inputs is None or not len(inputs) else both @ inputs.T).flatten(1).norm(dim=1)
    return (miss / size).nan_to_num(0, 0)


def outer_scales_for(plan: Plan, weight_of: Callable[[Linear], Tensor]) -> Callable[[Linear, Tensor], Tensor | None]:
    """A function from a linear and its weight to its outer scales, which may depend on its siblings' weights."""

    @cache
    def amax(matrix: str) -> Tensor:
        extremes = [x for linear in plan.siblings[matrix] for x in weight_of(linear).aminmax()]
        return torch.stack(extremes).abs().max().float()

    def outer_scales(linear: Linear, weight: Tensor) -> Tensor | None:
        grid = plan.schemes[linear].grid
        return outer_scales_of(weight, grid, amax(matrix_name(linear.name)) if grid.spans_siblings else None)

    return outer_scales


def with_input_factor(weight: Quantized, factor: Tensor | None) -> Quantized:
    """For an engine that divides the input by the smoothing factor itself, and wants one even if there is none."""
    inverse = weight.scales.new_ones(weight.shape[1]) if factor is None else storable(1 / factor)
    return replace(weight, input_factor=inverse)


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
        self.errors: dict[str, Tensor] = {}
        self.weight_errors: dict[str, Tensor] = {}
        self.unfactorized: list[str] = []

    def solve(self, inputs: Sequence[SharedInput], couplings: Mapping[Linear, Tensor], *, last: bool) -> Solved:
        """Yields each weight as it is done. The `last` solver to use the Hessians may overwrite them."""
        self._couplings = {linear: x for linear, x in couplings.items() if self._plan.couples(linear)}
        parts = [replace(one, linears=own) for one in inputs for kind, own in one.split(self._kind).items() if kind]
        if self._plan.needs.ranges:
            self._measure_amax(parts)
        part_of = {linear: part for part in parts for linear in part.linears}
        solved = solve_divided(self._shard, parts, self._plan.schemes, lambda own, rows: self._solve(own, rows, last))
        return ((linear, self._finished(linear, weight, part_of[linear])) for linear, weight in solved)

    def _solve(self, parts: list[SharedInput], rows: Mapping[Linear, slice], last: bool) -> Solved:
        self._rows, users = rows, Counter(part.observer for part in parts)

        def statistics(part: SharedInput) -> Statistics:
            users[part.observer] -= 1
            keep = not last or users[part.observer] > 0
            factor = self.smoothing.factor(part.linears[0])
            return part.observer.statistics(keep=keep).divided(factor, in_place=not keep)

        for scheme, batch in self._alike(parts):
            if isinstance(scheme.grid, CodebookGrid):
                for part in batch:
                    yield from self._fit_codebooks(part, scheme.grid, statistics(part))
                continue
            solved = self._round(batch, scheme, statistics)
            for place, part in enumerate(batch):
                start = 0
                for linear in part.linears:
                    self._job.advance((outputs := self._outputs(linear)) * linear.shape[1] * self._seconds)
                    yield linear, solved[place, start : start + outputs]
                    start += outputs

    def _round(
        self, batch: list[SharedInput], scheme: Scheme, statistics: Callable[[SharedInput], Statistics]
    ) -> Quantized:
        """The linears of each input are stacked into one matrix, and the matrices into one batch."""
        if scheme.uses_gptq:  # first, so that no copy of the weights is held beside it
            cholesky = self._factorize(batch, Statistics.join([statistics(part) for part in batch]), scheme.grid)
        weights = {linear: self.smoothing.weight(linear) for part in batch for linear in part.linears}
        each = [x[self._rows[one]] for one in weights if (x := self._outer_scales(one, weights[one])) is not None]
        outer = torch.cat(each).unflatten(0, (len(batch), -1)) if each else None
        weight = torch.cat([x[self._rows[one]] for one, x in weights.items()]).unflatten(0, (len(batch), -1))
        del weights

        if scheme.uses_gptq:
            weight = self._corrected(batch[0], batch[0].linears[0], weight, cholesky)
            if self._is_coupled(batch[0]):
                coupling = torch.cat([self._coupling(one) for one in batch[0].linears])
                return coupled_gptq(weight, coupling, cholesky, scheme.grid, outer)
            return gptq(weight, cholesky, scheme.grid, outer)
        if scheme.method == "awq":
            power = torch.cat([statistics(part).hessian.diagonal(dim1=1, dim2=2) for part in batch])
            return rtn(weight, scheme.grid, outer, importance(power))
        return rtn(weight, scheme.grid, outer)

    def _fit_codebooks(self, part: SharedInput, grid: CodebookGrid, inputs: Statistics) -> Solved:
        """The linears share the factorization, but each has codebooks of its own."""
        options, cholesky = self._plan.options, self._factorize([part], inputs, grid)
        search = Search(options.beam, None if options.effort == "fast" else options.tolerance)
        for linear in part.linears:
            weight = self._corrected(part, linear, self.smoothing.weight(linear)[None], cholesky)[0]
            report = by_share(self._job.advance, linear.count * self._seconds)
            yield linear, aqlm(weight, cholesky, grid, search, report)
            report(1)

    def _factorize(self, batch: list[SharedInput], inputs: Statistics, grid: Grid) -> HessianFactor:
        cholesky = factorize(inputs, grid)
        failed = (part for part, bad in zip(batch, cholesky.failed.tolist(), strict=True) if bad)
        self.unfactorized += [linear.name for part in failed for linear in part.linears]
        return cholesky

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

    def _alike(self, parts: list[SharedInput]) -> Iterator[tuple[Scheme, list[SharedInput]]]:
        """Batches with the same scheme and shape, which in practice are a layer's experts."""
        kinds: dict[tuple[Scheme, int, int, SharedInput | None], list[SharedInput]] = {}
        for part in parts:
            shape = sum(map(self._outputs, part.linears)), part.observer.width
            alone = part if part.correct or self._is_coupled(part) else None
            kinds.setdefault((self._plan.schemes[part.linears[0]], *shape, alone), []).append(part)
        # The widest input first: its Hessian is the largest, and is freed once it is solved.
        for (scheme, outputs, inputs, _), alike in sorted(kinds.items(), key=lambda item: -item[0][2]):
            size = max(1, self._job.budget.solver // (4 * inputs * (inputs + outputs)))
            yield from ((scheme, alike[start : start + size]) for start in range(0, len(alike), size))

    def _measure_amax(self, parts: list[SharedInput]) -> None:
        for part in parts:
            channels, factor = part.observer.ranges.amax, self.smoothing.factor(part.linears[0])
            amax = (channels if factor is None else channels / factor).max()
            for key in map(_input_key, part.linears):
                self._amax[key] = torch.maximum(self._amax.get(key, amax), amax)
        every = self._job.ranks.gather_by_key(self._amax, self._job.device)
        self._amax = {key: torch.stack(own).max() for key, own in every.items()}

    def _finished(self, linear: Linear, weight: Quantized, part: SharedInput) -> Quantized:
        """Note the weight's errors, and add what the engine has to know of its input."""
        scheme, factor = self._plan.schemes[linear], self.smoothing.factor(linear)
        if not self._plan.options.no_eval:
            rows, inputs = error_rows(linear), part.observer.error_sample / (1 if factor is None else factor)
            exact = self.smoothing.weight(linear, rows)
            self.errors[linear.name] = relative_error(exact, weight[rows], inputs)
            self.weight_errors[linear.name] = relative_error(exact, weight[rows])
        weight = replace(weight, input_amax=self._amax.get(_input_key(linear)))
        if scheme.static:
            assert scheme.activations is not None and weight.input_amax is not None
            weight = replace(weight, input_scale=scheme.activations.tensor_scale(weight.input_amax))
        return with_input_factor(weight, factor) if self._plan.format.has_input_factor(scheme) else weight


def _input_key(linear: Linear) -> str:
    return in_any_expert(matrix_name(linear.name))

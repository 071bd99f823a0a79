"""Turns one block's statistics into quantized weights, for one output."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..grids import CodebookGrid, Grid, Quantized, storable
from ..methods.aqlm import Search, aqlm
from ..methods.coupled import NEIGHBOURS, coupled_gptq
from ..methods.gptq import Metric, aim_at_source, factorize, gptq
from ..methods.rtn import frame_of, rtn
from ..methods.smooth import importance
from ..model.linears import Linear
from ..model.share import Share
from ..model.siblings import in_any_expert, matrix_name
from ..planning import Plan
from ..progress import by_share
from ..schemes import Scheme
from ..stats import Statistics
from .division import own_rows, put_together
from .gather import Group
from .smoothing import Smoothing

Solved = Iterator[tuple[Linear, Quantized]]

ERROR_ROWS = 64  # at least, and up to twice as many


def error_rows(linear: Linear) -> slice:
    """The outputs that a linear's error is measured on. The step is odd, so as not to fall in with heads."""
    return slice(None, None, (linear.shape[0] // ERROR_ROWS - 1) | 1 if linear.shape[0] > ERROR_ROWS else 1)


def relative_error(exact: Tensor, solved: Quantized, inputs: Tensor | None = None) -> Tensor:
    """Of the outputs for `inputs [token, in]`; without any, of the weights."""
    both = torch.stack([solved.dequantize() - exact, exact.float()])
    miss, size = (both if inputs is None or not len(inputs) else both @ inputs.T).flatten(1).norm(dim=1)
    return (miss / size).nan_to_num(0, 0)


def framing(plan: Plan, weight_of: Callable[[Linear], Tensor]) -> Callable[[Linear, Tensor], Tensor | None]:
    """Makes the frame of a linear's weight. Some frames depend on the weights of its siblings."""

    @cache
    def peak(matrix: str) -> Tensor:
        return (
            torch.stack([x for linear in plan.siblings[matrix] for x in weight_of(linear).aminmax()])
            .abs()
            .max()
            .float()
        )

    def frame(linear: Linear, weight: Tensor) -> Tensor | None:
        grid = plan.schemes[linear].grid
        return frame_of(weight, grid, peak(matrix_name(linear.name)) if grid.spans_siblings else None)

    return frame


def with_input_factor(weight: Quantized, factor: Tensor | None) -> Quantized:
    """For an engine that divides the input by the smoothing factor itself, and wants one even if there is none."""
    return replace(
        weight, input_factor=weight.scales.new_ones(weight.shape[1]) if factor is None else storable(1 / factor)
    )


class Solver:
    def __init__(
        self, share: Share, plan: Plan, smoothing: Smoothing, room: int, report: Callable[[float], None]
    ) -> None:
        """`room` is the bytes of matrices solved together. `report` is told how many more weights are done."""
        self._share, self._team, self._plan, self._room, self._report = share, share.team, plan, room, report
        self.smoothing, self._frame = smoothing, framing(plan, smoothing.weight)
        self._rows: dict[Linear, slice] = {}
        """The outputs that this rank solves."""
        self._peaks: dict[str, Tensor] = {}
        """The largest input of each fused matrix. Engines keep one for all experts, which covers those never chosen."""
        self._couplings: dict[Linear, Tensor] = {}
        self.errors: dict[str, Tensor] = {}
        self.weight_errors: dict[str, Tensor] = {}
        self.unfactorized: list[str] = []

    def solve(self, groups: Sequence[Group], couplings: Mapping[Linear, Tensor], *, last: bool) -> Solved:
        """`couplings` are of outputs, where those are known. The `last` to use the statistics may overwrite them."""
        self._couplings = {linear: x for linear, x in couplings.items() if self._plan.couples(linear)}
        parts = [
            replace(group, linears=linears)
            for group in groups
            for kind, linears in group.split(self._kind).items()
            if kind is not None
        ]
        if self._plan.needs.ranges:
            self._measure(parts)
        group_of = {linear: part for part in parts for linear in part.linears}
        common = [part for part in parts if self._team.size > 1 and not self._share.owns(part.linears[0])]
        pieces: dict[Linear, Quantized | None] = {linear: None for part in common for linear in part.linears}
        self._rows = {linear: slice(0, linear.shape[0]) for linear in group_of if linear not in pieces}
        self._rows |= own_rows([(part.linears, self._plan.schemes[part.linears[0]]) for part in common], self._team)

        own = (replace(part, linears=[one for one in part.linears if one in self._rows]) for part in parts)
        for linear, weight in self._solve([part for part in own if part.linears], last):
            if linear in pieces:
                pieces[linear] = weight
            else:
                yield linear, self._finished(linear, weight, group_of[linear])
        for linear, piece in pieces.items():
            blank = self._plan.schemes[linear].grid.blank(*linear.shape, self._share.device)
            whole = put_together(blank, piece, self._rows.get(linear), self._team)
            yield linear, self._finished(linear, whole, group_of[linear])

    def _solve(self, parts: list[Group], last: bool) -> Solved:
        users = Counter(part.inputs for part in parts)

        def statistics(part: Group) -> Statistics:
            users[part.inputs] -= 1
            keep = not last or users[part.inputs] > 0
            return part.inputs.statistics(keep=keep).divided(self.smoothing.factor(part.linears[0]), in_place=not keep)

        for scheme, batch in self._alike(parts):
            if isinstance(scheme.grid, CodebookGrid):
                for part in batch:
                    yield from self._fit_codebooks(part, scheme.grid, statistics(part))
                continue
            solved = self._round(batch, scheme, statistics)
            for place, part in enumerate(batch):
                start = 0
                for linear in part.linears:
                    self._report((outputs := self._outputs(linear)) * linear.shape[1])
                    yield linear, solved[place, start : start + outputs]
                    start += outputs

    def _outputs(self, linear: Linear) -> int:
        return self._rows[linear].stop - self._rows[linear].start

    def _fit_codebooks(self, part: Group, grid: CodebookGrid, inputs: Statistics) -> Solved:
        """The linears share the factorization, but each has codebooks of its own."""
        options, metric = self._plan.options, self._factorize([part], inputs, grid)
        search = Search(options.beam, None if options.effort == "fast" else options.tolerance)
        for linear in part.linears:
            weight, report = self.smoothing.weight(linear), by_share(self._report, linear.count)
            yield linear, aqlm(aim_at_source(weight[None], inputs, metric)[0], metric, grid, search, report)
            report(1)

    def _factorize(self, batch: list[Group], inputs: Statistics, grid: Grid) -> Metric:
        metric = factorize(inputs, grid)
        failed = (part for part, bad in zip(batch, metric.failed.tolist(), strict=True) if bad)
        self.unfactorized += [linear.name for part in failed for linear in part.linears]
        return metric

    def _round(self, batch: list[Group], scheme: Scheme, statistics: Callable[[Group], Statistics]) -> Quantized:
        """Each group's linears are stacked into one matrix, and the groups into one batch."""
        if scheme.uses_gptq:  # first, while its memory is all that is held
            inputs = Statistics.join([statistics(part) for part in batch])
            metric = self._factorize(batch, inputs, scheme.grid)
        weights = {linear: self.smoothing.weight(linear) for part in batch for linear in part.linears}
        frames = [x[self._rows[one]] for one in weights if (x := self._frame(one, weights[one])) is not None]
        frame = torch.cat(frames).unflatten(0, (len(batch), -1)) if frames else None
        weight = torch.cat([x[self._rows[one]] for one, x in weights.items()]).unflatten(0, (len(batch), -1))
        del weights

        if scheme.uses_gptq:
            weight = aim_at_source(weight, inputs, metric, self._rows[batch[0].linears[0]])
            if self._is_coupled(batch[0]):
                coupling = torch.cat([self._coupling(one) for one in batch[0].linears])
                return coupled_gptq(weight, coupling, metric, scheme.grid, frame)
            return gptq(weight, metric, scheme.grid, frame)
        if scheme.method == "awq":
            power = torch.cat([statistics(part).gram.diagonal(dim1=1, dim2=2) for part in batch])
            return rtn(weight, scheme.grid, frame, importance(power))
        return rtn(weight, scheme.grid, frame)

    def _is_coupled(self, part: Group) -> bool:
        return self._couplings.keys() >= set(part.linears)

    def _coupling(self, linear: Linear) -> Tensor:
        """Of this rank's outputs, once smoothed."""
        rows, coupling = self._rows[linear], self._couplings[linear]
        if (divisors := self.smoothing.divisors(linear)) is not None:
            coupling = coupling * divisors.view(-1, NEIGHBOURS, 1) * divisors.view(-1, 1, NEIGHBOURS)
        return coupling[rows.start // NEIGHBOURS : rows.stop // NEIGHBOURS]

    def _kind(self, linear: Linear) -> tuple[Scheme, int] | None:
        """Linears that read one input are solved as one matrix, if they have the same scheme and factor."""
        scheme = self._plan.schemes.get(linear)
        return None if scheme is None else (scheme, id(self.smoothing.factor(linear)))

    def _alike(self, parts: list[Group]) -> Iterator[tuple[Scheme, list[Group]]]:
        """Batches with the same scheme and shape, which in practice are a layer's experts."""
        kinds: dict[tuple[Scheme, int, int, Group | None], list[Group]] = {}
        for part in parts:
            shape = sum(map(self._outputs, part.linears)), part.inputs.width
            alone = part if part.inputs.misses or self._is_coupled(part) else None
            kinds.setdefault((self._plan.schemes[part.linears[0]], *shape, alone), []).append(part)
        # The widest input first: its statistics are the largest, and are freed once it is solved.
        for (scheme, outputs, inputs, _), alike in sorted(kinds.items(), key=lambda item: -item[0][2]):
            size = max(1, self._room // (4 * inputs * (inputs + outputs)))
            yield from ((scheme, alike[start : start + size]) for start in range(0, len(alike), size))

    def _measure(self, parts: list[Group]) -> None:
        for part in parts:
            peaks, factor = part.inputs.ranges().peaks, self.smoothing.factor(part.linears[0])
            peak = (peaks if factor is None else peaks / factor).max()
            for key in map(_input_key, part.linears):
                self._peaks[key] = torch.maximum(self._peaks.get(key, peak), peak)
        if self._team.size > 1:
            for theirs in self._team.gather({key: peak.item() for key, peak in self._peaks.items()}):
                self._peaks |= {key: peak.clamp_min(theirs.get(key, 0)) for key, peak in self._peaks.items()}

    def _finished(self, linear: Linear, weight: Quantized, group: Group) -> Quantized:
        """With what the engine has to know of its input."""
        scheme, peak = self._plan.schemes[linear], self._peaks.get(_input_key(linear))
        factor = self.smoothing.factor(linear)
        if not self._plan.options.no_eval:
            rows, inputs = error_rows(linear), group.inputs.glimpse / (1 if factor is None else factor)
            exact = self.smoothing.weight(linear, rows)
            self.errors[linear.name] = relative_error(exact, weight[rows], inputs)
            self.weight_errors[linear.name] = relative_error(exact, weight[rows])
        weight = replace(weight, input_peak=peak)
        if scheme.static:
            assert scheme.activations is not None and peak is not None
            weight = replace(weight, input_scale=scheme.activations.frame(peak.view(1, 1), peak).view(()))
        if self._plan.format.has_input_factor(scheme):
            weight = with_input_factor(weight, factor)
        return weight


def _input_key(linear: Linear) -> str:
    return in_any_expert(matrix_name(linear.name))

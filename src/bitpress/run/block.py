"""One loaded block's turn: gather its statistics, smooth, solve, and hand the weights to the outputs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..checkpoint import rescaling
from ..errors import BitpressError, gist, listing
from ..grids import WHOLE, Fp8Grid, Quantized
from ..heap import Heap
from ..model.cache import Peaks, caching_with
from ..model.ends import Ends, find_ends
from ..model.folds import Fold, confirms, find_folds
from ..model.linears import Linear
from ..model.probe import Probe
from ..model.share import Share
from ..model.stream import Forward, move_on, waiting_at
from ..model.watch import fastest_integers
from ..planning import Plan
from ..progress import by_share
from ..stats import Needs
from .coupling import measure_couplings
from .gather import NO_TWINS, Gathering, Group, Twinned
from .job import Job
from .smoothing import Smoothing
from .solve import Solver
from .target import Target
from .tuning import Tuning
from .twins import Twins


class Streams(NamedTuple):
    """The batches on their way through the model."""

    sources: list[Forward]
    twins: dict[Forward, Forward]
    """For the best effort: the rows of some sources, in the quantized model."""
    probes: list[Forward]

    def at(self, block: int) -> "Streams":
        twins = {source: twin for source, twin in self.twins.items() if waiting_at(block, [twin])}
        return Streams(waiting_at(block, self.sources), twins, waiting_at(block, self.probes))

    def without_openings(self) -> "Streams":
        return self._replace(sources=[one for one in self.sources if one.length > 1] or self.sources)


class BlockQuantizer:
    def __init__(self, job: Job, targets: Sequence[Target], heap: Heap) -> None:
        self._job, self._skeleton, self._targets, self._heap = job, job.skeleton, targets, heap
        self._folds: dict[object, list[Fold]] = {}
        plan = targets[0].plan  # the best effort aims at the source's outputs, so it needs them exact
        self.integers = (
            fastest_integers(job.device, rough=not plan.runs_twice) if plan.options.dtype == "auto" else None
        )

    def quantize(self, share: Share, streams: Streams) -> None:
        skeleton, index, step = self._skeleton, share.index, self._job.progress.step
        targets = [target for target in self._targets if index in target.pending]
        step("smoothing")
        with share.alone():
            probe = self._probe(share, streams)
            folds = [fold for fold in self._folds_of(probe) if confirms(probe, fold)] if probe else []
        confirmed = share.team.gather({(fold.producer, fold.consumers) for fold in folds})
        folds = [fold for fold in folds if all((fold.producer, fold.consumers) in one for one in confirmed)]
        solvers = {target: self._solver(share, target.plan, probe, folds) for target in targets}
        caches = {item.module: Peaks() for target in targets for item in target.plan.attentions if item.block == index}
        tuned: dict[str, Tensor] = {}
        step("gathering")
        couplings = self._couplings(share, [target.plan for target in targets], streams)
        with caching_with(skeleton.model, caches):
            if targets[0].plan.runs_twice:
                ((target, solver),) = solvers.items()
                tuned = self._solve_beside_source(share, target, solver, probe, streams, couplings)
            else:
                seconds = self._job.timing.layer(index)
                gathering = self._gathering(share, self._reporter(seconds.run + seconds.gather))
                for groups in map(self._checked, gathering.from_source(streams.sources)):
                    for target, solver in solvers.items():
                        step("smoothing")
                        solver.smoothing.choose(groups)
                        step("solving")
                        self._observe(target, solver.smoothing, groups)
                        for linear, weight in solver.solve(groups, couplings, last=target is targets[-1]):
                            if share.writes(linear):
                                target.put(linear, weight)
                    step("gathering")
        step("writing")
        for target, solver in solvers.items():
            self._finish(share, target, solver, tuned, caches)
        with share.alone():
            move_on(streams.probes, share.block)

    def pass_through(self, share: Share, streams: Streams) -> None:
        """Leaves everything as quantizing the block would have, so that a resumed run gives the same bytes."""
        self._job.progress.step("running finished layers")
        with share.alone():
            if any(share.index in one.plan.layers for one in self._targets) and (probe := self._probe(share, streams)):
                self._folds_of(probe)
            move_on(streams.probes, share.block)
        self._gathering(share, self._reporter(self._job.timing.layer(share.index).run)).pass_through(streams.sources)

    def _solve_beside_source(
        self,
        share: Share,
        target: Target,
        solver: Solver,
        probe: Probe | None,
        streams: Streams,
        couplings: dict[Linear, Tensor],
    ) -> dict[str, Tensor]:
        """The best effort, for which the quantized model runs too. Returns the source tensors that were tuned."""
        skeleton, plan, smoothing, step = self._skeleton, target.plan, solver.smoothing, self._job.progress.step
        (inlet, outlet, gains), (sources, twins, _) = self._ends(share, plan, probe), streams
        seconds = self._job.timing.layer(share.index)
        running, ends = seconds.run + seconds.gather, {end.slot for end in (inlet, outlet) if end}
        of_source = running / (1 + 2 * plan.twin_share)
        gathering = self._gathering(share, self._reporter(of_source), Twinned(twins, ends))
        quantized = Twins(share, plan.blocks[share.index], self.integers, twins)
        solved: dict[Linear, Quantized] = {}

        def solve(groups: list[Group]) -> None:
            step("solving")
            self._observe(target, smoothing, self._checked(groups))
            for linear, solved[linear] in solver.solve(groups, couplings, last=True):
                quantized.adopt(linear, smoothing.undo(linear, solved[linear].dequantize()))
            step("gathering")

        drifted = {inlet.slot: quantized.at_inlet(inlet)} if inlet else {}
        last: list[Group] = []
        for groups in map(self._checked, gathering.from_source(sources)):
            smoothing.choose(groups)
            for group in (group for group in groups if group.slot in drifted):
                group.inputs.absorb(drifted.pop(group.slot))
            last += [group for group in groups if outlet in group.linears]
            solve([group for group in groups if group not in last])
        if outlet and gains is not None:
            report = self._reporter(running - of_source)
            last[0].inputs.absorb(quantized.at_outlet(outlet, gains, gathering.outputs, report))
            solve(last)

        tuned = {}
        if plan.tunes:
            step("tuning")
            norms = {} if plan.smooths else self._norms(share.index, plan)  # a smoothed norm has to match its factor
            tuning = Tuning(skeleton.model, share.block, solved, smoothing.undo, list(norms))
            examples = [(twin.call, gathering.outputs[source]) for source, twin in twins.items() if twin.call]
            if not tuning.run(examples, share.team, by_share(self._advance, seconds.tune)):
                self._warn_once("Fine-tuning is left out, as the calibration data fills only one batch. Give more.")
            solved, tuned = tuning.weights(), {norms[name]: values for name, values in tuning.norms().items()}
        for linear in filter(share.writes, solved):
            target.put(linear, solved[linear])
        return tuned

    def _couplings(self, share: Share, plans: Sequence[Plan], streams: Streams) -> dict[Linear, Tensor]:
        linears = list(dict.fromkeys(linear for plan in plans for linear in plan.blocks[share.index]))
        if not any(plan.couples(linear) for plan in plans for linear in plan.blocks[share.index]):
            return {}
        couplings, failure = measure_couplings(share, linears, streams.sources)
        if failure:
            self._warn_once(
                "Attention's inputs are solved one output at a time, which is less exact, as a backward pass through "
                f"the model failed ({gist(failure.__cause__ or failure)})."
            )
        return couplings

    def _warn_once(self, text: str) -> None:
        if text not in self._job.progress.notes:
            self._job.progress.warn(text)

    def _ends(self, share: Share, plan: Plan, probe: Probe | None) -> Ends:
        """Experts are none, as the two models may route a token to different ones."""
        linears = {
            self._skeleton.in_block(linear.parameter): linear
            for linear in plan.blocks[share.index]
            if plan.schemes[linear].makes_up_for_errors and not (linear.is_expert or linear.rearranged)
        }
        return find_ends(probe, linears) if probe else Ends()

    def _norms(self, index: int, plan: Plan) -> dict[str, str]:
        """The block's weight vectors that can be rewritten, with their names in the source."""
        origins = {name: self._skeleton.origins[name][0] for name in self._skeleton.parameters(index)}
        plain = {name: origin.name for name, origin in origins.items() if origin.part is None}
        vectors = (name for name, stored in plain.items() if len(self._skeleton.source.specs[stored].shape) == 1)
        return {name: plain[name] for name in vectors if name.endswith(".weight") and plain[name] in plan.held_back}

    def _gathering(self, share: Share, report: Callable[[float], None], twinned: Twinned = NO_TWINS) -> Gathering:
        job, plans = self._job, [target.plan for target in self._targets]
        return Gathering(
            share,
            list(dict.fromkeys(linear for plan in plans for linear in plan.blocks[share.index])),
            Needs(any(plan.needs.gram for plan in plans), any(plan.needs.ranges for plan in plans)),
            job.budget.statistics,
            self.integers,
            report,
            twinned,
        )

    def _reporter(self, seconds: float) -> Callable[[float], None]:
        """For the share of a run over the batches that is expected to take so long."""
        return lambda part: self._advance(part * seconds, self._job.budget.per_batch)

    def _solver(self, share: Share, plan: Plan, probe: Probe | None, folds: list[Fold]) -> Solver:
        seconds = self._job.timing.layer(share.index)
        weights = sum(linear.count for target in self._targets for linear in target.plan.blocks[share.index])

        def report(count: float) -> None:
            self._advance((seconds.smooth + seconds.solve) * count * share.team.size / weights)

        return Solver(share, plan, Smoothing(share, plan, probe, folds), self._job.budget.solver, report)

    def _probe(self, share: Share, streams: Streams) -> Probe | None:
        return next((Probe(share.block, one.call) for one in streams.probes if one.call), None)

    def _folds_of(self, probe: Probe) -> list[Fold]:
        """Searched once for each kind of block."""
        kind = tuple((name, parameter.shape) for name, parameter in probe.parameters.items())
        if kind not in self._folds:
            self._folds[kind] = find_folds(probe) if any(target.plan.folds for target in self._targets) else []
        return self._folds[kind]

    def _advance(self, seconds: float, reused: float = 0) -> None:
        """Work counts by the time that it was expected to take."""
        self._job.progress.advance(seconds)
        self._heap.tidy(reused)

    def _checked(self, groups: list[Group]) -> list[Group]:
        self._heap.tidy()
        for group in groups:
            if not group.inputs.is_finite():
                overflow = self._skeleton.dtype == torch.float16
                raise BitpressError(
                    f"The input of {group.linears[0].name} is not finite in {self._skeleton.dtype}. "
                    + ("Use --dtype bfloat16." if overflow else "Check that the source runs in transformers.")
                )
        return groups

    def _observe(self, target: Target, smoothing: Smoothing, groups: list[Group]) -> None:
        for group in groups:
            for linear in (linear for linear in group.linears if linear in target.plan.schemes):
                if linear.is_expert:
                    target.record.tokens[linear.name] = group.inputs.tokens
                if group.starved:
                    target.record.starved[linear.name] = group.inputs.tokens
                if target.plan.schemes[linear].static and not group.inputs.tokens and not linear.is_expert:
                    raise BitpressError(f"No text reaches {linear.name}, so it can have no static scale. --skip it.")
                if target.dump:
                    weight, factor = linear.weight(self._skeleton), smoothing.factor(linear)
                    target.dump.add_ranges(linear, weight, group.inputs.ranges().peaks, factor)
                    if target.plan.smooths:
                        target.dump.add_smoothed({f"{linear.name}.weight": smoothing.weight(linear).to(weight.dtype)})

    def _finish(
        self, share: Share, target: Target, solver: Solver, tuned: dict[str, Tensor], caches: dict[str, Peaks]
    ) -> None:
        smoothing, record, team = solver.smoothing, target.record, share.team
        every = team.gather({module: one.peaks.cpu() for module, one in caches.items()})
        if team.leads:
            peaks = {module: torch.stack([own[module] for own in every]).amax(0) for module in caches}
            self._write_the_rest(share.index, target, smoothing, tuned, peaks)
        if smoothing.failed:
            record.warnings += [
                f"Smoothing through {', '.join(smoothing.failed)} changed the layer, so it was left out."
            ]
        if solver.unfactorized:
            record.warnings += [f"{listing(solver.unfactorized)} had unusable statistics, and were rounded to nearest."]
        for warning in record.warnings:
            self._job.progress.warn(warning)
        record.errors, record.weight_errors = solver.errors, solver.weight_errors
        record.rescaled, record.vectors = rescaling.encode(smoothing.folded())
        target.commit(share.index, team.rank, team.size)

    def _write_the_rest(
        self, index: int, target: Target, smoothing: Smoothing, tuned: dict[str, Tensor], caches: dict[str, Tensor]
    ) -> None:
        """What smoothing or tuning may have changed besides the linears, and the scales of the cache."""
        plan, changed = target.plan, smoothing.carried_over() | tuned
        unchanged = [name for name in self._skeleton.sources(index) if name in plan.held_back and name not in changed]
        target.copy(self._skeleton.source.read(unchanged) | changed)
        for attention in (attention for attention in plan.attentions if attention.block == index):
            assert plan.format.kv_scales is not None
            keys, values = caches[attention.module]
            peaks = keys, values * smoothing.largest_gain(attention.module)
            for part, peak in zip(plan.format.kv_scales, peaks, strict=True):
                scale = Fp8Grid(WHOLE, height=WHOLE).frame(peak.view(1, 1), peak).view(()) if peak else peak + 1
                target.write({f"{attention.name}.{part}": plan.format.encode_kv_scale(scale, plan.dtype)})
        if target.dump:
            target.dump.add_smoothed(changed)

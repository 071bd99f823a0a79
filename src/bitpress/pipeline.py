"""The layer loop: load a block, gather its statistics, smooth, solve, write, release."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .devices import cpu_has_fast_int8, fast_float
from .errors import BitpressError, listing
from .gather import Gathering, Group
from .grids import WHOLE, Fp8Grid
from .heap import Heap
from .model.cache import Attention, recording_caches
from .model.folds import Fold, Probe
from .model.skeleton import Skeleton
from .model.stream import Forward, paused
from .plan import Plan
from .progress import Progress, by_share
from .smoothing import Smoothing
from .solve import Solver
from .stats import Needs
from .target import Target
from .tuning import Tuning

PROBE_TOKENS = 16


@dataclass
class Pipeline:
    """One pass over the model, which feeds any number of outputs."""

    skeleton: Skeleton
    targets: Sequence[Target]
    device: torch.device
    progress: Progress
    heap: Heap = field(default_factory=Heap)
    _folds: dict[object, list[Fold]] = field(default_factory=dict)

    @torch.no_grad()
    def run(self, batches: Sequence[Tensor]) -> None:
        skeleton, plans = self.skeleton, [target.plan for target in self.targets]
        depth = max(plan.depth for plan in plans)
        with ExitStack() as stack:
            blocks = stack.enter_context(skeleton.source.read_ahead(map(skeleton.sources, range(depth)), self.device))
            sources, twins, probes = self._start(stack, batches)
            # Each weight counts once for running its block, once for solving, and twice for tuning.
            work = sum((4 if plan.tunes else 2) * linear.count for plan in plans for linear in plan.schemes)
            self.progress.phase("Quantizing", total=work)
            for index in range(depth):
                self.progress.rename(f"Quantizing layer {index + 1} of {depth}")
                if index == len(skeleton.blocks) // 2 + 1:  # attention sinks have formed by now, so openings are done
                    sources, twins = ([f for f in side if f.length > 1] or side for side in (sources, twins))
                skeleton.load(index, next(blocks), self.device)
                self._quantize_block(index, *(_waiting_at(index, forwards) for forwards in (sources, twins, probes)))
                skeleton.release_block(index)

    def _start(self, stack: ExitStack, batches: Sequence[Tensor]) -> tuple[list[Forward], list[Forward], list[Forward]]:
        """The batches at the first block: in the source, in the quantized model if that runs too, and for `Probe`."""
        skeleton, plans = self.skeleton, [target.plan for target in self.targets]
        self.progress.phase("Embedding the calibration data")
        skeleton.prepare_to_run(self.device)
        streams = [*batches] * (2 if plans[0].runs_twice else 1)
        short = [batches[0].flatten()[:PROBE_TOKENS].repeat(PROBE_TOKENS)[None, :PROBE_TOKENS]]
        every = [batch.to(self.device) for batch in streams + short * any(plan.folds for plan in plans)]
        forwards = stack.enter_context(paused(skeleton.model, skeleton.blocks, every))
        skeleton.release_embeddings()
        return forwards[: len(batches)], forwards[len(batches) : len(streams)], forwards[len(streams) :]

    def _quantize_block(self, index: int, sources: list[Forward], twins: list[Forward], probes: list[Forward]) -> None:
        skeleton, block = self.skeleton, self.skeleton.blocks[index]
        probe = Probe(block, probes[0].call) if probes and probes[0].call else None
        folds = self._find_folds(probe) if probe else []
        solvers = {
            target: Solver(
                target.plan, Smoothing(skeleton, target.plan, index, probe, folds), self.device, self._advance
            )
            for target in self.targets
        }
        attentions = {item for target in self.targets for item in target.plan.attentions if item.block == index}
        tuned: dict[str, Tensor] = {}
        with recording_caches(skeleton.model, attentions) as caches:
            if twins:
                ((target, solver),) = solvers.items()
                tuned = self._solve_beside_source(index, target, solver, sources, twins)
            else:
                for groups in map(self._checked, self._gathering(index).from_source(sources)):
                    for target, solver in solvers.items():
                        solver.smoothing.choose(groups)
                        self._observe(target, solver.smoothing, groups)
                        for linear, weight in solver.solve(groups, last=target is self.targets[-1]):
                            target.put(linear, weight)

        for target, solver in solvers.items():
            self._finish_block(index, target, solver, tuned, {item: caches[item].peaks for item in attentions})
        _move_on(probes, block)

    def _solve_beside_source(
        self, index: int, target: Target, solver: Solver, sources: list[Forward], twins: list[Forward]
    ) -> dict[str, Tensor]:
        """The best effort, for which the quantized model runs too. Returns the source tensors that were tuned."""
        skeleton, plan, smoothing, gathering = self.skeleton, target.plan, solver.smoothing, self._gathering(index)
        if plan.smooths:  # all factors are needed before the first linear is solved
            for groups in map(self._checked, gathering.preview(sources)):
                smoothing.choose(groups)
        gathering.outputs, solved = {} if plan.tunes else None, {}
        for groups in map(self._checked, gathering.from_both(sources, twins)):
            self._observe(target, smoothing, groups)
            for linear, solved[linear] in solver.solve(groups, last=True):
                gathering.adopt(linear, smoothing.undo(linear, solved[linear].dequantize()))

        tuned = {}
        if gathering.outputs is None:
            gathering.move_on(twins)
        else:
            norms = {} if plan.smooths else self._norms(index, plan)  # a smoothed norm has to match its factor
            tuning = Tuning(skeleton.model, skeleton.blocks[index], solved, smoothing.undo, list(norms))
            pairs = zip(twins, sources, strict=True)
            examples = [(twin.call, gathering.outputs[one]) for twin, one in pairs if twin.call and twin.length > 1]
            tuning.run(examples, by_share(self._advance, 2 * sum(linear.count for linear in solved)))
            with tuning.applied():
                _move_on(twins, skeleton.blocks[index])
            solved, tuned = tuning.weights(), {norms[name]: values for name, values in tuning.norms().items()}
        for linear, weight in solved.items():
            target.put(linear, weight)
        return tuned

    def _norms(self, index: int, plan: Plan) -> dict[str, str]:
        """The block's weight vectors that can be rewritten, with their names in the source."""
        origins = {name: self.skeleton.origins[name][0] for name in self.skeleton.parameters(index)}
        plain = {name: origin.name for name, origin in origins.items() if origin.part is None}
        vectors = (name for name, stored in plain.items() if len(self.skeleton.source.specs[stored].shape) == 1)
        return {name: plain[name] for name in vectors if name.endswith(".weight") and plain[name] in plan.held_back}

    def _gathering(self, index: int) -> Gathering:
        skeleton, plans = self.skeleton, [target.plan for target in self.targets]
        linears = [linear for plan in plans for linear in plan.blocks[index]]
        work = sum(linear.count for linear in linears)
        free = plans[0].options.dtype == "auto"
        return Gathering(
            skeleton.model,
            skeleton.blocks[index],
            list(dict.fromkeys(linears)),
            self.device,
            Needs(any(plan.needs.gram for plan in plans), any(plan.needs.ranges for plan in plans)),
            halved=free and skeleton.dtype == torch.float32 != fast_float(self.device),
            # The best effort aims at the source's outputs, so it needs them exact.
            in_int8=free and not plans[0].runs_twice and self.device.type == "cpu" and cpu_has_fast_int8(),
            report=lambda share: self._advance(share * work),
        )

    def _find_folds(self, probe: Probe) -> list[Fold]:
        """Searched once for each kind of block, and tried again on every one."""
        kind = tuple((name, parameter.shape) for name, parameter in probe.parameters.items())
        if kind not in self._folds:
            self._folds[kind] = probe.search()
        return list(filter(probe.confirms, self._folds[kind]))

    def _checked(self, groups: list[Group]) -> list[Group]:
        for group in groups:
            if not group.inputs.is_finite():
                overflow = self.skeleton.dtype == torch.float16
                raise BitpressError(
                    f"The input of {group.linears[0].name} is not finite in {self.skeleton.dtype}. "
                    + ("Use --dtype bfloat16." if overflow else "Check that the source runs in transformers.")
                )
        return groups

    def _observe(self, target: Target, smoothing: Smoothing, groups: list[Group]) -> None:
        for group in groups:
            for linear in (linear for linear in group.linears if linear in target.plan.schemes):
                if group.starved:
                    target.starved[linear.name] = group.inputs.tokens
                if target.plan.schemes[linear].static and not group.inputs.tokens and not linear.is_expert:
                    raise BitpressError(f"No text reaches {linear.name}, so it can have no static scale. --skip it.")
                if target.dump:
                    weight, factor = linear.weight(self.skeleton), smoothing.factor(linear)
                    target.dump.add_ranges(linear, weight, group.inputs.ranges().peaks, factor)
                    if target.plan.smooths:
                        target.dump.add_smoothed({f"{linear.name}.weight": smoothing.weight(linear).to(weight.dtype)})

    def _finish_block(
        self, index: int, target: Target, solver: Solver, tuned: dict[str, Tensor], caches: dict[Attention, Tensor]
    ) -> None:
        plan, smoothing = target.plan, solver.smoothing
        changed = smoothing.carried_over() | tuned
        unchanged = [name for name in self.skeleton.sources(index) if name in plan.held_back and name not in changed]
        target.copy(self.skeleton.source.read(unchanged) | changed)
        for attention, (keys, values) in caches.items():
            assert plan.format.kv_scales is not None
            peaks = keys, values * smoothing.largest_gain(attention.module)
            for part, peak in zip(plan.format.kv_scales, peaks, strict=True):
                scale = Fp8Grid(WHOLE, height=WHOLE).frame(peak.view(1, 1), peak).view(()) if peak else peak + 1
                target.write({f"{attention.name}.{part}": plan.format.encode_kv_scale(scale, plan.dtype)})
        if target.dump:
            target.dump.add_smoothed(changed)
            target.dump.save()
        if smoothing.failed:
            self.progress.warn(
                f"Smoothing through {', '.join(smoothing.failed)} changed the layer, so it was left out."
            )
        if solver.unfactorized:
            self.progress.warn(f"{listing(solver.unfactorized)} had unusable statistics, and were rounded to nearest.")

    def _advance(self, work: float) -> None:
        self.progress.advance(work)
        self.heap.tidy()


def _move_on(forwards: list[Forward], block: nn.Module) -> None:
    for forward in forwards:
        assert forward.call is not None
        forward.resume(forward.call.run(block, last=True))


def _waiting_at(block: int, forwards: list[Forward]) -> list[Forward]:
    """Usually all of them; but text passes by some blocks, such as those that attend to images."""
    return [forward for forward in forwards if forward.call is not None and forward.call.block == block]

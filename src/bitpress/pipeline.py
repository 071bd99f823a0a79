"""The layer loop: load a block, gather its statistics, solve, write, release."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .checkpoint.shards import ShardWriter
from .checkpoint.source import is_sound
from .devices import fast_float, solver_bytes
from .errors import BitpressError
from .gather import Gathering, Group
from .grids import Quantized
from .heap import Heap
from .methods.gptq import aim_at_source, factorize, gptq
from .methods.rtn import rtn
from .model.linears import Linear
from .model.skeleton import Skeleton
from .model.stream import Forward, paused
from .options import Options
from .plan import Plan
from .progress import Progress
from .stats import Statistics

COPY_BYTES = 64 * 2**20  # of small tensors, read together
STARVED_BELOW = 1 / 8  # tokens for each input channel


@dataclass
class Pipeline:
    skeleton: Skeleton
    plan: Plan
    options: Options
    device: torch.device
    writer: ShardWriter
    progress: Progress
    heap: Heap = field(default_factory=Heap)
    starved: dict[str, int] = field(default_factory=dict)
    unfactorized: list[str] = field(default_factory=list)

    @torch.no_grad()
    def run(self, batches: Sequence[Tensor]) -> None:
        """Write every tensor of the plan. With no `batches` the model is never run."""
        skeleton, plan = self.skeleton, self.plan
        self._copy_unchanged()
        depth = max(linear.block for linear in plan.linears) + 1
        with ExitStack() as stack:
            reading, writing = (stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2))
            ahead = reading.submit(skeleton.source.read, skeleton.sources(0))
            written: list[Future[None]] = []
            sources, twins = self._start(stack, batches)
            self.progress.phase("Quantizing", total=sum(linear.count for linear in plan.linears))

            for index, linears in enumerate(plan.blocks[:depth]):
                self.progress.rename(f"Quantizing layer {index + 1} of {depth}")
                skeleton.load(index, ahead.result(), self.device)
                ahead = reading.submit(skeleton.source.read, skeleton.sources(index + 1) if index + 1 < depth else [])

                if batches:
                    solved = self._calibrate(index, _waiting_at(index, sources), _waiting_at(index, twins))
                else:
                    solved = self._round(linears)
                encoded = {name: tensor for linear, weight in solved for name, tensor in self._encode(linear, weight)}

                if written:
                    written.pop().result()
                written.append(writing.submit(self._write, encoded))
                skeleton.release_block(index)
            written.pop().result()
        self.writer.finish()

    def _start(self, stack: ExitStack, batches: Sequence[Tensor]) -> tuple[list[Forward], list[Forward]]:
        """The batches at the first block: in the source model, and for the best effort in the quantized one too."""
        if not batches:
            return [], []
        skeleton = self.skeleton
        self.progress.phase("Embedding the calibration data")
        skeleton.prepare_to_run(self.device)
        streams = [batch.to(self.device) for batch in batches] * (2 if self.options.effort == "best" else 1)
        forwards = stack.enter_context(paused(skeleton.model, skeleton.blocks, streams))
        skeleton.release_embeddings()
        return forwards[: len(batches)], forwards[len(batches) :]

    def _round(self, linears: list[Linear]) -> Iterator[tuple[Linear, Quantized]]:
        for linear in linears:
            yield linear, rtn(linear.weight(self.skeleton)[None], self.plan.grid)[0]
            self._advance(linear.count)

    def _calibrate(
        self, index: int, sources: list[Forward], twins: list[Forward]
    ) -> Iterator[tuple[Linear, Quantized]]:
        skeleton, linears = self.skeleton, self.plan.blocks[index]
        work = sum(linear.count for linear in linears) / 2  # half for running the block, half for solving
        halved = self.options.dtype == "auto" and skeleton.dtype == torch.float32 != fast_float(self.device)
        gathering = Gathering(
            skeleton.model,
            skeleton.blocks[index],
            linears,
            self.device,
            halved,
            report=lambda share: self._advance(share * work),
        )
        for groups in gathering.from_both(sources, twins) if twins else gathering.from_source(sources):
            for batch in _alike(groups, solver_bytes(self.device)):
                for linear, weight in self._solve(batch):
                    gathering.adopt(linear, weight)
                    self._advance(linear.count / 2)
                    yield linear, weight

    def _solve(self, groups: list[Group]) -> Iterator[tuple[Linear, Quantized]]:
        """Each group's linears are stacked into one matrix, and the groups into one batch."""
        grid = self.plan.grid
        inputs = Statistics.join([group.inputs.finish() for group in groups])
        self._check(groups, inputs)
        metric, drift = factorize(inputs, grid), inputs.drift
        del inputs
        weight = torch.cat([linear.weight(self.skeleton) for group in groups for linear in group.linears])
        weight = weight.unflatten(0, (len(groups), -1))
        solved = gptq(weight if drift is None else aim_at_source(weight, drift, metric), metric, grid)

        for place, (group, failed) in enumerate(zip(groups, metric.failed.tolist(), strict=True)):
            start = 0
            for linear in group.linears:
                yield linear, solved[place, start : start + linear.shape[0]]
                start += linear.shape[0]
                if failed:
                    self.unfactorized.append(linear.name)
                if group.inputs.tokens < STARVED_BELOW * group.inputs.width:
                    self.starved[linear.name] = group.inputs.tokens

    def _check(self, groups: list[Group], inputs: Statistics) -> None:
        finite = inputs.gram.diagonal(dim1=1, dim2=2).sum(1).isfinite().tolist()
        if not all(finite):
            overflow = self.skeleton.dtype == torch.float16
            raise BitpressError(
                f"The input of {groups[finite.index(False)].linears[0].name} is not finite in {self.skeleton.dtype}. "
                + ("Use --dtype bfloat16." if overflow else "Check that the source runs in transformers.")
            )

    def _encode(self, linear: Linear, weight: Quantized) -> Iterator[tuple[str, Tensor]]:
        for part, tensor in self.plan.format.encode(weight, self.plan.dtype).items():
            yield f"{linear.name}.{part}", tensor
        if (bias := linear.bias(self.skeleton.model)) is not None:
            yield f"{linear.name}.bias", bias.to(self.plan.dtype)

    def _advance(self, work: float) -> None:
        self.progress.advance(work)
        self.heap.tidy()

    def _write(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not is_sound(tensor):  # the source was sound when it was read
                raise BitpressError(f"{name} overflows in {self.plan.dtype}. Use --dtype bfloat16 or float32.")
        self.writer.write(tensors)

    def _copy_unchanged(self) -> None:
        source, plan = self.skeleton.source, self.plan
        self.progress.phase("Copying what is not quantized", sum(source.specs[name].nbytes for name in plan.copies))
        waiting, size = [], 0
        for place, name in enumerate(plan.copies, 1):
            waiting.append(name)
            size += source.specs[name].nbytes
            if size >= COPY_BYTES or place == len(plan.copies):
                renamed = {plan.copies[name]: tensor for name, tensor in source.read(waiting).items()}
                self._write({name: tensor.to(plan.layout[name].dtype) for name, tensor in renamed.items()})
                del renamed
                self._advance(size)
                waiting, size = [], 0


def _waiting_at(block: int, forwards: list[Forward]) -> list[Forward]:
    """Usually all of them; but text passes by some blocks, such as those that attend to images."""
    return [forward for forward in forwards if forward.call is not None and forward.call.block == block]


def _alike(groups: list[Group], most_bytes: int) -> Iterator[list[Group]]:
    """Batches of groups with the same shape, which in practice are a layer's experts."""
    by_shape: dict[tuple[int, int], list[Group]] = {}
    for group in groups:
        by_shape.setdefault((sum(linear.shape[0] for linear in group.linears), group.inputs.width), []).append(group)
    # The widest input first: its statistics are the largest, and are freed once it is solved.
    for (outputs, inputs), alike in sorted(by_shape.items(), key=lambda item: -item[0][1]):
        size = max(1, most_bytes // (4 * inputs * (inputs + outputs)))
        yield from (alike[start : start + size] for start in range(0, len(alike), size))

"""Takes the same rows through the source and through any number of checkpoints, a block at a time, and scores them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import pairwise

import torch
from torch import Tensor

from ..calibration import in_batches
from ..calibration.held_out import HeldOut
from ..devices import logits_at_once
from ..heap import Heap
from ..model.head import Head
from ..model.skeleton import Skeleton
from ..model.spill import Spill
from ..model.stream import Forward, hidden_states, paused, waiting_at
from ..model.watch import Watch
from ..progress import Progress
from ..result import Verdict
from .decoded import Decoded

# By the fewest bits of any weight. Sound runs stay well below these, even on a 135M model (docs/quality.md).
MAX_KL = {8: 0.5, 4: 1.5, 3: 2.5, 0: 4.0}
RUINED = 100.0  # the divergence, the loss and the error of a token whose numbers are not finite
WORST_LAYERS = 3
SLACK = 128 * 2**20


@dataclass
class Rival:
    model: Decoded
    forwards: list[Forward] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    """For each block, the squared relative error of a token's hidden state, summed over the tokens."""


class Comparison:
    """With `isolated`, each block gets the source's input, and its error is relative to what it adds to that."""

    def __init__(
        self,
        skeleton: Skeleton,
        models: Sequence[Decoded],
        batch_tokens: int,
        held: HeldOut,
        device: torch.device,
        isolated: bool = False,
    ) -> None:
        self._skeleton, self._device, self._isolated = skeleton, device, isolated
        self._batches = [batch.to(device) for batch in in_batches(held.rows, batch_tokens)]
        self._data = held.name
        self.rivals = [Rival(model) for model in models]
        self._sources: list[Forward] = []
        self._wanted: dict[int, tuple[Callable[[], Tensor], Tensor]] = {}
        """For each batch: the source's output of the current block, and the sizes that errors are relative to."""
        self.tokens = sum(batch.numel() for batch in self._batches)

    @contextmanager
    def run(self, room: tuple[int, int], progress: Progress) -> Iterator[Callable[[float], None]]:
        """Go through all blocks, for a job that does nothing else. Yields what `score` should report to."""
        skeleton, heap, runs = self._skeleton, Heap(SLACK), 1 + len(self.rivals)
        sizes = [
            sum(skeleton.source.specs[name].numel for name in skeleton.sources(i)) for i in range(len(skeleton.blocks))
        ]
        head = 2 * skeleton.model.get_input_embeddings().weight.numel()  # its softmax costs as much as its product

        def reporting(work: float) -> Callable[[float], None]:
            def report(share: float) -> None:
                progress.advance(share * work)
                heap.tidy()

            return report

        with ExitStack() as stack, torch.no_grad():
            blocks = stack.enter_context(
                skeleton.source.read_ahead(map(skeleton.sources, range(len(sizes))), self._device)
            )
            skeleton.prepare_to_run(self._device)
            self.start(stack, stack.enter_context(Spill(*room, copies=3)))
            skeleton.release_embeddings()
            progress.phase("Comparing", total=runs * (sum(sizes) + head))
            for index, size in enumerate(sizes):
                progress.layer(index, len(sizes), runs * sum(sizes[:index]))
                skeleton.load(index, next(blocks), self._device)
                self.run_source(index, reporting(size))
                skeleton.release_block(index)
                self.run_rivals(index, reporting(size))
            yield reporting(runs * head)

    def start(self, stack: ExitStack, spill: Spill) -> None:
        """The source's skeleton must have its embeddings."""

        def begin(skeleton: Skeleton) -> list[Forward]:
            return stack.enter_context(paused(skeleton.model, skeleton.blocks, self._batches, spill, to_head=True))

        self._sources = begin(self._skeleton)
        for rival in self.rivals:
            if (skeleton := rival.model.skeleton) is self._skeleton:
                rival.forwards = begin(skeleton)
            else:
                skeleton.prepare_to_run(self._device, rival.model.read)
                rival.forwards = begin(skeleton)
                skeleton.release_embeddings()

    def run_source(self, index: int, report: Callable[[float], None] = lambda _: None) -> None:
        """The source's block must be loaded. `report` is told of each batch's share of the tokens."""
        skeleton, self._wanted = self._skeleton, {}
        watch = Watch(skeleton.model, (), halved=skeleton.halved)
        for forward in waiting_at(index, self._sources):
            assert forward.call is not None
            with watch:
                output = forward.call.run(skeleton.blocks[index], last=not self._isolated)
            if self.rivals:
                state = hidden_states(output)
                forward.call.shelf.take_out()
                alike = self._isolated and forward.call.args and forward.call.args[0].shape == state.shape
                sizes = _squares(state - forward.call.args[0] if alike else state)
                self._wanted[self._sources.index(forward)] = forward.call.shelf.keep(state), sizes
            forward.resume(output)
            report(forward.tokens / self.tokens)

    def run_rivals(self, index: int, report: Callable[[float], None] = lambda _: None) -> None:
        """The source's block must have been released."""
        for rival in self.rivals:
            error = torch.zeros((), device=self._device)
            with rival.model.block(index) as watch:
                for place, (wanted, sizes) in self._wanted.items():
                    forward = rival.forwards[place]
                    assert forward.call is not None
                    with watch:
                        output = forward.call.run(rival.model.skeleton.blocks[index], last=True)
                    state = hidden_states(output)
                    shares = (_squares(state - wanted()) / sizes.clamp_min(1e-30)).nan_to_num(RUINED).clamp_max(RUINED)
                    error += shares.mean() * forward.tokens
                    if self._isolated:
                        state.copy_(wanted())
                    forward.resume(output)
                    report(forward.tokens / self.tokens)
            rival.errors.append(error.item())
        self._wanted = {}

    def score(self, max_kl: float | None, report: Callable[[float], None]) -> tuple[float, list[Verdict]]:
        """After the last block: the source's perplexity, and a verdict on each checkpoint."""
        (count, source_loss, _, _), *others = self._sum_scores(report).tolist()
        verdicts = []
        for rival, (_, loss, divergence, agreement) in zip(self.rivals, others, strict=True):
            # The error of the hidden state carries over from block to block. A block answers for what it adds.
            added = [math.sqrt(max(after - before, 0) / self.tokens) for before, after in pairwise([0, *rival.errors])]
            limit = by_bits(MAX_KL, rival.model.least_bits) if max_kl is None else max_kl
            kl = round(max(divergence / count, 0), 6)
            verdicts.append(
                Verdict(
                    kl=kl,
                    top1_agreement=round(agreement / count, 6),
                    perplexity=round(math.exp(loss / count), 4),
                    source_perplexity=round(math.exp(source_loss / count), 4),
                    tokens=int(count),
                    data=self._data,
                    max_kl=limit,
                    passed=kl <= limit,
                    worst_layers=sorted(range(len(added)), key=added.__getitem__, reverse=True)[:WORST_LAYERS],
                    layer_errors=[round(error, 6) for error in added],
                )
            )
        return round(math.exp(source_loss / count), 4), verdicts

    def _sum_scores(self, report: Callable[[float], None]) -> Tensor:
        """`[1 + rival, 4]`: the number of predictions, and the sums of their loss, divergence and agreement."""
        sums = torch.zeros(1 + len(self.rivals), 4, dtype=torch.float64)
        models = [self._skeleton, *(rival.model.skeleton for rival in self.rivals)]
        readers = {rival.model.skeleton: rival.model.read for rival in self.rivals}
        with ExitStack() as stack:
            readers[self._skeleton] = self._skeleton.source.read
            heads = {model: stack.enter_context(Head(model, read, self._device)) for model, read in readers.items()}
            step = max(64, logits_at_once(self._device) // self._skeleton.vocabulary // 32 * 32)
            for batch, *forwards in zip(self._batches, self._sources, *(r.forwards for r in self.rivals), strict=True):
                logits = [heads[model].logits(one, step) for model, one in zip(models, forwards, strict=True)]
                for targets, *chunks in zip(batch[:, 1:].flatten().split(step), *logits, strict=True):
                    sums += torch.stack(list(_scores(targets, chunks))).cpu()
                    report(len(targets) / self.tokens)
        return sums


def by_bits(limits: Mapping[int, float], bits: float) -> float:
    return next(limit for least, limit in limits.items() if bits >= least)


def _scores(targets: Tensor, logits: Sequence[Tensor]) -> Iterator[Tensor]:
    """The source's logits come first."""
    source = logits[0].log_softmax(1, dtype=torch.float32).clamp_min_(-1e30)  # a model may rule tokens out
    chances, choices = (source.exp(), source.max(1).indices) if len(logits) > 1 else (None, None)
    for place, own in enumerate(logits):
        found = own.log_softmax(1, dtype=torch.float32).clamp_min_(-1e30) if place else source
        loss = -found.gather(1, targets[:, None])[:, 0]
        agreement = divergence = torch.zeros_like(loss)
        if place and chances is not None and choices is not None:
            agreement = (found.max(1).indices == choices).float()
            divergence = -found.sub_(source).mul_(chances).sum(1)
        yield (
            torch.stack([torch.ones_like(loss), loss, divergence, agreement])
            .nan_to_num(RUINED)
            .clamp_max(RUINED)
            .sum(1)
        )


def _squares(states: Tensor) -> Tensor:
    return torch.linalg.vector_norm(states, dim=-1, dtype=torch.float32).square()

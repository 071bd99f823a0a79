"""Takes the same rows through the source and through any number of checkpoints, a block at a time, and scores them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..calibration import in_batches
from ..calibration.held_out import HeldOut
from ..checkpoint.source import read_ahead
from ..devices import logits_at_once
from ..heap import Heap
from ..model.head import Head, Unscorable
from ..model.share import Share
from ..model.skeleton import Skeleton
from ..model.spill import Spill
from ..model.stream import Forward, hidden_states, move_on, paused, waiting_at
from ..model.watch import See, Watch
from ..progress import Progress
from ..result import HeadKind, Verdict
from ..team import ALONE, Team
from . import heads
from .decoded import Decoded

# By the fewest bits of any weight. Sound runs stay well below these, even on a 135M model (docs/quality.md).
MAX_KL = {8: 0.5, 4: 1.5, 3: 2.5, 0: 4.0}
RUINED = 100.0  # the divergence, the loss and the error of a token whose numbers are not finite
WORST_LAYERS = 3
SLACK = 32 * 2**20


@dataclass
class Rival:
    model: Decoded
    forwards: list[Forward] = field(default_factory=list)
    errors: list[list[float]] = field(default_factory=list)
    """For each block, on the source's own input: the tokens, and the sums of their squared errors relative to the
    block's output and to what it adds to its input."""


class Comparison:
    def __init__(
        self,
        skeleton: Skeleton,
        models: Sequence[Decoded],
        batch_tokens: int,
        held: HeldOut,
        device: torch.device,
        team: Team = ALONE,
        see: See | None = None,
    ) -> None:
        """`see` is shown the input of each of the source's linears."""
        self._see = see
        self._skeleton, self._device, self._team, self._data = skeleton, device, team, held.name
        self._batches = [batch.to(device) for batch in in_batches(team.rows(held.rows), batch_tokens)]
        self._tokens = sum(batch.numel() for batch in self._batches)
        self.rivals = [Rival(model) for model in models]
        self._sources: list[Forward] = []
        self._example: tuple[Tensor, Tensor] | None = None
        """What the source's current block was given and gave, for the first batch."""

    @contextmanager
    def run(self, room: tuple[int, int], progress: Progress) -> Iterator[Callable[[float], None]]:
        """Go through all blocks, for a job that does nothing else. Yields what `score` should report to."""
        skeleton, heap, runs = self._skeleton, Heap(SLACK), 1 + len(self.rivals)
        sizes = [
            sum(skeleton.source.specs[name].numel for name in skeleton.sources(i)) for i in range(len(skeleton.blocks))
        ]
        head = 2 * skeleton.model.get_input_embeddings().weight.numel()  # its softmax costs as much as its product

        def reporting(work: float) -> Callable[[float], None]:
            def report(part: float) -> None:
                progress.advance(part * work)
                heap.tidy()

            return report

        with ExitStack() as stack, torch.no_grad():
            shares = [Share(skeleton, index, (), ALONE, self._device) for index in range(len(sizes))]
            blocks = stack.enter_context(read_ahead([share.read for share in shares], self._device))
            skeleton.prepare_to_run(self._device)
            self.start(stack, stack.enter_context(Spill(*room, copies=2)))
            skeleton.release_embeddings()
            progress.phase("Comparing", total=runs * (sum(sizes) + head))
            for index, (share, size) in enumerate(zip(shares, sizes, strict=True)):
                progress.layer(index, len(sizes), runs * sum(sizes[:index]))
                share.load(next(blocks))
                self.run_source(share, reporting(size))
                skeleton.release_block(index)
                self.run_rivals(share, reporting(size))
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

    def run_source(self, share: Share, report: Callable[[float], None] = lambda _: None) -> None:
        """The source's block must be loaded. `report` is told of each batch's share of the tokens."""
        watched = self.rivals[0].model.blocks[share.index] if self._see else ()
        watch = Watch(self._skeleton.model, watched, self._see or (lambda *_: None), halved=self._skeleton.halved)
        self._example = None
        forwards = waiting_at(share.index, self._sources)
        with share.exchanging(watch):
            if self.rivals and forwards and (call := forwards[0].call) and call.args:
                first, *forwards = forwards
                call.shelf.take_out()
                with watch:
                    given, output = call.args[0].clone(), call.run(share.block, last=True)
                self._example = given, hidden_states(output).clone()
                first.resume(output)
                report(first.tokens / self._tokens)
            move_on(forwards, share.block, watch, lambda forward: report(forward.tokens / self._tokens))

    def run_rivals(self, share: Share, report: Callable[[float], None] = lambda _: None) -> None:
        """The source's block must have been released."""
        for rival in self.rivals:
            block, forwards = rival.model.skeleton.blocks[share.index], waiting_at(share.index, rival.forwards)
            with rival.model.block(share.index, share.holds) as watch, share.exchanging(watch):
                rival.errors.append([0, 0, 0])
                if self._example and (call := forwards[0].call):
                    given, wanted = self._example
                    with watch:
                        found = hidden_states(replace(call, args=(given, *call.args[1:])).run(block, last=False))
                    rival.errors[-1] = _errors(given, wanted, found)
                move_on(forwards, block, watch, lambda forward: report(forward.tokens / self._tokens))

    def layer_errors(self, rival: Rival) -> tuple[list[float], list[float]]:
        """Each block's own error: relative to its output, and to what it adds to its input."""
        tokens, *sums = torch.tensor(self._team.gather(rival.errors)).sum(0).T
        of_output, of_change = ((one / tokens.clamp_min(1)).sqrt().tolist() for one in sums)
        return of_output, of_change

    def score(self, max_kl: float | None, report: Callable[[float], None]) -> tuple[float | None, list[Verdict]]:
        """After the last block: the source's perplexity if it has one, and a verdict on each checkpoint."""
        own: Tensor | Unscorable
        kind = heads.kind_of_head(self._skeleton.model)
        writes = kind == "language model"
        try:
            own = self._sum_scores(report) if writes else self._sum_choices(kind)
        except Unscorable as error:
            own = error
        sums = torch.zeros(())
        for one in self._team.gather(own):
            if isinstance(one, Unscorable):
                raise one
            sums = sums + one
        (count, source_loss, *_), *others = sums.tolist()
        if not count:
            raise Unscorable("There are too few rows to compare its outputs on.")
        source_perplexity, verdicts = round(math.exp(source_loss / count), 4) if writes else None, []
        for rival, (_, loss, divergence, agreement, *squares) in zip(self.rivals, others, strict=True):
            kl, errors = round(max(divergence / count, 0), 6), self.layer_errors(rival)[0]
            limit = by_bits(MAX_KL, rival.model.least_bits) if max_kl is None else max_kl
            off = None if writes else round(min(math.sqrt(squares[0] / max(squares[1], 1e-30)), RUINED), 6)
            verdicts.append(
                Verdict(
                    kl=kl,
                    top1_agreement=round(agreement / count, 6),
                    perplexity=round(math.exp(loss / count), 4) if writes else None,
                    source_perplexity=source_perplexity,
                    head=kind,
                    output_error=off,
                    tokens=int(count) if writes else sum(self._team.gather(self._tokens)),
                    data=self._data,
                    max_kl=limit,
                    # Between two choices, even a ruined model has a small divergence.
                    passed=kl <= limit and (max_kl is not None or (off or 0) <= heads.MAX_OUTPUT_ERROR),
                    worst_layers=sorted(range(len(errors)), key=errors.__getitem__, reverse=True)[:WORST_LAYERS],
                    layer_errors=[round(error, 6) for error in errors],
                )
            )
        return source_perplexity, verdicts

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
                    report(len(targets) / self._tokens)
        return sums

    def _sum_choices(self, kind: HeadKind) -> Tensor:
        """As `_sum_scores`, for other heads. Two more columns sum the squares of the error and of the spread."""
        outputs = [heads.outputs_of(forwards) for forwards in (self._sources, *(one.forwards for one in self.rivals))]
        sums = torch.zeros(len(outputs), 6, dtype=torch.float64)
        stride = -(-len(outputs[0]) // heads.NEIGHBOURS)  # so that each part has tokens of every row
        for start in range(stride if len(outputs[0]) > 1 else 0):
            parts = [one[start::stride] for one in outputs]
            logits = [heads.choices(part, kind) for part in parts]
            scores = torch.stack(list(_scores(logits[0].argmax(1), logits)))
            errors = torch.stack([heads.output_error(part, parts[0], kind) for part in parts])
            sums += torch.cat([scores, errors.nan_to_num(math.inf)], 1).cpu()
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


def _errors(given: Tensor, wanted: Tensor, found: Tensor) -> list[float]:
    """Token by token, or the few with huge states would be all that counts."""
    change = wanted - given if given.shape == wanted.shape else wanted
    misses, *sizes = (
        torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in (found - wanted, wanted, change)
    )
    shares = ((misses / size.clamp_min(1e-15)).square().nan_to_num(RUINED).clamp_max(RUINED) for size in sizes)
    return [misses.numel(), *(share.sum().item() for share in shares)]

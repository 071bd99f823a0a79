"""Takes the same rows through the source and through any number of checkpoints, a block at a time, and scores them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.held_out import HeldOut
from ..distributed.shard import BlockShard
from ..model.batch import Batch, show_images
from ..model.forward import Forward, advance, hidden_states, paused, waiting_at
from ..model.head import Head, Unscorable
from ..model.interception import MatmulInterceptor, Observe
from ..model.lazy import LazyModel
from ..model.offload import ActivationOffload
from ..model.padding import Padding
from ..planning.schedule import Schedule
from ..result import HeadKind, Verdict
from ..runtime.devices import tokens_to_score
from . import heads
from .decoded import Decoded

# The default limits, by the fewest bits of any weight. Sound runs stay well below them, even on a 135M model.
MAX_KL = {8: 0.5, 4: 1.5, 3: 2.5, 0: 4.0}
RUINED = 100.0  # the divergence, the loss and the error of a token whose numbers are not finite
WORST_LAYERS = 3


@dataclass
class Candidate:
    model: Decoded
    forwards: list[Forward] = field(default_factory=list)
    errors: list[Tensor] = field(default_factory=list)
    """For each block, on the source's own input: the tokens, and the sums of their squared errors relative to the
    block's output and to what it adds to its input."""


class Scores(NamedTuple):
    source_perplexity: float | None
    verdicts: list[Verdict]


class Comparison:
    """The loop calls `start`, then `run_source` and `run_candidates` at each block, and then `score`."""

    def __init__(
        self,
        schedule: Schedule,
        models: Sequence[Decoded],
        held: HeldOut,
        max_kl: float | None = None,
        observe: Observe | None = None,
    ) -> None:
        """`observe` is shown the input of each of the source's linears."""
        self.schedule, self.held, self._max_kl, self._observe = schedule, held, max_kl, observe
        self._lazy, self._device, self._ranks = schedule.lazy, schedule.device, schedule.ranks
        self._batches: list[Batch] = []
        self._tokens = sum(map(len, self._ranks.rows(held.rows)))
        self.candidates = [Candidate(model) for model in models]
        self._sources: list[Forward] = []
        self._example: tuple[Tensor, Tensor] | None = None
        """What the source's current block was given and gave, for the first batch."""

    def start(self, stack: ExitStack, offload: ActivationOffload, batch_tokens: int) -> None:
        """The source's embeddings must be loaded."""
        self._batches = self._lazy.in_batches(self._ranks.rows(self.held.rows), batch_tokens)

        def begin(lazy: LazyModel) -> list[Forward]:
            return stack.enter_context(paused(lazy, self._batches, self._device, offload, to_head=True))

        self._sources = begin(self._lazy)
        for candidate in self.candidates:
            if (lazy := candidate.model.lazy) is self._lazy:
                candidate.forwards = begin(lazy)
            else:
                lazy.prepare_to_run(self._device, candidate.model.read, show_images(self.held.rows))
                candidate.forwards = begin(lazy)
                lazy.release_embeddings()

    def run_source(self, shard: BlockShard, report: Callable[[float], None]) -> None:
        """The source's block must be loaded. `report` is told of each batch's share of the tokens."""
        intercepted = self.candidates[0].model.blocks[shard.index] if self._observe else ()
        interceptor = MatmulInterceptor(self._lazy.model, intercepted, self._observe, in_bf16=self._lazy.in_bf16)
        self._example = None
        forwards = waiting_at(shard.index, self._sources)
        with shard.exchanging(interceptor):
            if self.candidates and forwards and (call := forwards[0].call) and call.args:
                first, *forwards = forwards
                call.offloaded.restore()
                with interceptor:
                    given, output = call.args[0].clone(), call.run(shard.block, last=True)
                self._example = given, hidden_states(output).clone()
                first.resume(output)
                report(first.tokens / self._tokens)
            advance(forwards, shard.block, interceptor, lambda forward: report(forward.tokens / self._tokens))

    def run_candidates(self, shard: BlockShard, report: Callable[[float], None]) -> None:
        """The source's block must have been released."""
        for candidate in self.candidates:
            block, forwards = candidate.model.lazy.blocks[shard.index], waiting_at(shard.index, candidate.forwards)
            with candidate.model.block(shard.index, shard.holds) as interceptor, shard.exchanging(interceptor):
                candidate.errors.append(torch.zeros(3, device=self._device))
                if self._example and (call := forwards[0].call):
                    given, wanted = self._example
                    with interceptor:
                        found = hidden_states(replace(call, args=(given, *call.args[1:])).run(block, last=False))
                    candidate.errors[-1] = _errors(given, wanted, found, call.padding)
                advance(forwards, block, interceptor, lambda forward: report(forward.tokens / self._tokens))

    def layer_errors(self, candidate: Candidate) -> tuple[list[float], list[float]]:
        """Each block's own error: relative to its output, and to what it adds to its input."""
        tokens, *sums = torch.stack(self._ranks.all_gather(torch.stack(candidate.errors).cpu())).sum(0).T
        of_output, of_change = ((one / tokens.clamp_min(1)).sqrt().tolist() for one in sums)
        return of_output, of_change

    def score(self, report: Callable[[float], None]) -> Scores:
        """After the last block: the source's perplexity if it has one, and a verdict on each checkpoint."""
        own: Tensor | Unscorable
        kind, max_kl = heads.kind_of_head(self._lazy.model), self._max_kl
        writes = kind == "language model"
        try:
            own = self._sum_scores(report) if writes else self._sum_choices(kind)
        except Unscorable as error:
            own = error
        sums = torch.zeros(())
        for one in self._ranks.all_gather(own):
            if isinstance(one, Unscorable):
                raise one
            sums = sums + one
        (count, source_loss, *_), *others = sums.tolist()
        if not count:
            raise Unscorable("There are too few rows to compare its outputs on.")
        source_perplexity, verdicts = round(math.exp(source_loss / count), 4) if writes else None, []
        for candidate, (_, loss, divergence, agreement, *squares) in zip(self.candidates, others, strict=True):
            kl, errors = round(max(divergence / count, 0), 6), self.layer_errors(candidate)[0]
            limit = by_bits(MAX_KL, candidate.model.least_bits) if max_kl is None else max_kl
            off = None if writes else round(min(math.sqrt(squares[0] / max(squares[1], 1e-30)), RUINED), 6)
            verdicts.append(
                Verdict(
                    kl=kl,
                    top1_agreement=round(agreement / count, 6),
                    perplexity=round(math.exp(loss / count), 4) if writes else None,
                    source_perplexity=source_perplexity,
                    head=kind,
                    output_error=off,
                    tokens=int(count) if writes else sum(self._ranks.all_gather(self._tokens)),
                    data=self.held.name,
                    max_kl=limit,
                    # Between two choices, even a ruined model has a small divergence.
                    passed=kl <= limit and (max_kl is not None or (off or 0) <= heads.MAX_OUTPUT_ERROR),
                    worst_layers=sorted(range(len(errors)), key=errors.__getitem__, reverse=True)[:WORST_LAYERS],
                    layer_errors=[round(error, 6) for error in errors],
                )
            )
        return Scores(source_perplexity, verdicts)

    def _every_models_batches(self) -> list[list[Forward]]:
        return [self._sources, *(one.forwards for one in self.candidates)]

    def _sum_scores(self, report: Callable[[float], None]) -> Tensor:
        """`[1 + candidate, 4]`: the number of predictions, and the sums of their loss, divergence and agreement."""
        sums = torch.zeros(1 + len(self.candidates), 4, dtype=torch.float64)
        models = [self._lazy, *(candidate.model.lazy for candidate in self.candidates)]
        readers = {candidate.model.lazy: candidate.model.read for candidate in self.candidates}
        with ExitStack() as stack:
            readers[self._lazy] = self._lazy.source.read
            heads = {model: stack.enter_context(Head(model, read, self._device)) for model, read in readers.items()}
            step = tokens_to_score(self._device, self._lazy.vocabulary)
            for batch, *forwards in zip(self._batches, *self._every_models_batches(), strict=True):
                logits = [heads[model].logits(one, step) for model, one in zip(models, forwards, strict=True)]
                following = batch.following[batch.predicted].to(self._device)
                for targets, *chunks in zip(following.split(step), *logits, strict=True):
                    sums += torch.stack(list(_scores(targets, chunks))).cpu()
                    report(len(targets) / self._tokens)
        return sums

    def _sum_choices(self, kind: HeadKind) -> Tensor:
        """As `_sum_scores`, for other heads. Two more columns sum the squares of the error and of the spread."""
        outputs = list(map(heads.outputs_of, self._every_models_batches()))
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


def _errors(given: Tensor, wanted: Tensor, found: Tensor, padding: Padding) -> Tensor:
    """Errors are relative to each token, or the few tokens with huge states would be all that counts."""
    change = wanted - given if given.shape == wanted.shape else wanted
    misses, *sizes = (padding.real_rows(x).norm(dim=1, dtype=torch.float32) for x in (found - wanted, wanted, change))
    shares = ((misses / size.clamp_min(1e-15)).square().nan_to_num(RUINED).clamp_max(RUINED) for size in sizes)
    return torch.stack([torch.ones_like(misses), *shares]).sum(1)

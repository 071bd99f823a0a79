"""The passes over the model, and what each does at every block. The loop follows them, and `costs` prices them."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch

from ..checkpoint.journal import ENDS
from ..distributed.ranks import ONE_RANK, Ranks
from ..distributed.shard import BlockShard
from ..methods.observers import Needs, observer_bytes
from ..model.interception import Integers, fastest_integers
from ..model.lazy import LazyModel
from ..model.linears import Linear, Slot
from .plan import Plan

HELD_OUT = 16  # distillation tests itself on one row in so many
MOST_STEPS = 64
HEADS_AT_ONCE = 2**28  # weights, in the heads of outputs that are judged in one pass

Part = dict[Slot, list[Linear]]
"""The linears that are observed in one run of a block, by the matmul that holds them."""


class Step(NamedTuple):
    """What a pass does at one block."""

    block: int
    solves: bool
    feeds_next: bool
    """Whether a later block or the head is solved, and so needs this one's outputs."""
    with_sinks: bool
    """Whether the sink rows still run. Attention sinks have formed half way through a model."""


@dataclass(frozen=True)
class Schedule:
    """One pass. It feeds the outputs of its `plans`, which are none if it only compares checkpoints."""

    lazy: LazyModel
    plans: Sequence[Plan]
    device: torch.device
    ranks: Ranks = ONE_RANK
    judged_models: int = 0
    """How many models the held-out rows go through, the source among them."""
    scores_head: bool = True
    judges: Sequence[Plan] = ()
    """The outputs of an earlier pass, which were not finished in time to be judged in it."""

    @property
    def calibrates(self) -> bool:
        return any(plan.recipe.needs_data for plan in self.plans)

    @property
    def sequential(self) -> bool:
        """Whether rows run through the quantized model too, as the best effort has them do."""
        return any(plan.sequential for plan in self.plans)

    @property
    def shares_factors(self) -> bool:
        """Whether its outputs share their factorizations, where there is room to keep those."""
        return sum(plan.format.quantizes_ends for plan in self.plans) > 1

    @property
    def solves_head(self) -> bool:
        return any(plan.solves_head for plan in self.plans)

    @property
    def distils(self) -> bool:
        return any(plan.distilled for plan in self.plans)

    @property
    def needs(self) -> Needs:
        return Needs(*map(any, zip(*(plan.needs for plan in self.plans), strict=True)))

    @property
    def exact(self) -> bool:
        """The best effort aims at the source's outputs, and 1% of error in those matters, except at 2 bits."""
        return self.sequential and not self.distils

    @property
    def integers(self) -> Integers:
        """What the calibration rows are multiplied in."""
        free = all(plan.options.dtype == "auto" for plan in self.plans)
        return fastest_integers(self.device, rough=not self.exact) if free else None

    @cached_property
    def layers(self) -> set[int]:
        return {index for plan in self.plans for index in plan.layers}

    def steps(self, finished: Collection[int] = ()) -> list[Step]:
        """Layers that an earlier run has `finished` are only run through."""
        pending, depth = self.layers.difference(finished), len(self.lazy.blocks)
        last = depth if self.solves_head and ENDS not in finished else max(pending, default=-1)
        blocks = range(depth if self.judged_models else min(last + 1, depth))
        return [Step(index, index in pending, index < last, index <= depth // 2) for index in blocks]

    def linears(self, index: int) -> list[Linear]:
        """The linears of a block that any output quantizes."""
        return list(dict.fromkeys(linear for plan in self.plans for linear in plan.blocks[index]))

    def shard(self, index: int) -> BlockShard:
        """Every rank holds all experts if an output leaves them unquantized, or runs them in its quantized model."""
        linears = self.linears(index) if self.calibrates and not self.sequential else []
        everywhere = [linear for linear in linears if all(linear in plan.schemes for plan in self.plans)]
        return BlockShard(self.lazy, index, everywhere, self.ranks, self.device)

    def parts(self, shard: BlockShard, tokens: float, room: int) -> list[Part]:
        """A block whose observers need more than `room` bytes is run several times, for some of its experts each."""
        tokens = tokens if self.ranks.size == 1 else math.inf  # pooling allocates every Hessian, however few its tokens
        held = filter(shard.holds, self.linears(shard.index))
        parts: list[Part] = [{}]
        left: float = room
        # An expert's linears stay together, as smoothing one changes the others.
        for _, linears in groupby(sorted(held, key=_expert), _expert):
            together: Part = {}
            for linear in linears:
                together.setdefault(linear.slot, []).append(linear)
            needed = sum(observer_bytes(own[0].shape[1], tokens, self.lazy.dtype.itemsize) for own in together.values())
            if needed > left and parts[-1]:
                parts.append({})
                left = room
            parts[-1] |= together
            left -= needed
        return parts


def schedule(
    lazy: LazyModel, plans: Sequence[Plan], device: torch.device, ranks: Ranks, judged: bool
) -> list[Schedule]:
    """Outputs share one pass, except those that need no data, and those that run a quantized model of their own.

    Those that are distilled, or have quantized embeddings or towers, are judged in further passes.
    """
    calibrated = [plan for plan in plans if plan.recipe.needs_data]
    passes = [[plan for plan in calibrated if not plan.sequential], *([plan] for plan in calibrated if plan.sequential)]
    found = [Schedule(lazy, [plan], device, ranks) for plan in plans if plan not in calibrated]
    for own in filter(None, passes):
        later = judged and any(plan.ends or plan.towers or plan.distilled for plan in own)
        found.append(Schedule(lazy, own, device, ranks, (1 + len(own)) * (judged and not later)))
        together = max(HEADS_AT_ONCE // lazy.model.get_input_embeddings().weight.numel(), 1)
        for some in (own[start : start + together] for start in range(0, len(own) * later, together)):
            found.append(Schedule(lazy, [], device, ranks, 1 + len(some), judges=some))
    return found


def distilling_steps(rows: int, ranks: int) -> int:
    """Each row is in one step. More rows make a step larger, as each has to read the whole model twice."""
    return min(-(-rows // ranks), MOST_STEPS)


def _expert(linear: Linear) -> int:
    return -1 if linear.number is None else linear.number

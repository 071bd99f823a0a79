"""Observes a linear's input: its Hessian and its ranges, which are all that a method knows of the model.

With `X [token, in]` as the input and `H = XᵀX` as the Hessian, the output error of a weight change `E` is `tr(E H Eᵀ)`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..kernels.reference import strips
from ..runtime.devices import batch_tokens

# Attention returns to a row's first token from every later one, so an error there spreads over the whole row.
# First tokens are weighted up until they make this share of the Hessian.
FIRST_TOKENS_SHARE = 0.03
SINK_NORM = 4  # the norm that a sink row is cut down to, in times the median token's
ERROR_TOKENS = 32
SAMPLE_TOKENS = 384  # `Ranges.sample` has between a third of this and all of it


class Needs(NamedTuple):
    """What an observer has to collect."""

    hessian: bool = True
    ranges: bool = False


class Ranges(NamedTuple):
    """How large the channels of one input are."""

    amax: Tensor
    """`[in]`, the largest magnitudes."""
    abs_sum: Tensor
    """`[in]`, the sums of the magnitudes."""
    sample: Tensor
    """`[token, in]`, evenly spaced rows of `X`."""
    tokens: int


class Statistics(NamedTuple):
    """Sums over tokens, for a batch of inputs of one width."""

    hessian: Tensor
    """`[batch, in, in]`, with more weight on first tokens."""
    total: Tensor
    """The sum of the rows of `X`, `[batch, in]`."""
    tokens: Tensor
    """`[batch]`."""

    def divided(self, factor: Tensor | None, *, in_place: bool) -> "Statistics":
        """The statistics of `X / factor`. The solver overwrites them, so unless `in_place` they are a copy."""
        hessian = self.hessian if in_place else self.hessian.clone()
        if factor is None:
            return self._replace(hessian=hessian)
        return Statistics(hessian.div_(factor).div_(factor[:, None]), self.total / factor, self.tokens)

    @staticmethod
    def join(parts: Sequence["Statistics"]) -> "Statistics":
        return parts[0] if len(parts) == 1 else Statistics(*map(torch.cat, zip(*parts, strict=True)))


def observer_bytes(width: int, tokens: float, device: torch.device) -> float:
    """The most memory that an observer holds."""
    chunk = batch_tokens(device)
    return 2 * width * (min(tokens, chunk) + min(tokens, SAMPLE_TOKENS)) + (4 * width**2 if tokens >= chunk else 0)


class InputObserver:
    """Sums one input in chunks of a fixed length, so the result does not depend on how the rows were batched.

    The Hessian is allocated only when the first chunk is full: a rarely chosen expert costs just its tokens.
    """

    def __init__(self, width: int, device: torch.device, needs: Needs) -> None:
        self.width, self.device, self.needs, self.tokens = width, device, needs, 0
        amax, abs_sum = torch.zeros(2, width, device=device)
        self.ranges = Ranges(amax, abs_sum, torch.empty(0, width, dtype=torch.bfloat16, device=device), 0)
        self.error_sample = torch.empty(0, width, device=device)
        """A few tokens, normalized, on which the report's errors are measured."""
        self._usual_norm: Tensor | None = None
        self._stride, self._chunk = 1, batch_tokens(device)
        self._statistics: Statistics | None = None
        self._waiting: list[Tensor] = []
        self._firsts: list[Tensor] = []
        self._sums: tuple[Tensor, Tensor] | None = None

    def add_ranges(self, rows: Tensor, sink_rows: bool = False) -> None:
        """`rows` is `[token, in]`. `sink_rows` says that each is a first token with nothing after it."""
        if (room := ERROR_TOKENS - len(self.error_sample)) and not sink_rows:
            seen = rows[1 :: len(rows) // room | 1][:room].float()
            self.error_sample = torch.cat([self.error_sample, torch.nn.functional.normalize(seen)])
        if self.needs.hessian and len(rows) and not sink_rows:
            self._usual_norm = rows[-64:].norm(dim=1).sort().values[min(len(rows), 64) // 2] + 1e-30
        if not (self.needs.ranges and len(rows)):
            return
        amax, abs_sum, sample, tokens = self.ranges
        typical = not (sink_rows and tokens)  # sink rows count toward the amax alone, unless there is no other text
        kernels_for(self.device).add_ranges(
            amax[None], (abs_sum if typical else abs_sum.clone())[None], rows, [len(rows)]
        )
        if not typical:
            return
        tokens += len(rows)
        # Strides are powers of three, which do not fall into step with the usual lengths of rows.
        while tokens > SAMPLE_TOKENS * self._stride:
            sample, self._stride = sample[::3], 3 * self._stride
        first = (len(rows) - tokens) % self._stride
        self.ranges = Ranges(amax, abs_sum, torch.cat([sample, rows[first :: self._stride].bfloat16()]), tokens)

    def add_moments(self, rows: Tensor, length: int | None = None, sink_rows: bool = False) -> None:
        """Add `rows` to the Hessian. If they are whole sequences, one after another, `length` is that of each."""
        if not self.needs.hessian:
            self.tokens += len(rows)
            return
        if sink_rows and self._usual_norm is not None:  # sinks can be huge, and so many would drown out the text
            rows = rows * (SINK_NORM * self._usual_norm / rows.norm(dim=1, keepdim=True)).clamp_max(1)
        elif len(rows) and length is not None:
            self._firsts.append(rows[::length].clone())
        while len(rows):
            part, rows = rows.tensor_split([self._chunk - self.tokens % self._chunk])
            self.tokens += len(part)
            if self.tokens % self._chunk:
                self._waiting.append(part.clone())  # the model may yet overwrite its own tensor
            else:
                self._waiting.append(part)
                self._flush()

    def merge(self, other: "InputObserver") -> None:
        """Add the Hessian of further tokens. Neither observer takes any more afterwards."""
        own, theirs = self.statistics(keep=True), other.statistics(keep=False)
        self.tokens += other.tokens
        self._statistics = Statistics(*(x.add_(y) for x, y in zip(own, theirs, strict=True)))

    def is_finite(self) -> bool:
        parts = [self.ranges.amax, self.ranges.abs_sum, *self._waiting]
        parts += [self._sums[0].diagonal()] if self._sums else []
        parts += [self._statistics.hessian[0].diagonal()] if self._statistics else []
        return bool(torch.stack([part.sum(dtype=torch.float32) for part in parts]).isfinite().all())

    def statistics(self, *, keep: bool) -> Statistics:
        """Unless they are to be kept, the observer lets go of them."""
        found = self._statistics or self.finish()
        self._statistics = found if keep else None
        return found

    def finish(self, all_reduce: Callable[[Tensor], object] = id) -> Statistics:
        """Weight first tokens up, and mirror the triangle that was summed. `all_reduce` adds other ranks' sums."""
        self._flush()
        hessian, total = self._moments()
        if self._firsts:
            firsts = torch.cat(self._firsts).float()
            wanted = FIRST_TOKENS_SHARE * hessian.trace() / len(firsts)
            extra = (wanted / firsts.square().sum(1, keepdim=True)).nan_to_num(0, 0).sub(1).clamp_min(0)
            hessian.addmm_(firsts.T, firsts * extra)
        all_reduce(total)
        for down, across in strips(self.width):
            all_reduce(hessian[down, across])
            hessian[down, down] = hessian[down, down].triu() + hessian[down, down].triu(1).T
            hessian[down.stop :, down] = hessian[down, down.stop :].T
        self._sums, self._firsts = None, []
        self._statistics = Statistics(hessian[None], total[None], total.new_full((1,), self.tokens))
        return self._statistics

    def _flush(self) -> None:
        if self._waiting:
            rows = torch.cat(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
            hessian, total = self._moments()
            kernels_for(self.device).add_moments(hessian[None], total[None], rows, [len(rows)])
            self._waiting.clear()

    def _moments(self) -> tuple[Tensor, Tensor]:
        if self._sums is None:
            total = torch.zeros(self.width, dtype=torch.float32, device=self.device)
            self._sums = total.new_zeros(self.width, self.width), total
        return self._sums

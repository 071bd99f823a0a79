"""The statistics of a linear layer's input, which is all that a method knows of the model.

With `X [token, in]` as the input, the output error of any weight change `E` is `tr(E XᵀX Eᵀ)`.
"""

from collections import ChainMap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from .devices import batch_tokens
from .kernels import kernels_for
from .kernels.reference import strips
from .team import ALONE, Team

# Attention returns to a row's first token from every later one, so an error there spreads over the whole row.
# First tokens are weighted up until they make this share of the Gram matrix.
FIRST_TOKENS_SHARE = 0.03
OPENING_NORM = 4  # at most, in times the median
GLIMPSE_ROWS = 32
SAMPLE_ROWS = 384  # at most, and at least a third of that


@dataclass(frozen=True)
class Needs:
    gram: bool = True
    ranges: bool = False


@dataclass(frozen=True)
class Ranges:
    """How large the channels of one input are."""

    peaks: Tensor
    """`[in]`, the largest magnitudes."""
    sizes: Tensor
    """`[in]`, the sums of the magnitudes."""
    sample: Tensor
    """`[token, in]`, evenly spaced rows of `X`."""
    tokens: int


@dataclass(frozen=True)
class Statistics:
    """Sums over tokens, for a batch of inputs of one width."""

    gram: Tensor
    """`XᵀX`, `[batch, in, in]`, with more weight on first tokens."""
    total: Tensor
    """The sum of the rows of `X`, `[batch, in]`."""
    tokens: Tensor
    """`[batch]`."""
    drift: Tensor | None = None
    """`(S - X)ᵀX`, when `X` comes from the quantized model and `S` from the source."""
    pull: Tensor | None = None
    """`DᵀX`, `[batch, out, in]`, where `D` is what the output has to gain. A drift pulls with `D = (S - X) Wᵀ`."""

    def divided(self, factor: Tensor | None, *, in_place: bool) -> "Statistics":
        """Those of `X / factor`. The solver overwrites them, so unless `in_place` they are a copy."""
        gram = self.gram if in_place else self.gram.clone()
        if factor is None:
            return replace(self, gram=gram)
        drift = None if self.drift is None else self.drift / factor / factor[:, None]
        pull = None if self.pull is None else self.pull / factor
        return Statistics(gram.div_(factor).div_(factor[:, None]), self.total / factor, self.tokens, drift, pull)

    @staticmethod
    def join(parts: Sequence["Statistics"]) -> "Statistics":
        """One with a `drift` or a `pull` comes alone."""
        if len(parts) == 1:
            return parts[0]
        return Statistics(*map(torch.cat, zip(*((p.gram, p.total, p.tokens) for p in parts), strict=True)))


def accumulator_bytes(width: int, tokens: float, device: torch.device) -> float:
    """The most that one holds."""
    chunk = batch_tokens(device)
    return 2 * width * (min(tokens, chunk) + min(tokens, SAMPLE_ROWS)) + (4 * width**2 if tokens >= chunk else 0)


class Accumulator:
    """Sums one input in chunks of a fixed length, so the result does not depend on how the rows were batched.

    The square matrix is made only when the first chunk is full: a rarely chosen expert costs just its rows.
    """

    def __init__(self, width: int, device: torch.device, needs: Needs) -> None:
        self.width, self.device, self.needs, self.tokens = width, device, needs, 0
        self._peaks, self._sizes = torch.zeros(2, width, device=device)
        self._sample = torch.empty(0, width, dtype=torch.bfloat16, device=device)
        self.glimpse = torch.empty(0, width, device=device)
        """A few tokens, of length one, to measure errors on."""
        self._usual_norm: Tensor | None = None
        self._stride, self._sampled = 1, 0
        self._statistics: Statistics | None = None
        self._chunk = batch_tokens(device)
        self._waiting: list[Tensor] = []
        self._firsts: list[Tensor] = []
        self._sums: tuple[Tensor, Tensor] | None = None
        self.misses: dict[str, Tensor] = {}

    def add_ranges(self, rows: Tensor, openings: bool = False) -> None:
        """`rows` is `[token, in]`. `openings` are first tokens with nothing after them."""
        if (room := GLIMPSE_ROWS - len(self.glimpse)) and not openings:
            seen = rows[1 :: len(rows) // room | 1][:room].float()
            self.glimpse = torch.cat([self.glimpse, torch.nn.functional.normalize(seen)])
        if self.needs.gram and len(rows) and not openings:
            self._usual_norm = rows[-64:].norm(dim=1).sort().values[min(len(rows), 64) // 2] + 1e-30
        if not (self.needs.ranges and len(rows)):
            return
        typical = not (openings and self._sampled)
        kernels_for(self.device).add_ranges(self._peaks, self._sizes if typical else self._sizes.clone(), rows)
        if not typical:
            return
        self._sampled += len(rows)
        # Strides are powers of three, which do not fall into step with the usual lengths of rows.
        while self._sampled > SAMPLE_ROWS * self._stride:
            self._sample, self._stride = self._sample[::3], 3 * self._stride
        first = (len(rows) - self._sampled) % self._stride
        self._sample = torch.cat([self._sample, rows[first :: self._stride].bfloat16()])

    def add_moments(self, rows: Tensor, length: int | None = None, openings: bool = False) -> None:
        """If `rows` are whole sequences, one after another, `length` is that of each.

        `openings` are held to the size of the text that `add_ranges` has seen.
        """
        if not self.needs.gram:
            self.tokens += len(rows)
            return
        if openings and self._usual_norm is not None:  # sinks can be huge, and so many would drown out the text
            rows = rows * (OPENING_NORM * self._usual_norm / rows.norm(dim=1, keepdim=True)).clamp_max(1)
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

    def add_miss(self, kind: Literal["drift", "pull"], rows: Tensor, miss: Tensor) -> None:
        """`miss` is what these `rows` should gain, or for a pull, their outputs."""
        product = kernels_for(self.device).cross(miss, rows)
        self.misses[kind] = self.misses[kind].add_(product) if kind in self.misses else product.float()

    def absorb(self, other: "Accumulator") -> None:
        """Take over the moments and the misses of further tokens, once both are pooled."""
        own, theirs = self.statistics(keep=True), other.statistics(keep=False)
        self.tokens, self.misses = self.tokens + other.tokens, other.misses
        sums = own.gram.add_(theirs.gram), own.total + theirs.total, own.tokens + theirs.tokens
        self._statistics = Statistics(*sums, theirs.drift, theirs.pull)

    def is_finite(self) -> bool:
        parts = [self._peaks, self._sizes, *self._waiting, *self.misses.values()]
        parts += [self._sums[0].diagonal()] if self._sums else []
        parts += [self._statistics.gram[0].diagonal()] if self._statistics else []
        return bool(torch.stack([part.sum(dtype=torch.float32) for part in parts]).isfinite().all())

    def ranges(self) -> Ranges:
        return Ranges(self._peaks, self._sizes, self._sample, self._sampled)

    def statistics(self, *, keep: bool) -> Statistics:
        """Unless they are to be kept, the accumulator lets go of them."""
        found = self._statistics or self._finish()
        self._statistics = found if keep else None
        return found

    def pool(self, team: Team) -> None:
        """Make it that of all ranks' tokens. Nothing more can be added."""
        if team.size == 1:
            return
        small = (self._peaks, self._sizes, self._sample[:: team.size], self.glimpse)
        shapes = {kind: sums.shape for kind, sums in self.misses.items()}
        every = team.gather((self.tokens, self._sampled, shapes, *(part.cpu() for part in small)))
        tokens, sampled, missed, peaks, sizes, samples, glimpses = zip(*every, strict=True)
        self.tokens, self._sampled = sum(tokens), sum(sampled)
        self._peaks, self._sizes = torch.stack(peaks).amax(0).to(self.device), torch.stack(sizes).sum(0).to(self.device)
        self._sample, self.glimpse = (
            torch.cat(samples).to(self.device),
            torch.cat(glimpses)[:GLIMPSE_ROWS].to(self.device),
        )
        for kind, shape in ChainMap(*missed).items():
            self.misses[kind] = team.add_up(self.misses.get(kind, self._peaks.new_zeros(shape)))
        if self.needs.gram:
            self._statistics = self._finish(team)

    def _finish(self, team: Team = ALONE) -> Statistics:
        self._flush()
        gram, total = self._moments()
        if self._firsts:
            firsts = torch.cat(self._firsts).float()
            wanted = FIRST_TOKENS_SHARE * gram.trace() / len(firsts)
            extra = (wanted / firsts.square().sum(1, keepdim=True)).nan_to_num(0, 0).sub(1).clamp_min(0)
            gram.addmm_(firsts.T, firsts * extra)
        team.add_up(total)
        for down, across in strips(self.width):
            team.add_up(gram[down, across])
            gram[down.stop :, down] = gram[down, down.stop :].T
        misses = {kind: sums[None] for kind, sums in self.misses.items()}
        self._sums, self._firsts = None, []
        return Statistics(gram[None], total[None], total.new_full((1,), self.tokens), **misses)

    def _flush(self) -> None:
        if self._waiting:
            rows = torch.cat(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
            kernels_for(self.device).add_moments(*self._moments(), rows)
            self._waiting.clear()

    def _moments(self) -> tuple[Tensor, Tensor]:
        if self._sums is None:
            total = torch.zeros(self.width, dtype=torch.float32, device=self.device)
            self._sums = total.new_zeros(self.width, self.width), total
        return self._sums

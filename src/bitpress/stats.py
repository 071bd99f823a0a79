"""The statistics of a linear layer's input, which is all that a method knows of the model.

With `X [token, in]` as the input, the output error of any weight change `E` is `tr(E XᵀX Eᵀ)`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .devices import batch_tokens, fast_float
from .kernels import kernels_for
from .kernels.reference import strips

# Attention returns to a row's first token from every later one, so an error there spreads over the whole row.
# First tokens are weighted up until they make this share of the Gram matrix.
FIRST_TOKENS_SHARE = 0.03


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

    @staticmethod
    def join(parts: Sequence["Statistics"]) -> "Statistics":
        if len(parts) == 1:
            return parts[0]
        gram, total, tokens = (torch.cat(x) for x in zip(*((p.gram, p.total, p.tokens) for p in parts), strict=True))
        drifts = [part.drift for part in parts if part.drift is not None]
        return Statistics(gram, total, tokens, torch.cat(drifts) if drifts else None)


class Accumulator:
    """Sums one input in chunks of a fixed length, so the result does not depend on how the rows were batched.

    The square matrix is made only when the first chunk is full: a rarely chosen expert costs just its rows.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self.width, self.device, self.tokens = width, device, 0
        self._chunk = batch_tokens(device)
        self._waiting: list[Tensor] = []
        self._firsts: list[Tensor] = []
        self._sums: tuple[Tensor, Tensor] | None = None
        self._drift: Tensor | None = None

    def add(self, rows: Tensor, length: int | None = None) -> None:
        """`rows` is `[token, in]`. If they are whole sequences, one after another, `length` is that of each."""
        if length is not None:
            self._firsts.append(rows[::length].clone())
        while len(rows):
            part, rows = rows.tensor_split([self._chunk - self.tokens % self._chunk])
            self.tokens += len(part)
            if self.tokens % self._chunk:
                self._waiting.append(part.clone())  # the model may yet overwrite its own tensor
            else:
                self._waiting.append(part)
                self._flush()

    def add_drift(self, rows: Tensor, source_rows: Tensor) -> None:
        fast = fast_float(self.device)
        product = (source_rows - rows).to(fast).T @ rows.to(fast)
        self._drift = product.float() if self._drift is None else self._drift.add_(product)

    def finish(self) -> Statistics:
        """Hand the sums over; the accumulator keeps no reference to them."""
        gram, total = self._flush()
        if self._firsts:
            firsts = torch.cat(self._firsts).float()
            wanted = FIRST_TOKENS_SHARE * gram.trace() / len(firsts)
            extra = (wanted / firsts.square().sum(1, keepdim=True)).nan_to_num(0, 0).sub(1).clamp_min(0)
            gram.addmm_(firsts.T, firsts * extra)
        for down, _ in strips(self.width):
            gram[down.stop :, down] = gram[down, down.stop :].T
        drift = None if self._drift is None else self._drift[None]
        self._sums, self._drift, self._firsts = None, None, []
        return Statistics(gram[None], total[None], total.new_full((1,), self.tokens), drift)

    def _flush(self) -> tuple[Tensor, Tensor]:
        if self._sums is None:
            total = torch.zeros(self.width, dtype=torch.float32, device=self.device)
            self._sums = total.new_zeros(self.width, self.width), total
        if self._waiting:
            rows = torch.cat(self._waiting) if len(self._waiting) > 1 else self._waiting[0]
            kernels_for(self.device).add_moments(*self._sums, rows)
            self._waiting.clear()
        return self._sums

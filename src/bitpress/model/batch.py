"""Rows that go through the model together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    """`[row, token]`."""
    others: Mapping[str, Tensor] = field(default_factory=dict)
    """The model's further inputs, such as `position_ids`."""

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        return {name: values.to(device) for name, values in {"input_ids": self.ids, **self.others}.items()}


def in_batches(rows: Sequence[list[int]], most_tokens: int) -> list[Batch]:
    """Only rows of equal length share a batch, so there is no padding to compute or to keep out of statistics."""
    return [
        Batch(ids)
        for length, alike in groupby(sorted(rows, key=len, reverse=True), len)
        for ids in torch.tensor(list(alike)).split(max(1, most_tokens // length))
    ]

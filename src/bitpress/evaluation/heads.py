"""Scores a head that predicts no tokens, by the choices that people make with it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..model.building import writes_text
from ..model.forward import Forward
from ..model.head import Unscorable
from ..result import HeadKind

NEIGHBOURS = 256  # outputs that are compared with each other
TEMPERATURE = 0.05  # of cosine similarities, as embedding models are trained with
# Relative to how much the source's outputs vary. An output that is always the same has 1.
MAX_OUTPUT_ERROR = 0.7


def kind_of_head(model: Any) -> HeadKind:
    if writes_text(model):
        return "language model"
    if model.base_model is model:
        return "embedding"
    return (
        "reward" if getattr(model.config, "num_labels", None) == 1 or "Reward" in type(model).__name__ else "classifier"
    )


def outputs_of(forwards: Sequence[Forward]) -> Tensor:
    """`[token, width]`, of batches that have run to the end."""
    found = [one.padding.real_rows(one.outputs) for one in forwards if one.outputs is not None]
    if len(found) < len(forwards):
        raise Unscorable("What the model does after its last layer cannot be followed, so it cannot be scored.")
    return torch.cat(found).float() if found else torch.empty(0, 0)


def choices(outputs: Tensor, kind: HeadKind) -> Tensor:
    """The logits of choices, from `[token, width]`: of a label, of the better of two texts, or of the nearest text."""
    if kind == "embedding":
        unit = torch.nn.functional.normalize(outputs)
        return (unit @ unit.T / TEMPERATURE).fill_diagonal_(-1e30)
    if kind == "reward":
        differences = torch.combinations(outputs[:, 0]).diff()[:, 0]
        return torch.stack([differences, torch.zeros_like(differences)], 1)
    return outputs


def output_error(found: Tensor, wanted: Tensor, kind: HeadKind) -> Tensor:
    """The sums of the squared error and of the source's squared spread."""
    if kind == "embedding":
        found, wanted = map(torch.nn.functional.normalize, (found, wanted))
    return torch.stack([(found - wanted).square().sum(), (wanted - wanted.mean(0)).square().sum()])

"""Rows that go through the model together."""

import inspect
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any, Self

import torch
from torch import Tensor

from .building import writes_text

# A batch ends once it has this share of its room in padding, which then costs about as much as one more batch would.
PADDING_SHARE = 1 / 16
# These put further tokens beside a row's own. tests/architecture_checks.py finds such classes.
_UNPADDED = ("cpmant", "prophetnet")


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    """`[row, token]`."""
    others: Mapping[str, Tensor] = field(default_factory=dict)
    """The model's further inputs, such as `position_ids`."""
    padded_from: Sequence[int] = ()
    """The lengths of the rows, if they differ."""

    @property
    def lengths(self) -> Sequence[int]:
        return self.padded_from or [self.ids.shape[1]] * len(self.ids)

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        return {name: values.to(device) for name, values in {"input_ids": self.ids, **self.others}.items()}


@dataclass(frozen=True)
class Batching:
    """Which rows a model can take together, and give each what it would give it alone."""

    pads: bool = True
    masks: bool = False
    """Whether it has to be told of the padding. A mask would take a causal model off its fastest attention."""
    edges: tuple[int, ...] = (1,)
    """Rows up to such a length share no batch with longer ones."""

    @classmethod
    def of(cls, model: Any, hides_padding_from_experts: bool) -> Self:
        config = model.config.get_text_config()
        said = {bool(module.is_causal) for module in model.get_decoder().modules() if hasattr(module, "is_causal")}
        both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        known = type(model).__module__.startswith("transformers.")
        causal = known and said == {True} and getattr(config, "is_causal", True) and not both_ways
        # Code from elsewhere may attend both ways without saying so, or pool a row by its last token.
        masks = (known or writes_text(model)) and "attention_mask" in inspect.signature(model.forward).parameters
        # LongRoPE takes other frequencies for the whole batch, once any row is longer than in pretraining.
        rope = getattr(config, "rope_parameters", None) or {}
        switch = rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None
        pads = hides_padding_from_experts and (causal or masks) and config.model_type not in _UNPADDED
        return cls(pads, not causal, (1, switch) if switch else (1,))

    def __call__(self, rows: Sequence[list[int]], most_tokens: int) -> list[Batch]:
        ordered = iter(sorted(rows, key=len, reverse=True))
        return [self._batch(list(islice(ordered, len(own)))) for own in self.cut(list(map(len, rows)), most_tokens)]

    def cut(self, lengths: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
        """The lengths in each batch, from the longest down."""
        for _, alike in groupby(sorted(lengths, reverse=True), lambda length: bisect_left(self.edges, length)):
            own, padding = list[int](), 0
            for length in alike:
                padding += own[0] - length if own else 0
                full = own and (len(own) + 1) * own[0] > most_tokens
                if full or padding > self.pads * PADDING_SHARE * most_tokens:
                    yield from _not_square(own)
                    own, padding = [], 0
                own.append(length)
            yield from _not_square(own)

    def _batch(self, rows: list[list[int]]) -> Batch:
        lengths, longest = list(map(len, rows)), len(rows[0])
        if lengths[-1] == longest:
            return Batch(torch.tensor(rows))
        # A row is padded with itself, as a model may have no padding token, or one that it was never trained on.
        ids = torch.tensor([(row * -(-longest // len(row)))[:longest] for row in rows])
        mask = torch.arange(longest) < torch.tensor(lengths)[:, None]
        return Batch(ids, {"attention_mask": mask.long()} if self.masks else {}, lengths)


def _not_square(lengths: list[int]) -> list[list[int]]:
    """In a padded batch with as many rows as positions, the two could not be told apart."""
    return [lengths[:-1], lengths[-1:]] if len(lengths) == lengths[0] != lengths[-1] else [lengths]

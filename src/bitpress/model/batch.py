"""Rows that go through the model together."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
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


class WithImages(list[int]):
    """The token ids of a row that shows images. A slice of it is a plain row."""

    inputs: Callable[[], Mapping[str, Tensor]]
    """Makes the model's further inputs. Pixels take far more room than files, so they are not kept."""
    placeholders: frozenset[int]
    """The tokens that stand in for an image."""
    pixels: int
    digest: str

    def __repr__(self) -> str:
        return super().__repr__() + self.digest

    @property
    def least(self) -> int:
        """The tokens up to the end of its last image."""
        return max((place + 1 for place, token in enumerate(self) if token in self.placeholders), default=len(self))


def shortened(row: list[int], length: int) -> list[int]:
    """Images stay whole, and the tokens that stand in for them do not count."""
    if not isinstance(row, WithImages):
        return row[:length]
    cut = copy(row)
    del cut[max(length + sum(token in row.placeholders for token in row), row.least + 1) :]
    return cut


def show_images(rows: Iterable[list[int]]) -> bool:
    return any(isinstance(row, WithImages) for row in rows)


@dataclass(frozen=True)
class Batch:
    ids: Tensor
    """`[row, token]`."""
    others: Mapping[str, Tensor] = field(default_factory=dict)
    """The model's further inputs, such as `position_ids`."""
    padded_from: Sequence[int] = ()
    """The lengths of the rows, if they differ."""
    with_images: WithImages | None = None
    """Its only row, if that shows images."""

    @property
    def lengths(self) -> Sequence[int]:
        return self.padded_from or [self.ids.shape[1]] * len(self.ids)

    @property
    def following(self) -> Tensor:
        """The next token at each place that has one, row after row."""
        return torch.cat([row[1:length] for row, length in zip(self.ids, self.lengths, strict=True)])

    @property
    def predicted(self) -> Tensor | slice:
        """Which of the `following` a model has learned to predict. Those that stand in for an image are given."""
        if self.with_images is None:
            return slice(None)
        return torch.tensor([n for n, x in enumerate(self.with_images[1:]) if x not in self.with_images.placeholders])

    def inputs(self, device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
        given = {"input_ids": self.ids, **self.others}
        if self.with_images is not None:
            made = dict(self.with_images.inputs())
            whole, kept = made.pop("input_ids").shape, self.ids.shape[1]
            given |= {name: x[:, :kept] if x.shape[:2] == whole else x for name, x in made.items()}
        return {name: x.to(device, dtype if x.is_floating_point() else None) for name, x in given.items()}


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
        """A row with images is a batch of its own."""
        plain = sorted((row for row in rows if not isinstance(row, WithImages)), key=len, reverse=True)
        ordered, cuts = iter(plain), self.cut(list(map(len, plain)), most_tokens)
        alone = [Batch(torch.tensor([row]), with_images=row) for row in rows if isinstance(row, WithImages)]
        return [self._batch(list(islice(ordered, len(own)))) for own in cuts] + alone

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

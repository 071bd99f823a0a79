"""Turns the user's data into rows of token ids. The text itself goes no further than this package."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice

import torch
from torch import Tensor

from ..errors import OptionError
from ..model.skeleton import Skeleton
from ..options import Options
from ..progress import Progress
from ..result import DataUse
from .generate import answer
from .sampling import Sampler
from .sources import DataSource
from .tokens import Encoder, Tokens

OPENINGS_SHARE, MOST_OPENINGS = 1 / 16, 8192
FAST_SHARE = 1 / 8
FAST_LEAST_TOKENS, FAST_MOST_TOKENS = 4096, 16384
FAST_ROW_LENGTH = 512  # many short rows say more than a few long ones, and their attention is cheaper


@dataclass(frozen=True)
class Calibration:
    rows: list[Tokens] = field(default_factory=list)
    skipped: int = 0
    sources: list[dict[str, str]] = field(default_factory=list)
    """What may be recorded of the data: kind, base name and hash."""

    def use(self) -> DataUse | None:
        tokens = sum(len(row.ids) for row in self.rows)
        return DataUse(len(self.rows), tokens, sum(row.cut for row in self.rows), self.skipped) if self.rows else None

    def digest(self) -> str:
        return _digest(self.rows)

    def batches(self, most_tokens: int) -> list[Tensor]:
        """Only rows of equal length share a batch, so there is no padding to compute or to keep out of statistics."""
        ordered = sorted((row.ids for row in self.rows), key=len, reverse=True)
        return [
            batch
            for length, rows in groupby(ordered, len)
            for batch in torch.tensor(list(rows)).split(max(1, most_tokens // length))
        ]

    def openings(self, most_tokens: int) -> list[Tensor]:
        """Batches of one-token rows, with the commonest tokens, unless all rows begin with the same one.

        With no BOS, a model builds its attention sink from whichever token comes first, and where that fails the whole
        row is lost. The rows alone show it only a few such tokens.
        """
        counts = Counter(token for row in self.rows for token in row.ids)
        wanted = min(int(counts.total() * OPENINGS_SHARE), MOST_OPENINGS)
        if len({row.ids[0] for row in self.rows}) < 2 or not wanted:
            return []
        return list(torch.tensor([[token] for token, _ in counts.most_common(wanted)]).split(most_tokens))

    def with_answers(
        self, skeleton: Skeleton, options: Options, device: torch.device, progress: Progress
    ) -> "Calibration":
        if not (options.generate and self.rows):
            return self
        extended = answer([row.ids for row in self.rows], skeleton, options, device, progress)
        return replace(self, rows=[Tokens(ids, row.cut) for ids, row in zip(extended, self.rows, strict=True)])


def prepare(sources: Sequence[DataSource], skeleton: Skeleton, options: Options, progress: Progress) -> Calibration:
    if not sources:
        return Calibration()
    context = skeleton.context and skeleton.context - options.generate
    if context is not None and context < 1:
        raise OptionError(f"--generate {options.generate} leaves no room in the model's context of {skeleton.context}.")
    progress.phase("Reading the calibration data")
    encoder = Encoder(skeleton.source.location, skeleton.vocabulary, context, options, progress)
    samplers = [Sampler(source, encoder, options, progress) for source in sources]
    rows = list(islice(_in_turn([sampler.draw() for sampler in samplers]), options.samples))
    for sampler in samplers:
        sampler.finish()
    records = [
        {"kind": source.kind, "name": source.name, "sha256": source.digest() or _digest(rows)} for source in sources
    ]
    skipped = sum(sampler.skipped for sampler in samplers)
    return Calibration(_fewer(rows, options.generate) if options.effort == "fast" else rows, skipped, records)


def _in_turn(streams: list[Iterator[Tokens]]) -> Iterator[Tokens]:
    """One row from each source in turn, so that they get equal shares until one runs out."""
    while streams:
        stream = streams.pop(0)
        for row in islice(stream, 1):
            yield row
            streams.append(stream)


def _fewer(rows: list[Tokens], generated: int) -> list[Tokens]:
    total = sum(len(row.ids) + generated for row in rows)
    if total <= FAST_LEAST_TOKENS:
        return rows
    kept, room = [], min(max(total * FAST_SHARE, FAST_LEAST_TOKENS), FAST_MOST_TOKENS)
    # Rows come in a random order. A row is cut into pieces only when there are too few of them to fill the share.
    for start in range(0, 1 if generated else max(len(row.ids) for row in rows), FAST_ROW_LENGTH):
        for row in rows:
            ids = row.ids if generated else row.ids[start : start + FAST_ROW_LENGTH]
            if ids and room > 0:
                kept.append(Tokens(ids, row.cut))
                room -= len(ids) + generated
    return kept


def _digest(rows: list[Tokens]) -> str:
    return hashlib.sha256(repr([row.ids for row in rows]).encode()).hexdigest()

"""Turns the user's data into rows of token ids. The text itself goes no further than this package."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import torch

from ..config.options import Options
from ..errors import OptionError
from ..model.batch import WithImages, shortened
from ..model.lazy import LazyModel
from ..result import DataUse
from ..runtime.progress import Progress
from .generate import answer
from .held_out import HeldOut, held_out, lengths_held
from .images import Images
from .sampling import Sampler
from .sources import DataSource
from .tokens import DEFAULT_LENGTH, Encoder, Tokens

SINK_ROWS_SHARE, MOST_SINK_ROWS = 1 / 16, 8192
FAST_SHARE = 1 / 8
FAST_LEAST_TOKENS, FAST_MOST_TOKENS = 4096, 16384
FAST_ROW_LENGTH = 512  # many short rows say more than a few long ones, and their attention is cheaper
GRADIENT_SHARE, LEAST_GRADIENT_TOKENS, MOST_GRADIENT_TOKENS = 1 / 8, 2048, 32768


@dataclass(frozen=True)
class Calibration:
    rows: list[Tokens] = field(default_factory=list)
    skipped: int = 0
    sources: list[dict[str, str]] = field(default_factory=list)
    """What may be recorded of the data: kind, base name and hash."""
    held: HeldOut | None = None

    def use(self) -> DataUse | None:
        tokens = sum(len(row.ids) for row in self.rows)
        return DataUse(len(self.rows), tokens, sum(row.cut for row in self.rows), self.skipped) if self.rows else None

    def digest(self) -> str:
        return _digest(self.rows)

    def sink_tokens(self, lazy: LazyModel) -> list[int]:
        """The commonest tokens, each to be run as a row of its own (a sink row), unless all rows begin alike.

        With no BOS, a model builds its attention sink from whichever token comes first, and where that fails the whole
        row is lost. The rows alone show it only a few such tokens.
        """
        if len({row.ids[0] for row in self.rows}) < 2 or lazy.scans_in_chunks:
            return []
        counts = Counter(chain.from_iterable(row.ids for row in self.rows))
        return [token for token, _ in counts.most_common(min(int(counts.total() * SINK_ROWS_SHARE), MOST_SINK_ROWS))]

    def for_gradients(self) -> list[list[int]]:
        """The share of the rows that a target is measured on, in short pieces."""
        pieces = _in_pieces(self.rows, gradient_tokens(sum(len(row.ids) for row in self.rows)))
        if not (kept := [piece.ids for piece in pieces if len(piece.ids) > 1]):
            raise OptionError("A target is measured on next tokens, and no row has two tokens. Give it more --data.")
        return kept

    def with_answers(
        self, lazy: LazyModel, options: Options, device: torch.device, progress: Progress
    ) -> "Calibration":
        if not (options.generate and self.rows):
            return self
        extended = answer([row.ids for row in self.rows], lazy, options, device, progress)
        return replace(self, rows=[Tokens(ids, row.cut) for ids, row in zip(extended, self.rows, strict=True)])


def prepare(
    sources: Sequence[DataSource], lazy: LazyModel, options: Options, progress: Progress, hold_out: bool = True
) -> Calibration:
    if not sources:
        return Calibration()
    if options.generate and lazy.head is None:
        raise OptionError("--generate needs a language model, and this one writes no text. Leave it out.")
    context = lazy.context and lazy.context - options.generate
    if context is not None and context < 1:
        raise OptionError(f"--generate {options.generate} leaves no room in the model's context of {lazy.context}.")
    progress.phase("Reading the calibration data")
    encoder = Encoder(lazy.source.location, lazy.vocabulary, context, options, progress)
    images = Images(lazy.source.location, bool(lazy.in_towers), options)
    samplers = [Sampler(source, encoder, images, options, progress) for source in sources]
    stream = _in_turn([sampler.draw() for sampler in samplers])
    drawn = list(islice(stream, options.samples))
    for sampler in samplers:
        sampler.finish()
    records = [
        {"kind": source.kind, "name": source.name, "sha256": source.digest() or _digest(drawn)} for source in sources
    ]
    skipped = sum(sampler.skipped for sampler in samplers)
    rows = _fewer(drawn, options.generate) if options.effort == "fast" else drawn
    if options.no_eval or not hold_out:
        return Calibration(rows, skipped, records)
    return Calibration(rows, skipped, records, held_out(rows, chain(drawn, stream), encoder, options.generate))


def gradient_tokens(tokens: float) -> float:
    """How many of so many calibration tokens a target is measured on."""
    return min(max(tokens * GRADIENT_SHARE, LEAST_GRADIENT_TOKENS), MOST_GRADIENT_TOKENS, tokens)


def assumed(lazy: LazyModel, options: Options) -> Calibration:
    """Blank rows of the sizes that the options allow, to plan with."""
    length = min(filter(None, [options.seq_len or DEFAULT_LENGTH, lazy.context]))
    rows = [Tokens([0] * length)] * options.samples
    rows = _fewer(rows, options.generate) if options.effort == "fast" else rows
    held = [[0] * min(count, length) for count in lengths_held(sum(len(row.ids) for row in rows))]
    return Calibration(rows, held=None if options.no_eval else HeldOut(held, ""))


def _in_turn(streams: list[Iterator[Tokens]]) -> Iterator[Tokens]:
    """One row from each source in turn, so that they get equal shares until one runs out."""
    while streams:
        stream = streams.pop(0)
        for row in islice(stream, 1):
            yield row
            streams.append(stream)


def _fewer(rows: list[Tokens], generated: int) -> list[Tokens]:
    """The share of the rows that `--effort fast` uses."""
    total = sum(len(row.ids) + generated for row in rows)
    if total <= FAST_LEAST_TOKENS:
        return rows
    return _in_pieces(rows, min(max(total * FAST_SHARE, FAST_LEAST_TOKENS), FAST_MOST_TOKENS), generated)


def _in_pieces(rows: list[Tokens], room: float, generated: int = 0) -> list[Tokens]:
    """Rows come in a random order. A row gives a second piece only when there are too few to fill the `room`."""
    kept = []
    for start in range(0, 1 if generated else max(len(row.ids) for row in rows), FAST_ROW_LENGTH):
        for row in rows:
            later = [] if isinstance(row.ids, WithImages) else row.ids[start : start + FAST_ROW_LENGTH]
            ids = row.ids if generated else later if start else shortened(row.ids, FAST_ROW_LENGTH)
            if ids and room > 0:
                kept.append(Tokens(ids, row.cut))
                room -= len(ids) + generated
    return kept


def _digest(rows: list[Tokens]) -> str:
    return hashlib.sha256(repr([row.ids for row in rows]).encode()).hexdigest()

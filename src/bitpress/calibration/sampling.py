"""Draws rows by seed from the whole of a source, holding no more than it will use."""

import heapq
import random
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ..errors import BitpressError
from ..options import Options
from ..progress import Progress
from .rows import BadRow, Chat, Row, interpret
from .sources import DataSource
from .tokens import Encoder, Tokens

T = TypeVar("T")

BAD_SHARE = 0.01
UNUSED = 32  # rows beyond those asked for, to judge the result on
HOPELESS = 1000  # so many bad rows before the first good one, and the rest of the file is not read
PASSAGE_CHARACTERS_PER_TOKEN = 6  # more than text has, so that a passage fills a row


class Sampler:
    def __init__(self, source: DataSource, encoder: Encoder, options: Options, progress: Progress) -> None:
        self._source, self._encoder, self._options, self._progress = source, encoder, options, progress
        self._random = random.Random(options.seed)
        self._seen = self._empty = self._bad = 0
        self._last_is_bad = False
        self._first_problem = ""

    @property
    def skipped(self) -> int:
        return self._empty + self._bad

    def draw(self) -> Iterator[Tokens]:
        """Rows in a random order. The source is read now, but rows are tokenized only as they are taken."""
        if self._source.running:
            return self._windows(_passages((text for _, text in self._source.records()), self._passage_length()))
        if self._source.kind == "built-in":
            rows = [row for _, row in self._rows()]
            self._random.shuffle(rows)
            texts = (
                self._encoder.render(row) if isinstance(row, Chat) else str(row) for row in rows if self._fits(row)
            )
            return self._windows(_passages((text + "\n\n" for text in texts), self._passage_length()))
        spare = self._options.samples // 10 + 1  # for rows that prove bad only when they are tokenized
        chosen = [item for _, item in self._reservoir(self._rows(), self._options.samples + spare + UNUSED)]
        self._check()
        if not chosen:
            raise self._no_rows()
        if any(isinstance(row, Chat) for _, row in chosen) and not self._encoder.has_template:
            self._progress.warn("The model has no chat template, so the messages of a row are joined as plain text.")
        return self._encoded(chosen, spare)

    def finish(self) -> None:
        if self._bad:
            self._progress.warn(f"Skipped {self._bad:,} of {self._seen:,} rows. The first: {self._first_problem}.")

    def _rows(self) -> Iterator[tuple[str, Row]]:
        for where, value in self._source.records():
            self._seen += 1
            if not self._seen % 1024:
                self._progress.advance()
            self._last_is_bad = False
            try:
                row = interpret(value, self._options.data_field if self._source.kind != "built-in" else None)
            except BadRow as problem:
                self._skip(where, problem)
                self._last_is_bad = True
                if self._bad == self._seen == HOPELESS:
                    self._check()
                continue
            if row is None:
                self._empty += 1
            else:
                yield where, row

    def _encoded(self, chosen: list[tuple[str, Row]], spare: int) -> Iterator[Tokens]:
        failures = 0
        for where, row in chosen:
            try:
                yield self._encoder.encode(row)
            except BadRow as problem:
                self._skip(where, problem)
                failures += 1
                if failures > spare or failures == len(chosen):
                    raise BitpressError(f"{self._source.label}, {where}: {problem}. Too many rows fail so.") from None
                self._check()

    def _windows(self, passages: Iterable[str]) -> Iterator[Tokens]:
        in_order = [text for _, text in sorted(self._reservoir(passages, self._options.samples))]
        try:
            windows = (
                list(self._encoder.windows(in_order, self._encoder.length)) if any(map(str.strip, in_order)) else []
            )
        except BadRow as problem:
            raise BitpressError(f"{self._source.label}: {problem}") from None
        if not windows:
            raise self._no_rows()
        remainder = [windows.pop()] if len(windows[-1].ids) < self._encoder.length else []
        self._random.shuffle(windows)
        return iter(windows + remainder)

    def _reservoir(self, items: Iterable[T], count: int) -> list[tuple[int, T]]:
        """A uniform sample in a random order, each item with its place. A larger `count` extends a smaller one's."""
        keyed = ((self._random.random(), place, item) for place, item in enumerate(items))
        return [(place, item) for _, place, item in heapq.nsmallest(count, keyed)]

    def _passage_length(self) -> int:
        return max(256, PASSAGE_CHARACTERS_PER_TOKEN * self._encoder.length)

    def _fits(self, row: Row) -> bool:
        """Some chat templates refuse a system message, which is no reason to fail on our own text."""
        try:
            return not isinstance(row, Chat) or bool(self._encoder.render(row))
        except BadRow:
            return False

    def _skip(self, where: str, problem: BadRow) -> None:
        self._bad += 1
        self._first_problem = self._first_problem or f"{self._source.label}, {where}: {problem}"

    def _check(self) -> None:
        if self._bad - self._last_is_bad > BAD_SHARE * self._seen:
            raise BitpressError(
                f"{self._first_problem}. {self._bad:,} of {self._seen:,} rows are bad, and at most {BAD_SHARE:.0%} may "
                "be. Mend them, or name the right key with --data-field."
            )

    def _no_rows(self) -> BitpressError:
        problem = f" ({self._first_problem})" if self._first_problem else ""
        return BitpressError(
            f"{self._source.label} holds no calibration data{problem}. Give other data, or none for the built-in mix."
        )


def _passages(pieces: Iterable[str], length: int) -> Iterator[str]:
    """A text cut anew into passages of at least `length` characters, which end before a space where there is one."""
    text = ""
    for piece in pieces:
        text, start = text + piece, 0
        while len(text) - start >= 2 * length:
            space = text.find(" ", start + length, start + 2 * length)
            end = space if space >= 0 else start + length
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text

"""Draws rows by seed from the whole of a source, holding no more than it will use."""

import heapq
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from ..config.options import Options
from ..errors import BitpressError, listing
from ..runtime.progress import Progress
from .images import Images, Unseen
from .messages import BadRow, Media
from .rows import Chat, Row, interpret, unread
from .sources import DataSource
from .tokens import Encoder, Tokens

T = TypeVar("T")

BAD_SHARE = 0.01
UNUSED = 32  # rows beyond those asked for, to judge the result on
HOPELESS = 1000  # so many bad rows before the first good one, and the rest of the file is not read
PASSAGE_CHARACTERS_PER_TOKEN = 6  # more than text has, so that a passage fills a row


class Drawn(NamedTuple):
    where: str
    row: Row
    value: Any
    """The row before it was interpreted."""


class Sampler:
    def __init__(
        self, source: DataSource, encoder: Encoder, images: Images, options: Options, progress: Progress
    ) -> None:
        self._images, self._unseen = images, Counter[str]()
        self._source, self._encoder, self._options, self._progress = source, encoder, options, progress
        self._random = random.Random(options.seed)
        self._seen = self._empty = self._bad = self._tried = self._refused = 0
        self._last_is_bad = False
        self._first_problem = self._first_refusal = ""

    @property
    def skipped(self) -> int:
        return self._empty + self._bad + self._refused

    def draw(self) -> Iterator[Tokens]:
        """Rows in a random order. The source is read now, but rows are tokenized only as they are taken."""
        if self._source.left_out:
            self._progress.warn(f"Of {self._source.label}, these are not read: {listing(self._source.left_out, 4)}.")
        if self._source.running:
            return self._windows(_passages((text for _, text in self._source.records()), self._passage_length()))
        if self._source.kind == "built-in":
            rows = [row for _, row, _ in self._rows()]
            self._random.shuffle(rows)
            texts = (self._encoder.render(x) if isinstance(x, Chat) else str(x) for x in filter(self._fits, rows))
            return self._windows(_passages((text + "\n\n" for text in texts), self._passage_length()))
        spare = self._options.samples // 10 + 1  # for rows that prove bad only when they are tokenized
        chosen = [Drawn(*item) for _, item in self._reservoir(self._rows(), self._options.samples + spare + UNUSED)]
        self._check()
        if not chosen:
            raise self._no_rows()
        self._warn_of_losses(chosen[: self._options.samples])
        return self._encoded(chosen, spare)

    def finish(self) -> None:
        for why, count in self._unseen.items():
            self._progress.warn(
                f"{count:,} of the {self._tried:,} rows drawn from {self._source.label} have images that are not "
                f"used, as {why}."
            )
        if self._bad:
            self._progress.warn(f"Skipped {self._bad:,} of {self._seen:,} rows. The first: {self._first_problem}.")
        if self._refused:
            self._progress.warn(
                f"Skipped {self._refused:,} of the {self._tried:,} rows drawn. The first: {self._first_refusal}."
            )

    def _warn_of_losses(self, chosen: list[Drawn]) -> None:
        chats, warn = [one.row for one in chosen if isinstance(one.row, Chat)], self._progress.warn
        of_rows = f"of the {len(chosen):,} rows drawn from {self._source.label}"
        if chats and not self._encoder.has_template:
            warn("The model has no chat template, so the messages of a row are joined as plain text.")
        if with_media := sum(Media(False) in chat.media for chat in chats):
            warn(f"{with_media:,} {of_rows} have audio, video or files, which are not used.")
        keys = Counter(key for one in chosen if not self._options.data_field for key in unread(one.value, one.row))
        if keys:
            warn(
                f"{keys.most_common(1)[0][1]:,} {of_rows} have long text that is not read, under "
                f"{listing(sorted(keys), 4)}. If the model sees it in use, move it into `messages`."
            )

    def _rows(self) -> Iterator[tuple[str, Row, Any]]:
        for where, value in self._source.records():
            self._seen += 1
            if not self._seen % 1024:
                self._progress.advance()
            self._last_is_bad = False
            try:
                row = interpret(value, self._options.data_field if self._source.kind != "built-in" else None)
            except BadRow as problem:
                self._bad, self._last_is_bad = self._bad + 1, True
                self._first_problem = self._first_problem or f"{self._source.label}, {where}: {problem}"
                if self._bad == self._seen == HOPELESS:
                    self._check()
                continue
            if row is None:
                self._empty += 1
            else:
                yield where, row, value

    def _encoded(self, chosen: list[Drawn], spare: int) -> Iterator[Tokens]:
        encoded = map(self._encode, chosen)
        for tokens in encoded:
            if tokens:
                yield tokens
            elif self._refused > min(spare, len(chosen) - 1, BAD_SHARE * self._seen - self._bad + self._last_is_bad):
                list(encoded)  # to tell how many there are
                raise BitpressError(
                    f"{self._first_refusal}. {self._refused:,} of the {self._tried:,} rows drawn fail so. "
                    "Mend them, or name another --tokenizer."
                )

    def _encode(self, drawn: Drawn) -> Tokens | None:
        self._tried += 1
        try:
            return self._with_images(drawn.row) or self._encoder.encode(drawn.row)
        except BadRow as problem:
            self._refused += 1
            self._first_refusal = self._first_refusal or f"{self._source.label}, {drawn.where}: {problem}"
            return None

    def _with_images(self, row: Row) -> Tokens | None:
        if not (isinstance(row, Chat) and any(part.is_image for part in row.media)):
            return None
        try:
            return self._encoder.with_images(self._images.row(row, self._source.folder))
        except Unseen as why:
            self._unseen[str(why)] += 1
            return None

    def _windows(self, passages: Iterable[str]) -> Iterator[Tokens]:
        in_order = [text for _, text in sorted(self._reservoir(passages, self._options.samples))]
        try:
            has_text = any(map(str.strip, in_order))
            windows = list(self._encoder.windows(in_order, self._encoder.length)) if has_text else []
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

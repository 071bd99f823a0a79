"""Rows to judge a checkpoint on, which its calibration never saw."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from ..errors import BitpressError, OptionError
from ..model.batch import shortened
from .messages import BadRow
from .rows import interpret
from .sources import DataSource, reserve
from .tokens import Encoder, NoTokenizer, Tokens

SHARE = 1 / 32  # of the calibration's tokens
LEAST_TOKENS, MOST_TOKENS = 384, 16384
ROWS, LEAST_LENGTH = 8, 192  # several rows say more than one long one
MOST_TEXT = 200 * 2**20  # characters that are tokenized in one call

RESERVE = "built-in text (model-written)"


@dataclass(frozen=True)
class HeldOut:
    rows: list[list[int]]
    name: str


def lengths_held(calibration_tokens: int) -> list[int]:
    tokens = int(min(max(calibration_tokens * SHARE, LEAST_TOKENS), MOST_TOKENS))
    length = max(tokens // ROWS // 64 * 64, LEAST_LENGTH)
    return [length] * (tokens // length)


def held_out(used: Sequence[Tokens], offered: Iterator[Tokens], encoder: Encoder, generated: int) -> HeldOut:
    """Those of the `offered` rows that were not `used`, or else the reserve."""
    lengths = lengths_held(sum(len(row.ids) + generated for row in used))
    length, wanted = min(lengths[0], encoder.length), sum(lengths)
    seen = {repr(shortened(row.ids, length)) for row in used}  # logs repeat themselves
    spare: list[list[int]] = []
    with suppress(BitpressError):  # a bad row that calibration did not need stops nothing
        for ids in (shortened(row.ids, length) for row in offered):
            if len(ids) > 1 and repr(ids) not in seen:
                seen.add(repr(ids))
                spare.append(ids)
            if sum(min(len(row), length) for row in spare) >= wanted:
                break
    if 2 * sum(map(len, spare)) >= min(wanted, 4 * LEAST_TOKENS):
        return HeldOut(spare, "rows that calibration did not use")
    with suppress(NoTokenizer, BadRow):
        return from_reserve(encoder, length, wanted)
    tokens = [token for row in used for token in row.ids]
    return HeldOut(random_rows(tokens, max(length, 2), len(lengths)), "the calibration's tokens in a random order")


def from_reserve(encoder: Encoder, length: int, tokens: int) -> HeldOut:
    """Rows of the built-in held-out text, evenly spaced, as its parts are of different kinds."""
    rows = [row.ids for row in encoder.windows([reserve()], max(length, 2)) if len(row.ids) > 1]
    count = max(1, min(tokens // length, len(rows)))
    return HeldOut([rows[place * len(rows) // count] for place in range(count)], RESERVE)


def random_rows(tokens: Sequence[int], length: int, count: int) -> list[list[int]]:
    seeded = random.Random(0)
    return [seeded.choices(tokens, k=length) for _ in range(count)]


def wikitext(source: DataSource, encoder: Encoder, field: str | None, samples: int | None) -> HeldOut:
    """As GPTQ and its successors do it: the lines joined by two newlines, tokenized at once, in whole windows."""
    pieces, size = [], 0
    for where, value in source.records():
        try:
            piece = value if source.running else interpret(value, field) or ""
        except BadRow as problem:
            raise BitpressError(f"{source.label}, {where}: {problem}.") from None
        if not isinstance(piece, str) or (size := size + len(piece)) > MOST_TEXT:
            raise OptionError(f"--protocol wikitext takes up to {MOST_TEXT:,} characters of plain text.")
        pieces.append(piece)
    lines = [line + "\n" for line in "".join(pieces).removesuffix("\n").split("\n")] if source.running else pieces
    rows = list(islice(encoder.whole("\n\n".join(line if line.strip() else "" for line in lines)), samples))
    if not rows:
        raise OptionError(f"{source.label} is shorter than one window of {encoder.length:,} tokens. Lower --seq-len.")
    return HeldOut([row.ids for row in rows], source.name)

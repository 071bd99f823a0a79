"""Failures that a user can mend. Each message names the cause and the remedy."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


class BitpressError(Exception):
    """The run cannot go on. Neither the source nor an earlier output has been changed."""


class OptionError(BitpressError, ValueError):
    """An option has a value that cannot work."""


class QualityError(BitpressError):
    """An output was written whole, but is further from its source than `max_kl` allows."""

    def __init__(self, message: str, results: list[Any] | None = None) -> None:
        super().__init__(message)
        self.results = results or []
        """One `Result` for each scheme, those that passed too."""


@contextmanager
def reporting_disk_errors(out: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise BitpressError(f"The disk of {out} is full ({error.strerror}). Make room and run again.") from error
        raise BitpressError(f"{error}. Mend that and run again.") from error


def gist(error: BaseException) -> str:
    """Somebody else's error in one short line, to quote inside a message of ours."""
    return " ".join(str(error).split())[:300].rstrip(".") or "no message"


def listing(names: Iterable[str], most: int = 8) -> str:
    """Name many tensors in one line: `layers.0.up`, `layers.1.up` become `layers.{0-1}.up`."""
    kinds: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        kinds.setdefault(tuple(_INDEX.split(name)), []).append(name)
    shown = [_merged(parts, alike) for parts, alike in list(kinds.items())[:most]]
    return ", ".join(shown) + (f" and {len(kinds) - most} more" if len(kinds) > most else "")


_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


def _merged(parts: tuple[str, ...], names: list[str]) -> str:
    indices = zip(*map(_INDEX.findall, names), strict=True)
    spans = [_spans(sorted(set(map(int, found)))) for found in indices]
    return "".join(part + span for part, span in zip(parts, [*spans, ""], strict=True))


def _spans(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return str(numbers[0])
    present = set(numbers)
    starts = [n for n in numbers if n - 1 not in present]
    ends = [n for n in numbers if n + 1 not in present]
    return "{" + ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(starts, ends, strict=True)) + "}"

"""The few rows that each block's outputs are compared on."""

from contextlib import suppress

from ..calibration.held_out import HeldOut, from_reserve, random_rows
from ..calibration.messages import BadRow
from ..calibration.tokens import Encoder, NoTokenizer
from ..config.options import Options
from ..model.lazy import LazyModel
from ..runtime.progress import Progress

ROWS, LENGTH = 2, 192


def audit_rows(lazy: LazyModel, options: Options, progress: Progress) -> HeldOut:
    encoder = Encoder.of(lazy, options, progress)
    length = min(LENGTH, encoder.length)
    with suppress(NoTokenizer, BadRow):
        return from_reserve(encoder, length, ROWS * length)
    return HeldOut(random_rows(range(lazy.vocabulary), length, ROWS), "random tokens")

"""Where a tensor's rows go, in formats that stack, split or reorder the source's tensors.

A row is a tensor's last side, or in a vector one number. Quantized rows are whole blocks, so they move as floats do.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor


class Piece(NamedTuple):
    """Rows of one of the model's tensors that lie one after another in one of the file's."""

    tensor: str
    start: int
    rows: Sequence[int]
    """The model's rows, in the file's order."""
    turned: int = 0
    """If set, every so many of them are a matrix that the file has transposed."""
    shift: float = 0
    """What the file adds to each value."""

    def cut_from(self, values: Tensor) -> Tensor:
        """The file's rows, from the model's tensor."""
        own = as_rows(values)[_index(self.rows)]
        own = own.unflatten(0, (-1, self.turned)).mT.flatten(0, 1) if self.turned else own
        return own.float() + self.shift if self.shift else own

    def count(self, width: int) -> int:
        """How many of the file's rows it fills, if the model's are so wide."""
        return len(self.rows) // self.turned * width if self.turned else len(self.rows)


def as_rows(values: Tensor) -> Tensor:
    return values.flatten(0, -2) if values.dim() > 1 else values.reshape(-1, 1)


def assemble(into: Tensor, parts: Iterable[tuple[Piece, Tensor]]) -> Tensor:
    """Fills the model's tensor from the file's rows of each of its pieces."""
    rows = as_rows(into)
    for piece, own in parts:
        own = own.unflatten(0, (-1, rows.shape[1])).mT.flatten(0, 1) if piece.turned else own
        rows[_index(piece.rows)] = (own.float() - piece.shift if piece.shift else own).to(rows.dtype)
    return into


def _index(rows: Sequence[int]) -> slice | list[int]:
    return slice(rows.start, rows.stop, rows.step) if isinstance(rows, range) else list(rows)


class View(NamedTuple):
    """One of the model's tensors as stored ones: several on top of each other, or one `member` of a stack."""

    stored: Sequence[str]
    member: int | None = None

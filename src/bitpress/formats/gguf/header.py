"""Reads the metadata and the table of tensors of a GGUF file. `gguf`'s reader takes ten seconds for a vocabulary."""

import math
import mmap
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFValue, GGUFValueType

from ...errors import BitpressError, gist

Metadata = dict[str, GGUFValue]

_SPLIT = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_SCALARS = dict(zip(GGUFValueType, "BbHhIif?..Qqd", strict=True))  # their letters in `struct`


class Entry(NamedTuple):
    """A tensor in a file."""

    shape: tuple[int, ...]
    """The outermost side first, as in torch."""
    type: str
    path: Path = Path()
    offset: int = 0

    @property
    def nbytes(self) -> int:
        weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return math.prod(self.shape) // weights * size

    @property
    def height(self) -> int:
        """The number of rows. In a vector, each number is one."""
        return math.prod(self.shape[:-1]) if len(self.shape) > 1 else self.shape[0]

    @property
    def row_bytes(self) -> int:
        return self.nbytes // self.height

    @property
    def sides(self) -> list[int]:
        """llama.cpp's tools drop sides of one."""
        return [side for side in self.shape if side != 1]


class Header(NamedTuple):
    metadata: Metadata
    tensors: dict[str, Entry]

    def get(self, key: str, default: Any = None) -> Any:
        return self.metadata[key].value if key in self.metadata else default

    def settings(self) -> dict[str, Any]:
        """The hyperparameters, without the architecture's name. A list with one value for all layers is that value."""
        prefix = f"{self.get('general.architecture')}."
        own = {key.removeprefix(prefix): x.value for key, x in self.metadata.items() if key.startswith(prefix)}
        return {key: x[0] if isinstance(x, list) and len(set(x)) == 1 else x for key, x in own.items()}

    def further_layers(self) -> tuple[int, int]:
        """From which layer to which it holds those that predict further tokens."""
        depth = self.settings().get("block_count", 0)
        return depth - self.settings().get("nextn_predict_layers", 0), depth


def metadata_bytes(metadata: Metadata) -> int:
    """What it takes in a file."""

    def count(value: Any, kind: GGUFValueType | None, inner: GGUFValueType | None = None) -> int:
        if kind == GGUFValueType.ARRAY:
            return 12 + sum(count(one, inner or GGUFValueType.get_type(value[0])) for one in value)
        if kind == GGUFValueType.STRING:
            return 8 + len(value.encode() if isinstance(value, str) else value)
        return struct.calcsize(f"<{_SCALARS[GGUFValueType(kind or 0)]}")

    return sum(12 + len(key.encode()) + count(one.value, one.type, one.sub_type) for key, one in metadata.items())


def parts_of(path: Path) -> list[Path]:
    """The files of the model that this one belongs to."""
    if not (found := _SPLIT.fullmatch(path.name)):
        return [path]
    return [path.with_name(f"{found[1]}-{number + 1:05d}-of-{found[3]}.gguf") for number in range(int(found[3]) or 1)]


def read_header(path: Path, whole: bool = True) -> Header:
    """That of a model in one file or several. Unless it has to be `whole`, its tensors' bytes may be absent."""
    headers = [_read(part, whole) for part in parts_of(path)]
    return Header(headers[0].metadata, {name: entry for header in headers for name, entry in header.tensors.items()})


def _read(path: Path, whole: bool) -> Header:
    if not path.is_file():
        raise BitpressError(f"{path} is missing. Download it again.")
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _Parser(data).header(path)
            if whole and any(entry.offset + entry.nbytes > len(data) for entry in header.tensors.values()):
                raise ValueError("it ends before its last tensor")
            return header
    except (ValueError, struct.error, LookupError, OverflowError, TypeError, ZeroDivisionError) as error:
        raise BitpressError(f"{path} is cut short, damaged or no GGUF file ({gist(error)}). Copy it again.") from None


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 0

    def header(self, path: Path) -> Header:
        magic, version, tensors, keys = self._take("4sIQQ")
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it does not begin as one of version 2 or 3, little-endian")
        header = Header({str(self._text()): self._value() for _ in range(keys)}, {})
        table = [self._entry(path) for _ in range(tensors)]
        start = self._at + -self._at % header.get("general.alignment", 32)
        return Header(header.metadata, {name: entry._replace(offset=start + entry.offset) for name, entry in table})

    def _entry(self, path: Path) -> tuple[str, Entry]:
        name, (sides,) = str(self._text()), self._take("I")
        *shape, kind, offset = self._take(f"{sides}QIQ")
        if not 0 < sides <= 4 or not all(shape) or shape[0] % GGML_QUANT_SIZES[GGMLQuantizationType(kind)][0]:
            raise ValueError(f"{name} has a shape that its type cannot")
        return name, Entry(tuple(shape[::-1]), GGMLQuantizationType(kind).name, path, offset)

    def _value(self) -> GGUFValue:
        kind = GGUFValueType(*self._take("I"))
        if kind != GGUFValueType.ARRAY:
            return GGUFValue(self._values(kind, 1)[0], kind)
        inner, count = self._take("IQ")
        return GGUFValue(self._values(GGUFValueType(inner), count), kind, GGUFValueType(inner))

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._text() for _ in range(count)]
        return list(self._take(f"{count}{_SCALARS[kind]}"))

    def _text(self) -> str | bytes:
        """A token need not be UTF-8."""
        start = self._at + 8
        self._at = start + struct.unpack_from("<Q", self._data, self._at)[0]
        raw = self._data[start : self._at]
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return raw

    def _take(self, letters: str) -> tuple[Any, ...]:
        found = struct.unpack_from(f"<{letters}", self._data, self._at)
        self._at += struct.calcsize(f"<{letters}")
        return found

"""Reads data files a piece at a time, whatever their size."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ..errors import BitpressError
from .messages import BadRow
from .rows import CONTENT_KEYS

MAX_ROW_LENGTH = 32 * 2**20
MAX_NESTING = 100
_PIECE = 2**16
_LINES_ABOVE_HEADER = 20
_BETWEEN_ROWS = re.compile(r"[\s,]*")
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items", "results", "requests", "logs", "train")
# A line such as `[1, 2, 3]` is a row of ids, not the start of an array of rows.
_ARRAY = re.compile(r"(?!\s*\[.*\]\s*\n\s*\[)\s*\[(?=\s*[^\s\d])")
_WRAPPED = re.compile(rf'\s*\{{[^\[]*?"(?:{"|".join(_WRAPPERS)})"\s*:\s*\[', re.IGNORECASE)
_INDENTED = re.compile(r"\s*(?=\{ *\n)")

Record = tuple[str, Any]
"""Where a row stands in its source, and its value. The value of one that could not be read is a `BadRow`."""
Reader = Callable[[Path, str | None], Iterator[Record]]


def text_pieces(path: Path, field: str | None) -> Iterator[Record]:
    with _text(path) as file:
        for piece in iter(partial(file.read, _PIECE), ""):
            if "\0" in piece:
                raise BitpressError(f"{path} is not text: it holds NUL bytes. Save it as UTF-8.")
            yield "", piece


def prompt_lines(path: Path, field: str | None) -> Iterator[Record]:
    with _text(path) as file:
        for number, line in enumerate(_lines(file, path), 1):
            if line.strip():
                yield f"line {number}", line.rstrip("\n")


def json_rows(path: Path, field: str | None) -> Iterator[Record]:
    """JSONL, an array or indented objects, told apart by how the file begins rather than by its name."""
    start = _start(path)
    if opening := _ARRAY.match(start) or _long_wrapper(start) or _INDENTED.match(start):
        with _text(path) as file:
            for where, value in _streamed_rows(file, path, opening[0]):
                yield from _unwrapped(path, where, value, field)
        return
    with _text(path, "surrogateescape") as file:  # so that a line cut in the middle of a character is one bad row
        for number, line in enumerate(_lines(file, path), 1):
            if not line.isspace():
                yield from _unwrapped(path, f"line {number}", _parse(line, path, number), field)


def table_rows(path: Path, field: str | None) -> Iterator[Record]:
    wanted = {field.lower()} if field else {*CONTENT_KEYS, "request", "request_body", "proxy_server_request"}
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    with _text(path) as file:
        lines, taken = _lines(file, path), list[str]()
        above, delimiter, header = _find_header(lines, wanted, path)
        spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=spaced)
        columns, line = [cell.strip() for cell in header], above + 1
        try:
            for cells in parse(_noting(lines, taken)):
                if len(taken) > 1:  # a stray quote is harmless within a line, but beyond it would swallow rows
                    list(parse(taken, strict=True))
                if len(columns) == 1:
                    cells = [delimiter.join(cells)]  # one column gives no hint of the separator, so a comma is text
                if any(cell.strip() for cell in cells[len(columns) :]):
                    yield f"line {line}", BadRow(f"it has {len(cells)} cells for {len(columns)} columns")
                elif any(cell.strip() for cell in cells):
                    yield f"line {line}", {name: cell or None for name, cell in zip(columns, cells, strict=False)}
                line += len(taken)
                taken.clear()
        except csv.Error as error:
            raise BitpressError(f"{path}, line {line}: {error}. Look for a quote that is never closed.") from None


def arrow_rows(path: Path, field: str | None) -> Iterator[Record]:
    """Parquet, or Arrow as the datasets library saves it."""
    import pyarrow.ipc
    import pyarrow.parquet

    kind = _suffix(path)[1:].title()
    try:
        with path.open("rb") as file:
            if kind == "Parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = table.iter_batches(256, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                if row := without_nulls(row):
                    yield f"row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise BitpressError(f"{path} cannot be read as {kind} ({error}). Export it again.") from None


def _open_with_arrow(path: Path) -> Any:
    import pyarrow

    return pyarrow.input_stream(path, _COMPRESSIONS[path.suffix.lower()][0])


_READERS: dict[str, Reader] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], json_rows),
    **dict.fromkeys([".csv", ".tsv"], table_rows),
    **dict.fromkeys([".parquet", ".arrow"], arrow_rows),
    **dict.fromkeys([".txt", ".raw", ".md"], text_pieces),
}
_COMPRESSIONS: dict[str, tuple[str, Callable[[Path], Any]]] = {
    ".gz": ("gzip", gzip.open),
    ".bz2": ("bzip2", bz2.open),
    ".xz": ("xz", lzma.open),
    ".zst": ("zstd", _open_with_arrow),
    ".zstd": ("zstd", _open_with_arrow),
    ".lz4": ("lz4", _open_with_arrow),
}
_CONTAINERS = (".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".ods")


def reader_for(path: Path, lines: bool) -> Reader:
    if _suffix(path) in _CONTAINERS:
        raise BitpressError(f"{path} is an archive or a workbook. Unpack it, or save the sheet as CSV.")
    if lines:
        return prompt_lines
    if has_data_suffix(path):
        return _READERS[_suffix(path)]
    # Logs go by any name, and JSON taken for running text would calibrate on its keys and escapes.
    return json_rows if re.match(r'\s*(\[\s*)?\{\s*"', _start(path)) else text_pieces


def has_data_suffix(path: Path) -> bool:
    return _suffix(path) in _READERS


def without_nulls(value: Any) -> Any:
    """Arrow gives every row the keys of all rows, with nulls for those that it lacks."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [without_nulls(item) for item in value]
    return value


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()


@contextmanager
def _text(path: Path, errors: str = "strict") -> Iterator[IO[str]]:
    compression, opened = _COMPRESSIONS.get(path.suffix.lower(), (None, io.FileIO))
    try:
        with opened(path) as file:
            yield io.TextIOWrapper(io.BufferedReader(file, 2**20), "utf-8-sig", errors)
    except UnicodeDecodeError as error:
        raise BitpressError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if compression is None or isinstance(error, PermissionError | FileNotFoundError):
            raise
        raise BitpressError(f"{path} is not a whole {compression} file ({error}). Copy or compress it again.") from None


def _start(path: Path) -> str:
    with _text(path, "surrogateescape") as file:
        return file.read(_PIECE)


def _lines(file: IO[str], path: Path) -> Iterator[str]:
    number = 1
    while line := file.readline(MAX_ROW_LENGTH + 1):
        if len(line) > MAX_ROW_LENGTH:
            raise _too_long(f"{path}, line {number}")
        yield line
        number += 1


def _noting(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
    for line in lines:
        taken.append(line)
        yield line


def _long_wrapper(start: str) -> re.Match[str] | None:
    """The opening of an object that holds the rows, unless that ends on its first line and so is read as a line."""
    found, (first, ended, _) = _WRAPPED.match(start), start.lstrip().partition("\n")
    if not found or any(f'"{key}"' in found[0].lower() for key in CONTENT_KEYS):
        return None
    return None if (ended or len(start) < _PIECE) and first.rstrip().endswith("}") else found


def _unwrapped(path: Path, where: str, value: Any, field: str | None) -> list[Record]:
    """The rows of `{"data": […]}`. Anything else is one row."""
    if isinstance(value, dict) and not value.keys() & CONTENT_KEYS:
        row = {key.lower(): item for key, item in value.items()}
        key = next((key for key in _WRAPPERS if isinstance(row.get(key), list)), None)
        if key and not row.keys() & {*CONTENT_KEYS, field and field.lower()}:
            if sum(isinstance(item, list) and bool(item) for item in row.values()) > 1:
                raise _more_rows(f"{path}, {where}")
            return [(f"{where}, row {number}", item) for number, item in enumerate(row[key], 1)]
    return [(where, value)]


def _parse(line: str, path: Path, number: int) -> Any:
    try:
        if not line.isascii():
            line.encode()
        value = json.loads(line.removeprefix("\ufeff"))  # files that were joined keep the mark of each
        if line.count("[") + line.count("{") <= MAX_NESTING or not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    except UnicodeEncodeError:
        return BadRow("it is not UTF-8 text")
    except ValueError as error:
        return BadRow(f"it is not valid JSON ({getattr(error, 'msg', error)})")
    raise _too_deep(f"{path}, line {number}")


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        ]
        if not containers:
            return False
        level = list(chain.from_iterable(containers))
    return True


def _too_long(where: str) -> BitpressError:
    return BitpressError(f"{where}: a row may have {MAX_ROW_LENGTH:,} characters at most. Split or remove it.")


def _more_rows(where: str) -> BitpressError:
    return BitpressError(f"{where}: there is more after the array's end. Save one array, or JSONL.")


def _too_deep(where: str) -> BitpressError:
    return BitpressError(f"{where}: a row may be nested {MAX_NESTING} levels deep at most. Flatten or remove it.")


def _streamed_rows(file: IO[str], path: Path, opening: str) -> Iterator[Record]:
    """The values that follow `opening`: up to the end of its array, or if it opens none, of the file."""
    decode, text, in_array = json.JSONDecoder().raw_decode, file.read(len(opening)), opening.endswith("[")
    counted, at, line, number = 0, len(text), 1, 0
    while True:
        at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        where = f"line {line}, row {number + 1}"
        if in_array and text.startswith("]", at):
            # The object around an array may go on, but not with more rows.
            if not re.fullmatch(r"[^\[]*\}\s*" if "{" in opening else r"\s*", text[at + 1 :] + file.read(_PIECE)):
                raise _more_rows(f"{path}, line {line}")
            return
        try:
            value, end = decode(text, at)
        except RecursionError:
            raise _too_deep(f"{path}, {where}") from None
        except ValueError as error:
            # Only an error at the end of what has been read may go away with more.
            message = getattr(error, "msg", str(error))
            if len(text) - getattr(error, "pos", 0) > 16 and not message.startswith("Unterminated"):
                raise BitpressError(f"{path}, {where}: not valid JSON ({message}). Mend that row.") from None
            text, at, counted = text[at:], 0, 0
            if len(text) > MAX_ROW_LENGTH:
                raise _too_long(f"{path}, {where}") from None
            if more := file.read(max(_PIECE, len(text))):
                text += more
                continue
            if text or in_array:
                yield where, BadRow("the file ends in the middle of it" if text else "the file ends before its array")
            return
        if end - at > MAX_ROW_LENGTH:
            raise _too_long(f"{path}, {where}")
        if text.count("[", at, end) + text.count("{", at, end) > MAX_NESTING and _is_too_deep(value):
            raise _too_deep(f"{path}, {where}")
        at, number = end, number + 1
        yield where, value


def _find_header(lines: Iterator[str], wanted: set[str], path: Path) -> tuple[int, str, list[str]]:
    """The header is the first line that names a column we can use, which also tells the separator."""
    for number, line in enumerate(islice(lines, _LINES_ABOVE_HEADER), 1):
        splits = [(delimiter, next(csv.reader([line], delimiter=delimiter), [])) for delimiter in ",;\t|"]
        for delimiter, cells in sorted(splits, key=lambda split: -len(split[1])):
            if wanted & {cell.strip().lower() for cell in cells}:
                return number, delimiter, cells
    raise BitpressError(
        f"{path} has no header with a column named {' or '.join(sorted(wanted))}. "
        "Name the column with --data-field, or pass --data-lines if each line is one prompt."
    )

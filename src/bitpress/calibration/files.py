"""Reads data files a piece at a time, whatever their size."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, AnyStr

from ..errors import BitpressError
from .rows import CONTENT_KEYS, BadRow

MAX_ROW_LENGTH = 32 * 2**20
MAX_NESTING = 100
_PIECE = 2**16
_LINES_ABOVE_HEADER = 20
_BETWEEN_ROWS = re.compile(r"[\s,]*")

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
    """JSONL or one array, told apart by how the file begins rather than by its name."""
    with _bytes(path) as file:
        start = file.peek(_PIECE).removeprefix(codecs.BOM_UTF8)
        # A line such as `[1, 2, 3]` is a row of ids, not the start of an array of rows.
        if re.match(rb"\s*\[\s*[^\s\d]", start) and not re.match(rb"\s*\[.*\]\s*\n\s*\[", start):
            yield from _array_rows(io.TextIOWrapper(file, encoding="utf-8-sig"), path)
            return
        # As bytes, so that a line cut in the middle of a character is one bad row.
        for number, line in enumerate(_lines(file, path), 1):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                yield f"line {number}", _parse(line, path, number)


def table_rows(path: Path, field: str | None) -> Iterator[Record]:
    wanted = {field.lower()} if field else set(CONTENT_KEYS)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_LENGTH))
    with _text(path) as file:
        lines = _lines(file, path)
        above, delimiter, header = _find_header(lines, wanted, path)
        spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced)
        columns = [cell.strip() for cell in header]
        line = above + 1
        try:
            for cells in reader:
                if len(columns) == 1:
                    cells = [delimiter.join(cells)]  # one column gives no hint of the separator, so a comma is text
                if any(cell.strip() for cell in cells[len(columns) :]):
                    yield f"line {line}", BadRow(f"it has {len(cells)} cells for {len(columns)} columns")
                elif any(cell.strip() for cell in cells):
                    yield f"line {line}", {name: cell or None for name, cell in zip(columns, cells, strict=False)}
                line = above + reader.line_num + 1
        except csv.Error as error:
            raise BitpressError(f"{path}, line {line}: {error}. Look for a quote that is never closed.") from None


def parquet_rows(path: Path, field: str | None) -> Iterator[Record]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            rows = (row for batch in file.iter_batches(256, use_threads=False) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                if row := without_nulls(row):
                    yield f"row {number}", row
    except pyarrow.ArrowException as error:
        raise BitpressError(f"{path} cannot be read as Parquet ({error}). Export it again.") from None


_READERS: dict[str, Reader] = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], json_rows),
    **dict.fromkeys([".csv", ".tsv"], table_rows),
    ".parquet": parquet_rows,
    **dict.fromkeys([".txt", ".raw", ".md"], text_pieces),
}


def reader_for(path: Path, lines: bool) -> Reader:
    if lines:
        return prompt_lines
    if has_data_suffix(path):
        return _READERS[_suffix(path)]
    # Logs go by any name, and JSON taken for running text would calibrate on its keys and escapes.
    with _bytes(path) as file:
        start = file.peek(_PIECE).removeprefix(codecs.BOM_UTF8)
    return json_rows if re.match(rb'\s*(\[\s*)?\{\s*"', start) else text_pieces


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
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def _bytes(path: Path) -> Iterator[io.BufferedReader]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb", buffering=0) as file:
            yield io.BufferedReader(file, 2**20)
    except UnicodeDecodeError as error:
        raise BitpressError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise BitpressError(f"{path} is not a whole gzip file ({error}). Copy or compress it again.") from None


@contextmanager
def _text(path: Path) -> Iterator[IO[str]]:
    with _bytes(path) as file:
        yield io.TextIOWrapper(file, encoding="utf-8-sig")


def _lines(file: IO[AnyStr], path: Path) -> Iterator[AnyStr]:
    number = 1
    while line := file.readline(MAX_ROW_LENGTH + 1):
        if len(line) > MAX_ROW_LENGTH:
            raise _too_long(f"{path}, line {number}")
        yield line
        number += 1


def _parse(line: bytes, path: Path, number: int) -> Any:
    try:
        value = json.loads(line)
        if line.count(b"[") + line.count(b"{") <= MAX_NESTING or not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    except UnicodeDecodeError:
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


def _too_deep(where: str) -> BitpressError:
    return BitpressError(f"{where}: a row may be nested {MAX_NESTING} levels deep at most. Flatten or remove it.")


def _array_rows(file: IO[str], path: Path) -> Iterator[Record]:
    decode, text = json.JSONDecoder().raw_decode, file.readline(_PIECE)
    while text.isspace():
        text += file.readline(_PIECE)
    counted, at, line, number = 0, text.index("[") + 1, 1, 0
    while True:
        at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        where = f"line {line}, row {number + 1}"
        if text.startswith("]", at):
            if (text[at + 1 :] + file.read(_PIECE)).strip():
                raise BitpressError(
                    f"{path}, line {line}: there is more after the array's end. Save one array, or JSONL."
                )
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
            if text:
                yield where, BadRow("the file ends in the middle of it")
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

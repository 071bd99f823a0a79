"""What `--data` can name: files, globs, folders, datasets, Python iterables and the built-in mix."""

import glob
import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..config.options import Options, StrPath, expanded, public_name
from ..errors import BitpressError, OptionError, gist
from . import files, folders
from .files import Record

_BUILTIN = Path(__file__).parent / "builtin"
_DATASET = re.compile(r"(?P<name>.+?)(?::(?P<config>[^:@/\\]*)(?::(?P<split>[^:@/\\]*))?)?(?:@(?P<revision>[^@]+))?")
# For each short name: the arguments of `load_dataset`, and whether its rows are the lines of one running text.
SHORT_NAMES: dict[str, tuple[dict[str, Any], bool]] = {
    "wikitext2": ({"path": "Salesforce/wikitext", "name": "wikitext-2-raw-v1", "split": "train"}, True),
    "c4": (
        {"path": "allenai/c4", "data_files": {"train": "en/c4-train.00000-of-01024.json.gz"}, "split": "train"},
        False,
    ),
}


@dataclass(frozen=True)
class DataSource:
    kind: Literal["named", "built-in", "python"]
    name: str
    """A name that is safe to publish."""
    label: str
    """As the user gave it, for messages."""
    records: Callable[[], Iterator[Record]]
    """Rows; or, for a running text, its pieces in order."""
    running: bool = False
    paths: Sequence[Path] = ()
    """The file or the folder, or the files that a glob matches."""
    left_out: Sequence[str] = ()
    """Files among those that are not read."""

    @property
    def folder(self) -> Path:
        """Where the files lie that its rows name."""
        return next((path if path.is_dir() else path.parent for path in self.paths), Path())

    def digest(self) -> str | None:
        if len(self.paths) != 1 or not self.paths[0].is_file():
            return None
        with self.paths[0].open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def find_sources(options: Options) -> list[DataSource]:
    """Checks that files exist, but reads nothing yet."""
    data = options.data
    if data is None:
        name = "built-in mix (model-written)"
        return [DataSource("built-in", name, name, _builtin_records)]
    if isinstance(data, str | os.PathLike):
        return [_named(data, options)]
    if isinstance(data, list | tuple) and data and all(map(_looks_like_a_source, data)):
        return [_named(item, options) for item in data]
    if isinstance(data, Mapping):
        data = [data]  # one batch, as a tokenizer returns it
    if not isinstance(data, Iterable):
        raise OptionError(
            f"data is of type {type(data).__name__}; give a path, a list of paths, or an iterable of rows."
        )
    return [DataSource("python", "rows passed in Python", "data", partial(_python_records, data))]


def _listed(data: object) -> Sequence[object]:
    return data if isinstance(data, list | tuple) else [data]


def _looks_like_a_source(item: object) -> bool:
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    one_word = re.fullmatch(r"\S*(/\S+|\.\w+)", item) is not None
    return item in SHORT_NAMES or one_word or os.path.exists(item)  # noqa: PTH110 (text can be too long for a path)


def _named(item: StrPath, options: Options) -> DataSource:
    label, path = os.fspath(item), expanded(item)
    if path.exists() and not path.is_dir():
        if not path.is_file():
            raise OptionError(f"--data {label} is a pipe or a device, which cannot be read twice. Save it to a file.")
        return _from_files(path.name, label, [path], options)
    if re.search(r"[*?[]", label) and not path.exists():
        matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (Path takes no absolute one)
        if not (found_files := [match for match in matches if match.is_file()]):
            raise OptionError(f"--data {label} matches no file.")
        return _from_files(path.name, label, found_files, options)
    if label in SHORT_NAMES and not path.exists():
        arguments, running = SHORT_NAMES[label]
        return DataSource("named", label, label, partial(_dataset_records, label, arguments, running), running)

    found = _DATASET.fullmatch(label)
    name = label if path.is_dir() or not found else found["name"]
    folder = expanded(name)
    like_a_path = files.has_data_suffix(folder) or folder.parent.is_dir()
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not like_a_path
    if not (name and folder.is_dir()) and not on_hub:
        raise OptionError(
            f"--data {label}: no such file. Give a file, a glob, a folder, owner/dataset, wikitext2 or c4."
        )
    parts = found.groupdict() if found and name != label else {}
    public = public_name(name) + label.removeprefix(name)
    if folder.is_dir() and not (parts.get("config") or parts.get("revision") or folders.has_configs(folder)):
        chosen, strays = folders.files_of(folder, parts.get("split") or None, label)
        source = _from_files(public, label, chosen, options)
        return replace(source, paths=[folder], left_out=[*source.left_out, *strays])
    arguments = {
        "path": str(folder) if folder.is_dir() else name,
        "name": parts.get("config") or None,
        "split": parts.get("split") or "train",
        "revision": parts.get("revision"),
    }
    records = partial(_dataset_records, label, arguments, False)
    return DataSource("named", public, label, records, paths=[folder] if folder.is_dir() else [])


def _from_files(name: str, label: str, paths: list[Path], options: Options) -> DataSource:
    """Reads the files as if they were one. Where some hold rows, any others are taken for notes about them."""
    readers = {path: files.reader_for(path, options.data_lines) for path in paths}
    rows = {path: reader for path, reader in readers.items() if reader is not files.text_pieces}
    if options.data_field and not rows and len(_listed(options.data)) == 1:
        raise OptionError(f"--data-field names a key or a column, but {label} is plain text. Leave it out.")

    def records() -> Iterator[Record]:
        for path, reader in (rows or readers).items():
            if len(paths) == 1:
                yield from reader(path, options.data_field)
            else:
                yield from ((f"{path.name}, {where}", value) for where, value in reader(path, options.data_field))
                yield from [] if rows else [("", "\n\n")]

    left_out = [path.name for path in paths if rows and path not in rows]
    return DataSource("named", name, label, records, not rows, paths, left_out)


def reserve() -> str:
    """Text that no run calibrates on."""
    return (_BUILTIN / "reserve.txt").read_text(encoding="utf-8")


def wikitext_test() -> DataSource:
    arguments = SHORT_NAMES["wikitext2"][0] | {"split": "test"}
    return DataSource("named", "wikitext2", "wikitext2", partial(_dataset_records, "wikitext2", arguments, False))


def _builtin_records() -> Iterator[Record]:
    for path in sorted(_BUILTIN.glob("*.jsonl")):
        yield from files.json_rows(path, None)


def _dataset_records(label: str, arguments: dict[str, Any], running: bool) -> Iterator[Record]:
    try:
        import datasets
    except ImportError:
        raise BitpressError(f"--data {label} needs the datasets library: pip install datasets") from None
    try:
        # Streamed, so that no copy of the data is left in a cache.
        for number, row in enumerate(datasets.load_dataset(**arguments, streaming=True), 1):
            yield f"row {number}", row["text"] + "\n\n" if running else files.without_nulls(row)
    except Exception as error:  # the library's errors have no common base
        raise BitpressError(
            f"--data {label} is no file, and could not be read as a dataset (NAME:CONFIG:SPLIT@REVISION): {gist(error)}"
        ) from error


def _python_records(items: Iterable[Any]) -> Iterator[Record]:
    for number, item in enumerate(items, 1):
        for row in _unbatched(item):
            yield f"item {number}", row


def _unbatched(item: Any) -> list[Any]:
    """The rows of a DataLoader's batch; anything else is one row."""
    if isinstance(item, Mapping):
        row = {key: _plain(value) for key, value in item.items()}
        for key, element in (("input_ids", list), ("text", str), ("prompt", str)):
            if _holds(row.get(key), element):
                columns = {name: value for name, value in row.items() if _holds(value, element)}
                return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=False)]
        return [row]
    if isinstance(item, list | tuple) and item and getattr(item[0], "ndim", 0) == 2:
        # A TensorDataset's batch: the ids, then perhaps their mask. Labels are told from a mask by their values.
        masks = [part for part in item[1:2] if part.shape == item[0].shape and ((part == 0) | (part == 1)).all()]
        return _unbatched(dict(zip(("input_ids", "attention_mask"), [item[0], *masks], strict=False)))
    item = _plain(item)
    return item if _holds(item, list) or _holds(item, str) else [item]


def _holds(value: Any, element: type) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], element)


def _plain(value: Any) -> Any:
    """Tensors, arrays and tuples as lists."""
    if isinstance(value, list | tuple):
        return [part.tolist() if hasattr(part, "tolist") else part for part in value]
    return value.tolist() if hasattr(value, "tolist") else value

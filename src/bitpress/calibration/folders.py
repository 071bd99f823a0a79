"""Which files of a folder are its data: those of one split, whether `save_to_disk` wrote them or their names say so."""

import re
from itertools import chain
from pathlib import Path

from ..checkpoint.location import files_in, read_json
from ..errors import OptionError

# The words by which the datasets library tells a file's split.
_SPLITS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_NO_DATA = re.compile(r"(.*/)?(\..*|readme.*|licen[cs]e.*|dataset_infos?\.json)", re.IGNORECASE)


def has_configs(folder: Path) -> bool:
    """Whether its card says which files make up which dataset. The datasets library reads those."""
    card = folder / "README.md"
    return card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()) is not None


def files_of(folder: Path, split: str | None, label: str) -> tuple[list[Path], list[str]]:
    """The files of the split, and the names of those that belong to none."""
    if (folder / "dataset_dict.json").is_file():
        if (split or "train") not in (splits := read_json(folder / "dataset_dict.json").get("splits", [])):
            raise _no_split(label, split, splits)
        folder, split = folder / (split or "train"), None
    if (folder / "state.json").is_file() and (saved := read_json(folder / "state.json").get("_data_files")):
        if split:
            raise _no_split(label, split, [])
        return [folder / Path(entry["filename"]).name for entry in saved], []

    names = [name for name in files_in(folder) if not _NO_DATA.fullmatch(name) and (folder / name).is_file()]
    words = {name: set(re.findall("[a-z]+", name.lower())) for name in names}
    splits = [one for one, own in _SPLITS.items() if any(found.intersection(own) for found in words.values())]
    strays = []
    if split or "train" in splits:  # with no file to train on, `dev` or `test` is just a word in a log's name
        wanted = _SPLITS.get(split or "train") or (split or "",)
        strays = [name for name in names if words[name].isdisjoint(chain(wanted, *_SPLITS.values()))]
        if not (names := [name for name in names if words[name].intersection(wanted)]):
            raise _no_split(label, split, splits)
    if not names:
        raise OptionError(f"--data {label} holds no files.")
    return [folder / name for name in names], strays


def _no_split(label: str, split: str | None, splits: list[str]) -> OptionError:
    remedy = f"Name one of {', '.join(splits)}, as in FOLDER::{splits[0]}." if splits else "It has no splits."
    return OptionError(f"--data {label} has no split named {split or 'train'}. {remedy}")

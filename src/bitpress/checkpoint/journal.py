"""What an unfinished run has done, so that the same command can carry on. It holds no calibration data."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .location import read_json

Json = dict[str, Any]

COPIES = -1  # the number for all that is copied before the first layer
ENDS = -2  # and for the embeddings and the head, where they are quantized after the last
TOWERS = -3
DISTILLED = -4


class Journal:
    """Each entry is a file that appears whole or not at all.

    A layer's record comes in as many parts as there are ranks that write it, and counts once all are there.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._job = folder, folder / "job.json"
        self.tuned = folder / "tuned"
        """A folder of what distillation has learned, if it has finished."""

    def job(self) -> Json | None:
        """What the run is making, if it has finished a layer."""
        return read_json(self._job) if self._job.exists() and self.layers() - {COPIES} else None

    def start(self, job: Json) -> None:
        """Records are kept, but not those of a layer that some rank did not finish."""
        self._folder.mkdir(exist_ok=True)
        for path in {*self._folder.glob("layer*")} - {path for _, parts in self._complete() for path in parts}:
            path.unlink()
        _write(self._job, job)

    def discard(self) -> None:
        self._job.unlink(missing_ok=True)
        shutil.rmtree(self._folder, ignore_errors=True)

    def record(self, layer: int, values: Json, part: int, parts: int) -> None:
        """Call it only once the layer's tensors are safely on disk."""
        _write(self._folder / f"layer.{layer}.{parts}.{part}.json", values)

    @contextmanager
    def tuning(self) -> Iterator[Path]:
        """Yields an empty folder, which then becomes `tuned`."""
        shutil.rmtree(draft := self.tuned.with_suffix(".draft"), ignore_errors=True)
        draft.mkdir()
        yield draft
        for path in draft.iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(self.tuned)

    def layers(self) -> set[int]:
        return {layer for layer, _ in self._complete()}

    def records(self) -> list[Json]:
        return [read_json(path) for _, parts in self._complete() for path in parts]

    def _complete(self) -> Iterator[tuple[int, list[Path]]]:
        found: dict[tuple[int, int], list[Path]] = {}
        for path in sorted(self._folder.glob("layer.*.json")):
            _, layer, parts, *_ = path.name.split(".")
            found.setdefault((int(layer), int(parts)), []).append(path)
        return ((layer, paths) for (layer, parts), paths in sorted(found.items()) if len(paths) == parts)


def _write(path: Path, values: Json) -> None:
    with (draft := path.with_suffix(".draft")).open("w") as file:
        json.dump(values, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)

"""The output folder, which at every moment is either loadable and whole or plainly not a model.

A run writes into `OUT/.bitpress/partial`. Renaming that to `ready` commits it; its files then move up into OUT with
config.json last, and if that is interrupted the next run finishes the move. `bitpress.json` lists an output's files,
which is how we know what we may delete.
"""

import json
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ..errors import BitpressError, listing
from .location import files_in, read_json

MANIFEST = "bitpress.json"
MANIFEST_VERSION = 1
_WORK = ".bitpress"


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staging = folder / _WORK / "partial"
        self._ready = folder / _WORK / "ready"

    def finished(self, fingerprint: str) -> dict[str, Any] | None:
        """The manifest, if the folder holds the whole output of this very job."""
        manifest = self._manifest()
        if manifest is None or manifest.get("fingerprint") != fingerprint:
            return None
        paths = {self.folder / name: size for name, size in manifest["files"].items()}
        intact = all(
            path.is_file() and (path.suffix != ".safetensors" or path.stat().st_size == size)
            for path, size in paths.items()
        )
        return manifest if intact else None

    def begin(self, needed_bytes: int, overwrite: bool, source: Path, side_files: Sequence[str]) -> None:
        """Start the new output with the `side_files` of the `source` folder."""
        if self._manifest() is not None and not overwrite:
            raise BitpressError(
                f"{self.folder} holds an earlier output that differs from this one in its source, data, options or "
                "files. Choose another folder, or pass --overwrite."
            )
        self._refuse_foreign_files()
        needed_bytes += sum((source / name).stat().st_size for name in side_files)
        if needed_bytes > (free := shutil.disk_usage(self.folder).free):
            raise BitpressError(
                f"The output needs {needed_bytes / 1e6:,.1f} MB, but the disk of {self.folder} has "
                f"{free / 1e6:,.1f} MB free. Make room, or choose another folder."
            )
        self.staging.mkdir()
        for name in side_files:
            (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, self.staging / name)

    def publish(self, manifest: dict[str, Any]) -> None:
        sizes = {name: (self.staging / name).stat().st_size for name in files_in(self.staging)}
        write_json(self.staging / MANIFEST, {"version": MANIFEST_VERSION, **manifest, "files": sizes})
        for name in [*sizes, MANIFEST]:
            with (self.staging / name).open("r+b") as file:
                os.fsync(file.fileno())
        self.staging.rename(self._ready)
        self._promote()

    def _promote(self) -> None:
        """Move `ready` into place. Any step can be repeated."""
        if (self._ready / MANIFEST).exists():
            earlier = set(files_in(self.folder)).intersection((self._manifest() or {}).get("files", ()))
            for name in sorted(earlier, key=lambda name: name != "config.json"):
                (self.folder / name).unlink()
                with suppress(OSError):
                    os.removedirs((self.folder / name).parent)  # stops at OUT, which is never empty here
            (self._ready / MANIFEST).replace(self.folder / MANIFEST)
        for name in sorted(files_in(self._ready), key=lambda name: name == "config.json"):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._ready / name).replace(self.folder / name)
        shutil.rmtree(self._ready)

    def _manifest(self) -> dict[str, Any] | None:
        if not (self.folder / MANIFEST).is_file():
            return None
        manifest = read_json(self.folder / MANIFEST)
        if manifest.get("version") != MANIFEST_VERSION or not isinstance(manifest.get("files"), dict):
            raise BitpressError(
                f"{self.folder / MANIFEST} was not written by this version of bitpress. Choose another folder."
            )
        return manifest

    def _refuse_foreign_files(self) -> None:
        manifest = self._manifest()
        ours = {MANIFEST, *manifest["files"]} if manifest else set()
        if foreign := [name for name in files_in(self.folder) if name not in ours]:
            raise BitpressError(
                f"{self.folder} holds files that bitpress did not write ({listing(foreign, 3)}). "
                "Move them, or choose a new or empty folder."
            )


@contextmanager
def claim(folder: Path, source: Path) -> Iterator[Output]:
    """Take `folder` for one run. Whatever is not published by the end is removed."""
    resolved, source = folder.resolve(), source.resolve()
    if resolved.is_relative_to(source) or source.is_relative_to(resolved):
        raise BitpressError(f"{folder} overlaps the source, which is never changed. Choose a folder outside it.")
    if folder.exists() and not folder.is_dir():
        raise BitpressError(f"{folder} is a file. Choose a new or empty folder.")
    output, work = Output(folder), folder / _WORK
    with ExitStack() as undo:
        for new in reversed([path for path in (work, folder, *folder.parents) if not path.exists() or path == work]):
            new.mkdir(exist_ok=True)
            undo.callback(_remove_if_empty, new)
        try:
            undo.enter_context(FileLock(work / "lock", blocking=False))
        except Timeout:
            raise BitpressError(f"Another run is writing {folder}. Wait for it, or choose another folder.") from None
        undo.callback((work / "lock").unlink, missing_ok=True)
        undo.callback(shutil.rmtree, output.staging, ignore_errors=True)
        shutil.rmtree(output.staging, ignore_errors=True)  # left by a run that was killed
        if output._ready.exists():
            output._promote()
        if output._manifest() is None:
            output._refuse_foreign_files()
        yield output


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

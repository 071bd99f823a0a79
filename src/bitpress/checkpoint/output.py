"""The output folder, which at every moment is either loadable and whole or plainly not a model.

A run writes into `OUT/.bitpress/partial`, with a journal of the layers that are done. Renaming that to `ready` commits
it; its files then move up into OUT with config.json last, and if that is interrupted the next run finishes the move.
`bitpress.json` lists an output's files, which is how we know what we may delete.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import BitpressError, listing
from ..runtime.display import size
from . import Container
from .changes import changes
from .journal import Journal, Json
from .location import files_in, read_json
from .side_files import SideFiles

MANIFEST = "bitpress.json"
FORMAT_VERSION = 1
_WORK = ".bitpress"
# What file managers and git leave in a folder. They are no content, and they stay.
_LITTER = re.compile(r"(.*/)?(\.DS_Store|\._.*|\.git\w*|Thumbs\.db|desktop\.ini)")


class Output:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.staging = folder / _WORK / "partial"
        self.journal = Journal(self.staging / ".journal")
        self.measurements = Journal(folder / _WORK / "measured")
        """Those for a target, which are made before the staging folder can be."""
        self._ready = folder / _WORK / "ready"

    def finished(self, job: Json) -> Json | None:
        """The manifest, if the folder holds the whole output of this very job."""
        manifest = self._manifest()
        if manifest is None or changes(manifest, job):
            return None
        paths = {self.folder / name: count for name, count in manifest["files"].items()}
        intact = all(path.is_file() and count in (None, path.stat().st_size) for path, count in paths.items())
        return manifest if intact else None

    def earlier(self, overwrite: bool) -> Json | None:
        """The record of a run here that this one may carry on with or repeat."""
        return self.journal.job() or (None if overwrite else self._manifest())

    def unfinished(self, job: Json) -> Json | None:
        """The record of an earlier run of this very job, if it left work to carry on with."""
        earlier = self.journal.job()
        return earlier if earlier and not changes(earlier, job) else None

    def check_free_for(self, job: Json, overwrite: bool) -> None:
        if (manifest := self._manifest()) and not overwrite and not self.finished(job):
            raise BitpressError(
                f"{self.folder} holds an earlier output, and {'; '.join(changes(manifest, job)) or 'it is damaged'}. "
                "Choose another folder, or pass --overwrite."
            )
        self._refuse_foreign_files()
        if (earlier := self.journal.job()) and (differences := changes(earlier, job)) and not overwrite:
            raise BitpressError(
                f"{self.folder} holds an unfinished run, but {'; '.join(differences)}. To carry on, repeat that run's "
                "command. To start over, pass --overwrite."
            )

    def begin(self, job: Json, container: Container, overwrite: bool) -> None:
        """Carry on with `job` if that is what the staging folder holds, and otherwise start it."""
        self.check_free_for(job, overwrite)
        if not (self.unfinished(job) and container.exists()):
            self._discard()
            self.staging.mkdir()
            container.create()
        self.journal.start({"version": FORMAT_VERSION, **job})

    def begin_anew(self, overwrite: bool) -> None:
        """Start a job that is too short to be worth resuming."""
        if (self._manifest() or self.journal.job()) and not overwrite:
            raise BitpressError(f"{self.folder} holds an earlier output. Choose another folder, or pass --overwrite.")
        self._refuse_foreign_files()
        self._discard()
        self.staging.mkdir()

    def check_room(self, needed_bytes: int) -> None:
        if needed_bytes > (free := shutil.disk_usage(self.folder).free):
            raise BitpressError(
                f"The output needs {size(needed_bytes)}, but the disk of {self.folder} has {size(free)} free. "
                "Make room, or choose another folder."
            )

    def copy_files(self, source: Path, files: SideFiles, note: Callable[[str], None]) -> None:
        """`note` is told of those that stay behind."""
        theirs = set(files_in(self.folder)).difference((self._manifest() or {}).get("files", ()))
        for name in (name for name in files.needed if name not in theirs):
            (self.staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, self.staging / name)
        if files.others:
            shown = listing(dict.fromkeys("".join(name.partition("/")[:2]) for name in files.others))
            count = f"{len(files.others):,} file{'s' * (len(files.others) > 1)}"
            note(f"Not copied, as the model does not need them: {count} of the source's folder ({shown}).")

    def publish(self, manifest: Json, card: str | None = None) -> None:
        if card is not None:
            (self.staging / "README.md").write_text(card, "utf-8", "replace")
        paths = {name: self.staging / name for name in files_in(self.staging) if name != MANIFEST}
        sizes = {
            name: path.stat().st_size if path.suffix in (".safetensors", ".gguf") else None
            for name, path in paths.items()
        }
        write_json(self.staging / MANIFEST, {"version": FORMAT_VERSION, **manifest, "files": sizes})
        for name in [*sizes, MANIFEST]:
            with (self.staging / name).open("r+b") as file:
                os.fsync(file.fileno())
        self.measurements.discard()
        self.staging.rename(self._ready)
        self._promote()

    def _discard(self) -> None:
        self.journal.discard()
        shutil.rmtree(self.staging, ignore_errors=True)

    def _keep_only_work(self) -> None:
        """An unfinished run is kept only if it has finished a layer."""
        if not self.journal.job():
            self._discard()
        if not self.measurements.job():
            self.measurements.discard()

    def _promote(self) -> None:
        """Move `ready` into place. Any step can be repeated."""
        if (self._ready / MANIFEST).exists():
            earlier = set(files_in(self.folder)).intersection((self._manifest() or {}).get("files", ()))
            for name in sorted(earlier, key=lambda name: not _makes_loadable(name)):
                (self.folder / name).unlink()
                with suppress(OSError):
                    os.removedirs((self.folder / name).parent)  # stops at OUT, which is never empty here
            (self._ready / MANIFEST).replace(self.folder / MANIFEST)
        for name in sorted(files_in(self._ready), key=_makes_loadable):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._ready / name).replace(self.folder / name)
        shutil.rmtree(self._ready)

    def _manifest(self) -> Json | None:
        if not (self.folder / MANIFEST).is_file():
            return None
        manifest = read_json(self.folder / MANIFEST)
        if manifest.get("version") != FORMAT_VERSION or not isinstance(manifest.get("files"), dict):
            raise BitpressError(
                f"{self.folder / MANIFEST} was not written by this version of bitpress. Choose another folder."
            )
        return manifest

    def _refuse_foreign_files(self) -> None:
        manifest = self._manifest()
        ours = {MANIFEST, *manifest["files"]} if manifest else set()
        if foreign := [name for name in files_in(self.folder) if name not in ours and not _LITTER.fullmatch(name)]:
            raise BitpressError(
                f"{self.folder} holds files that bitpress did not write ({listing(foreign, 3)}). "
                "Move them, or choose a new or empty folder."
            )


@contextmanager
def claim(folder: Path, source: Path) -> Iterator[Output]:
    """Take `folder` for one run. What is not published by the end stays only if it can be resumed."""
    check_apart(folder, source)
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
        undo.callback(_remove_lock, work / "lock")
        undo.callback(output._keep_only_work)
        if output._ready.exists():
            output._promote()
        if output._manifest() is None:
            output._refuse_foreign_files()
        yield output


def written_bytes(container: Container) -> int:
    """What an earlier run has put into its files, whose holes take no room."""
    return sum(512 * getattr(path.stat(), "st_blocks", 0) for path in container.paths if path.exists())


def check_apart(folder: Path, source: Path) -> None:
    resolved, source = folder.resolve(), source.resolve()
    if resolved.is_relative_to(source) or source.is_relative_to(resolved):
        raise BitpressError(f"{folder} overlaps the source, which is never changed. Choose a folder outside it.")


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def check_parent(folder: Path, outputs: Sequence[Path]) -> None:
    """Checks the folder that is to hold several outputs. It may hold others of ours, from earlier runs."""
    inside = sorted(folder.iterdir()) if folder.is_dir() else []
    hidden = [path for path in inside if _LITTER.fullmatch(path.name) or (path.is_dir() and path.name[0] == ".")]
    others = (path for path in inside if path not in (*outputs, *hidden))
    foreign = [path.name for path in others if not ((path / MANIFEST).exists() or (path / _WORK).exists())]
    if foreign:
        raise BitpressError(
            f"{folder} holds {listing(foreign, 3)}, and is to hold a folder for each output. Choose a new or empty one."
        )


def _makes_loadable(name: str) -> bool:
    return name == "config.json" or name.endswith(".gguf")


def _remove_lock(path: Path) -> None:
    """It has to be removed while it is held, or another run could lock a file that is about to go."""
    with suppress(FileNotFoundError, PermissionError):  # on Windows, releasing removes it
        path.unlink()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

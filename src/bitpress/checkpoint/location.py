"""Finds a model's files, in a folder or on the hub, and tells weights from side files."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_url,
    is_offline_mode,
    parse_safetensors_file_metadata,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
    SafetensorsParsingError,
)
from huggingface_hub.utils.tqdm import tqdm

from ..config.options import StrPath, expanded, public_name
from ..errors import BitpressError, OptionError, gist, listing
from .leftovers import other_kind

# In the order that transformers prefers them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
OTHER_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.ckpt.*", "*.pkl", "*.pickle", "*.joblib", "*.distcp"),
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data*", "*.onnx.data", "*.tflite", "*.pb", "*.npz", "*.npy"),
    *("*.gguf", "*.ggml", "*.mlmodel", "*.nemo", "*.keras", "*.engine", "*.pyc"),
)
_NO_FIRST_FILE = re.compile(r"mmproj|imatrix|-(?!00001)\d{5}-of-\d{5}\.gguf$")


class NoWeights(BitpressError):
    """Weight files are absent, as opposed to damaged."""


class Unreachable(BitpressError):
    """The hub gave no answer, as opposed to saying that it has no such model."""


@dataclass(frozen=True)
class Location:
    folder: Path
    name: str
    """The hub id, or the folder's base name."""
    commit: str | None
    """Set for a hub model."""
    downloads: bool = True
    """Whether weights may be fetched."""

    def config(self) -> dict[str, Any]:
        if not (self.folder / "config.json").exists() and (kind := other_kind(self.folder)):
            raise BitpressError(f"{self.name} {kind}")
        return read_json(self.folder / "config.json")

    def is_whole_model(self) -> bool:
        """Whether it is a folder here with a config and weights."""
        found = [(self.folder / name).exists() for name in ("config.json", *_WEIGHTS)]
        return not self.commit and found[0] and any(found[1:])

    def weight_files(self) -> tuple[list[Path], dict[str, str]]:
        """The weight files, which may still be on the hub, and the index's map from tensor to file if there is one."""
        for name in _WEIGHTS:
            if not name.endswith(".json"):
                if (self.folder / name).exists() or self._is_on_hub(name):
                    return [self.folder / name], {}
            elif (self.folder / name).exists():
                index = _weight_map(self.folder / name)
                return [self.folder / shard for shard in sorted(set(index.values()))], index
        if kind := other_kind(self.folder):
            raise NoWeights(f"{self.name} {kind}")
        offline = " The hub is offline, and its cache has none." if self.commit and is_offline_mode() else ""
        raise NoWeights(f"{self.name} has no weights: expected one of {', '.join(_WEIGHTS)}.{offline}")

    def fetch(self, paths: Iterable[Path], report: Callable[[float], None] = lambda _: None) -> None:
        """See that these files are here. `report` is told how many bytes have come."""
        missing = [path for path in paths if not path.is_file()]
        if missing and self.commit and self.downloads:
            names = [path.relative_to(self.folder).as_posix() for path in missing]
            _snapshot(self.name, self.commit, allow_patterns=names, tqdm_class=_reporting(report))
        if lost := next((path for path in missing if not path.is_file()), None):
            raise NoWeights(f"The shard {lost} is missing. Download it again.")

    def header_on_hub(self, path: Path) -> dict[str, tuple[list[int], str]] | None:
        """The shapes and types in a safetensors file that is not here yet, if the hub will tell."""
        if not self.commit or path.is_file() or path.suffix != ".safetensors" or is_offline_mode():
            return None
        name = path.relative_to(self.folder).as_posix()
        # If the file is damaged or absent, downloading it will say so.
        with _asking_hub(self.name), suppress(SafetensorsParsingError, EntryNotFoundError):
            found = parse_safetensors_file_metadata(self.name, name, revision=self.commit)
            return {key: (tensor.shape, tensor.dtype) for key, tensor in found.tensors.items()}
        return None

    def _is_on_hub(self, name: str) -> bool:
        """What is in the cache settles it, so that a cached model needs no network."""
        if not self.commit or is_offline_mode() or self._has_cached_weights():
            return False
        url = hf_hub_url(self.name, name, revision=self.commit)
        with _asking_hub(self.name):
            try:
                return bool(get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT))
            except HfHubHTTPError as error:
                if error.response.status_code == 404:  # a mirror's has none of the headers that say what is missing
                    return False
                raise

    def _has_cached_weights(self) -> bool:
        indexes = [path for name in _WEIGHTS if name.endswith(".json") and (path := self.folder / name).exists()]
        names = [name for name in _WEIGHTS if not name.endswith(".json")]
        return any((self.folder / name).exists() for name in chain(names, *(_weight_map(x).values() for x in indexes)))


def locate(model: StrPath, revision: str | None) -> Location:
    """An existing folder wins over a hub id. From the hub, everything but the weights is fetched now."""
    folder = expanded(model)
    if folder.is_dir():
        if revision is not None:
            raise OptionError(f"--revision is for hub models, but {model} is a folder here.")
        return Location(folder, public_name(folder), None)
    if folder.exists():
        raise BitpressError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    name = os.fspath(model)
    quiet = _reporting(lambda _: None)
    try:
        folder = _snapshot(name, revision, ignore_patterns=[*OTHER_WEIGHTS, ".*/*"], tqdm_class=quiet)
        if modules := [f"{path}/*" for path in module_folders(folder)]:
            _snapshot(name, folder.name, allow_patterns=modules, tqdm_class=quiet)
    except Unreachable:
        # transformers caches no README, and the hub client then takes the snapshot for incomplete.
        cached = (try_to_load_from_cache(name, file, revision=revision) for file in ("config.json", ADAPTER_CONFIG))
        if (config := next((path for path in cached if isinstance(path, str)), None)) is None:
            raise
        folder = Path(config).parent
    return Location(folder, name, commit=folder.name)


def locate_gguf(model: StrPath, revision: str | None) -> Path | None:
    """The first file of a GGUF model, if `model` is one's file, its folder, or `owner/repo/file.gguf` on the hub."""
    path, name = expanded(model), os.fspath(model)
    if not path.exists() and (on_hub := re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)", name)):
        parts = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-*\1", on_hub[2])
        return _snapshot(on_hub[1], revision, allow_patterns=[parts], tqdm_class=_reporting(lambda _: None)) / on_hub[2]
    files = [path] if path.suffix == ".gguf" and not path.is_dir() else []
    if path.is_dir() and not (path / "config.json").exists():
        files = [file for file in sorted(path.glob("*.gguf")) if not _NO_FIRST_FILE.search(file.name)]
    if files[1:]:
        raise BitpressError(f"{model} holds several models ({listing((x.name for x in files), 3)}). Give one's file.")
    if files and revision is not None:
        raise OptionError(f"--revision is for hub models, but {model} is here.")
    return files[0] if files else None


def module_folders(folder: Path) -> list[str]:
    """The folders of a sentence-transformers model's further modules, such as pooling and dense layers."""
    try:
        paths = [str(module["path"]) for module in json.loads((folder / "modules.json").read_bytes())]
    except FileNotFoundError:
        return []
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BitpressError(f"{folder / 'modules.json'} is no list of modules. Restore it.") from None
    return [path for path in paths if re.fullmatch(r"\w[\w.-]*", path)]


def files_in(folder: Path) -> list[str]:
    """Relative paths of everything below `folder` but real folders, leaving out what is inside dot-folders."""
    found = []
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        found += [Path(parent, name).relative_to(folder).as_posix() for name in files + links]
        folders[:] = [name for name in folders if not name.startswith(".")]
    return sorted(found)


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise BitpressError(f"{path} is missing. Is this a Hugging Face model folder?") from None
    except (ValueError, RecursionError) as error:
        raise BitpressError(f"{path} is not valid JSON ({error}). Restore it or download it again.") from None
    if not isinstance(value, dict):
        raise BitpressError(f"{path} should hold one JSON object. Restore it or download it again.")
    return value


def _snapshot(name: str, revision: str | None, **options: Any) -> Path:
    with _asking_hub(name):
        return Path(snapshot_download(name, revision=revision, **options))


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    # Set-ups for mirrors ask for timeouts of decades, which overflow the system call that the HTTP client waits in.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 2**20)
    try:
        yield
    except HFValidationError:
        raise BitpressError(f"{name} is neither a folder nor a hub id such as owner/model.") from None
    except (RepositoryNotFoundError, RevisionNotFoundError) as error:
        raise BitpressError(
            f"{name} is not a folder here, and the hub does not give it. Check the name and the revision, and run "
            f"`hf auth login` if the model is private or gated. The hub client said: {gist(error)}"
        ) from error
    except Exception as error:  # the hub client's own errors, and those of whichever HTTP library it uses
        raise Unreachable(
            f"{name} could not be fetched from the hub, which is offline, busy or out of reach. Try again, or give a "
            f"folder. The hub client said: {gist(error)}"
        ) from error


def _reporting(report: Callable[[float], None]) -> type[tqdm]:
    """The hub client's progress bar, which shows nothing and passes its count of bytes on."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"disable": True})
            self.counts_bytes, self.count = kwargs.get("unit") == "B", 0.0

        def update(self, n: float | None = 1) -> None:
            if self.counts_bytes:
                self.count += n or 0
                report(self.count)

    return Bar


def _weight_map(index: Path) -> dict[str, str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(shard, str) for shard in names.values()):
        raise BitpressError(f"{index} has no usable weight_map. Restore it or download it again.")
    for shard in set(names.values()):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise BitpressError(f"{index} points outside the model's folder, to {shard}. Move that shard in.")
    return names

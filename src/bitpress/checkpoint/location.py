"""Finds a model's files, in a folder or on the hub, and tells weights from side files."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import file_exists, parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from ..errors import BitpressError, OptionError, gist
from ..options import StrPath, public_name

# In the order that transformers prefers them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
OTHER_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.ckpt.*", "*.pkl", "*.pickle", "*.joblib", "*.distcp"),
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data*", "*.onnx.data", "*.tflite", "*.pb", "*.npz", "*.npy"),
    *("*.gguf", "*.ggml", "*.mlmodel", "*.nemo", "*.keras", "*.engine", "*.pyc"),
)


class NoWeights(BitpressError):
    """Weight files are absent, as opposed to damaged."""


@dataclass(frozen=True)
class Location:
    folder: Path
    name: str
    """The hub id, or the folder's base name."""
    commit: str | None
    """Set for a hub model."""
    downloads: bool = True
    """Whether weights may be fetched."""

    def weight_files(self) -> tuple[list[Path], dict[str, str]]:
        """The weight files, which may still be on the hub, and the index's map from tensor to file if there is one."""
        for name in _WEIGHTS:
            if not name.endswith(".json"):
                if (self.folder / name).exists() or self._is_on_hub(name):
                    return [self.folder / name], {}
            elif (self.folder / name).exists():
                index = _weight_map(self.folder / name)
                return [self.folder / shard for shard in sorted(set(index.values()))], index
        offline = " Check that the hub can be reached." if self.commit else ""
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
        if not self.commit or path.is_file() or path.suffix != ".safetensors":
            return None
        name = path.relative_to(self.folder).as_posix()
        try:
            found = parse_safetensors_file_metadata(self.name, name, revision=self.commit)
        except Exception:  # downloading it will say what is wrong
            return None
        return {key: (tensor.shape, tensor.dtype) for key, tensor in found.tensors.items()}

    def _is_on_hub(self, name: str) -> bool:
        try:
            return bool(self.commit) and file_exists(self.name, name, revision=self.commit)
        except Exception:  # offline
            return False


def locate(model: StrPath, revision: str | None) -> Location:
    """An existing folder wins over a hub id. From the hub, everything but the weights is fetched now."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if revision is not None:
            raise OptionError(f"--revision is for hub models, but {model} is a folder here.")
        return Location(folder, public_name(folder), None)
    if folder.exists():
        raise BitpressError(f"{model} is a file. Give the folder that holds config.json and the weights.")
    name = os.fspath(model)
    folder = _snapshot(name, revision, ignore_patterns=[*OTHER_WEIGHTS, ".*/*"], tqdm_class=_reporting(lambda _: None))
    return Location(folder, name, commit=folder.name)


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
    try:
        return Path(snapshot_download(name, revision=revision, **options))
    except HFValidationError:
        raise BitpressError(f"{name} is neither a folder nor a hub id such as owner/model.") from None
    except Exception as error:  # the hub client's own errors, and those of whichever HTTP library it uses
        raise BitpressError(
            f"{name} is not a folder here, and could not be fetched from the hub. Check the name, the revision and "
            f"the network, and run `hf auth login` if the model is gated. The hub client said: {gist(error)}"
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

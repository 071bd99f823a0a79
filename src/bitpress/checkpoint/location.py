"""Finds a model's files, in a folder or on the hub, and tells weights from side files."""

import json
import os
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import tqdm

from ..errors import BitpressError, OptionError, gist
from ..options import StrPath, public_name

# In the order that transformers prefers them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_OTHER_WEIGHTS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.ckpt.*", "*.pkl", "*.pickle", "*.joblib", "*.distcp"),
    *("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data*", "*.onnx.data", "*.tflite", "*.pb", "*.npz", "*.npy"),
    *("*.gguf", "*.ggml", "*.mlmodel", "*.nemo", "*.keras", "*.engine", "*.pyc"),
)
_STALE = (
    "*.index.json",
    "quantize_config.json",
    "quantization_config.json",
    "*quant_config.json",
    "recipe.yaml",
    "recipe.toml",
    "smooth_info.json",
    "bitpress.json",
)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})


@dataclass(frozen=True)
class Location:
    folder: Path
    name: str
    """The hub id, or the folder's base name."""
    commit: str | None
    """Set for a hub model."""

    def weight_files(self) -> tuple[list[Path], dict[str, str]]:
        """The weight files, downloaded if need be, and the index's map from tensor to file if there is an index."""
        for name in _WEIGHTS:
            indexed = name.endswith(".json")
            if not indexed:
                self._download([name])
            if not (self.folder / name).exists():
                continue
            if not indexed:
                return [self.folder / name], {}
            index = _weight_map(self.folder / name)
            shards = sorted(set(index.values()))
            self._download(shards)
            return [self.folder / shard for shard in shards], index
        raise BitpressError(f"{self.name} has no weights: expected one of {', '.join(_WEIGHTS)}.")

    def side_files(self, private: Collection[Path]) -> list[str]:
        """What the output should carry over unchanged. `private` files, resolved, stay behind wherever they lie."""
        return [
            name
            for name in files_in(self.folder)
            if _is_side_file(PurePosixPath(name))
            and (path := self.folder / name).is_file()
            and not any(path.resolve().is_relative_to(hidden) for hidden in private)
        ]

    def _download(self, names: list[str]) -> None:
        if self.commit and not all((self.folder / name).exists() for name in names):
            _snapshot(self.name, self.commit, allow_patterns=names)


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
    folder = _snapshot(name, revision, ignore_patterns=[*_OTHER_WEIGHTS, ".*/*"], tqdm_class=_NoBar)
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


def _weight_map(index: Path) -> dict[str, str]:
    names = read_json(index).get("weight_map")
    if not isinstance(names, dict) or not all(isinstance(shard, str) for shard in names.values()):
        raise BitpressError(f"{index} has no usable weight_map. Restore it or download it again.")
    for shard in set(names.values()):
        if Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise BitpressError(f"{index} points outside the model's folder, to {shard}. Move that shard in.")
    return names


def _is_side_file(path: PurePosixPath) -> bool:
    if path.name.startswith("."):
        return path.name == ".gitattributes"  # other dot-files are tool settings, at times with secrets
    rewritten = str(path).lower() in ("config.json", "readme.md")
    return not rewritten and not any(fnmatch(path.name.lower(), pattern) for pattern in _OTHER_WEIGHTS + _STALE)

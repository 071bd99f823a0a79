"""The source checkpoint as named floating-point tensors, read one at a time and never held."""

import hashlib
import json
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, lru_cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from ..errors import BitpressError, listing
from ..runtime.devices import helper_thread
from . import SAFETENSORS_TYPES, Spec, encodings
from .leftovers import unwrapped
from .location import ADAPTER_WEIGHTS, Location, NoWeights, files_in

Tensors = dict[str, Tensor]

HEADERS = 4  # that are kept parsed
READERS = 8  # threads, where a GPU waits for them
_TIED_HEADS = ("lm_head.weight", "embed_out.weight")  # which an index may list, though they were never written
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_TYPES = {name: dtype for dtype, name in SAFETENSORS_TYPES.items()}


class Stored:
    """A checkpoint's tensors as they lie in its files."""

    pins = False
    """Whether to read into pinned memory, for a GPU. Torch reuses those buffers once the GPU has taken them."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self.config = location.config()
        self._file_of: dict[str, Path] = {}
        self._key_of: dict[str, str] = {}
        """The name in the file, for tensors that a trainer's wrapper has renamed."""
        self._offsets = lru_cache(HEADERS)(_offsets)  # a header may list 100,000 tensors
        self.specs = self._stored = self._list()

        weights: Counter[torch.dtype] = Counter({torch.bfloat16: 0})
        for name, spec in self.specs.items():
            if spec.dtype in FLOATS and len(spec.shape) > 1 and name.endswith(("weight", "proj")):
                weights[spec.dtype] += spec.numel
        self.dtype = weights.most_common(1)[0][0]
        """The type of most weights, and the one that encoded weights are decoded to."""

    @property
    def names(self) -> Collection[str]:
        return self.specs.keys()

    @property
    def folders(self) -> list[Path]:
        """All that it is read from."""
        return [self.location.folder]

    def read(self, names: Iterable[str], mapped: bool = False) -> dict[str, Tensor]:
        """Mapping saves a copy, but mapped pages stay resident until all the tensors of a call are dropped."""
        by_file: dict[Path, list[str]] = {}
        for name in names:
            by_file.setdefault(self._file_of[name], []).append(name)
        self.location.fetch(by_file)
        return {name: x for path, held in by_file.items() for name, x in self._read(path, held, mapped).items()}

    def read_part(self, name: str, part: slice) -> Tensor:
        """A slice along the first dimension. The rest of the tensor is not read."""
        return Stored.read(self, [name], mapped=True)[name][part].clone()

    def stored_bytes(self) -> int:
        return sum(spec.nbytes for spec in self._stored.values())

    def absent_bytes(self) -> int:
        """The size of the weights that are still on the hub."""
        absent = {path for path in set(self._file_of.values()) if not path.is_file()}
        return sum(spec.nbytes for name, spec in self._stored.items() if self._file_of.get(name) in absent)

    def download(self, report: Callable[[float], None] = lambda _: None) -> None:
        self.location.fetch(set(self._file_of.values()), report)

    @cached_property
    def same(self) -> Callable[[str, str], bool]:
        """Whether two tensors are equal. That reads both, and planning asks many times."""
        return cache(self._same)

    def _same(self, first: str, second: str) -> bool:
        """Where the headers are all that we may read, they are taken to be."""
        if not self.location.downloads:
            return True
        rows = self.specs[first].shape[0]
        step = max(1, rows * 2**24 // self.specs[first].numel)
        parts = (slice(start, start + step) for start in range(0, rows, step))
        return all(torch.equal(self.read_part(first, part), self.read_part(second, part)) for part in parts)

    def identity(self) -> str:
        return identity_of(self.location)

    def _read(self, path: Path, names: list[str], mapped: bool) -> Tensors:
        keys = {name: self._key_of.get(name, name) for name in names}
        if path.suffix != ".safetensors":
            tensors = unpickle(path)
            return {name: tensors[k].detach().clone(memory_format=torch.contiguous_format) for name, k in keys.items()}
        if mapped:
            file = _open(path, "mmap")
            return {name: file.get_tensor(key) for name, key in keys.items()}
        offsets = self._offsets(path)

        def read(name: str) -> Tensor:
            """Unlike safetensors' own reading, this lets other threads run meanwhile."""
            spec = self._stored[name]
            values = torch.empty(spec.shape, dtype=spec.dtype, pin_memory=self.pins)
            with path.open("rb") as file:
                file.seek(offsets[keys[name]])
                if spec.nbytes and file.readinto(values.view(-1).view(torch.uint8).numpy().data) < spec.nbytes:
                    raise BitpressError(f"{path} is cut short. Download it again.")
            return values

        with ThreadPoolExecutor(READERS) as threads:
            return dict(zip(names, threads.map(read, names) if self.pins else map(read, names), strict=True))

    def _list(self) -> dict[str, Spec]:
        location, stored = self.location, {}
        paths, index = location.weight_files()
        with ThreadPoolExecutor(16 if location.commit and paths[0].suffix == ".safetensors" else 1) as threads:
            for path, header in zip(paths, threads.map(partial(_header, location), paths), strict=True):
                for name, spec in header.items():
                    if name not in stored or path == location.folder / index.get(name, ""):
                        stored[name], self._file_of[name] = spec, path
        if lost := sorted(name for name in index.keys() - stored.keys() if not name.endswith(_TIED_HEADS)):
            raise BitpressError(f"{index[lost[0]]} lacks {listing(lost)}, which the index lists. Download it again.")
        plain = unwrapped(stored, location.name)
        self._key_of = {name: key for key, name in plain.items() if name != key}
        self._file_of = {plain[key]: path for key, path in self._file_of.items()}
        return {plain[key]: spec for key, spec in stored.items()}


class Source(Stored):
    """A checkpoint to quantize, with its FP8 and MXFP4 weights decoded."""

    notes: list[str]
    """What was made of the folder, for the user."""
    lies_as_read = False
    """Whether transformers, given the folder, would load these very tensors."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        quantization, self.notes = encodings.accepted_quantization(self.config, location.folder, self.specs)
        self.lies_as_read = not (self._key_of or self.notes)
        self._encoded, consumed = encodings.find(self.specs, quantization)
        self.specs = {name: spec for name, spec in self.specs.items() if name not in consumed}
        self.specs |= {name: Spec(encoded.shape, self.dtype) for name, encoded in self._encoded.items()}

    def read(self, names: Iterable[str], mapped: bool = False) -> dict[str, Tensor]:
        """The named tensors, decoded and checked."""
        parts = {name: self._encoded[name].parts if name in self._encoded else (name,) for name in names}
        stored = super().read((part for needed in parts.values() for part in needed), mapped)

        tensors = {}
        for name, needed in parts.items():
            values = [stored.pop(part) for part in needed]
            tensors[name] = self._encoded[name].decode(*values).to(self.dtype) if name in self._encoded else values[0]
            self._check(name, self._file_of[needed[0]], tensors[name])
        return tensors

    def read_part(self, name: str, part: slice) -> Tensor:
        if name in self._encoded:
            return self.read([name])[name][part].clone()
        self._check(name, self._file_of[name], values := super().read_part(name, part))
        return values

    def _check(self, name: str, file: Path, values: Tensor) -> None:
        if not is_sound(values):
            raise BitpressError(f"{name} in {file} holds NaN or infinity. The source is damaged; replace that file.")


def identity_of(location: Location) -> str:
    """Changes whenever its files do, and costs no reading."""
    if location.commit:
        return location.commit
    paths = [path for name in files_in(location.folder) if (path := location.folder / name).is_file()]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


def read_adapter(adapter: Location) -> Tensors:
    for name in ADAPTER_WEIGHTS:
        try:
            replace(adapter, downloads=True).fetch([path := adapter.folder / name])
            return load_file(path) if path.suffix == ".safetensors" else unpickle(path)
        except NoWeights:
            continue
        except SafetensorError as error:
            raise BitpressError(f"{path} is cut short or damaged ({error}). Copy it again.") from None
    raise BitpressError(f"{adapter.name} has an adapter's config, but no {ADAPTER_WEIGHTS[0]}. Copy that in.")


@contextmanager
def read_ahead(
    reads: Iterable[Callable[[], Tensors]], device: torch.device, ahead: bool = True
) -> Iterator[Iterator[Tensors]]:
    """Yields the result of each of `reads` in turn, while a thread does the next."""

    def staged(read: Callable[[], Tensors]) -> Tensors:
        tensors = read()
        if device.type == "cuda":  # which takes pinned memory several times as fast
            for name in tensors:
                tensors[name] = tensors[name].pin_memory()
        return tensors

    def in_turn(coming: Future[Tensors]) -> Iterator[Tensors]:
        for read in chain(remaining, [nothing]):
            ready, coming = [coming.result()], thread.submit(staged, read)
            yield ready.pop()  # so that only the caller holds them

    remaining = iter(reads)
    nothing: Callable[[], Tensors] = dict
    if not ahead:
        yield (read() for read in remaining)
        return
    with helper_thread(device) as thread:
        yield in_turn(thread.submit(staged, next(remaining, nothing)))


def is_sound(tensor: Tensor) -> bool:
    """No NaN, and no infinity in a matrix. Old checkpoints keep a lone minus infinity for masking."""
    if tensor.dtype not in FLOATS or not tensor.numel():
        return True
    extremes = torch.stack(tensor.aminmax())
    return bool(extremes.isfinite().all() if tensor.dim() else ~extremes.isnan().any())


def _header(location: Location, path: Path) -> dict[str, Spec]:
    try:
        if (entries := location.header_on_hub(path)) is None:
            location.fetch([path])
            if path.suffix != ".safetensors":
                return {name: Spec.of(tensor) for name, tensor in unpickle(path).items()}
            with _open(path) as file:
                slices = {name: file.get_slice(name) for name in file.offset_keys()}
                entries = {name: (entry.get_shape(), entry.get_dtype()) for name, entry in slices.items()}
        return {name: Spec(tuple(shape), _TYPES[dtype]) for name, (shape, dtype) in entries.items()}
    except SafetensorError as error:
        raise BitpressError(f"{path} is cut short or damaged ({error}). Download it again.") from None
    except KeyError as error:
        raise BitpressError(f"{path} holds {error} tensors. Start from a 16-bit or FP8 checkpoint.") from None


def _offsets(path: Path) -> dict[str, int]:
    """Where each tensor begins in a safetensors file, which `_header` has found sound."""
    with path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        return {key: file.tell() + entry["data_offsets"][0] for key, entry in entries.items() if key != "__metadata__"}


def _open(path: Path, backend: str = "pread") -> Any:
    return safe_open(path, "pt", backend=backend)


def unpickle(path: Path) -> dict[str, Tensor]:
    try:
        if zipfile.is_zipfile(path):
            content = torch.load(path, "cpu", weights_only=True, mmap=True)
        else:
            content = _unpickle_whole(path, path.stat().st_mtime_ns)
        return {name: value for name, value in content.items() if isinstance(value, Tensor)}
    except Exception as error:  # unpickling can fail in any way
        raise BitpressError(
            f"{path} is damaged, or holds more than tensors and is unsafe to unpickle ({type(error).__name__}). "
            "Download it again, or use a safetensors copy."
        ) from error


@lru_cache(maxsize=1)
def _unpickle_whole(path: Path, _modified: int) -> dict[str, Tensor]:
    """The format from before torch 1.6 cannot be read in parts, so the last shard is kept."""
    return torch.load(path, "cpu", weights_only=True)

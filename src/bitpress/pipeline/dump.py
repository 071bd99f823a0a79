"""`--dump`: what a run saw and did, for those who study it. It reveals the calibration data, so it stays out of OUT."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ..errors import OptionError
from ..model.linears import Linear


def check_folder(folder: Path, out: Path, source: Path, resuming: bool) -> None:
    for other, what in ((out, "OUT, which is meant to be shared"), (source, "the source")):
        if folder.resolve().is_relative_to(other.resolve()):
            raise OptionError(f"--dump {folder} is inside {what}. Choose a folder outside it.")
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not resuming)):
        raise OptionError(f"--dump {folder} is not empty. Choose a new or empty folder.")


class Dump:
    def __init__(self, folder: Path) -> None:
        self._folder, self._block = folder, 0
        self._ranges: dict[str, Tensor] = {}
        self._smoothed: dict[str, Tensor] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def add_rows(self, rows: Iterable[list[int]]) -> None:
        if lines := [json.dumps({"input_ids": row}) + "\n" for row in rows]:
            (self._folder / "token_ids.jsonl").write_text("".join(lines))

    def add_ranges(
        self, linear: Linear, weight: Tensor, input_amax: Tensor | None = None, factor: Tensor | None = None
    ) -> None:
        self._block = linear.block
        found = {"weight_peaks": weight.abs().amax(0).float(), "input_peaks": input_amax, "factor": factor}
        self._ranges |= {f"{linear.name}.{key}": _own(values) for key, values in found.items() if values is not None}

    def add_smoothed(self, tensors: Mapping[str, Tensor]) -> None:
        self._smoothed |= {name: _own(tensor) for name, tensor in tensors.items()}

    def save(self) -> None:
        for kind, tensors in (("ranges", self._ranges), ("smoothed", self._smoothed)):
            if tensors:
                save_file(tensors, self._folder / f"{kind}-{self._block:03d}.safetensors")
                tensors.clear()


def _own(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)

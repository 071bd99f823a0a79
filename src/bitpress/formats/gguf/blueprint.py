"""All that is settled of a GGUF output before its first weight: its files, their metadata and their tensors' types."""

import math
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import gguf

from ...checkpoint import Container, Spec
from ...checkpoint.card import source_card
from ...checkpoint.location import read_json
from ...checkpoint.source import Source
from ...config.scheme_table import GGUF_LABELS
from ..containers.gguf import Gguf
from .arrangement import Arrangement
from .header import Entry, Metadata

# From generation_config.json: llama.cpp's key, and Ollama's parameter.
_SAMPLING = {"temperature": ("temp", "temperature"), "top_k": ("top_k", "top_k"), "top_p": ("top_p", "top_p")}
_HEADER_BYTES = 16 * 2**20  # room for the largest vocabularies


@dataclass(frozen=True, eq=False)
class Blueprint:
    source: Source
    arrangement: Arrangement
    vocabulary: Callable[[], Metadata]
    label: str
    types: Mapping[str, str]
    """Those of the file's tensors that differ from the arrangement's."""
    max_bytes: int
    mixed: bool = False
    """Whether the types are others than the label's."""

    @property
    def name(self) -> str:
        """The source's, with nothing in it that a shell or a Modelfile would read as more than a name."""
        return re.sub(r"[^A-Za-z0-9._-]+", "-", self.source.location.name.rpartition("/")[2]).strip("-.") or "model"

    @property
    def stem(self) -> str:
        bits = 8 * self.size_bytes / sum(math.prod(entry.shape) for entry in self.tensors.values())
        return f"{self.name}-{f'{bits:.2f}bpw' if self.mixed else self.label.upper()}"

    @property
    def file_type(self) -> gguf.LlamaFileType:
        """A mix goes by the label of its commonest type."""
        weights: Counter[str] = Counter()
        for entry in self.tensors.values() if self.mixed else ():
            weights[entry.type] += math.prod(entry.shape)
        labels = (label for kind, _ in weights.most_common() for label, own in GGUF_LABELS.items() if own == kind)
        return gguf.LlamaFileType[f"MOSTLY_{next(labels, self.label).upper()}"]

    @cached_property
    def tensors(self) -> dict[str, Entry]:
        """By layer, so that a layer's tensors share a file."""
        every = sorted(self.arrangement.tensors.items(), key=lambda item: (_layer(item[0]), item[0]))
        return {name: Entry(entry.shape, self.types.get(name, entry.type)) for name, entry in every}

    @property
    def size_bytes(self) -> int:
        return sum(entry.nbytes for entry in self.tensors.values())

    @cached_property
    def files(self) -> dict[str, dict[str, Entry]]:
        """The tensors in each. One that is larger than `max_bytes` gets a file to itself."""
        parts: list[dict[str, Entry]] = [{}]
        room = self.max_bytes - min(_HEADER_BYTES, self.max_bytes // 2)
        for name, entry in self.tensors.items():
            needed = entry.nbytes + len(name) + 128  # with its entry in the header, and its padding
            if needed > room and parts[-1]:
                parts.append({})
                room = self.max_bytes - 256
            parts[-1][name] = entry
            room -= needed
        if len(parts) == 1:
            return {f"{self.stem}.gguf": parts[0]}
        return {gguf.SHARD_NAME_FORMAT.format(self.stem, n, len(parts)): part for n, part in enumerate(parts, 1)}

    def container(self, folder: Path, layout: Mapping[str, Spec], shared: bool) -> Container:
        return Gguf(folder, layout, self, shared)

    def metadata(self) -> Metadata:
        writer = gguf.GGUFWriter(None, self.arrangement.architecture)
        writer.add_type("model")
        writer.add_name(self.name)
        writer.add_size_label(
            gguf.model_weight_count_rounded_notation(sum(x.numel for x in self.source.specs.values()))
        )
        if isinstance(licence := source_card(self.source.location)[0].get("license"), str):
            writer.add_license(licence)
        for name, value in self._sampling().items():
            getattr(writer, f"add_sampling_{_SAMPLING[name][0]}")(value)
        writer.add_file_type(self.file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        return writer.kv_data[0] | self.arrangement.metadata | self.vocabulary()

    def modelfile(self) -> str:
        """For `ollama create`, which takes the chat template and the stop tokens from the file."""
        lines = [f"FROM ./{name}" for name in self.files]
        lines += [f"PARAMETER {_SAMPLING[name][1]} {value}" for name, value in self._sampling().items()]
        return "\n".join(lines) + "\n"

    def _sampling(self) -> dict[str, float]:
        path = self.source.location.folder / "generation_config.json"
        said = read_json(path) if path.exists() else {}
        numbers = {name: said[name] for name in _SAMPLING if type(said.get(name)) in (int, float)}
        return {name: int(value) if name == "top_k" else float(value) for name, value in numbers.items()}


def _layer(tensor: str) -> int:
    return int(tensor.split(".")[1]) if tensor.startswith("blk.") else -1

"""Reads a quantized checkpoint in any of the formats, whichever tool wrote it."""

import re
from functools import cache

import torch

from ..checkpoint.location import Location, read_json
from ..checkpoint.source import Stored
from ..errors import BitpressError, gist, listing
from ..grids import Quantized
from ..schemes import Scheme
from . import FORMATS
from .base import Json, Unreadable

_HARMLESS = {"g_idx", "qzeros"}  # what a linear may have beyond its format's layout
_EMBEDDINGS = ("embed_tokens", "wte", "wpe", "embeddings", "embedding", "embed_in")


class QuantizedCheckpoint(Stored):
    def __init__(self, location: Location) -> None:
        self.quantization = _quantization_config(location)
        method = str(self.quantization.get("quant_method")).lower()
        formats = [format for format in FORMATS.values() if method in format.quant_methods]
        if not formats:
            raise BitpressError(
                f"{location.name} is in none of the formats {', '.join(FORMATS)}. "
                "To quantize a model, use `bitpress quantize`."
            )
        super().__init__(location)
        self.format = formats[0]()
        self._layout = cache(self.format.layout)
        marker = f".{self.format.marker}"
        self.linears: dict[str, list[str]] = {n.removesuffix(marker): [] for n in self.specs if n.endswith(marker)}
        """The tensors of each quantized linear, but for its bias."""
        self.kv_scales: list[str] = []
        self.others: list[str] = []
        for name in self.specs:
            owners = (name.rsplit(".", depth)[0] for depth in (1, 2, 3) if not name.endswith(".bias"))
            if name.endswith(tuple(f".{part}" for part in self.format.kv_scales or ())):
                self.kv_scales.append(name)
            else:
                self.linears.get(next((owner for owner in owners if owner in self.linears), ""), self.others).append(
                    name
                )
        if not self.linears:
            raise BitpressError(f"{location.name} holds no linear in the {self.format.name} format.")

    def linear(self, name: str) -> tuple[Scheme, Quantized]:
        parts = {key.removeprefix(f"{name}."): tensor for key, tensor in self.read(self.linears[name]).items()}
        try:
            scheme = self.format.recognize(self.quantization, name, parts)
            weight = self.format.decode(parts, scheme, self.quantization)
            known = self._layout(weight.shape, scheme, torch.float32)
            if unknown := parts.keys() - known.keys() - _HARMLESS:
                raise Unreadable(listing(sorted(unknown)))
        except Unreadable as what:
            raise BitpressError(f"{name} has {what}, which no other format can take over without loss.") from None
        except (LookupError, RuntimeError, ValueError, TypeError, AttributeError, ZeroDivisionError, re.error) as error:
            raise BitpressError(
                f"{name} does not follow the {self.format.name} format ({type(error).__name__}: {gist(error)}). "
                "Check that config.json belongs to these weights."
            ) from error
        return scheme, weight

    def left(self) -> list[str]:
        """The linears in floating point. A head that is tied to the embeddings has no tensor, but is one of them."""
        matrices = [name for name in self.others if len(self.specs[name].shape) == 2 and name.endswith(".weight")]
        modules = [name.removesuffix(".weight") for name in matrices] + ["lm_head"]
        return [name for name in dict.fromkeys(modules) if not name.endswith(_EMBEDDINGS) and name not in self.linears]


def _quantization_config(location: Location) -> Json:
    """Older tools leave config.json as it was, and write a file beside it."""
    folder, config = location.folder, read_json(location.folder / "config.json")
    if found := config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config"):
        return found | found.get("quantization", {})
    if (folder / "hf_quant_config.json").exists():
        return read_json(folder / "hf_quant_config.json").get("quantization", {}) | {"quant_method": "modelopt"}
    if (folder / "quantize_config.json").exists():
        return {"quant_method": "gptq"} | read_json(folder / "quantize_config.json")
    return {}

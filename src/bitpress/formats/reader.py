"""Reads quantized tensors in any of the formats, whichever tool wrote them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..checkpoint import Spec
from ..checkpoint.encodings import quantization_in
from ..checkpoint.location import Location, read_json
from ..checkpoint.source import Stored
from ..config.schemes import Scheme
from ..errors import BitpressError, gist, listing
from ..grids import Quantized
from . import FORMATS
from .base import Json, Unreadable
from .pieces import View

_EMBEDDINGS = ("embed_tokens", "wte", "wpe", "embeddings", "embedding", "embed_in")
_AUTO_ROUND = {
    "auto_round:auto_gptq": {"quant_method": "gptq"},
    "auto_round:auto_awq": {"quant_method": "awq"},
    **{
        name: {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
        for name in ("auto_round", "auto_round:gptqmodel")
    },
}
# What decoding raises where the tensors are not what the config says.
MALFORMED = (LookupError, RuntimeError, ValueError, TypeError, AttributeError, ZeroDivisionError, re.error)


class Unsupported(BitpressError):
    """A checkpoint, or a part of one, that may be sound but is of a kind that bitpress does not decode."""


class QuantizedTensors:
    """Tells the quantized linears among some tensors from the rest, and decodes them."""

    specs: dict[str, Spec]

    def __init__(self, quantization: Json) -> None:
        self.quantization, self.format = quantization, FORMATS[_format_name(quantization) or ""]()
        self.layout = cache(self.format.layout)
        marker = f".{self.format.marker}"
        self.linears: dict[str, list[str]] = {n.removesuffix(marker): [] for n in self.specs if n.endswith(marker)}
        """The tensors of each quantized linear, but for its bias."""
        self.kv_scales: list[str] = []
        self.others: list[str] = []
        kv_endings = tuple(f".{part}" for part in self.format.kv_scales or ())
        for name in self.specs:
            owners = (name.rsplit(".", depth)[0] for depth in (1, 2, 3) if not name.endswith(".bias"))
            owner = next((owner for owner in owners if owner in self.linears), "")
            (self.kv_scales if name.endswith(kv_endings) else self.linears.get(owner, self.others)).append(name)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        raise NotImplementedError

    def read_linears(self, names: Iterable[str]) -> dict[str, dict[str, Tensor]]:
        """The tensors of each, by what follows its name."""
        wanted = {name: self.linears[name] for name in names}
        tensors = self.read(key for keys in wanted.values() for key in keys)
        return {name: {key.removeprefix(f"{name}."): tensors[key] for key in keys} for name, keys in wanted.items()}

    def linear(self, name: str) -> tuple[Scheme, Quantized]:
        return self.decode(name, self.read_linears([name])[name])

    def decode(self, name: str, parts: Mapping[str, Tensor]) -> tuple[Scheme, Quantized]:
        try:
            scheme = self.format.recognize(self.quantization, name, parts)
            weight = self.format.decode(parts, scheme, self.quantization)
            known = self.layout(weight.shape, scheme, torch.float32)
            if unknown := parts.keys() - known.keys() - set(self.format.optional):
                raise BitpressError(f"{name} has {listing(sorted(unknown))}, for which its config has no place.")
            return scheme, _regrouped(weight, parts.get("g_idx", parts.get("weight_g_idx")))
        except Unreadable as what:
            raise Unsupported(f"{name} has {what}, which bitpress does not decode.") from None
        except MALFORMED as error:
            raise BitpressError(
                f"{name} does not follow the {self.format.name} format ({type(error).__name__}: {gist(error)}). "
                "Check that config.json belongs to these weights."
            ) from error


class QuantizedCheckpoint(Stored, QuantizedTensors):
    def __init__(self, location: Location) -> None:
        if not is_quantized(location):
            raise Unsupported(
                f"{location.name} is in none of the formats {', '.join(FORMATS)}. "
                "To quantize a model, use `bitpress quantize`."
            )
        Stored.__init__(self, location)
        quantization = _quantization_config(location)
        self._views = FORMATS[_format_name(quantization) or ""]().views(self.specs, self.config)
        viewed = {name: self._spec_of(view) for name, view in self._views.items()}
        hidden = {name for view in self._views.values() for name in view.stored}
        self.specs = {name: spec for name, spec in self.specs.items() if name not in hidden} | viewed
        QuantizedTensors.__init__(self, quantization)
        if not self.linears:
            raise Unsupported(f"{location.name} holds no linear in the {self.format.name} format.")

    def read(self, names: Iterable[str], mapped: bool = False) -> dict[str, Tensor]:
        views = {name: self._views.get(name) for name in names}
        tensors = super().read((name for name, view in views.items() if view is None), mapped)
        stored = super().read({part for view in views.values() if view for part in view.stored}, mapped=True)
        for name, view in views.items():
            if view:
                parts = [stored[part] if view.member is None else stored[part][view.member] for part in view.stored]
                tensors[name] = torch.cat(parts)
        return tensors

    def _spec_of(self, view: View) -> Spec:
        if lost := [name for name in view.stored if name not in self.specs]:
            raise BitpressError(f"{self.location.name} lacks {listing(lost)}. Download it again.")
        (height, *rest), dtype = self.specs[view.stored[0]]
        return Spec((height * len(view.stored), *rest) if view.member is None else tuple(rest), dtype)

    def left(self) -> list[str]:
        """The linears in floating point. A head that is tied to the embeddings has no tensor, but is one of them."""
        matrices = [name for name in self.others if len(self.specs[name].shape) == 2 and name.endswith(".weight")]
        modules = [name.removesuffix(".weight") for name in matrices] + ["lm_head"]
        return [name for name in dict.fromkeys(modules) if not name.endswith(_EMBEDDINGS) and name not in self.linears]


def is_quantized(location: Location) -> bool:
    """Whether its config names one of the formats."""
    return _format_name(_quantization_config(location)) is not None


def _regrouped(weight: Quantized, groups: Tensor | None) -> Quantized:
    """Act-order scatters each group over the inputs. This brings their codes together again."""
    if groups is None:
        return weight
    inputs, (ordered, order) = weight.shape[1], groups.long().sort(stable=True)
    if not torch.equal(ordered, torch.arange(inputs, device=groups.device) // weight.grid.group_width(inputs)):
        raise ValueError("its g_idx does not give each group the same number of inputs")
    in_order = (ordered == groups).all()
    return weight if in_order else replace(weight, codes=weight.codes[:, order], places=order.argsort())


def _format_name(quantization: Json) -> str | None:
    method = str(quantization.get("quant_method")).lower()
    return next((name for name, format in FORMATS.items() if method in format.quant_methods), None)


def _quantization_config(location: Location) -> Json:
    """Older tools leave config.json as it was, and write a file beside it."""
    folder, config = location.folder, read_json(location.folder / "config.json")
    if isinstance(of_mlx := config.get("quantization"), dict) and "group_size" in of_mlx:
        return of_mlx | {"quant_method": "mlx"}
    if found := quantization_in(config):
        if not isinstance(found, dict):
            raise BitpressError(f"quantization_config in {folder / 'config.json'} is no JSON object. Restore it.")
        packing = _AUTO_ROUND.get(found.get("packing_format", ""), {})
        return found | found.get("quantization", {}) | (packing if "round" in str(found.get("quant_method")) else {})
    if (folder / "hf_quant_config.json").exists():
        return read_json(folder / "hf_quant_config.json").get("quantization", {}) | {"quant_method": "modelopt"}
    if (folder / "quantize_config.json").exists():
        return {"quant_method": "gptq"} | read_json(folder / "quantize_config.json")
    return {}

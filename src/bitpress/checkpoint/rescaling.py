"""`bitpress_smoothing.json`: the factors that smoothing folded into an output, which an adapter has to follow."""

import base64
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import BitpressError
from ..runtime.devices import to_host
from .location import Location, read_json

FILE = "bitpress_smoothing.json"
VERSION = 1

Entries = dict[str, list[str | None]]
"""For each tensor that was rescaled, by its name in the source, the keys of its two vectors."""


class Rescaling(NamedTuple):
    """A matrix `W` became `W * inputs / outputs[:, None]`."""

    inputs: Tensor | None
    outputs: Tensor | None


def encode(rescaled: Mapping[str, Rescaling]) -> tuple[Entries, dict[str, str]]:
    """Stores each distinct vector once, in float32 and base64, as siblings and experts share most of them."""
    vectors: dict[str, str] = {}
    distinct = dict.fromkeys(vector for both in rescaled.values() for vector in both if vector is not None)
    on_host = dict(zip(distinct, to_host(distinct)(), strict=True))

    def key(vector: Tensor | None) -> str | None:
        if vector is None:
            return None
        raw = on_host[vector].float().numpy().tobytes()
        vectors[digest := hashlib.sha256(raw).hexdigest()[:16]] = base64.b64encode(raw).decode()
        return digest

    return {name: list(map(key, both)) for name, both in rescaled.items()}, vectors


def write(folder: Path, tensors: Entries, vectors: dict[str, str]) -> None:
    with (folder / FILE).open("w") as file:
        json.dump({"version": VERSION, "tensors": tensors, "vectors": vectors}, file, sort_keys=True)


def read(checkpoint: Location) -> dict[str, Rescaling]:
    stored = read_json(checkpoint.folder / FILE)
    try:
        if stored["version"] != VERSION:
            raise ValueError("a later bitpress wrote it")
        raw = {key: bytearray(base64.b64decode(text)) for key, text in stored["vectors"].items()}
        vectors = {None: None} | {key: torch.frombuffer(one, dtype=torch.float32) for key, one in raw.items()}
        return {name: Rescaling(*(vectors[key] for key in keys)) for name, keys in stored["tensors"].items()}
    except (LookupError, ValueError, TypeError, AttributeError) as error:
        raise BitpressError(f"{checkpoint.folder / FILE} cannot be read ({error}). Restore it.") from None

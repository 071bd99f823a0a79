"""Anybody's GGUF file as a quantized checkpoint, with its tensors under the names that transformers gives them."""

import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ...checkpoint import Spec
from ...checkpoint.location import Location
from ...config.options import Options, StrPath, expanded
from ...errors import BitpressError, gist
from ...model.config_only import ConfigOnlySource
from ...model.ends import ends_of
from ...model.lazy import LazyModel, open_model
from ...model.linears import Linear, find_linears
from ...runtime.devices import CPU
from ..containers.gguf import FLOATS, GgufFiles
from ..reader import MALFORMED, QuantizedCheckpoint, QuantizedTensors, Unsupported
from .arrangement import Arrangement, by_architecture
from .header import Header
from .hyperparameters import config_from
from .template import by_template


def arrangement_of(lazy: LazyModel, linears: Sequence[Linear], template: StrPath | None) -> Arrangement:
    ends = ends_of(lazy)
    found = by_architecture(lazy, ends) if template is None else by_template(lazy, ends, expanded(template))
    found.add_linears(lazy, linears, ends)
    return found


class GgufCheckpoint(QuantizedCheckpoint):
    """`lazy` is the model that the file should hold. What the file lacks, or has in another shape, is left out."""

    def __init__(self, name: str, header: Header, lazy: LazyModel, template: StrPath | None = None) -> None:
        source, linears = lazy.source, find_linears(lazy)[0]
        self.location = Location(source.location.folder, name, None)
        self.config, self.dtype = source.config, source.dtype
        self.header, self.arrangement = header, arrangement_of(lazy, linears, template)
        pieces = self.arrangement.pieces

        self.specs = {name: Spec(spec.shape, torch.float32) for name, spec in source.specs.items() if self._types(name)}
        if template is not None:  # the file has these as the template does, which `against_source` sees to
            self.specs |= {name: spec for name, spec in source.specs.items() if name not in pieces}
        matrices = {linear.name: (linear.origin, linear.shape[0]) for linear in linears}
        ends = filter(None, ends_of(lazy)[:2])
        matrices |= {end.removesuffix(".weight"): (end, source.specs[end].shape[0]) for end in ends}
        of_origin, types = cache(self._types), {}
        # A matrix whose parts differ in type, or that the file has transposed, is read as floats.
        for module, (origin, outputs) in matrices.items():
            blocks = f"{module}.blocks"
            if len(self._types(blocks)) == 1 and of_origin(origin) and of_origin(origin).isdisjoint(FLOATS):
                entry = header.tensors[pieces[blocks][0].tensor]
                self.specs[blocks], types[module] = Spec((outputs, entry.row_bytes), torch.uint8), entry.type
                self.specs.pop(origin, None)
        self._files = GgufFiles(header, pieces, self.specs, source)
        QuantizedTensors.__init__(self, {"quant_method": "gguf", "types": types})

    def read(self, names: Iterable[str], mapped: bool = False) -> dict[str, Tensor]:
        return self._files.read(names)

    def read_part(self, name: str, part: slice) -> Tensor:
        return self.read([name])[name][part]

    def download(self, report: Callable[[float], None] = lambda _: None) -> None:
        """It is here already."""

    def _types(self, name: str) -> set[str]:
        """Those of the file's tensors that hold one of the model's. There are none unless it holds all of that."""
        found, wanted = self.header.tensors, self.arrangement.tensors
        tensors = {piece.tensor for piece in self.arrangement.pieces.get(name, ())}
        whole = all(tensor in found and found[tensor].sides == wanted[tensor].sides for tensor in tensors)
        return {found[tensor].type for tensor in tensors if whole}


@contextmanager
def described_model(name: str, header: Header, options: Options) -> Iterator[LazyModel]:
    """The model that the file's own metadata describes. Its config lies in a temporary folder."""
    architecture = str(header.get("general.architecture"))
    shapes = {name: entry.shape for name, entry in header.tensors.items()}
    try:
        config = config_from(architecture, header.settings(), shapes, GgufFiles(header).whole)
    except MALFORMED as error:
        raise BitpressError(f"The metadata of {name} is incomplete ({type(error).__name__}: {gist(error)}).") from error
    if config is None:
        raise Unsupported(f"bitpress cannot build the {architecture} model of {name} from its metadata.")
    config |= {f"{kind}_token_id": header.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos")}
    with tempfile.TemporaryDirectory(prefix="bitpress-") as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield open_model(ConfigOnlySource(Location(Path(folder), name, None), False), options, CPU, to_run=False)

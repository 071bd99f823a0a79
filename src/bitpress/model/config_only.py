"""A source of which there is only a config: its tensors are those that transformers would save."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ..checkpoint import Spec
from ..checkpoint.location import Location, NoWeights
from ..checkpoint.source import FLOATS, Source, Stored
from .building import build


class ConfigOnlySource(Source):
    def __init__(self, location: Location, trust_remote_code: bool, names: Collection[str] = ()) -> None:
        """`names` are those of the tensors in the folder, which may tell the head."""
        self._trust_remote_code, self._encoded, self._names, self.notes = trust_remote_code, {}, names, []
        Stored.__init__(self, location)

    @property
    def names(self) -> Collection[str]:
        return self._names

    def read(self, names: Iterable[str], mapped: bool = False) -> dict[str, Tensor]:
        raise NoWeights(f"{self.location.name} has no weights to read.")

    def same(self, first: str, second: str) -> bool:
        return True

    def _list(self) -> dict[str, Spec]:
        configs = (self.config, self.config.get("text_config") or {})
        named = (getattr(torch, str(config.get(key)), None) for config in configs for key in ("dtype", "torch_dtype"))
        dtype = next((dtype for dtype in named if dtype in FLOATS), torch.bfloat16)
        model = build(self, dtype, self._trust_remote_code)
        state = {name: x for name, x in model.state_dict().items() if name not in model.all_tied_weights_keys}
        return {name: Spec.of(x) for name, x in revert_weight_conversion(model, state).items()}

"""The keys and values that attention would put in an engine's cache."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import OptionError
from .skeleton import Skeleton


@dataclass(frozen=True)
class Attention:
    name: str
    """As the source spells it."""
    module: str
    block: int


def find_attention(skeleton: Skeleton) -> list[Attention]:
    if getattr(skeleton.model.config.get_text_config(), "kv_lora_rank", None):
        raise OptionError("Engines cache this model's attention in a latent form. Leave out --kv-cache.")
    found = []
    for path, module in skeleton.model.named_modules():
        keys = [skeleton.origins.get(f"{path}.{part}.weight") for part in ("k_proj", "qkv_proj")]
        origins, block = keys[0] or keys[1], skeleton.block_of(path)
        if origins and block is not None and _cache_keyword(module):
            found.append(Attention(origins[0].name.rsplit(".", 2)[0], path, block))
    if not found:
        raise OptionError("This model has no attention whose cache scales engines would find. Leave out --kv-cache.")
    return found


def _cache_keyword(module: nn.Module) -> str:
    keywords = inspect.signature(type(module).forward).parameters
    return next((name for name in ("cache", "past_key_values", "past_key_value") if name in keywords), "")


class _Recorder:
    """Stands in for the cache, and keeps nothing but the largest key and value."""

    def __init__(self) -> None:
        self.peaks = torch.zeros(2)

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        peaks = torch.stack([keys.abs().max(), values.abs().max()]).float()
        self.peaks = torch.maximum(self.peaks.to(peaks), peaks)
        return keys, values

    def step_in(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {_cache_keyword(module): self}


@contextmanager
def recording_caches(model: nn.Module, attentions: Iterable[Attention]) -> Iterator[dict[Attention, _Recorder]]:
    recorders = {attention: _Recorder() for attention in attentions}
    with ExitStack() as hooks:
        for attention, recorder in recorders.items():
            module = model.get_submodule(attention.module)
            hooks.enter_context(module.register_forward_pre_hook(recorder.step_in, with_kwargs=True))
        yield recorders

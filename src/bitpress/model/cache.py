"""The keys and values that attention would put in an engine's cache."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..errors import OptionError
from .lazy import LazyModel
from .padding import real_rows

Update = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From keys and values to those that attention then uses."""


@dataclass(frozen=True)
class Attention:
    name: str
    """As the source spells it."""
    module: str
    block: int


def find_attention(lazy: LazyModel, only: int | None = None) -> list[Attention]:
    """The attention modules of the model, which must have some, or of `only` one block."""
    if getattr(lazy.model.config.get_text_config(), "kv_lora_rank", None) and only is None:
        raise OptionError("Engines cache this model's attention in a latent form. Leave out --kv-cache.")
    found = []
    for path, module in lazy.model.named_modules():
        keys = [lazy.origins.get(f"{path}.{part}.weight") for part in ("k_proj", "qkv_proj")]
        origins, block = keys[0] or keys[1], lazy.block_of(path)
        if origins and block is not None and only in (None, block) and _cache_keyword(module):
            found.append(Attention(origins[0].name.rsplit(".", 2)[0], path, block))
    if not found and only is None:
        raise OptionError("This model has no attention whose cache scales engines would find. Leave out --kv-cache.")
    return found


def _cache_keyword(module: nn.Module) -> str:
    keywords = inspect.signature(type(module).forward).parameters
    return next((name for name in ("cache", "past_key_values", "past_key_value") if name in keywords), "")


class CacheObserver:
    """An `Update` that keeps nothing but the largest key and value."""

    def __init__(self) -> None:
        self.amax = torch.zeros(2)

    def __call__(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        amax = torch.stack([real_rows(x.transpose(1, 2)).abs().max() for x in (keys, values)]).float()
        self.amax = torch.maximum(self.amax.to(amax), amax)
        return keys, values


@contextmanager
def caching_with(model: nn.Module, updates: Mapping[str, Update]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, update in updates.items():
            hooks.enter_context(cache_through(model.get_submodule(name), update))
        yield


def cache_through(attention: nn.Module, update: Update) -> RemovableHandle:
    """The module's keys and values go through `update` on their way to the cache, whether or not it is given one."""
    keyword = _cache_keyword(attention)

    def step_in(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {keyword: _Through(update, kwargs.get(keyword))}

    return attention.register_forward_pre_hook(step_in, with_kwargs=True)


class _Through:
    def __init__(self, update: Update, cache: Any) -> None:
        self._update, self._cache = update, cache

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        both = self._update(keys, values)
        return both if self._cache is None else self._cache.update(*both, *args, **kwargs)

    def get_seq_length(self, *args: Any) -> int:
        return 0 if self._cache is None else self._cache.get_seq_length(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

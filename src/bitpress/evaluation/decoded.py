"""A checkpoint as a model that runs: one block at a time, with its activations rounded as an engine would."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ..checkpoint.source import Source
from ..config.options import Options
from ..errors import BitpressError, listing
from ..formats.reader import QuantizedCheckpoint, QuantizedTensors
from ..grids import WHOLE, Fp8Grid, Quantized
from ..model.cache import Update, caching_with, find_attention
from ..model.config_only import ConfigOnlySource
from ..model.ends import parts_of
from ..model.interception import Integers, MatmulInterceptor
from ..model.lazy import LazyModel, open_model
from ..model.linears import Linear, find_linears
from ..model.rounding import Rounding
from ..runtime.devices import CPU, for_packing, moved

Adjust = Callable[[Linear, Quantized], Quantized]
"""Changes a weight before it is decoded."""


class Decoded:
    """`store` holds the tensors, under any names that transformers would take. `linears` are those of `lazy`."""

    def __init__(
        self,
        lazy: LazyModel,
        linears: Sequence[Linear],
        store: QuantizedTensors | Source,
        device: torch.device,
        adjust: Adjust = lambda _, weight: weight,
    ) -> None:
        self.lazy, self._store, self._device, self._adjust = lazy, store, device, adjust
        self._quantized = store if isinstance(store, QuantizedTensors) else None
        self._packed = self._quantized.linears if self._quantized else {}
        offered = [
            *(self._quantized.others if self._quantized else store.specs),
            *(f"{x}.weight" for x in self._packed),
        ]
        self.linears, self._as_loaded = linears, set(offered)
        self.stored_as, self.strays = _match(lazy, linears, offered)
        """The store's name for each tensor, by the source's; and the store's tensors that are none of the model's."""
        self.blocks: list[dict[Linear, str]] = [{} for _ in lazy.blocks]
        """The linears that the store has one by one, quantized or not, with their names there."""
        for linear in linears:
            if name := self.stored_as.get(f"{linear.name}.weight"):
                self.blocks[linear.block][linear] = name.removesuffix(".weight")
        self.least_bits = 16.0
        """The fewest bits of any weight decoded so far."""

    @classmethod
    def of(cls, lazy: LazyModel, store: QuantizedTensors | Source, device: torch.device) -> Self:
        return cls(lazy, find_linears(lazy)[0], store, device)

    @classmethod
    def alone(cls, stored: QuantizedCheckpoint, options: Options) -> Self:
        """A checkpoint with no source at hand: its own config says where each tensor belongs."""
        source = ConfigOnlySource(stored.location, options.trust_remote_code, stored.names)
        return cls.of(open_model(source, options, CPU, to_run=False), stored, CPU)

    @property
    def outside(self) -> dict[str, str]:
        """As in `Contents`."""
        return parts_of(self.lazy, self._packed.keys() - {name for block in self.blocks for name in block.values()})

    def missing(self) -> list[str]:
        """The model's tensors that the store lacks, by the source's names."""
        lazy, linears = self.lazy, self.linears
        stacked = {one.parameter for one in linears if one.stacked_in_source and one in self.blocks[one.block]}
        split = [linear for linear in linears if linear.parameter in stacked]
        names = [
            f"{linear.name}.{part}" for linear in split for part in ("weight", "bias")[: 1 + bool(linear.stacked_bias)]
        ]
        whole = lazy.origins.keys() - stacked - {linear.stacked_bias for linear in split} - self._as_loaded
        names += [origin.name for name in whole if lazy.is_needed(name) for origin in lazy.origins[name]]
        return sorted({name for name in names if name not in self.stored_as})

    def require_all(self, name: str) -> None:
        if lost := self.missing():
            raise BitpressError(f"{name} lacks {listing(lost)}. Is it of this source? `bitpress check` says more.")

    def require_linears(self, parameters: Collection[str], name: str) -> None:
        """Raise unless all linears of these parameters are quantized, or an expert of a stack would stay unwritten."""
        needed = (linear for linear in self.linears if linear.parameter in parameters)
        if lost := [one.name for one in needed if self.blocks[one.block].get(one) not in self._packed]:
            raise BitpressError(f"{name} lacks the quantized {listing(lost)}. `bitpress check` says more.")

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """`names` are the source's, whatever the store calls these tensors."""
        wanted = {name: self.stored_as.get(name) for name in names}
        if lost := [name for name, stored in wanted.items() if stored is None]:
            raise BitpressError(f"The checkpoint has {listing(lost)} in another arrangement than the source.")
        stored = {name: one for name, one in wanted.items() if one is not None}
        tensors = self._store.read(one for one in stored.values() if one.removesuffix(".weight") not in self._packed)
        for name in set(stored.values()) - tensors.keys():
            assert self._quantized is not None
            tensors[name] = self._quantized.linear(name.removesuffix(".weight"))[1].effective()
        return {name: tensors[one] for name, one in stored.items()}

    @contextmanager
    def block(
        self, index: int, holds: Callable[[Linear], bool] = lambda _: True, integers: Integers = None
    ) -> Iterator[MatmulInterceptor]:
        """Load a block from the checkpoint. Inside the interceptor that this yields, its inputs are rounded too."""
        lazy, linears = self.lazy, {one: name for one, name in self.blocks[index].items() if holds(one)}
        filled = {linear.parameter for linear in linears if not linear.rearranged}
        filled |= {linear.stacked_bias for linear in linears if linear.stacked_bias}
        for parameter in filled:
            lazy.allocate(parameter, self._device)
        tensors, inputs = {}, {}
        for linear, weight, rounding in self.weights(linears):
            if linear.rearranged:
                tensors[linear.origin] = weight
            else:
                linear.cut(linear.stored(lazy.model)).copy_(weight)
            if linear.stacked_bias:
                (bias,) = self.read([f"{linear.name}.bias"]).values()
                linear.cut_bias(lazy.model.get_parameter(linear.stacked_bias).detach()).copy_(moved(bias, self._device))
            inputs[linear.slot] = rounding
        tensors |= self.read(name for name in lazy.sources(index, filled) if name not in tensors)
        lazy.load(index, tensors, self._device, filled)
        del tensors
        altered = {slot: alter for slot, alter in inputs.items() if alter}
        with caching_with(lazy.model, self.cache_roundings(index)):
            intercepted = linears if altered or integers else ()
            yield MatmulInterceptor(lazy.model, intercepted, in_bf16=lazy.in_bf16, integers=integers, inputs=altered)
        lazy.release_block(index)

    def weights(self, linears: Mapping[Linear, str]) -> Iterator[tuple[Linear, Tensor, Rounding | None]]:
        """Yields each weight `[out, in]`. A factor that the engine multiplies the input by is in the weight."""
        packed = [name for name in linears.values() if name in self._packed]
        parts = self._quantized.read_linears(packed) if self._quantized else {}
        for linear, name in linears.items():
            if self._quantized and name in parts:
                # Shapes are stored in int64, and are of use on the host.
                place = for_packing(self._device)
                own = {part: x if x.dtype == torch.int64 else moved(x, place) for part, x in parts.pop(name).items()}
                scheme, found = self._quantized.decode(name, own)
                self.least_bits = min(self.least_bits, scheme.bits)
                weight, grid = self._adjust(linear, found).effective(), scheme.activations
                alter = Rounding(grid, found.input_scale, found.input_factor) if grid else None
            else:
                (weight,), alter = self.read([f"{linear.name}.weight"]).values(), None
                weight = weight.T if linear.transposed and linear.expert is None else weight
            if weight.shape != linear.shape:
                raise BitpressError(f"{name} is {list(weight.shape)}, but {list(linear.shape)} in the source model.")
            yield linear, weight, alter

    def cache_roundings(self, index: int) -> dict[str, Update]:
        if not (self._quantized and self._quantized.kv_scales):
            return {}
        roundings: dict[str, Update] = {}
        for attention in find_attention(self.lazy, index):
            names = [f"{attention.name}.{part}" for part in self._quantized.format.kv_scales or ()]
            if all(name in self._store.specs and self._store.specs[name].numel == 1 for name in names):
                scales = [moved(scale.float(), self._device) for scale in self._store.read(names).values()]
                roundings[attention.module] = partial(_rounded_cache, scales)
        return roundings


def _rounded_cache(scales: list[Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    grid = Fp8Grid(WHOLE, height=WHOLE)
    return Rounding(grid, scales[0])(keys), Rounding(grid, scales[1])(values)


def _match(lazy: LazyModel, linears: Sequence[Linear], offered: list[str]) -> tuple[dict[str, str], list[str]]:
    wanted = {origin.name: None for origins in lazy.origins.values() for origin in origins}
    spellings = {f"{linear.module}.weight": f"{linear.name}.weight" for linear in linears if not linear.rearranged}
    spellings |= {f"{x.module}.bias": f"{x.name}.bias" for x in linears if x.stacked_bias}
    wanted |= dict.fromkeys(spellings.values())
    found = {name: name for name in offered if name in wanted}
    strays = []
    if unknown := [name for name in offered if name not in wanted]:
        spellings |= {lazy.renamed(name): name for name in wanted if name not in found}
        for name in unknown:
            if (own := spellings.get(lazy.renamed(name))) and own not in found:
                found[own] = name
            elif lazy.renamed(name) not in lazy.origins:
                strays.append(name)
    for pair in lazy.model.all_tied_weights_keys.items():  # either of the two stands for both
        names = [lazy.origins[name][0].name for name in pair if name in lazy.origins]
        if held := [*(found[name] for name in names if name in found), *(name for name in pair if name in unknown)]:
            found = dict.fromkeys(names, held[0]) | found
    return found, strays

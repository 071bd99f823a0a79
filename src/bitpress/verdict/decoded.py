"""A checkpoint as a model that runs: one block at a time, with its activations rounded as an engine would."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Self

import torch
from torch import Tensor

from ..checkpoint.source import Source
from ..devices import for_packing
from ..errors import BitpressError, listing
from ..formats.reader import QuantizedTensors
from ..grids import WHOLE, Fp8Grid, Grid
from ..methods.rtn import rtn
from ..model.cache import Update, caching_with, find_attention
from ..model.linears import Linear, find_linears
from ..model.skeleton import Skeleton
from ..model.watch import Integers, Watch

Rounding = Callable[[Tensor], Tensor]
"""What an engine does to a linear's input."""


class Decoded:
    """`store` holds the tensors, under any names that transformers would take. `linears` are those of the skeleton."""

    def __init__(
        self, skeleton: Skeleton, linears: Sequence[Linear], store: QuantizedTensors | Source, device: torch.device
    ) -> None:
        self.skeleton, self._store, self._device = skeleton, store, device
        self._quantized = store if isinstance(store, QuantizedTensors) else None
        self._packed = self._quantized.linears if self._quantized else {}
        offered = [
            *(self._quantized.others if self._quantized else store.specs),
            *map("{}.weight".format, self._packed),
        ]
        self.linears, self._as_loaded = linears, set(offered)
        self.stored_as, self.strays = _match(skeleton, linears, offered)
        """The store's name for each tensor, by the source's; and the store's tensors that are none of the model's."""
        self.blocks: list[dict[Linear, str]] = [{} for _ in skeleton.blocks]
        """The linears that the store has one by one, quantized or not, with their names there."""
        for linear in linears:
            if name := self.stored_as.get(f"{linear.name}.weight"):
                self.blocks[linear.block][linear] = name.removesuffix(".weight")
        self.least_bits = 16.0
        """Of the weights decoded so far."""

    @classmethod
    def of(cls, skeleton: Skeleton, store: QuantizedTensors | Source, device: torch.device) -> Self:
        return cls(skeleton, find_linears(skeleton)[0], store, device)

    def missing(self) -> list[str]:
        """The model's tensors that the store lacks, by the source's names."""
        skeleton, linears = self.skeleton, self.linears
        stacked = {
            linear.parameter for linear in linears if linear.stacked_in_source and linear in self.blocks[linear.block]
        }
        split = [linear for linear in linears if linear.parameter in stacked]
        names = [
            f"{linear.name}.{part}" for linear in split for part in ("weight", "bias")[: 1 + bool(linear.stacked_bias)]
        ]
        whole = skeleton.origins.keys() - stacked - {linear.stacked_bias for linear in split} - self._as_loaded
        names += [origin.name for name in whole if skeleton.is_needed(name) for origin in skeleton.origins[name]]
        return sorted({name for name in names if name not in self.stored_as})

    def require_all(self, name: str) -> None:
        if lost := self.missing():
            raise BitpressError(f"{name} lacks {listing(lost)}. Is it of this source? `bitpress check` says more.")

    def require_linears(self, parameters: Collection[str], name: str) -> None:
        """That all the linears of these parameters are quantized, so that no expert of a stack is left unwritten."""
        needed = (linear for linear in self.linears if linear.parameter in parameters)
        if lost := [one.name for one in needed if self.blocks[one.block].get(one) not in self._packed]:
            raise BitpressError(f"{name} lacks the quantized {listing(lost)}. `bitpress check` says more.")

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """By the source's names."""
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
    ) -> Iterator[Watch]:
        """Load a block into the skeleton. It is the checkpoint's while it runs inside what this yields."""
        skeleton, linears = self.skeleton, {one: name for one, name in self.blocks[index].items() if holds(one)}
        filled = {linear.parameter for linear in linears if not linear.rearranged}
        filled |= {linear.stacked_bias for linear in linears if linear.stacked_bias}
        for parameter in filled:
            skeleton.allocate(parameter, self._device)
        tensors, inputs = {}, {}
        for linear, weight, rounding in self.weights(linears):
            if linear.rearranged:
                tensors[linear.origin] = weight
            else:
                linear.cut(linear.stored(skeleton.model)).copy_(weight)
            if linear.stacked_bias:
                (bias,) = self.read([f"{linear.name}.bias"]).values()
                linear.cut_bias(skeleton.model.get_parameter(linear.stacked_bias).detach()).copy_(bias)
            inputs[linear.slot] = rounding
        tensors |= self.read(name for name in skeleton.sources(index, filled) if name not in tensors)
        skeleton.load(index, tensors, self._device, filled)
        del tensors
        altered = {slot: alter for slot, alter in inputs.items() if alter}
        with caching_with(skeleton.model, self.cache_roundings(index)):
            watched = linears if altered or integers else ()
            yield Watch(skeleton.model, watched, halved=skeleton.halved, integers=integers, inputs=altered)
        skeleton.release_block(index)

    def weights(self, linears: Mapping[Linear, str]) -> Iterator[tuple[Linear, Tensor, Rounding | None]]:
        """Each as `[out, in]`. A factor that the engine multiplies the input by is in the weight."""
        packed = [name for name in linears.values() if name in self._packed]
        parts = self._quantized.read_linears(packed) if self._quantized else {}
        for linear, name in linears.items():
            if self._quantized and name in parts:
                scheme, found = self._quantized.decode(
                    name, {k: x.to(for_packing(self._device)) for k, x in parts.pop(name).items()}
                )
                self.least_bits = min(self.least_bits, scheme.bits)
                weight, grid = found.effective(), scheme.activations
                alter = partial(_rounded, grid, found.input_scale, found.input_factor) if grid else None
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
        for attention in find_attention(self.skeleton, index):
            names = [f"{attention.name}.{part}" for part in self._quantized.format.kv_scales or ()]
            if all(name in self._store.specs and self._store.specs[name].numel == 1 for name in names):
                scales = [scale.float().to(self._device) for scale in self._store.read(names).values()]
                roundings[attention.module] = partial(_rounded_cache, scales)
        return roundings


def _rounded(grid: Grid, scale: Tensor | None, factor: Tensor | None, x: Tensor) -> Tensor:
    """It is `x * factor` that is rounded. Gradients pass as if nothing were."""
    rows = x.detach().reshape(-1, x.shape[-1])
    if not len(rows):
        return x
    groups = rows.shape[1] // grid.group_width(rows.shape[1])
    frame = None if scale is None else scale.to(x.device).expand(1, len(rows), groups, 1)
    factor = None if factor is None else factor.to(x.device)
    rows = rtn((rows if factor is None else rows * factor)[None], grid, frame)[0].dequantize()
    rounded = (rows if factor is None else rows / factor).view(x.shape).to(x.dtype)
    return rounded + (x - x.detach()) if x.requires_grad else rounded


def _rounded_cache(scales: list[Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    grid = Fp8Grid(WHOLE, height=WHOLE)
    return _rounded(grid, scales[0], None, keys), _rounded(grid, scales[1], None, values)


def _match(skeleton: Skeleton, linears: Sequence[Linear], offered: list[str]) -> tuple[dict[str, str], list[str]]:
    wanted = {origin.name: None for origins in skeleton.origins.values() for origin in origins}
    spellings = {f"{linear.module}.weight": f"{linear.name}.weight" for linear in linears if not linear.rearranged}
    spellings |= {f"{x.module}.bias": f"{x.name}.bias" for x in linears if x.stacked_bias}
    wanted |= dict.fromkeys(spellings.values())
    found = {name: name for name in offered if name in wanted}
    strays = []
    if unknown := [name for name in offered if name not in wanted]:
        spellings |= {skeleton.renamed(name): name for name in wanted if name not in found}
        for name in unknown:
            if (own := spellings.get(skeleton.renamed(name))) and own not in found:
                found[own] = name
            elif skeleton.renamed(name) not in skeleton.origins:
                strays.append(name)
    for pair in skeleton.model.all_tied_weights_keys.items():  # either of the two stands for both
        names = [skeleton.origins[name][0].name for name in pair if name in skeleton.origins]
        if held := [*(found[name] for name in names if name in found), *(name for name in pair if name in unknown)]:
            found = dict.fromkeys(names, held[0]) | found
    return found, strays

"""Keeps NF4 weights in 4 bits inside a model, with bitsandbytes' kernels, so that PEFT can train adapters on them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ..errors import BitpressError
from ..formats.packing import pair_nibbles
from ..formats.reader import QuantizedCheckpoint
from ..model.linears import Linear

try:
    from bitsandbytes.functional import QuantState, dequantize_4bit
    from bitsandbytes.nn import Linear4bit, Params4bit
except ImportError:
    raise BitpressError("Loading nf4 needs the bitsandbytes library: pip install bitsandbytes") from None

aten = torch.ops.aten


def keep_packed(model: Any, stored: QuantizedCheckpoint, linears: Mapping[Linear, str]) -> None:
    """`linears` make up one parameter, and come with their names in the checkpoint."""
    first = next(iter(linears))
    path, _, attribute = first.parameter.rpartition(".")
    module = model.get_submodule(path)
    if type(module) is nn.Linear:
        model.set_submodule(path, _linear4bit(module, stored.read_linears(linears.values())[linears[first]]))
    else:
        setattr(module, attribute, nn.Parameter(_packed(module.get_parameter(attribute), stored, linears), False))
    model.is_loaded_in_4bit = True  # which PEFT looks for
    model.save_pretrained = _refuse_to_save


def _refuse_to_save(*_: object, **__: object) -> None:
    raise BitpressError("NF4 weights do not change, so the folder that they came from is their copy. Save the adapter.")


def _linear4bit(plain: nn.Linear, parts: dict[str, Tensor]) -> nn.Module:
    outputs, inputs = plain.weight.shape
    packed = Linear4bit(inputs, outputs, False, plain.weight.dtype, quant_type="nf4", device="meta")
    packed.weight = Params4bit.from_prequantized(parts.pop("weight"), parts, device="cpu", module=packed)
    packed.bias = plain.bias
    packed.support_avx512bf16_for_cpu = False  # or inference would repack the weight for good, with rounded scales
    return packed.train(plain.training)


def _packed(like: Tensor, stored: QuantizedCheckpoint, linears: Mapping[Linear, str]) -> "PackedNf4":
    weights = {linear: stored.linear(name)[1] for linear, name in linears.items()}
    first, weight = next(iter(weights.items()))
    rows = (like.mT if first.transposed else like).shape[:-1]
    codes = torch.empty(*rows, first.shape[1] // 2, dtype=torch.uint8)
    scales = torch.empty(*rows, weight.scales.shape[1])
    for linear, weight in weights.items():
        high_first = weight.codes.unflatten(1, (-1, 2)).flip(2).flatten(1)
        for whole, part in ((codes, pair_nibbles(high_first)), (scales, weight.scales)):
            linear.cut(whole.mT if linear.transposed else whole).copy_(part)
    return PackedNf4(codes, scales, weight.grid.levels.constants, like.dtype, first.transposed)


class PackedNf4(Tensor):
    """Stacked experts or a transposed weight, which bitsandbytes has no module for.

    To the model and to PEFT it is an ordinary frozen parameter. It is decoded for each operation, so what autograd
    keeps for the backward pass is packed too. Each expert has a mean of its own among its scales, so a stack keeps
    them in float32: 4.5 bits a weight.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls, codes: Tensor, scales: Tensor, levels: tuple[float, ...], dtype: torch.dtype, transposed: bool
    ) -> Any:
        like = torch.empty(*codes.shape[:-1], 2 * codes.shape[-1], device="meta")
        like = like.mT if transposed else like
        return Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=dtype, device=codes.device)

    def __init__(self, codes: Tensor, scales: Tensor, levels: tuple[float, ...], dtype: torch.dtype, transposed: bool):
        self.codes, self.scales, self.levels, self.transposed = codes, scales, levels, transposed

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if isinstance(args[0], cls) and (kept := args[0]._still_packed(func, args[1:], kwargs)) is not None:
            return kept
        if isinstance(args[0], cls) and func._schema.is_mutable:
            raise BitpressError("NF4 weights cannot be changed. To merge an adapter, merge it into the source model.")
        args, kwargs = tree_map_only(cls, cls.decoded, (args, kwargs))
        return func(*args, **kwargs)

    def decoded(self) -> Tensor:
        shape = torch.Size([*self.codes.shape[:-1], 2 * self.codes.shape[-1]])
        levels, size = self.scales.new_tensor(self.levels), shape[-1] // self.scales.shape[-1]
        state = QuantState(self.scales.flatten(), shape, levels, size, "nf4", self.dtype)
        weight = dequantize_4bit(self.codes.reshape(-1, 1), state).view(shape)
        return weight.mT if self.transposed else weight

    def element_size(self) -> float:  # type: ignore[override]
        """So that transformers' `get_memory_footprint` tells the truth."""
        return (self.codes.nbytes + self.scales.nbytes) / self.numel()

    def _still_packed(self, func: Any, args: Any, kwargs: Any) -> "PackedNf4 | None":
        """The result of an operation that only moves, casts, transposes or picks experts. None for any other."""
        codes, scales, dtype, transposed = self.codes, self.scales, self.dtype, self.transposed
        if func is aten._to_copy.default:
            codes, scales = (x.to(kwargs.get("device") or x.device) for x in (codes, scales))
            dtype = kwargs.get("dtype") or dtype
        elif func is aten.t.default or (
            func is aten.transpose.int and {self.dim() - side % self.dim() for side in args} == {1, 2}
        ):
            transposed = not transposed
        elif self.dim() == 3 and (
            (func is aten.select.int and args[0] == 0) or (func is aten.index.Tensor and len(args[0]) == 1)
        ):
            codes, scales = (func(x, *args) for x in (codes, scales))
        elif func not in (aten.detach.default, aten.alias.default):
            return None
        return PackedNf4(codes, scales, self.levels, dtype, transposed)

    # With these two, `model.to` replaces the whole parameter rather than its data.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], (self.levels, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], rest: Any, *_: object) -> "PackedNf4":
        return PackedNf4(inner["codes"], inner["scales"], *rest)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedNf4({list(self.shape)}, {self.dtype}, {self.device})"

"""Keeps NF4 weights in 4 bits inside a model, with bitsandbytes' kernels, so that PEFT can train adapters on them."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..errors import BitpressError
from ..formats.packing import pair_nibbles
from ..formats.reader import QuantizedCheckpoint
from ..model.linears import Linear

try:
    from bitsandbytes.functional import QuantState, dequantize_4bit
    from bitsandbytes.nn import Linear4bit, Params4bit
except ImportError:
    raise BitpressError("Loading nf4 needs the bitsandbytes library: pip install bitsandbytes") from None


def keep_packed(model: Any, stored: QuantizedCheckpoint, linears: Mapping[Linear, str]) -> None:
    """`linears` make up one parameter, and come with their names in the checkpoint."""
    first = next(iter(linears))
    path, _, attribute = first.parameter.rpartition(".")
    module = model.get_submodule(path)
    if type(module) is nn.Linear:
        model.set_submodule(path, _linear4bit(module, stored.read_linears(linears.values())[linears[first]]))
    else:
        _pack_parameter(module, attribute, stored, linears)
    model.is_loaded_in_4bit = True  # which PEFT looks for


def _linear4bit(plain: nn.Linear, parts: dict[str, Tensor]) -> nn.Module:
    packed = Linear4bit(
        plain.in_features, plain.out_features, False, plain.weight.dtype, quant_type="nf4", device="meta"
    )
    packed.weight = Params4bit.from_prequantized(parts.pop("weight"), parts, device="cpu", module=packed)
    packed.bias = plain.bias
    packed.support_avx512bf16_for_cpu = False  # or inference would repack the weight for good, with rounded scales
    return packed.train(plain.training)


def _pack_parameter(module: Any, attribute: str, stored: QuantizedCheckpoint, linears: Mapping[Linear, str]) -> None:
    """For stacked experts and transposed weights, which bitsandbytes has no module for."""
    like, codes, scales = module.get_parameter(attribute), {}, {}
    for linear, name in linears.items():
        weight = stored.linear(name)[1]
        codes[linear], scales[linear] = (
            pair_nibbles(weight.codes.unflatten(1, (-1, 2)).flip(2).flatten(1)),
            weight.scales,
        )
    transposed = linear.transposed
    shape = (like.mT if transposed else like).shape

    def stacked(parts: Mapping[Linear, Tensor]) -> Tensor:
        whole = parts[linear].new_empty(*shape[:-1], parts[linear].shape[1])
        for one, part in parts.items():
            one.cut(whole.mT if transposed else whole).copy_(part)
        return whole

    if not parametrize.is_parametrized(module):
        # Eager experts read the stack once for each expert. This has it decoded once for each call.
        module.forward = _cached(module.forward)
    setattr(module, attribute, nn.Parameter(stacked(codes).view(-1, 1), requires_grad=False))
    levels = torch.tensor(weight.grid.levels.constants)
    decoding = _Decoding(stacked(scales), levels, weight.grid.group_size, shape, like.dtype, transposed)
    parametrize.register_parametrization(module, attribute, decoding, unsafe=True)


def _cached(forward: Any) -> Any:
    return wraps(forward)(parametrize.cached()(forward))


class _Decoding(nn.Module):
    """Each expert has a mean of its own among its scales, so a stack keeps them in float32: 4.5 bits a weight."""

    scale_bits: Tensor

    def __init__(
        self, scales: Tensor, levels: Tensor, group_size: int, shape: torch.Size, dtype: torch.dtype, transposed: bool
    ) -> None:
        super().__init__()
        # As integers, so that they follow the model to a device, but not into a narrower type.
        self.register_buffer("scale_bits", scales.flatten().view(torch.int32))
        self._state = {"shape": shape, "code": levels, "blocksize": group_size, "quant_type": "nf4", "dtype": dtype}
        self._transposed = transposed

    def forward(self, codes: Tensor) -> Tensor:
        weight = dequantize_4bit(codes, QuantState(self.scale_bits.view(torch.float32), **self._state))
        return weight.mT if self._transposed else weight

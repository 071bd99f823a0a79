"""Sees the input of every product with a given weight, whatever module or function does the multiplying.

Hooks on `nn.Linear` would miss experts, which are slices of one parameter, and GPT-2's transposed weights. All of them
end in one of a few torch functions, with an operand that points into the parameter's memory.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..kernels import int8, int16
from ..runtime.devices import cpu_has_fast_int8, cpu_has_fast_int16
from .attention import attention
from .linears import Linear, Slot

# Where the input stands among each function's arguments. The weight comes next.
PRODUCTS: dict[Any, int] = {
    **dict.fromkeys([nn.functional.linear, torch.matmul, torch.mm, torch.bmm], 0),
    **dict.fromkeys([Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm], 0),
    **dict.fromkeys([torch.addmm, torch.baddbmm], 1),
}

Observe = Callable[[Slot, Tensor], None]
Integers = type[int8.Int8Linear] | type[int16.Int16Linear] | None


def fastest_integers(device: torch.device, *, rough: bool) -> Integers:
    """The integer matmul that is faster than floats here, if any. A `rough` one may have an error of 1%."""
    if device.type == "cpu" and rough and cpu_has_fast_int8():
        return int8.Int8Linear
    return int16.Int16Linear if device.type == "cpu" and cpu_has_fast_int16() else None


class MatmulInterceptor(TorchFunctionMode):
    """While entered, calls `observe(slot, input)` before each product with one of `linears`.

    `substitutes` are multiplied in place of the parameters that they are keyed by, and have the same shapes.
    `inputs` change what a product is given, and `tap` what it gives.
    With `in_bf16`, a float32 model does these products and its attention in bfloat16. Unlike autocast, which some
    models cannot run under, that changes the type of nothing that the model sees.
    Large products are done in `integers`, where that is accurate.
    """

    def __init__(
        self,
        model: nn.Module,
        linears: Iterable[Linear],
        observe: Observe | None = None,
        substitutes: Mapping[str, Tensor] | None = None,
        in_bf16: bool = False,
        integers: Integers = None,
        inputs: Mapping[Slot, Callable[[Tensor], Tensor]] | None = None,
        tap: Callable[[Slot, Tensor], Tensor] = lambda slot, output: output,
    ) -> None:
        super().__init__()
        self._inputs, self._tap = inputs, tap
        self._model, self._observe, self._substitutes, self._in_bf16 = model, observe, substitutes or {}, in_bf16
        self._integers = integers
        self._rounded: dict[object, int8.Int8Linear | int16.Int16Linear] = {}
        self._at = {linear.operand(linear.stored(model)).data_ptr(): linear for linear in linears}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            return attention(*args, **kwargs, in_bf16=self._in_bf16)
        place = PRODUCTS.get(func)
        if place is None or len(args) < place + 2 or not (linear := self._at.get(args[place + 1].data_ptr())):
            return func(*args, **kwargs)
        return self._tap(linear.slot, self._product(linear, func, args, kwargs))

    def _product(self, linear: Linear, func: Any, args: Any, kwargs: Any) -> Tensor:
        place = PRODUCTS[func]
        x, weight = args[place : place + 2]
        if self._observe:
            self._report(self._observe, linear, x, weight)
        if self._inputs and x.shape[-1] == linear.shape[1]:
            x = self._altered(self._inputs, linear, x, weight)
            args = (*args[:place], x, *args[place + 1 :])
        if (substitute := self._substitutes.get(linear.parameter)) is not None:
            offset = weight.storage_offset() - linear.stored(self._model).storage_offset()
            weight = substitute.as_strided(weight.shape, weight.stride(), offset)
            args = (*args[: place + 1], weight, *args[place + 2 :])
        if not kwargs and (output := self._in_integers(func, args)) is not None:
            return output
        if self._in_bf16 and x.dtype == torch.float32 and not kwargs:
            return _multiply(func, *(arg if arg is None else arg.bfloat16() for arg in args)).float()
        return func(*args, **kwargs) if kwargs else _multiply(func, *args)

    def _in_integers(self, func: Any, args: Any) -> Tensor | None:
        place = PRODUCTS[func]
        x, weight = args[place : place + 2]
        if self._integers is None or not int8.suits(weight, x.shape[:-1].numel()):
            return None
        rows, weight = x.reshape(-1, x.shape[-1]), weight if func is nn.functional.linear else weight.T
        if (key := (weight.data_ptr(), weight.shape, weight.stride())) not in self._rounded:
            self._rounded[key] = self._integers(weight, rows)
        if not self._rounded[key].accurate:
            return None
        output = self._rounded[key](rows).view(*x.shape[:-1], -1).to(x.dtype)
        biases = [bias for bias in (*args[:place], *args[place + 2 :]) if bias is not None]
        return output.add_(*biases) if biases else output

    def _altered(
        self, inputs: Mapping[Slot, Callable[[Tensor], Tensor]], first: Linear, x: Tensor, weight: Tensor
    ) -> Tensor:
        if weight.dim() == 2 or first.expert is None:
            return inputs[first.slot](x) if first.slot in inputs else x
        pairs = zip(x, weight, strict=True)
        return torch.stack([self._altered(inputs, self._at[matrix.data_ptr()], rows, matrix) for rows, matrix in pairs])

    def _report(self, observe: Observe, first: Linear, x: Tensor, weight: Tensor) -> None:
        if x.shape[-1] != first.shape[1]:
            return  # the weight is used the other way round
        if weight.dim() == 2 or first.expert is None:
            observe(first.slot, x)
            return
        # Every expert at once. Tokens that were not routed to an expert reach it as zeros.
        for rows, matrix in zip(x, weight, strict=False):
            if linear := self._at.get(matrix.data_ptr()):
                observe(linear.slot, rows[rows.any(-1)])


def _multiply(product: Any, *operands: Any) -> Tensor:
    """On a CPU, oneDNN compiles a bfloat16 product anew for each number of rows, which can take as long as the product.

    Experts and ragged rows bring a new number every time, so round it up.
    """
    place = PRODUCTS[product]
    x, weight = operands[place : place + 2]
    rows = x.shape[:-1].numel()
    uneven = x.is_cpu and x.dtype == torch.bfloat16 and rows % int8.ROW_MULTIPLE
    paddable = weight.dim() == 2 and all(addend.dim() <= 1 for addend in operands[:place])
    if not (uneven and paddable):
        return product(*operands)
    padded = torch.cat([x.reshape(rows, -1), x.new_zeros(-rows % int8.ROW_MULTIPLE, x.shape[-1])])
    return product(*operands[:place], padded, *operands[place + 1 :])[:rows].view(*x.shape[:-1], -1)

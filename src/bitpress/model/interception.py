"""Sees the input of every product with a given weight, whatever module or function does the multiplying.

Hooks on `nn.Linear` would miss experts, which are slices of one parameter, and GPT-2's transposed weights. All of them
end in one of a few torch functions, with an operand that points into the parameter's memory.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..kernels import int8, int8_avx2, int16
from ..kernels.groups import Groups
from ..runtime.devices import cpu_has_fast_int8, cpu_has_fast_int16
from .attention import attention
from .experts import grouped_product
from .linears import Linear, Slot
from .rounding import Rounding, round_groups

# Where the input stands among each function's arguments. The weight comes next.
PRODUCTS: dict[Any, int] = {
    **dict.fromkeys([nn.functional.linear, torch.matmul, torch.mm, torch.bmm, grouped_product], 0),
    **dict.fromkeys([Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm], 0),
    **dict.fromkeys([torch.addmm, torch.baddbmm], 1),
}

Observe = Callable[[str, Tensor, Groups | None], None]
"""Is given a parameter and its input, and for a stack of experts, whose tokens those are."""
IntegerLinear = int8.Int8Linear | int8_avx2.ByteLinear | int16.Int16Linear
Integers = type[IntegerLinear] | None


def fastest_integers(device: torch.device, *, rough: bool) -> Integers:
    """The integer matmul that is faster than floats here, if any. A `rough` one may have an error of 1%."""
    if device.type == "cpu" and cpu_has_fast_int16():
        return int8_avx2.ByteLinear if rough else int16.Int16Linear
    return int8.Int8Linear if device.type == "cpu" and rough and cpu_has_fast_int8() else None


class MatmulInterceptor(TorchFunctionMode):
    """While entered, calls `observe` before each product with one of `linears`. Their experts' stacks count as a whole.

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
        inputs: Mapping[Slot, Rounding] | None = None,
        tap: Callable[[Slot, Tensor], Tensor] = lambda slot, output: output,
    ) -> None:
        super().__init__()
        self._inputs, self._tap = inputs, tap
        self._model, self._observe, self._substitutes, self._in_bf16 = model, observe, substitutes or {}, in_bf16
        self._integers = integers
        self._rounded: dict[object, IntegerLinear] = {}
        self._at: dict[int, Linear] = {}
        self._stacks: dict[int, Linear] = {}
        for linear in linears:
            stored = linear.stored(model)
            self._at[linear.operand(stored).data_ptr()] = self._stacks[stored.data_ptr()] = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.scaled_dot_product_attention:
            return attention(*args, **kwargs, in_bf16=self._in_bf16)
        place = PRODUCTS.get(func)
        if place is None or len(args) < place + 2:
            return func(*args, **kwargs)
        weight = args[place + 1]
        if not (linear := (self._stacks if weight.dim() == 3 else self._at).get(weight.data_ptr())):
            return func(*args, **kwargs)
        return self._tap(linear.slot, self._product(linear, func, args, kwargs))

    def _product(self, linear: Linear, func: Any, args: Any, kwargs: Any) -> Tensor:
        place = PRODUCTS[func]
        x, weight = args[place : place + 2]
        if x.shape[-1] == linear.shape[1]:  # or the weight is used the other way round
            x = self._input(linear, x, groups_of(linear, func, args), weight.dim() == 3 and func is not grouped_product)
        if (substitute := self._substitutes.get(linear.parameter)) is not None:
            offset = weight.storage_offset() - linear.stored(self._model).storage_offset()
            weight = substitute.as_strided(weight.shape, weight.stride(), offset)
        if func is grouped_product:
            return self._grouped(x, weight, args[2])
        args = (*args[:place], x, weight, *args[place + 2 :])
        return func(*args, **kwargs) if kwargs else self._fastest(func, args)

    def _input(self, linear: Linear, x: Tensor, groups: Groups | None, dense: bool) -> Tensor:
        """Shows the input to the observer, and returns it as the product is to have it.

        A `dense` product takes every expert at once, with zeros for the others' tokens.
        """
        if groups is None:
            if self._observe:
                self._observe(linear.parameter, x, None)
            return self._inputs[linear.slot](x) if self._inputs and linear.slot in self._inputs else x
        rows = x.reshape(-1, x.shape[-1])
        if self._observe and dense:
            routed = x.any(-1)
            self._observe(linear.parameter, x[routed], Groups(0, routed.sum(1).tolist()))
        elif self._observe:
            self._observe(linear.parameter, rows, groups)
        if not self._inputs:
            return x
        experts = range(groups.first, groups.members.stop)
        return round_groups([self._inputs.get((linear.parameter, one)) for one in experts], rows, groups).view_as(x)

    def _grouped(self, x: Tensor, stack: Tensor, groups: Groups) -> Tensor:
        if not x.is_cpu:
            return grouped_product(x.bfloat16() if self._in_bf16 else x, stack, groups).to(x.dtype)
        # A CPU has no launches to save, and its integer products take one matrix.
        each = enumerate(x.split(list(groups.sizes)), groups.first)
        outputs = [self._fastest(torch.mm, (rows, stack[expert])) for expert, rows in each if len(rows)]
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _fastest(self, func: Any, args: Any) -> Tensor:
        if (output := self._in_integers(func, args)) is not None:
            return output
        if self._in_bf16 and args[PRODUCTS[func]].dtype == torch.float32:
            return _multiply(func, *(arg if arg is None else arg.bfloat16() for arg in args)).float()
        return _multiply(func, *args)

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


def groups_of(linear: Linear, func: Any, args: Any) -> Groups | None:
    """Whose tokens the input of this product has, if the linear is in a stack of experts."""
    x, weight = args[PRODUCTS[func] :][:2]
    if linear.expert is None:
        return None
    if func is grouped_product:
        return args[2]
    return Groups(0, [x.shape[1]] * len(x)) if weight.dim() == 3 else Groups(linear.expert, [x.shape[:-1].numel()])


def _multiply(product: Any, *operands: Any) -> Tensor:
    """On a CPU, oneDNN compiles a bfloat16 product anew for each number of rows, which can take as long as the product.

    Experts and ragged batches bring a new number every time, so round it up.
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

"""Learns a block's structure by experiment: records it on a few tokens, and replays it with one thing changed.

In a replay every product hands on its recorded output whatever it is given. So a change gets no further than the
linears that read it directly, unless it also takes a path around them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...errors import BitpressError
from ..experts import grouped_product
from ..forward import Call
from ..interception import PRODUCTS
from ..siblings import in_any_expert

_CASTS = (Tensor.to, Tensor.type, Tensor.float, Tensor.type_as, Tensor.contiguous)


class Product(NamedTuple):
    parameter: str
    input: Tensor
    output: Tensor


class Diverged(BaseException):
    """A replay took another path than the recording."""


class Probe:
    """One loaded block on one short batch. Parameters are named within the block, with `*` for an expert's number."""

    def __init__(self, block: nn.Module, call: Call) -> None:
        self._block, self._call = block, call
        # Trial gains would overflow float16, so such a block computes in float32 here, as it does on a CPU.
        self._widens = any(parameter.dtype == torch.float16 for parameter in block.parameters())
        self.parameters = {in_any_expert(name): parameter for name, parameter in block.named_parameters()}
        self.input_dims: dict[str, int] = {}
        """For each matrix that the block multiplied by, its side that meets the input."""
        self.foreign_bias: set[str] = set()
        """Matrices whose product also adds something other than their own bias."""
        self._matrices = {
            matrix.data_ptr(): (in_any_expert(name), parameter)
            for name, parameter in block.named_parameters()
            if parameter.dim() in (2, 3)
            for matrix in (parameter if parameter.dim() == 3 else [parameter])
        }
        self.products: list[Product] = []

        def record(name: str, x: Tensor, multiply: Callable[[], Tensor]) -> Tensor:
            self.products.append(Product(name, x.clone(), multiply()))
            return self.products[-1].output.clone()

        self.results, touched = self._run(record)
        """Every tensor that leaves the block, the hidden states first."""
        self.inputs = _by_parameter([(product.parameter, product.input) for product in self.products])
        self.idle = {name for name, _ in self._matrices.values()} - touched

    def replay(
        self, outputs: Mapping[str, Callable[[Tensor], Tensor]], swaps: Mapping[nn.Parameter, Tensor]
    ) -> tuple[dict[str, Tensor], list[Tensor]]:
        """The `inputs` and `results` when some products' `outputs` are altered, and some parameters swapped."""
        seen: list[tuple[str, Tensor]] = []

        def replay(name: str, x: Tensor, multiply: Callable[[], Tensor]) -> Tensor:
            recorded = self.products[len(seen)] if len(seen) < len(self.products) else None
            if recorded is None or (name, x.shape) != (recorded.parameter, recorded.input.shape):
                raise Diverged
            seen.append((name, x.clone()))
            return outputs.get(name, Tensor.clone)(recorded.output).to(recorded.output)

        originals = {parameter: parameter.data for parameter in swaps}
        try:
            for parameter, values in swaps.items():
                parameter.data = values
            results, _ = self._run(replay)
        except BitpressError as error:  # the block's own code gave up, as it may on an infinity
            raise Diverged from error
        finally:
            for parameter, values in originals.items():
                parameter.data = values
        if len(seen) != len(self.products):
            raise Diverged
        return _by_parameter(seen), results

    def _run(self, product: Callable[[str, Tensor, Callable[[], Tensor]], Tensor]) -> tuple[list[Tensor], set[str]]:
        """Returns what leaves the block, through its arguments too, and the matrices that it touched."""
        matrices, casts = dict(self._matrices), []
        touched: set[str] = set()
        call = _in_float32 if self._widens else lambda func, args, kwargs: func(*args, **kwargs)

        def intercept(func: Any, args: Any, kwargs: Any) -> Any:
            known = [matrices.get(arg.data_ptr()) if isinstance(arg, Tensor) else None for arg in args]
            touched.update(name for name, _ in filter(None, known))
            place = PRODUCTS.get(func, len(args))
            if place + 1 < len(args) and (found := known[place + 1]):
                (name, parameter), x, operand = found, args[place], args[place + 1]
                if operand.shape[-2:].numel() == parameter.shape[-2:].numel() and operand.dim() > 1:
                    along = operand.stride(-1 if func is nn.functional.linear else -2)
                    self.input_dims[name] = -1 if along == 1 and parameter.shape[-1] == x.shape[-1] else -2
                    addends = [
                        arg for arg in (*args[:place], *args[place + 2 :], *kwargs.values()) if torch.is_tensor(arg)
                    ]
                    if addends and (bias_name(name) not in self.parameters or len(addends) > 1):
                        self.foreign_bias.add(name)
                    return product(name, x, lambda: call(func, args, kwargs))
            result = call(func, args, kwargs)
            if func in _CASTS and known[0] and isinstance(result, Tensor):  # routers often work in float32
                matrices[result.data_ptr()] = known[0]
                casts.append(result)  # keeps the address taken
            return result

        with _Intercept(intercept):
            output = self._call.run(self._block, last=False)
        self._call.offloaded.restore()  # an argument may be the embeddings
        return [tensor.clone() for tensor in _tensors([output, self._call.args[1:], self._call.kwargs])], touched


class _Intercept(TorchFunctionMode):
    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


def _in_float32(func: Any, args: Any, kwargs: Any) -> Any:
    """Any new float16 tensor is made in float32. Views, and so the parameters' addresses, stay as they are."""

    def wide(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype == torch.float16 else value

    if func is grouped_product:  # which widens one expert at a time
        return func(wide(args[0]), *args[1:])
    if any(x.dtype == torch.float32 for x in _tensors([args, kwargs])):
        if func in _CASTS and isinstance(result := func(*args, **kwargs), Tensor):
            return wide(args[0]) if result.dtype == torch.float16 else result
        return func(*map(wide, args), **{name: wide(value) for name, value in kwargs.items()})
    result = func(*args, **kwargs)
    is_new = isinstance(result, Tensor) and not result._is_view() and not isinstance(result, nn.Parameter)
    return wide(result) if is_new else result


def random_signs(like: Tensor) -> Tensor:
    """Plus and minus ones, the same at every call."""
    generator = torch.Generator(like.device).manual_seed(0)
    return torch.empty_like(like, memory_format=torch.contiguous_format).bernoulli_(generator=generator) * 2 - 1


def bias_name(weight: str) -> str:
    return f"{weight.removesuffix('.weight')}.bias"


def _by_parameter(inputs: Sequence[tuple[str, Tensor]]) -> dict[str, Tensor]:
    rows: dict[str, list[Tensor]] = {}
    for name, x in inputs:
        rows.setdefault(name, []).append(x.reshape(-1, x.shape[-1]))
    return {name: torch.cat(parts) for name, parts in rows.items()}


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)

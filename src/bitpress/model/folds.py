"""Finds by experiment what can absorb a smoothing factor, in any architecture.

A linear's input channels can be divided by a factor, and its columns multiplied by it, if something upstream can do the
dividing: a norm, or another linear's rows. To find out, we record a block on a few tokens and then replay it, with one
such producer scaled. Every product hands on its recorded output whatever it is given, so a change gets no further than
the linears that read it directly, unless it also takes a path that no linear could make up for.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import BitpressError
from .siblings import in_any_expert
from .stream import Call
from .watch import PRODUCTS

# Trial gains are powers of two below 2**BASE. They are exact in every type, and large enough to run into any clamp.
BASE = 8
_CASTS = (Tensor.to, Tensor.type, Tensor.float, Tensor.type_as, Tensor.contiguous)


@dataclass(frozen=True, eq=False)
class Fold:
    """Parameters are named within their block, with `*` for an expert's number."""

    producer: str
    offset: int | None
    """For a norm, what it adds to its weight before it multiplies. None for a linear."""
    outputs: int
    consumers: frozenset[str]
    channels: Tensor
    """`[in]`: the output of the producer that each input of the consumers is proportional to."""

    def tie(self, factor: Tensor) -> Tensor:
        """Make factors `[any, in]` equal on the inputs that come from one output, as grouped heads do."""
        sums = factor.new_zeros(self.outputs, len(factor)).index_put_((self.channels,), factor.log().T, accumulate=True)
        return (sums.T / self.channels.bincount(minlength=self.outputs))[:, self.channels].exp()

    def divisors(self, factor: Tensor) -> Tensor:
        """What to divide each output of the producer by."""
        return factor.new_ones(self.outputs).index_put_((self.channels,), factor)


def divide_norm(weight: Tensor, offset: int, divisors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The norm's new weight in `dtype`, and what it really divides by once rounded. With `1 + w` that may differ."""
    gain = weight.float() + offset
    stored = (gain / divisors - offset).to(dtype)
    really = gain / (stored.float() + offset)
    sound = really.isfinite() & (really > 0)
    return torch.where(sound, stored, weight.to(dtype)), torch.where(sound, really, 1)


class _Product(NamedTuple):
    parameter: str
    input: Tensor
    output: Tensor


class _Diverged(BaseException):
    """A replay took another path than the recording."""


class Probe:
    """One loaded block on one short batch."""

    def __init__(self, block: nn.Module, call: Call) -> None:
        self._block, self._call = block, call
        self.parameters = {in_any_expert(name): parameter for name, parameter in block.named_parameters()}
        self.input_dims: dict[str, int] = {}
        """For each matrix that the block multiplied by, its side that meets the input."""
        self._matrices = {
            matrix.data_ptr(): (in_any_expert(name), parameter)
            for name, parameter in block.named_parameters()
            if parameter.dim() in (2, 3)
            for matrix in (parameter if parameter.dim() == 3 else [parameter])
        }
        self._record: list[_Product] = []
        self._foreign_bias: set[str] = set()

        def record(name: str, x: Tensor, multiply: Callable[[], Tensor]) -> Tensor:
            self._record.append(_Product(name, x.clone(), multiply()))
            return self._record[-1].output.clone()

        self._results, touched = self._run(record)
        self._inputs = _by_parameter([(product.parameter, product.input) for product in self._record])
        self._tolerance = max([1e-3, *(4 * torch.finfo(x.dtype).eps for x in self._inputs.values())])
        # Such as experts for images: they may read a norm too, and would not be seen to.
        idle = {name for name, _ in self._matrices.values()} - touched
        self._idle_widths = {side for name in idle for side in self.parameters[name].shape[-2:]}

    def search(self) -> list[Fold]:
        outputs = {product.parameter: product.output.shape[-1] for product in self._record}
        trials: list[tuple[str, int | None, int]] = [
            (name, offset, len(parameter))
            for name, parameter in self.parameters.items()
            if parameter.dim() == 1 and name.endswith("weight") and "*" not in name
            for offset in (0, 1)
        ]
        trials += [(name, None, size) for name, size in outputs.items() if name not in self._foreign_bias]
        folds: list[Fold] = []
        for trial in trials:
            with suppress(_Diverged):
                found = next(filter(self.confirms, self._guesses(*trial)), None)
                if found and not any(found.consumers & fold.consumers for fold in folds):
                    folds.append(found)
        return folds

    def confirms(self, fold: Fold) -> bool:
        if fold.offset is not None and len(fold.channels) in self._idle_widths:
            return False
        # Neighbours, and channels a power of two apart, mostly get different gains, and each gets a large one once.
        digits = fold.channels * 5 % 67 % BASE
        return self.holds(fold, 0.5**digits) and self.holds(fold, 0.5 ** (BASE - 1 - digits))

    def holds(self, fold: Fold, factor: Tensor) -> bool:
        """Whether, with this factor folded, every linear gets what it got before and the block gives what it gave."""
        try:
            divisors, inputs, results = self._replay(fold.producer, fold.offset, fold.divisors(factor))
        except _Diverged:
            return False
        return all(
            _close(x * divisors[fold.channels] if name in fold.consumers else x, self._inputs[name], self._tolerance)
            for name, x in inputs.items()
        ) and all(_close(*pair, self._tolerance) for pair in zip(results, self._results, strict=True))

    def _guesses(self, producer: str, offset: int | None, outputs: int) -> Iterator[Fold]:
        every = torch.arange(outputs, device=self.parameters[producer].device)

        def changed(place: int) -> dict[str, Tensor]:
            """Each output is multiplied by 2 to the power of one digit of its number."""
            _, inputs, _ = self._replay(producer, offset, 0.5 ** (every // place % BASE))
            return {name: x for name, x in inputs.items() if not torch.equal(x, self._inputs[name])}

        consumers = frozenset(changed(1))
        widths = {self._inputs[name].shape[1] for name in consumers}
        if len(widths) != 1 or producer in consumers:
            return
        width, reader = widths.pop(), min(consumers)
        if outputs in (width, 2 * width):  # all of it, or one half of a fused gate and up
            yield from (Fold(producer, offset, outputs, consumers, part) for part in every.split(width))

        # The first token attends to itself alone, so its input shows the gains of the values whatever the keys do.
        before, channels, place = self._inputs[reader][0], torch.zeros(width, device=every.device), 1
        while place < outputs:
            channels += place * (changed(place).get(reader, before[None])[0] / before).log2().round()
            place *= BASE
        if ((channels >= 0) & (channels < outputs)).all():
            yield Fold(producer, offset, outputs, consumers, channels.long())

    def _replay(
        self, producer: str, offset: int | None, divisors: Tensor
    ) -> tuple[Tensor, dict[str, Tensor], list[Tensor]]:
        """Returns the divisors as applied, what each matrix was given, and the block's results."""
        seen: list[tuple[str, Tensor]] = []

        def replay(name: str, x: Tensor, multiply: Callable[[], Tensor]) -> Tensor:
            recorded = self._record[len(seen)] if len(seen) < len(self._record) else None
            if recorded is None or (name, x.shape) != (recorded.parameter, recorded.input.shape):
                raise _Diverged
            seen.append((name, x.clone()))
            return (recorded.output / divisors).to(recorded.output) if name == producer else recorded.output.clone()

        swaps = {}
        if offset is not None:
            weight = self.parameters[producer]
            swaps[weight], divisors = divide_norm(weight, offset, divisors, weight.dtype)
            if (bias := self.parameters.get(bias_name(producer))) is not None:
                swaps[bias] = (bias / divisors).to(bias)
        originals = {parameter: parameter.data for parameter in swaps}
        try:
            for parameter, values in swaps.items():
                parameter.data = values
            results, _ = self._run(replay)
        except BitpressError as error:  # the block's own code gave up, as it may on an infinity
            raise _Diverged from error
        finally:
            for parameter, values in originals.items():
                parameter.data = values
        if len(seen) != len(self._record):
            raise _Diverged
        return divisors, _by_parameter(seen), results

    def _run(self, product: Callable[[str, Tensor, Callable[[], Tensor]], Tensor]) -> tuple[list[Tensor], set[str]]:
        """Returns every tensor that leaves the block, through its arguments too, and the matrices that it touched."""
        matrices, casts = dict(self._matrices), []
        touched: set[str] = set()

        def intercept(func: Any, args: Any, kwargs: Any) -> Any:
            known = [matrices.get(arg.data_ptr()) if isinstance(arg, Tensor) else None for arg in args]
            touched.update(name for name, _ in filter(None, known))
            place = PRODUCTS.get(func, len(args))
            if place + 1 < len(args) and (found := known[place + 1]):
                (name, parameter), x, operand = found, args[place], args[place + 1]
                if operand.shape[-2:].numel() == parameter.shape[-2:].numel() and operand.dim() > 1:
                    along = operand.stride(-1 if func is nn.functional.linear else -2)
                    self.input_dims[name] = -1 if along == 1 and parameter.shape[-1] == x.shape[-1] else -2
                    addends = [arg for arg in (*args[:place], *args[place + 2 :], *kwargs.values()) if arg is not None]
                    if addends and (bias_name(name) not in self.parameters or len(addends) > 1):
                        self._foreign_bias.add(name)
                    return product(name, x, lambda: func(*args, **kwargs))
            result = func(*args, **kwargs)
            if func in _CASTS and known[0] and isinstance(result, Tensor):  # routers often work in float32
                matrices[result.data_ptr()] = known[0]
                casts.append(result)  # keeps the address taken
            return result

        with _Intercept(intercept):
            output = self._call.run(self._block, last=False)
        self._call.shelf.take_out()  # an argument may be the embeddings
        return [tensor.clone() for tensor in _tensors([output, self._call.args[1:], self._call.kwargs])], touched


class _Intercept(TorchFunctionMode):
    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(func, args, kwargs or {})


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


def _close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    """Channel by channel, so that a few large ones cannot hide the others."""
    if found.shape != wanted.shape or not wanted.is_floating_point() or not wanted.dim():
        return torch.equal(found, wanted)
    if found.dtype == wanted.dtype and torch.equal(found, wanted):
        return True
    found, wanted = (x.reshape(-1, x.shape[-1]).float() for x in (found, wanted))
    sizes = wanted.norm(dim=0)
    return bool(((found - wanted).norm(dim=0) <= tolerance * (sizes + sizes.mean())).all())

"""Back-propagates through a streamed model: batches go forward, leave each block's input on disk, and come back."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import BitpressError, gist
from ..kernels.groups import Groups
from ..runtime.devices import deterministic, tokens_to_score
from .batch import Batch
from .forward import Call, Forward, hidden_states, paused, waiting_at
from .head import Head
from .interception import PRODUCTS, MatmulInterceptor, groups_of
from .lazy import LazyModel
from .linears import Linear
from .offload import ActivationOffload

BACKWARD_SHARE = 4  # a batch is so many times smaller than the calibration's, as it keeps what its gradient needs


class NoGradients(BitpressError):
    def __init__(self, why: str) -> None:
        super().__init__(f"This model gives no gradients ({why}).")


class Product(NamedTuple):
    """A product's input and the gradient at its output, both `[token, width]`."""

    parameter: str
    rows: Tensor
    gradients: Tensor
    groups: Groups | None = None


class Backward:
    """Call `forward` for each block, then `through_head`, `backward` for each block in reverse, and `at_embeddings`.

    What a block hands to later ones beside its hidden states passes no gradient.
    """

    def __init__(self, lazy: LazyModel, device: torch.device) -> None:
        self._lazy, self._device = lazy, device
        self._forwards: list[Forward] = []
        self._kept: dict[int, dict[Forward, tuple[Call, Callable[[], Tensor]]]] = {}
        self._lookups: list[tuple[Tensor, Tensor, Tensor]] = []
        self._firsts: dict[Forward, Tensor] = {}
        self._latest: dict[Forward, Tensor] = {}
        """The output of the last block, and on the way back the gradient where the batch stands."""

    @contextmanager
    def started(self, batches: Sequence[Batch]) -> Iterator[None]:
        """The embeddings must be loaded."""
        model, lazy = self._lazy.model.requires_grad_(False), self._lazy
        with (
            ActivationOffload(0, 0) as disk,
            model.get_input_embeddings().register_forward_hook(self._looked_up),
            paused(lazy, batches, self._device, ActivationOffload(), to_head=True, gradients=True) as self._forwards,
        ):
            self._keep = disk.reserve(1).keep
            yield

    def forward(self, index: int, within: AbstractContextManager[object]) -> None:
        kept = self._kept[index] = {}
        for forward in waiting_at(index, self._forwards):
            assert forward.call is not None
            if not forward.call.args:
                raise NoGradients("its layers are not given their hidden states first")
            given, *others = forward.call.args
            self._firsts.setdefault(forward, given)
            kept[forward] = replace(forward.call, args=tuple(others)), self._keep(given.detach())
            output = forward.run_block(self._lazy.blocks[index], within, last=False)
            if index == len(self._lazy.blocks) - 1:
                self._latest[forward] = hidden_states(output).requires_grad_()
            with torch.enable_grad():
                forward.resume(output)

    def through_head(self, slope: Callable[[Tensor], Tensor]) -> Iterator[Product]:
        """`slope` gives the gradient of the loss in the logits, for each of the pieces that `Head.logits` makes."""
        lazy, step = self._lazy, tokens_to_score(self._device, self._lazy.vocabulary)
        with Head(lazy, lazy.source.read, self._device) as head:
            for forward in self._forwards:
                with torch.enable_grad():
                    states, finish = head.ended(forward)
                found = []
                for rows in states.detach().split(step):
                    with torch.enable_grad():
                        product = head.product(rows.requires_grad_())
                        logits = finish(product.clone()).reshape(len(rows), -1)
                    of_rows, of_product = _gradients(logits, [rows, product], slope(logits.detach()))
                    found.append(of_rows)
                    yield Product("", rows.detach(), of_product[0])
                (self._latest[forward],) = _gradients(states, [self._latest[forward]], torch.cat(found))

    def backward(self, index: int, linears: Iterable[Linear]) -> Iterator[Product]:
        """Yields the products with these linears."""
        block, recorder = self._lazy.blocks[index].requires_grad_(False), _Recorder(self._lazy, linears)
        for forward, (call, fetch) in self._kept.pop(index).items():
            given = fetch().requires_grad_()
            with torch.enable_grad(), recorder:
                output = hidden_states(replace(call, args=(given, *call.args)).run(block, last=False))
            products, recorder.products = recorder.products, []
            wanted = [given, *(product.gradients for product in products)]
            self._latest[forward], *found = _gradients(output, wanted, self._latest[forward])
            for product, own in zip(products, found, strict=True):
                yield product._replace(gradients=own.reshape(-1, own.shape[-1]))

    def at_embeddings(self) -> tuple[Tensor, Tensor] | None:
        """The ids that were looked up, and the gradients at their rows."""
        firsts = {forward: given for forward, given in self._firsts.items() if given.requires_grad}
        if not firsts:
            return None
        ids, outputs, gains = zip(*self._lookups, strict=True)
        found = _gradients(list(firsts.values()), outputs, [self._latest[forward] for forward in firsts])
        return torch.cat(ids), torch.cat(
            [x.flatten(0, -2).float() * gain for x, gain in zip(found, gains, strict=True)]
        )

    def _looked_up(self, module: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        """Some embeddings multiply their rows by a gain."""
        ids, output = args[0].flatten(), output.detach()
        gain = output.norm(dtype=torch.float32) / module.get_parameter("weight")[ids].norm(dtype=torch.float32)
        self._lookups.append((ids, output.requires_grad_(), gain))
        return output.clone()


class _Recorder(MatmulInterceptor):
    """Keeps each product's input, and its output where its gradients will be."""

    def __init__(self, lazy: LazyModel, linears: Iterable[Linear]) -> None:
        super().__init__(lazy.model, linears, in_bf16=lazy.in_bf16)
        self.products: list[Product] = []

    def _product(self, linear: Linear, func: Any, args: Any, kwargs: Any) -> Tensor:
        x, output = args[PRODUCTS[func]], super()._product(linear, func, args, kwargs)
        if output.requires_grad and x.shape[-1] == linear.shape[1]:
            rows = x.detach().reshape(-1, x.shape[-1])
            self.products.append(Product(linear.parameter, rows, output, groups_of(linear, func, args)))
        return output.clone()  # which the model may overwrite


def surprise(seeded: torch.Generator, logits: Tensor) -> Tensor:
    """The slope for labels drawn from the model itself. The lots come from the CPU, so all devices get the same."""
    chances = logits.softmax(1, dtype=torch.float32)
    lots = torch.rand(len(chances), 1, generator=seeded).to(chances.device)
    labels = torch.searchsorted(chances.cumsum(1), lots).clamp_max(chances.shape[1] - 1)
    return chances.scatter_(1, labels, chances.gather(1, labels) - 1).to(logits.dtype)


def _gradients(outputs: Any, inputs: Sequence[Tensor], at_outputs: Any) -> tuple[Tensor, ...]:
    try:
        with deterministic(inputs[0].device):
            return torch.autograd.grad(outputs, inputs, at_outputs, materialize_grads=True)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # some models' code is written for inference alone
        raise NoGradients(gist(error)) from error

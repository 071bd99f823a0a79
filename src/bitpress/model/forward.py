"""Runs the model's own forward pass on every batch, with all of them paused at the same block.

Masks, rotary tables and side inputs differ from layer to layer in ways that only the model knows, so we let it work
them out. Each batch gets a thread that runs just the code between blocks. When that code calls a block, the call is
handed to the main thread, which loads the block, runs it and hands the output back. One thread runs at a time.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import BitpressError, gist
from ..runtime.devices import use_one_core
from .batch import Batch
from .interception import PRODUCTS
from .lazy import LazyModel
from .offload import ActivationOffload, Offloaded
from .padding import Padding, running

ON_DEVICE = Offloaded(None)


@dataclass(frozen=True)
class Call:
    """What the model asked of a block."""

    block: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    padding: Padding
    offloaded: Offloaded = ON_DEVICE

    def run(self, block: nn.Module, *, last: bool) -> Any:
        """Some blocks add to their input in place, so all runs but the `last` get a copy of it."""
        self.offloaded.restore()
        args = self.args if last or not self.args else (self.args[0].clone(), *self.args[1:])
        try:
            with running(self.padding):
                return type(block).forward(block, *args, **self.kwargs)
        except (torch.OutOfMemoryError, MemoryError, BitpressError):
            raise
        except Exception as error:
            raise _cannot_run(f"layer {self.block}", error) from error
        finally:
            if not (last or torch.is_grad_enabled()):
                self.offloaded.evict()


def hidden_states(output: Any) -> Tensor:
    """A block may return them alone, or as the first of several things."""
    return output[0] if isinstance(output, tuple | list) else output


class StopBlock(BaseException):
    """Raised to end a block's run early, once the input that we wanted has been seen."""


class _Abandoned(BaseException):
    """Unwinds a paused forward pass. Not an `Exception`, so that the model's code cannot swallow it."""


class Forward(threading.Thread):
    """One batch on its way through the model. `call` is where it waits.

    After the last block that is None, unless it goes on `to_head`, which counts as one block more.
    """

    def __init__(
        self,
        lazy: LazyModel,
        batch: Batch,
        device: torch.device,
        offload: ActivationOffload,
        to_end: bool,
        to_head: bool,
        gradients: bool,
    ) -> None:
        """Unless it goes on `to_end`, it stops after the last block. One that does shows if the model loops.

        With `gradients`, the code between the blocks records its graph.
        """
        super().__init__(daemon=True)
        self._gradients = gradients
        self.call: Call | None = None
        self.padding, self.tokens, self.length = Padding(batch.lengths, device), sum(batch.lengths), batch.ids.shape[1]
        self._model, self._inputs, self._depth = lazy.model, batch.inputs(device, lazy.dtype), len(lazy.blocks)
        self.predicted = batch.predicted
        self._to_end, self._to_head, self._logits = to_end or to_head, to_head, None
        self.outputs: Tensor | None = None
        """Once it has gone `to_head` in a model that writes no text: what that gives, for each token if it can."""
        self._offload, self._offloaded = offload, ON_DEVICE
        self._calls: SimpleQueue[Call | Callable[[], Tensor] | Exception | None] = SimpleQueue()
        self._outputs: SimpleQueue[Any] = SimpleQueue()

    def run_block(self, block: nn.Module, within: AbstractContextManager[object] | None, *, last: bool) -> Any:
        """The output of the block that it waits at. It goes on waiting until it is resumed."""
        assert self.call is not None
        with within or nullcontext():
            return self.call.run(block, last=last)

    def resume(self, output: Any) -> None:
        if self.call is not None and self.call.block == self._depth - 1 and not self._to_end:
            self._offloaded.evict()
            self.call = None
        else:
            self._outputs.put(output)
            self._wait()

    def finish(self, logits: Tensor) -> Tensor | None:
        """What the model returns when its head gives these."""
        self.resume(logits)
        return self._logits

    def run(self) -> None:
        # A thread that used several cores would keep a pool of workers of its own, and there are hundreds.
        use_one_core()
        try:
            with torch.set_grad_enabled(self._gradients), _ProductsOnMainThread() as products:
                returned = self._model(**self._inputs, use_cache=False)
            self._logits = getattr(returned, "logits", None)
            if self._to_head:  # a classifier scores every token in its last product, and then keeps one
                self.outputs = getattr(returned, "last_hidden_state", products.last)
            self._calls.put(None)
        except _Abandoned:
            pass
        except Exception as error:
            self._calls.put(error)

    def begin(self) -> None:
        """Runs up to the first block. The model holds on to its inputs, so images are emptied once they are seen."""
        self.start()
        self._wait()
        for name in (name for name in self._inputs if name.startswith("pixel")):
            self._inputs[name].set_(self._inputs[name].new_empty(0).untyped_storage())

    def _wait(self) -> None:
        done = -1 if self.call is None else self.call.block
        while callable(call := self._calls.get()):
            try:
                self._outputs.put(call())
            except RuntimeError as error:
                call = error
                break
        if isinstance(call, torch.OutOfMemoryError):
            raise call
        if isinstance(call, Exception):
            if done < self._depth - 1:
                raise _cannot_run(f"the code before layer {done + 1}", call) from call
            call = None  # what follows the last block is not loaded, and not needed
        if done == self._depth:  # some heads are used more than once
            call = None
        if call is not None and call.block <= done:
            raise BitpressError(
                f"The model returns to layer {call.block} after layer {done}, so it cannot be streamed."
            )
        self.call = self._offloading(call) if call is not None and call.block < self._depth + self._to_head else None

    def _offloading(self, call: Call) -> Call:
        if not call.args:
            return call
        if self._offloaded is ON_DEVICE:
            self._offloaded = self._offload.reserve(call.args[0].nbytes)
        self._offloaded.add(call.args[0])
        self._offloaded.evict()
        return replace(call, offloaded=self._offloaded)


@contextmanager
def paused(
    lazy: LazyModel,
    batches: Iterable[Batch],
    device: torch.device,
    offload: ActivationOffload,
    to_head: bool = False,
    report: Callable[[float], None] = lambda _: None,
    gradients: bool = False,
) -> Iterator[list[Forward]]:
    """Start a forward pass for each batch, and yield them all waiting at their first block."""
    stops = [*lazy.blocks, *filter(None, [lazy.model.get_output_embeddings()])]
    forwards: list[Forward] = []
    threads = torch.get_num_threads()
    stopped = "forward" in vars(stops[0])  # other batches have paused the blocks, and will outlast these
    for index, module in enumerate(stops):
        module.forward = partial(_pause, index)
    try:
        for batch in batches:
            forwards.append(Forward(lazy, batch, device, offload, not forwards, to_head, gradients))
            forwards[-1].begin()
            report(1)
        torch.set_num_threads(threads)
        yield forwards
    finally:
        torch.set_num_threads(threads)
        for forward in forwards:
            forward._outputs.put(_Abandoned)
        for forward in filter(Forward.is_alive, forwards):
            forward.join()
        for module in () if stopped else stops:
            vars(module).pop("forward", None)


def advance(
    forwards: Sequence[Forward],
    block: nn.Module,
    within: AbstractContextManager[object] | None = None,
    report: Callable[[Forward], None] = lambda _: None,
) -> None:
    for forward in forwards:
        forward.resume(forward.run_block(block, within, last=True))
        report(forward)


def waiting_at(block: int, forwards: Iterable[Forward]) -> list[Forward]:
    """The batches that wait at this block. Text skips some blocks, such as those that attend to images."""
    return [forward for forward in forwards if forward.call is not None and forward.call.block == block]


class _ProductsOnMainThread(TorchFunctionMode):
    """cuBLAS keeps a workspace of up to 32 MiB for each thread that has multiplied, be it only for a rotary table."""

    last: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        work = partial(func, *args, **kwargs or {})
        if func is nn.functional.scaled_dot_product_attention:  # a tower's, which has use for every core
            return _hand_over(work)
        if func not in PRODUCTS and func is not torch.einsum:
            return work()
        self.last = _hand_over(work)
        return self.last


def _pause(block: int, *args: Any, **kwargs: Any) -> Any:
    return _hand_over(Call(block, args, kwargs, _this_forward().padding))


def _this_forward() -> Forward:
    forward = threading.current_thread()
    assert isinstance(forward, Forward)
    return forward


def _hand_over(work: Call | Callable[[], Tensor]) -> Any:
    forward = _this_forward()
    forward._calls.put(work)
    output = forward._outputs.get()
    if output is _Abandoned:
        raise _Abandoned
    return output


def _cannot_run(where: str, error: Exception) -> BitpressError:
    return BitpressError(
        f"The model cannot be run one layer at a time: {where} raised {type(error).__name__}: {gist(error)}. "
        "--method rtn does not run the model."
    )

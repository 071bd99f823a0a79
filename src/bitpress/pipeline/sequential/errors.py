"""Measures how far the quantized stream is from the source, at a block's first linear and at its residual linear.

The linears between the two would each cost a further run of both models, and gain next to nothing from it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from torch import Tensor

from ...distributed.pooling import pool
from ...distributed.shard import BlockShard
from ...kernels import kernels_for
from ...methods.observers import InputObserver, Needs
from ...model.forward import Forward, StopBlock, hidden_states
from ...model.interception import MatmulInterceptor
from ...model.linears import Linear, Slot
from ...model.rounding import Rounding
from ...planning.schedule import Schedule
from ..collect import as_rows, require_finite, sequences_in
from .correction import Correction

Measured = tuple[InputObserver, Correction | None]
"""The Hessian of the quantized stream's input, and the correction if any text reached the linear."""
_Seen = tuple[Forward, Tensor, Tensor | None]
"""A batch, a linear's input in it, and the error."""


class QuantizedBlock:
    """A loaded block with the weights solved so far. `pairs` has the quantized stream's batch for a source's."""

    def __init__(self, schedule: Schedule, shard: BlockShard, pairs: Mapping[Forward, Forward]) -> None:
        self._schedule, self._shard, self._lazy, self._pairs = schedule, shard, shard.lazy, pairs
        self._rounded: dict[str, Tensor] = {}
        self._inputs: dict[Slot, Rounding] = {}

    def round_input(self, linear: Linear, scale: Tensor | None, factor: Tensor | None) -> None:
        """From now on, as its engine would. The engine's input is this model's, divided by the smoothing `factor`."""
        if grid := self._schedule.plans[0].schemes[linear].activations:
            self._inputs[linear.slot] = Rounding(grid, scale, None if factor is None else 1 / factor)

    def adopt(self, linear: Linear, weight: Tensor) -> None:
        if not linear.rearranged:
            linear.write_copy(self._rounded, self._lazy.model, weight)

    def input_error(self, first: Linear) -> Measured:
        """To be called before the source's batches advance."""
        seen: list[Tensor] = []

        def stop(rows: Tensor) -> None:
            seen.append(rows)
            raise StopBlock

        def each_pair(interceptor: MatmulInterceptor) -> Iterator[_Seen]:
            for source, quantized in self._pairs.items():
                seen.clear()
                for batch in (quantized, source):
                    with suppress(StopBlock):
                        batch.run_block(self._shard.block, interceptor, last=False)
                if seen:  # some linears read no text
                    yield quantized, seen[0], seen[1] - seen[0]

        return self._summed(first, each_pair(self._interceptor(first, stop)), of_input=True)

    def output_error(
        self,
        residual: Linear,
        gains: Tensor,
        wanted: Mapping[Forward, Callable[[], Tensor]],
        report: Callable[[float], None],
    ) -> Measured:
        """To be called once all other linears are adopted. `wanted` is what the source's block gave."""
        seen: list[Tensor] = []

        def each_pair(interceptor: MatmulInterceptor) -> Iterator[_Seen]:
            for source, quantized in self._pairs.items():
                real_rows = quantized.padding.real_rows
                output = real_rows(hidden_states(quantized.run_block(self._shard.block, interceptor, last=False)))
                while seen:
                    whole = len(rows := seen.pop()) == len(output)
                    yield quantized, rows, (real_rows(wanted[source]()) - output) * gains if whole else None
                report(1 / len(self._pairs))

        return self._summed(residual, each_pair(self._interceptor(residual, seen.append)), of_input=False)

    def _summed(self, linear: Linear, seen: Iterable[_Seen], *, of_input: bool) -> Measured:
        device, ranks, (outputs, inputs) = self._shard.device, self._shard.ranks, linear.shape
        observer, measured = InputObserver(inputs, device, Needs()), False
        total = observer.amax.new_zeros(inputs if of_input else outputs, inputs)
        for batch, rows, error in seen:
            observer.add_moments(rows, whole := sequences_in(linear, rows, batch))
            if error is not None:
                error = error * whole.gains.square() if whole else error  # as the Hessian weights it
                total, measured = total.add_(kernels_for(device).cross(error, rows)), True
        pool(observer, ranks)
        require_finite(self._lazy, {linear: ranks.all_reduce(total).sum().isfinite() & observer.is_finite()})
        return observer, Correction(total, of_input) if any(ranks.all_gather(measured)) else None

    def _interceptor(self, linear: Linear, tell: Callable[[Tensor], None]) -> MatmulInterceptor:
        def observe(parameter: str, x: Tensor, _: object) -> None:
            if parameter == linear.parameter:
                tell(as_rows(self._inputs.get(linear.slot, Tensor.clone)(x), self._lazy.in_bf16))

        linears, integers = self._schedule.linears(self._shard.index), self._schedule.integers
        return MatmulInterceptor(
            self._lazy.model, linears, observe, self._rounded, self._lazy.in_bf16, integers, self._inputs
        )

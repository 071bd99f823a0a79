"""For the best effort: a block's ends as the quantized model sees them, and how far that is from the source.

The linears between the ends would each cost a further run of both models, and gain next to nothing from it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from torch import Tensor

from ..model.linears import Linear, Slot
from ..model.share import Share
from ..model.stream import Forward, Seen, hidden_states
from ..model.watch import Integers, Watch
from ..stats import Accumulator, Needs
from .gather import as_rows, row_length


class Twins:
    """One block's turn. `twins` are the quantized model's batches, by the source's. They all stay where they are."""

    def __init__(
        self, share: Share, linears: Sequence[Linear], integers: Integers, twins: Mapping[Forward, Forward]
    ) -> None:
        self._share, self._skeleton, self._linears = share, share.skeleton, linears
        self._integers, self._twins = integers, twins
        self._rounded: dict[str, Tensor] = {}

    def at_inlet(self, inlet: Linear) -> Accumulator:
        """Before the source's batches move on."""
        inputs = Accumulator(inlet.shape[1], self._share.device, Needs())
        seen: list[Tensor] = []

        def stop(rows: Tensor) -> None:
            seen.append(rows)
            raise Seen

        watch = self._watch(inlet, stop)
        for source, twin in self._twins.items():
            seen.clear()
            for forward in (twin, source):
                with suppress(Seen):
                    self._run(forward, watch)
            if seen:  # text passes by some linears
                rows, wanted = seen
                inputs.add_moments(rows, row_length(inlet, rows, twin))
                inputs.add_miss("drift", rows, wanted - rows)
        inputs.pool(self._share.team)
        return inputs

    def adopt(self, linear: Linear, weight: Tensor) -> None:
        """Give the quantized model a solved weight."""
        if not linear.rearranged:
            if linear.parameter not in self._rounded:
                self._rounded[linear.parameter] = linear.stored(self._skeleton.model).clone()
            linear.cut(self._rounded[linear.parameter]).copy_(weight)

    def at_outlet(
        self,
        outlet: Linear,
        gains: Tensor,
        wanted: Mapping[Forward, Callable[[], Tensor]],
        report: Callable[[float], None],
    ) -> Accumulator:
        """Once all other linears are adopted. `wanted` is what the source's block gave."""
        inputs = Accumulator(outlet.shape[1], self._share.device, Needs())
        seen: list[Tensor] = []
        watch = self._watch(outlet, seen.append)
        for source, twin in self._twins.items():
            output = self._run(twin, watch)
            while seen:
                inputs.add_moments(rows := seen.pop(), row_length(outlet, rows, twin))
                if len(rows) == len(output):
                    inputs.add_miss("pull", rows, (wanted[source]().reshape_as(output) - output) * gains)
            report(1 / len(self._twins))
        inputs.pool(self._share.team)
        return inputs

    def _watch(self, linear: Linear, tell: Callable[[Tensor], None]) -> Watch:
        def see(slot: Slot, x: Tensor) -> None:
            if slot == linear.slot:
                tell(as_rows(x, self._skeleton.halved).clone())

        return Watch(self._skeleton.model, self._linears, see, self._rounded, self._skeleton.halved, self._integers)

    def _run(self, forward: Forward, watch: Watch) -> Tensor:
        assert forward.call is not None
        with watch:
            return hidden_states(forward.call.run(self._share.block, last=False)).flatten(0, -2)

"""For the best effort: a block's ends as the quantized model sees them, and how far that is from the source.

The linears between the ends would each cost a further run of both models, and gain next to nothing from it.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor

from ..errors import BitpressError
from ..methods.coupled import NEIGHBOURS, couplings
from ..model.ends import random_signs
from ..model.linears import Linear, Slot
from ..model.share import Share
from ..model.stream import Forward, hidden_states
from ..model.watch import Integers, Watch
from ..stats import Accumulator, Needs
from .gather import as_rows, row_length

GRADIENT_TOKENS = 4096  # on each rank, and the rest of a batch


class _Seen(BaseException):
    """Ends a run of a block once the input that we wanted is known."""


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
            raise _Seen

        watch = self._watch(inlet, stop)
        for source, twin in self._twins.items():
            seen.clear()
            for forward in (twin, source):
                with suppress(_Seen):
                    self._run(forward, watch)
            if seen:  # text passes by some linears
                rows, wanted = seen
                inputs.add_moments(rows, row_length(inlet, rows, twin))
                inputs.add_miss("drift", rows, wanted - rows)
        inputs.pool(self._share.team)
        return inputs

    def couplings(self, inlet: Linear) -> dict[Linear, Tensor]:
        """For the linears that read the inlet's input: how their outputs bear on what attention gives."""
        sums: dict[str, Tensor] = {}
        # A state-space layer's scan would keep all its states for the gradient.
        twins = [] if self._skeleton.scans_in_chunks else list(self._twins.values())
        before = accumulate((twin.tokens for twin in twins), initial=0)
        for twin in (twin for twin, tokens in zip(twins, before, strict=False) if tokens < GRADIENT_TOKENS):
            gradients = self._gradients(twin, inlet)
            for linear in (linear for linear in self._linears if linear.slot in gradients):
                if not (linear.rearranged or linear.shape[0] % NEIGHBOURS):
                    own = gradients[linear.slot][:, slice(*linear.rows)]
                    sums[linear.name] = sums.get(linear.name, 0) + couplings(own)
        every = self._share.team.gather({name: x.cpu() for name, x in sums.items()})
        found = {linear: [own[linear.name] for own in every if linear.name in own] for linear in self._linears}
        return {linear: torch.stack(x).sum(0).to(self._share.device) for linear, x in found.items() if x}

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

    def _gradients(self, twin: Forward, inlet: Linear) -> dict[Slot, Tensor]:
        """`[token, out]`, of a random sum over the outputs of the first linear that depends on the inlet."""
        inputs: dict[Slot, Tensor] = {}
        outputs: dict[Slot, Tensor] = {}
        found: dict[Slot, Tensor] = {}

        def tap(slot: Slot, output: Tensor) -> Tensor:
            if inputs.get(slot) is inputs.get(inlet.slot, output):
                outputs[slot] = output.detach().requires_grad_()
                return outputs[slot].clone()
            if not (outputs and output.requires_grad):
                return output
            gradients = torch.autograd.grad(output, list(outputs.values()), random_signs(output), allow_unused=True)
            found.update((slot, x.flatten(0, -2)) for slot, x in zip(outputs, gradients, strict=True) if x is not None)
            if not found:
                return output.detach()
            raise _Seen

        assert twin.call is not None
        watch = Watch(self._skeleton.model, self._linears, inputs.__setitem__, halved=self._skeleton.halved, tap=tap)
        # Some models' code is written for inference alone. They go without.
        with torch.enable_grad(), suppress(_Seen, BitpressError), watch:
            twin.call.run(self._share.block, last=False)
        twin.call.shelf.put_away()
        return found

    def _watch(self, linear: Linear, tell: Callable[[Tensor], None]) -> Watch:
        def see(slot: Slot, x: Tensor) -> None:
            if slot == linear.slot:
                tell(as_rows(x, self._skeleton.halved).clone())

        return Watch(self._skeleton.model, self._linears, see, self._rounded, self._skeleton.halved, self._integers)

    def _run(self, forward: Forward, watch: Watch) -> Tensor:
        assert forward.call is not None
        with watch:
            return hidden_states(forward.call.run(self._share.block, last=False)).flatten(0, -2)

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
from .gather import Group, as_rows

GRADIENT_TOKENS = 4096  # on each rank, and the rest of a batch


class _Seen(BaseException):
    """Ends a run of a block once the input that we wanted is known."""


class Twins:
    """One block's turn. `twins` are the rows of `sources`, in the quantized model. They stay where they are.

    Openings are weighted down in a Gram matrix, so what they miss would count too much, and is left out.
    """

    def __init__(
        self,
        share: Share,
        linears: Sequence[Linear],
        needs: Needs,
        integers: Integers,
        twins: list[Forward],
        sources: list[Forward],
    ) -> None:
        self._share, self._skeleton, self._linears, self._needs = share, share.skeleton, linears, needs
        self._pairs = list(zip(twins, sources, strict=True))
        self._integers = integers
        self._rounded: dict[str, Tensor] = {}

    def at_inlet(self, inlet: Linear) -> Accumulator:
        """Before the source's batches move on."""
        group = self._group(inlet)
        for twin, source in self._pairs:
            for rows, wanted in zip(self._inputs(inlet, twin), self._inputs(inlet, source), strict=True):
                group.add(rows, twin, openings=twin.length == 1)
                if twin.length > 1:
                    group.inputs.add_miss("drift", rows, wanted - rows)
        group.inputs.pool(self._share.team)
        return group.inputs

    def couplings(self, inlet: Linear) -> dict[Linear, Tensor]:
        """For the linears that read the inlet's input: how their outputs bear on what attention gives."""
        sums: dict[str, Tensor] = {}
        # A state-space layer's scan would keep all its states for the gradient.
        twins = [twin for twin, _ in self._pairs if twin.length > 1 and not self._skeleton.scans_in_chunks]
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
    ) -> Group:
        """Once all other linears are adopted. `wanted` is what the source's block gave."""
        group = self._group(outlet)
        for twin, source in self._pairs:
            seen: list[Tensor] = []
            output = self._run(twin, outlet, seen.append)
            for rows in seen:
                group.add(rows, twin, openings=twin.length == 1)
                if twin.length > 1 and len(rows) == len(output):
                    group.inputs.add_miss("pull", rows, (wanted[source]().reshape_as(output) - output) * gains)
            report(1 / len(self._pairs))
        group.inputs.pool(self._share.team)
        return group

    def _group(self, linear: Linear) -> Group:
        return Group([linear], Accumulator(linear.shape[1], self._share.device, self._needs))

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

    def _inputs(self, linear: Linear, forward: Forward) -> list[Tensor]:
        """The first, if this batch gets that far."""
        seen = []

        def stop(rows: Tensor) -> None:
            seen.append(rows)
            raise _Seen

        with suppress(_Seen):
            self._run(forward, linear, stop)
        return seen

    def _run(self, forward: Forward, linear: Linear, tell: Callable[[Tensor], None]) -> Tensor:
        def see(slot: Slot, x: Tensor) -> None:
            if slot == linear.slot:
                tell(as_rows(x, self._skeleton.halved).clone())

        assert forward.call is not None
        with Watch(self._skeleton.model, self._linears, see, self._rounded, self._skeleton.halved, self._integers):
            return hidden_states(forward.call.run(self._share.block, last=False)).flatten(0, -2)

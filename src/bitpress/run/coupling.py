"""Measures how the outputs of a block's first linears are coupled, by a backward pass through its attention."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..devices import deterministic
from ..errors import BitpressError
from ..methods.coupled import NEIGHBOURS, couplings
from ..model.ends import random_signs
from ..model.linears import Linear, Slot
from ..model.share import Share
from ..model.stream import Forward, Seen
from ..model.watch import Watch

GRADIENT_TOKENS = 1024  # on each rank, and the rest of a row


def gradient_rows(rows: Sequence[list[int]]) -> int:
    """How many of the first rows are measured on. They get batches of their own, so the batch size does not matter."""
    return sum(before < GRADIENT_TOKENS for before, _ in zip(accumulate(map(len, rows), initial=0), rows, strict=False))


def measure_couplings(
    share: Share, linears: Sequence[Linear], forwards: Sequence[Forward]
) -> tuple[dict[Linear, Tensor], BitpressError | None]:
    """For the linears that read the block's first input. The batches stay where they are.

    Some models' code is written for inference alone. Those give no couplings, but the error.
    """
    dense = [linear for linear in linears if not linear.is_expert]
    # A state-space layer's scan, known by its convolution, would keep all its states for the gradient.
    scans = any(isinstance(module, nn.Conv1d) for module in share.block.modules())
    before = accumulate((forward.tokens for forward in forwards), initial=0)
    leading = [
        one for one, tokens in zip(forwards, before, strict=False) if tokens < GRADIENT_TOKENS and one.length > 1
    ]
    sums: dict[str, Tensor] = {}
    failure = None
    try:
        for forward in leading if dense and not scans else ():
            gradients = _gradients(share, dense, forward)
            for linear in (linear for linear in dense if linear.slot in gradients):
                if not (linear.rearranged or linear.shape[0] % NEIGHBOURS):
                    own = gradients[linear.slot][:, slice(*linear.rows)]
                    sums[linear.name] = sums.get(linear.name, 0) + couplings(own)
    except BitpressError as error:
        sums, failure = {}, error
    every = [sums] if share.team.size == 1 else share.team.gather({name: x.cpu() for name, x in sums.items()})
    found = {linear: [own[linear.name] for own in every if linear.name in own] for linear in dense}
    return {linear: torch.stack(x).sum(0).to(share.device) for linear, x in found.items() if x}, failure


def _gradients(share: Share, linears: Sequence[Linear], forward: Forward) -> dict[Slot, Tensor]:
    """`[token, out]`, of a random sum over the outputs of the first linear that depends on the first ones."""
    inputs: dict[Slot, Tensor] = {}
    outputs: dict[Slot, Tensor] = {}
    found: dict[Slot, Tensor] = {}

    def tap(slot: Slot, output: Tensor) -> Tensor:
        if slot in inputs and inputs[slot] is next(iter(inputs.values())):
            outputs[slot] = output.detach().requires_grad_()
            return outputs[slot].clone()
        if not (outputs and output.requires_grad):
            return output
        with deterministic(output.device):
            gradients = torch.autograd.grad(output, list(outputs.values()), random_signs(output), allow_unused=True)
        found.update((slot, x.flatten(0, -2)) for slot, x in zip(outputs, gradients, strict=True) if x is not None)
        if not found:
            return output.detach()
        raise Seen

    assert forward.call is not None
    watch = Watch(share.skeleton.model, linears, inputs.__setitem__, halved=share.skeleton.halved, tap=tap)
    try:
        with torch.enable_grad(), suppress(Seen), share.alone(), watch:
            forward.call.run(share.block, last=False)
    finally:
        forward.call.shelf.put_away()
    return found

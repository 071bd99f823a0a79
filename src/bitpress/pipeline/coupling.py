"""Measures how the outputs of a block's first linears are coupled, by a backward pass through its attention."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..distributed.shard import BlockShard
from ..errors import BitpressError, gist
from ..methods.coupled import NEIGHBOURS, couplings
from ..model.batch import Batch, Batching
from ..model.forward import Forward, StopBlock
from ..model.interception import MatmulInterceptor
from ..model.linears import Linear, Slot
from ..model.padding import real_rows
from ..model.tracing.probe import random_signs
from ..runtime.devices import deterministic
from .job import Job

GRADIENT_TOKENS = 1024  # on each rank, and the rest of a row


def in_coupling_batches(in_batches: Batching, rows: list[list[int]], most_tokens: int) -> list[Batch]:
    """The rows that couplings are measured on come first, in batches of their own, whatever the batch size."""
    count = sum(before < GRADIENT_TOKENS for before in list(accumulate(map(len, rows), initial=0))[:-1])
    return in_batches(rows[:count], most_tokens) + in_batches(rows[count:], most_tokens)


def measure_couplings(job: Job, shard: BlockShard, forwards: Sequence[Forward]) -> dict[Linear, Tensor]:
    """Measures the linears that read the block's first input, if a plan wants it. The batches stay where they are."""
    dense = [linear for linear in job.schedule.linears(shard.index) if not linear.is_expert]
    if not any(plan.couples(linear) for plan in job.schedule.plans for linear in dense):
        return {}
    # A state-space layer's scan, known by its convolution, would keep all its states for the gradient.
    scans = any(isinstance(module, nn.Conv1d) for module in shard.block.modules())
    before = accumulate((forward.tokens for forward in forwards), initial=0)
    leading = [x for x, tokens in zip(forwards, before, strict=False) if tokens < GRADIENT_TOKENS and x.length > 1]
    sums: dict[str, Tensor] = {}
    try:
        for forward in leading if not scans else ():
            gradients = _gradients(shard, dense, forward)
            for linear in (linear for linear in dense if linear.slot in gradients):
                if not (linear.rearranged or linear.shape[0] % NEIGHBOURS):
                    own = gradients[linear.slot][:, slice(*linear.rows)]
                    sums[linear.name] = sums.get(linear.name, 0) + couplings(own)
    except BitpressError as error:  # some models' code is written for inference alone
        sums = {}
        job.progress.warn(
            "Attention's inputs are solved one output at a time, which is less exact, as a backward pass through "
            f"the model failed ({gist(error.__cause__ or error)})."
        )
    every = job.ranks.gather_by_key(sums, job.device)
    return {linear: torch.stack(every[linear.name]).sum(0) for linear in dense if linear.name in every}


def _gradients(shard: BlockShard, linears: Sequence[Linear], forward: Forward) -> dict[Slot, Tensor]:
    """The gradients `[token, out]` at the first linears' outputs, of a random sum over the next linear's outputs."""
    inputs: dict[str, Tensor] = {}
    outputs: dict[Slot, Tensor] = {}
    found: dict[Slot, Tensor] = {}

    def observe(parameter: str, x: Tensor, _: object) -> None:
        inputs[parameter] = x

    def tap(slot: Slot, output: Tensor) -> Tensor:
        if slot[0] in inputs and inputs[slot[0]] is next(iter(inputs.values())):
            outputs[slot] = output.detach().requires_grad_()
            return outputs[slot].clone()
        if not (outputs and output.requires_grad):
            return output
        with deterministic(output.device):
            rows = real_rows(output)
            gradients = torch.autograd.grad(rows, list(outputs.values()), random_signs(rows), allow_unused=True)
        found.update((slot, x.flatten(0, -2)) for slot, x in zip(outputs, gradients, strict=True) if x is not None)
        if not found:
            return output.detach()
        raise StopBlock

    assert forward.call is not None
    interceptor = MatmulInterceptor(shard.lazy.model, linears, observe, in_bf16=shard.lazy.in_bf16, tap=tap)
    try:
        with torch.enable_grad(), suppress(StopBlock), shard.alone(), interceptor:
            forward.call.run(shard.block, last=False)
    finally:
        forward.call.offloaded.evict()
    return found

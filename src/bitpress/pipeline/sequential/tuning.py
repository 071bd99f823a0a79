"""Block-wise fine-tuning: with the codes fixed, scales, codebooks and norms move toward the source's outputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed.ranks import Ranks
from ...errors import BitpressError
from ...grids import Quantized, in_either_half, storable
from ...model.forward import Call, hidden_states
from ...model.gradients import differentiating
from ...model.interception import MatmulInterceptor
from ...model.linears import Linear
from ...planning.plan import Plan

EPOCHS = 4
TUNING_TOKENS = 2048  # in a batch, unless one row is longer
HELD_OUT = 8  # one batch in so many
RATE = 2e-3  # relative to the size of what is tuned

Example = tuple[Call, Callable[[], Tensor]]
"""What the quantized model asks of the block, and what the source's block gave for the same tokens."""


def tunable_norms(plan: Plan, index: int) -> dict[str, str]:
    """A block's weight vectors, with their names in the source. A smoothed norm has to go on matching its factor."""
    origins = {name: plan.lazy.origins[name][0] for name in plan.lazy.parameters(index) if name.endswith(".weight")}
    plain = {name: one.name for name, one in origins.items() if one.part is None and one.name in plan.held_back}
    return {name: x for name, x in plain.items() if len(plan.lazy.source.specs[x].shape) == 1 and not plan.smooths}


class Tuning:
    """`undo` turns a solved weight into what the loaded model needs. `norms` names the vectors that may change too."""

    def __init__(
        self,
        model: nn.Module,
        block: nn.Module,
        solved: Mapping[Linear, Quantized],
        undo: Callable[[Linear, Tensor], Tensor],
        norms: Sequence[str],
    ) -> None:
        self._model, self._block, self._solved, self._undo = model, block, dict(solved), undo
        self._start: dict[Any, Tensor] = {name: model.get_parameter(name).detach().float() for name in norms}
        self._fixed: dict[str, Tensor] = {}
        for linear, weight in solved.items():
            if linear.is_expert and not linear.rearranged:  # too many to decode at every step
                self._write(self._fixed, linear)
            elif not (linear.rearranged or weight.grid.has_outer_scales):
                self._start[linear, "scales"] = weight.scales
                if weight.codebooks is not None:
                    self._start[linear, "codebooks"] = weight.codebooks
        self._shifts = {key: torch.zeros_like(values, requires_grad=True) for key, values in self._start.items()}

    def run(self, examples: Sequence[Example], ranks: Ranks, report: Callable[[float], None]) -> bool:
        """Keeps the epoch with the least held-out loss, which may be the start. `report` is told the share done.

        Returns whether there were batches enough to train on some and hold one out.
        """
        held = examples[::HELD_OUT]
        training = [example for place, example in enumerate(examples) if place % HELD_OUT]
        steps = max(ranks.all_gather(len(training)))  # each takes a batch from every rank that has one left
        if not steps or not self._shifts:
            report(1)
            return bool(steps)
        optimizer = torch.optim.Adam(self._shifts.values(), RATE, betas=(0.9, 0.95), eps=1e-12)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, EPOCHS * steps)
        least, best = sum(ranks.all_gather(self._held_out_loss(held))), {k: x.clone() for k, x in self._shifts.items()}
        for epoch in range(EPOCHS):
            for step in range(steps):
                for example in training[step : step + 1]:
                    with torch.enable_grad(), self._applied():
                        error = self._loss(*example)
                        with differentiating(error.device, _refusal):
                            error.backward(inputs=list(self._shifts.values()))
                    example[0].offloaded.evict()
                for shift in self._shifts.values():
                    shift.grad = ranks.all_reduce(torch.zeros_like(shift) if shift.grad is None else shift.grad)
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                report((epoch + (step + 1) / steps) / EPOCHS)
            if not (loss := sum(ranks.all_gather(self._held_out_loss(held)))) < least:
                break
            least, best = loss, {key: shift.clone() for key, shift in self._shifts.items()}
        self._shifts = best
        report(1)
        return True

    def weights(self) -> dict[Linear, Quantized]:
        """The tuned weights, rounded to what can be stored."""

        def stored(weight: Quantized) -> Quantized:
            codebooks = None if weight.codebooks is None else in_either_half(weight.codebooks)
            return replace(weight, scales=storable(weight.scales.abs()).copysign(weight.scales), codebooks=codebooks)

        return self._solved | {one: stored(self._weight(one)) for one in self._solved if (one, "scales") in self._start}

    def norms(self) -> dict[str, Tensor]:
        return {key: self._value(key) for key in self._start if isinstance(key, str)}

    @contextmanager
    def _applied(self) -> Iterator[None]:
        """Within this, the block computes with the quantized weights."""
        values = self.norms() | self._fixed
        for linear in self._solved:
            if not (linear.rearranged or linear.is_expert):
                self._write(values, linear)
        originals = {name: self._model.get_parameter(name) for name in values}

        def put(tensors: Mapping[str, Any]) -> None:
            for name, tensor in tensors.items():
                owner, _, attribute = name.rpartition(".")
                self._model.get_submodule(owner)._parameters[attribute] = tensor

        put({name: tensor.to(originals[name].dtype) for name, tensor in values.items()})
        try:
            with MatmulInterceptor(self._model, ()):
                yield
        finally:
            put(originals)

    def _write(self, parameters: dict[str, Tensor], linear: Linear) -> None:
        linear.write_copy(parameters, self._model, self._undo(linear, self._weight(linear).dequantize()))

    def _weight(self, linear: Linear) -> Quantized:
        parts = (part for part in ("scales", "codebooks") if (linear, part) in self._start)
        tuned: dict[str, Any] = {part: self._value((linear, part)) for part in parts}
        return replace(self._solved[linear], **tuned)

    def _value(self, key: Any) -> Tensor:
        start, shift = self._start[key], self._shifts[key]
        return start + shift if isinstance(key, tuple) and key[1] == "codebooks" else start * (1 + shift)

    def _held_out_loss(self, held: Sequence[Example]) -> float:
        with self._applied():
            return sum(self._loss(*example).item() for example in held)

    def _loss(self, call: Call, target: Callable[[], Tensor]) -> Tensor:
        """Each token relative to its own size, as the next norm will see it. Otherwise only the sinks would count."""
        both = hidden_states(call.run(self._block, last=False)), target()
        found, wanted = (call.padding.real_rows(x).float() for x in both)
        return ((found - wanted).square().sum(-1) / wanted.square().sum(-1).clamp_min(1e-12)).mean()


def _refusal(why: str) -> BitpressError:
    return BitpressError(f"This model cannot be fine-tuned ({why}). Use --effort balanced.")

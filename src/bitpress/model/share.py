"""One rank's share of a block: all of it but the experts that other ranks own.

Tokens go to the rank that owns their expert and come back, so no rank reads, holds or solves another's.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..team import Team
from .linears import Linear
from .siblings import matrix_name
from .skeleton import Skeleton


class Share:
    """`linears` are those whose experts may be divided. Where they cannot be, every rank has the whole block."""

    def __init__(
        self, skeleton: Skeleton, index: int, linears: Sequence[Linear], team: Team, device: torch.device
    ) -> None:
        self.skeleton, self.index, self.team, self.device = skeleton, index, team, device
        self.block = skeleton.blocks[index]
        experts = [linear for linear in linears if linear.expert is not None]
        modules = {skeleton.model.get_submodule(linear.parameter.rpartition(".")[0]) for linear in experts}
        self._count = 1 + max((linear.expert or 0 for linear in experts), default=0)
        # `has_gate` marks transformers' common interface: hidden states, their experts, and the weights.
        divisible = len(modules) == 1 and all(hasattr(one, "has_gate") for one in modules)
        self._module: nn.Module | None = modules.pop() if divisible and 1 < team.size <= self._count else None
        self._own = range(*(-(-rank * self._count // team.size) for rank in (team.rank, team.rank + 1)))
        # These go straight to their places. transformers would copy them three times over.
        self._single = [linear for linear in experts if self.holds(linear) and not linear.stacked_in_source]
        self._stacks = {
            linear.parameter: linear.origin
            for linear in filter(self.owns, experts)
            if linear.stacked_in_source and skeleton.origins[linear.parameter][0].part is None
        }
        self._filled = {*self._stacks, *(linear.parameter for linear in self._single)}

    def owns(self, linear: Linear) -> bool:
        """Whether this rank alone has it."""
        return self._module is not None and linear.expert is not None and linear.expert in self._own

    def holds(self, linear: Linear) -> bool:
        return self._module is None or linear.expert is None or linear.expert in self._own

    def writes(self, linear: Linear) -> bool:
        """Of what all ranks hold, each writes some of the engine's matrices."""
        return self.owns(linear) or self.team.owns(zlib.crc32(matrix_name(linear.name).encode()))

    def read(self) -> dict[str, Tensor]:
        source, own = self.skeleton.source, slice(self._own.start, self._own.stop)
        names = self.skeleton.sources(self.index, self._filled) + [linear.origin for linear in self._single]
        return source.read(names) | {name: source.read_part(name, own) for name in self._stacks.values()}

    def load(self, tensors: dict[str, Tensor]) -> None:
        """What `read` gave. The places of other ranks' experts are never touched."""
        model = self.skeleton.model
        for parameter in self._filled:
            self.skeleton.allocate(parameter, self.device)
        for parameter, origin in self._stacks.items():
            model.get_parameter(parameter).detach()[self._own.start : self._own.stop] = tensors.pop(origin)
        for linear in self._single:
            linear.cut(linear.stored(model)).copy_(tensors.pop(linear.origin))
        self.skeleton.load(self.index, tensors, self.device, self._filled)

    @contextmanager
    def exchanging(self, watch: AbstractContextManager[object]) -> Iterator[None]:
        """Meanwhile the block gives its true output. A rank that runs out of batches goes on serving the others'."""
        with self._routing(lambda *given: self._exchange(given)):
            yield
        while self._module is not None:
            with watch:
                if self._exchange(None) is None:
                    break

    def alone(self) -> AbstractContextManager[None]:
        """Meanwhile this rank's experts stand in for all, which is enough to study the block's structure."""
        return self._routing(
            lambda x, experts, weights: self._run(x, self._own.start + experts % len(self._own), weights)
        )

    @contextmanager
    def _routing(self, route: Callable[..., Tensor | None]) -> Iterator[None]:
        if self._module is None:
            yield
            return
        module, signature = self._module, inspect.signature(type(self._module).forward)
        before = vars(module).get("forward")
        module.forward = lambda *args, **kwargs: route(*signature.bind(module, *args, **kwargs).args[1:])
        try:
            yield
        finally:
            del module.forward
            vars(module).update({"forward": before} if before else {})

    def _run(self, hidden: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        assert self._module is not None
        return type(self._module).forward(self._module, hidden, experts, weights) if len(hidden) else hidden

    def _exchange(self, given: Sequence[Tensor] | None) -> Tensor | None:
        """One round, in which every rank takes part, if only to serve. None once no rank has any tokens."""
        team, offer = self.team, None
        if given is not None:
            hidden, experts, weights = given
            owners, order = (experts.flatten() * team.size // self._count).clamp_max(team.size - 1).sort(stable=True)
            pairs = [hidden[order // experts.shape[1]], experts.flatten()[order, None], weights.flatten()[order, None]]
            offer = owners.bincount(minlength=team.size).tolist(), [(x.shape[1], x.dtype) for x in pairs]
        offers: list[Any] = team.gather(offer)
        if not any(offers):
            return None
        if offer is None:
            kinds = next(filter(None, offers))[1]
            pairs = [torch.empty(0, width, dtype=dtype, device=self.device) for width, dtype in kinds]
        sent = offer[0] if offer else [0] * team.size
        received = [other[0][team.rank] if other else 0 for other in offers]
        outputs = self._run(*(team.exchange(part, sent, received) for part in pairs)).to(pairs[0].dtype)
        returned = team.exchange(outputs, received, sent)
        if given is None:
            return returned
        return torch.empty_like(returned).index_copy_(0, order, returned).unflatten(0, experts.shape).sum(1)

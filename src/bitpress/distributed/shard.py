"""One rank's shard of a block: all of it but the experts that other ranks own.

Tokens go to the rank that owns their expert and come back, so no rank reads, holds or solves another's.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..kernels import kernels_for
from ..model.experts import Route, has_common_interface, route_through, run_experts
from ..model.lazy import LazyModel
from ..model.linears import Linear
from ..model.siblings import matrix_name
from .ranks import Ranks


class BlockShard:
    """`linears` are those whose experts may be divided. Where they cannot be, every rank has the whole block."""

    def __init__(
        self, lazy: LazyModel, index: int, linears: Sequence[Linear], ranks: Ranks, device: torch.device
    ) -> None:
        self.lazy, self.index, self.ranks, self.device = lazy, index, ranks, device
        self.block = lazy.blocks[index]
        experts = [linear for linear in linears if linear.expert is not None]
        modules = set(map(lazy.model.get_submodule, {linear.parameter.rpartition(".")[0] for linear in experts}))
        self._count = 1 + max((linear.expert or 0 for linear in experts), default=0)
        divisible = len(modules) == 1 and all(map(has_common_interface, modules))
        self._module: nn.Module | None = modules.pop() if divisible and 1 < ranks.size <= self._count else None
        self._own = range(*(-(-rank * self._count // ranks.size) for rank in (ranks.rank, ranks.rank + 1)))
        # Experts are copied straight to their places. transformers' loader would copy them three times over.
        self._single = [linear for linear in experts if self.holds(linear) and not linear.stacked_in_source]
        whole = (one for one in experts if one.stacked_in_source and lazy.origins[one.parameter][0].part is None)
        self._stacks = {linear.parameter: linear.origin for linear in filter(self.owns, whole)}
        self._filled = {*self._stacks, *(linear.parameter for linear in self._single)}

    def owns(self, linear: Linear) -> bool:
        """Whether it is an expert that this rank alone has."""
        return self._module is not None and linear.expert is not None and linear.expert in self._own

    def holds(self, linear: Linear) -> bool:
        return self._module is None or linear.expert is None or linear.expert in self._own

    def writes(self, linear: Linear) -> bool:
        """A rank writes its own experts, and some of the matrices that all ranks hold."""
        return self.owns(linear) or self.ranks.owns(zlib.crc32(matrix_name(linear.name).encode()))

    def read(self) -> dict[str, Tensor]:
        source, own = self.lazy.source, slice(self._own.start, self._own.stop)
        names = self.lazy.sources(self.index, self._filled) + [linear.origin for linear in self._single]
        return source.read(names) | {name: source.read_part(name, own) for name in self._stacks.values()}

    def load(self, tensors: dict[str, Tensor]) -> None:
        """`tensors` are from `read`. The places of other ranks' experts are never touched."""
        model = self.lazy.model
        for parameter in self._filled:
            self.lazy.allocate(parameter, self.device)
        for parameter, origin in self._stacks.items():
            model.get_parameter(parameter).detach()[self._own.start : self._own.stop] = tensors.pop(origin)
        for linear in self._single:
            values = tensors.pop(linear.origin)
            linear.cut(linear.stored(model)).copy_(values, non_blocking=self.device.type == "cuda")
        self.lazy.load(self.index, tensors, self.device, self._filled)

    @contextmanager
    def exchanging(self, interceptor: AbstractContextManager[object]) -> Iterator[None]:
        """Within this, tokens go to their experts' ranks. A rank that runs out of batches serves the others."""
        with self._routing(lambda *given: cast(Tensor, self._exchange(given))):
            yield
        while self._module is not None:
            with interceptor:
                if self._exchange(None) is None:
                    break

    def alone(self) -> AbstractContextManager[None]:
        """Within this, the rank's own experts stand in for all, which is enough to study the block's structure."""
        own = self._own
        return self._routing(
            lambda x, chosen, weights: run_experts(self._module, x, own.start + chosen % len(own), weights)
        )

    @contextmanager
    def _routing(self, route: Route) -> Iterator[None]:
        if (module := self._module) is None:
            yield
            return
        before = module.forward
        route_through(module, route)
        try:
            yield
        finally:
            module.forward = before

    def _exchange(self, given: Sequence[Tensor] | None) -> Tensor | None:
        """One round, in which every rank takes part, if only to serve. None once no rank has any tokens.

        A token goes to a rank once, however many of its experts are there.
        """
        ranks, offer = self.ranks, None
        if given is not None:
            owners = (given[1] * ranks.size // self._count).clamp_max(ranks.size - 1)
            goes = (owners == torch.arange(ranks.size, device=self.device)[:, None, None]).any(2)
            tokens = goes.nonzero()[:, 1]
            parts = [x.index_select(0, tokens) for x in given]
            offer = goes.sum(1).tolist(), [(x.shape[1], x.dtype) for x in parts]
        offers: list[Any] = ranks.all_gather(offer)
        if not any(offers):
            return None
        if offer is None:
            kinds = next(filter(None, offers))[1]
            parts = [torch.empty(0, width, dtype=dtype, device=self.device) for width, dtype in kinds]
        sent = offer[0] if offer else [0] * ranks.size
        received = [other[0][ranks.rank] if other else 0 for other in offers]
        hidden, experts, weights = (ranks.all_to_all(part, sent, received) for part in parts)
        own = (experts >= self._own.start) & (experts < self._own.stop)
        outputs = run_experts(self._module, hidden, experts.where(own, torch.iinfo(experts.dtype).max), weights)
        returned = ranks.all_to_all(outputs, received, sent)
        if given is None:
            return returned
        kernels_for(self.device).add_rows(output := torch.zeros_like(given[0]), tokens, returned)
        return output

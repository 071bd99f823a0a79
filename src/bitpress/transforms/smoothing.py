"""The smoothing factors of one block in one output: where they go, and what the weights become.

The loaded model is never changed, so it can go on running, and serve other outputs.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..checkpoint.rescaling import Rescaling
from ..distributed.shard import BlockShard
from ..errors import listing
from ..grids import storable
from ..model.inputs import SharedInput, observed, statistics_of
from ..model.linears import Linear
from ..model.siblings import expert_number, in_any_expert, matrix_name
from ..model.tracing.folds import Fold, divide_norm, holds
from ..model.tracing.probe import bias_name
from ..planning.plan import Plan
from ..runtime.devices import moved, weights_at_once
from .factors import Reader, choose_factors
from .tracer import Trace

READERS = 8  # experts that a shared factor is judged on

Site = Fold | str
"""Inputs that share a factor: those of a fold's consumers, or of a fused matrix whose engine applies the factor."""


class Smoothing:
    def __init__(self, shard: BlockShard, plan: Plan, trace: Trace) -> None:
        lazy, block, self._shard, self._ranks = shard.lazy, shard.index, shard, shard.ranks
        self._lazy, self._plan, self._probe = lazy, plan, trace.probe
        self._linears = plan.blocks[block]
        self._parameters: dict[str, list[str]] = {}
        for name in lazy.parameters(block):
            self._parameters.setdefault(self._role(name), []).append(name)
        writable = [fold for fold in trace.folds if self._can_write(fold)] if plan.folds else []
        self._consumed = {role: fold for fold in writable for role in fold.consumers}
        self._produced = {fold.producer: fold for fold in writable}
        self._factors: dict[tuple[Site, int | None], Tensor | None] = {}
        """The factors, by site and expert. Under None is the one that experts share, or get if they have none."""
        self._sites = [site for site in dict.fromkeys(map(self._site, self._linears)) if site is not None]
        self._norms: dict[str, Tensor] = {}
        self._known_divisors: dict[tuple[Fold, Tensor], Tensor] = {}
        self.failed: list[str] = []
        """Producers that were left alone because the block did not give the same with their factor."""

    def choose(self, inputs: Sequence[SharedInput]) -> None:
        """A block with many experts comes in several parts. A shared factor is chosen on the first."""
        sites: dict[Site, list[SharedInput]] = {}
        for shared in inputs:
            for site, linears in shared.split(self._site).items():
                if site is not None and (shared.sampled or shared.tokens):
                    sites.setdefault(site, []).append(replace(shared, linears=linears))
        # Each factor is searched by one rank. Searched by all, it might not come out the same.
        own = [site for place, site in enumerate(self._sites) if site in sites and self._ranks.owns(place)]
        found = {site: self._search(site, sites[site]) for site in own if (site, None) not in self._factors}
        self._factors |= {(site, None): factor for site, factor in found.items()}
        self._verify({site: factor for site, factor in found.items() if isinstance(site, Fold)})
        self._agree()
        for site, members in sites.items():
            if self._factors.get((site, None)) is not None and self._is_per_expert(site, members[0].linears[0]):
                experts: dict[int | None, list[SharedInput]] = {}
                for member in (member for member in members if member.sampled and not member.starved):
                    if self._shard.owns(first := member.linears[0]) or self._ranks.owns(first.number or 0):
                        experts.setdefault(first.number, []).append(member)
                self._search_each(site, list(experts.values()))
        self._agree()

    def factor(self, linear: Linear) -> Tensor | None:
        """What its input is divided by, and its columns are multiplied by."""
        engine_applies = self._plan.format.has_input_factor(self._plan.schemes[linear])
        site = self._site(linear) if engine_applies else self._consumed.get(self._role(linear.parameter))
        return self._factor(site, linear.number)

    def divisors(self, linear: Linear) -> Tensor | None:
        """What its rows are divided by, for the sake of the linears that read its output."""
        divisors = self._divisors(self._role(linear.parameter), linear.number)
        return None if divisors is None else divisors[slice(*linear.rows)]

    def weight(self, linear: Linear) -> Tensor:
        return self.weights([linear])[0]

    def weights(self, linears: Sequence[Linear]) -> Tensor:
        """`[batch, out, in]`, of linears of one shape."""
        weights = _stacked([linear.weight(self._lazy) for linear in linears])
        return _scaled(weights, self.factors(linears), _stacked_or_ones(list(map(self.divisors, linears))))

    def factors(self, linears: Sequence[Linear]) -> Tensor | None:
        """`[batch, in]`, unless none has any."""
        return _stacked_or_ones(list(map(self.factor, linears)))

    def undo(self, linear: Linear, weight: Tensor) -> Tensor:
        """A smoothed weight as the unsmoothed model would need it."""
        factor, divisors = self.factor(linear), self.divisors(linear)
        return _scaled(weight, None if factor is None else 1 / factor, None if divisors is None else 1 / divisors)

    def largest_gain(self, module: str) -> float:
        """The most that any output of a linear in `module` has grown by."""
        prefix = self._lazy.in_block(module) + "."
        inside = (self._divisors(role, None) for role in self._produced if role.startswith(prefix))
        return max((1 / divisors.min().item() for divisors in inside if divisors is not None), default=1.0)

    def carried_over(self) -> dict[str, Tensor]:
        """The new values of source tensors that are not quantized: norms, biases, routers and skipped linears."""
        changed = {}
        for role, name, origin, (factor, divisors) in self._unquantized():
            values = self._lazy.model.get_parameter(name).detach()
            if role in self._norms:
                changed[origin] = self._norms[role]
            elif divisors is not None and values.dim() == 1:
                changed[origin] = values / divisors
            elif self._probe and self._probe.input_dims[role] == -2:
                changed[origin] = _scaled(values.mT, factor, divisors).mT
            else:
                changed[origin] = _scaled(values, factor, divisors)
        return changed

    def folded(self) -> dict[str, Rescaling]:
        """All that was rescaled, by the source's names. A factor that the engine applies changes nothing outside."""
        every = {origin: both for _, _, origin, both in self._unquantized()}
        for linear in filter(self._shard.writes, self._linears if self._plan.folds else ()):
            both = Rescaling(self.factor(linear), self.divisors(linear))
            every |= {f"{linear.name}.weight": both} if any(x is not None for x in both) else {}
        return every

    def _unquantized(self) -> Iterator[tuple[str, str, str, Rescaling]]:
        """For each tensor that is rescaled but not quantized: its role, its parameter, its origin and the factors."""
        for role, names in self._parameters.items():
            for name in names:
                origin, number = self._lazy.origins[name][0].name, expert_number(name)
                factor = self._factor(self._consumed.get(role), number)
                divisors = self._divisors(re.sub("bias$", "weight", role), number)
                if origin in self._plan.copies and not (factor is None and divisors is None):
                    yield role, name, origin, Rescaling(factor, divisors)

    def _agree(self) -> None:
        """Learn what the other ranks have chosen."""
        own = {(self._sites.index(site), number): x for (site, number), x in self._factors.items()}
        for (place, number), (x, *_) in self._ranks.gather_by_key(own, self._shard.device).items():
            self._factors.setdefault((self._sites[place], number), x)
        norms = self._ranks.gather_by_key(self._norms, self._shard.device)
        self._norms = {name: x for name, (x, *_) in norms.items()} | self._norms

    def _search_each(self, site: Site, experts: list[list[SharedInput]]) -> None:
        """A factor for each expert, from its own inputs."""
        for batch in self._in_batches(experts):
            inputs = list(zip(*batch, strict=True))
            amax = torch.stack([observed(each, lambda x: x.amax) for each in inputs]).amax(0)
            sizes = torch.stack([observed(each, lambda x: x.abs_sum) for each in inputs]).sum(0)
            factors = self._choose(site, inputs, amax, sizes)
            each = factors.unbind()
            self._factors |= {(site, own[0].linears[0].number): x for own, x in zip(batch, each, strict=True)}
            if isinstance(site, Fold):
                self._known_divisors |= {(site, x): y for x, y in zip(each, site.divisors(factors), strict=True)}

    def _in_batches(self, owners: list[list[SharedInput]]) -> Iterator[list[list[SharedInput]]]:
        """Those whose inputs have linears of the same shapes are taken together."""
        kinds: dict[object, list[list[SharedInput]]] = {}
        for own in owners:
            kinds.setdefault(tuple((one.tokens > 0, *(x.shape for x in one.linears)) for one in own), []).append(own)
        for alike in kinds.values():
            count = max(1, weights_at_once(self._shard.device) // alike[0][0].linears[0].count)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))

    def _choose(self, site: Site, inputs: Sequence[Sequence[SharedInput]], amax: Tensor, sizes: Tensor) -> Tensor:
        """Each of `inputs` is a batch, and makes one reader."""
        scheme = self._plan.schemes[inputs[0][0].linears[0]]
        weighs = scheme.smoothing == "awq" and inputs[0][0].observer.needs.hessian
        readers = [
            Reader(
                [_stacked([x.weight(self._lazy) for x in own]) for own in zip(*(y.linears for y in each), strict=True)],
                observed(each, lambda x: x.amax),
                observed(each, lambda x: x.sample),
                moved(torch.tensor([one.sampled for one in each]), amax.device),
                # The best effort has not yet summed the text into the Hessians that it corrects.
                statistics_of(each, keep=True).hessian if weighs and each[0].tokens >= each[0].sampled else None,
            )
            for each in inputs
        ]
        # An engine that applies the factor holds its reciprocal, in 16 bits.
        tie: Callable[[Tensor], Tensor] = (lambda f: 1 / storable(1 / f)) if isinstance(site, str) else site.tie
        return choose_factors(readers, amax, sizes, scheme, self._plan.options.alpha, tie)

    def _search(self, site: Site, members: list[SharedInput]) -> Tensor:
        """One factor for all of these inputs."""
        dense, experts = ([m for m in members if m.linears[0].is_expert == kind] for kind in (False, True))
        experts = [expert for expert in experts if not expert.starved] or experts
        sample = [[member] for member in dense + experts[:: -(-len(experts) // READERS) or 1]]
        readers = [[member for (member,) in batch] for batch in self._in_batches(sample)]
        amax, sizes = observed(members, lambda x: x.amax).amax(0), observed(members, lambda x: x.abs_sum).sum(0)
        (factor,) = self._choose(site, readers, amax[None], sizes[None])
        if isinstance(site, str) or site.offset is None:
            return factor
        assert self._probe is not None
        (name,) = self._parameters[site.producer]
        dtype = self._plan.layout[self._lazy.origins[name][0].name].dtype
        norm = self._probe.parameters[site.producer]
        self._norms[site.producer], divisors = divide_norm(norm, site.offset, site.divisors(factor), dtype)
        return divisors[site.channels]

    def _verify(self, factors: dict[Fold, Tensor]) -> None:
        """Drops the factors that change the block's output. One replay tries them all, as they nearly always hold."""
        with self._shard.alone():
            if not (factors and self._probe) or holds(self._probe, factors):
                return
            for fold in (fold for fold, factor in factors.items() if not holds(self._probe, {fold: factor})):
                self.failed.append(listing(self._parameters[fold.producer]))
                self._factors[fold, None] = None
                self._norms.pop(fold.producer, None)

    def _site(self, linear: Linear) -> Site | None:
        """Where this linear asks for a factor, if it does."""
        scheme = self._plan.schemes.get(linear)
        if scheme is None or scheme.smoothing is None:
            return None
        if self._plan.format.has_input_factor(scheme):
            return in_any_expert(matrix_name(linear.name))
        return self._consumed.get(self._role(linear.parameter))

    def _is_per_expert(self, site: Site, linear: Linear) -> bool:
        asked = self._plan.options.per_expert_smoothing
        if isinstance(site, str):
            return asked and linear.is_expert
        # A factor that AWQ folds into an expert's own rows shows nowhere, so there is nothing to gain by sharing it.
        inside = any(other.is_expert and self._role(other.parameter) == site.producer for other in self._linears)
        return inside and (asked or self._plan.schemes[linear].smoothing == "awq")

    def _factor(self, site: Site | None, number: int | None) -> Tensor | None:
        return None if site is None else self._factors.get((site, number), self._factors.get((site, None)))

    def _divisors(self, role: str, number: int | None) -> Tensor | None:
        fold = self._produced.get(role)
        factor = self._factor(fold, number)
        if fold is None or factor is None:
            return None
        if (fold, factor) not in self._known_divisors:
            self._known_divisors[fold, factor] = fold.divisors(factor)
        return self._known_divisors[fold, factor]

    def _can_write(self, fold: Fold) -> bool:
        """Whether each parameter that it changes is made of quantized linears, or is one tensor of the source.

        Before GPTQ, AWQ gains too little to be worth changing a router or a skipped linear for.
        """
        readers = (linear for linear in self._linears if self._role(linear.parameter) in fold.consumers)
        vectors_only = all(self._plan.schemes[linear].method == "awq+gptq" for linear in readers)
        quantized: dict[str, set[str]] = {}
        for linear in self._linears:
            if not (linear.rearranged and self._role(linear.parameter) == fold.producer):
                quantized.setdefault(linear.parameter, set()).add(linear.origin)
        for role in (fold.producer, bias_name(fold.producer), *fold.consumers):
            if role not in self._parameters and role != bias_name(fold.producer):
                return False
            for name in self._parameters.get(role, ()):
                origins = self._lazy.origins[name]
                plain = len(origins) == 1 and origins[0].part is None and origins[0].name in self._plan.copies
                plain = plain and not (vectors_only and len(self._lazy.source.specs[origins[0].name].shape) > 1)
                if name in self._lazy.tied or not (plain or quantized.get(name) == {o.name for o in origins}):
                    return False
        return True

    def _role(self, parameter: str) -> str:
        """Its name within the block, which is the same for every expert."""
        return in_any_expert(self._lazy.in_block(parameter))


def _scaled(weight: Tensor, factor: Tensor | None, divisors: Tensor | None) -> Tensor:
    weight = weight if factor is None else weight * factor[..., None, :]
    return weight if divisors is None else weight / divisors[..., None]


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack(list(tensors)) if len(tensors) > 1 else tensors[0][None]


def _stacked_or_ones(vectors: Sequence[Tensor | None]) -> Tensor | None:
    like = next((x for x in vectors if x is not None), None)
    return None if like is None else _stacked([torch.ones_like(like) if x is None else x for x in vectors])

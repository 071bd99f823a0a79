"""The pass before a run with a target: what each unit would add to the KL, in each of its types."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.changes import changes
from ..checkpoint.journal import ENDS, Journal
from ..checkpoint.source import read_ahead
from ..config.options import NO_TARGET
from ..distributed.pooling import pool
from ..distributed.shard import BlockShard
from ..errors import BitpressError
from ..kernels import kernels_for
from ..methods.observers import InputObserver, Needs
from ..methods.sensitivity import drawn_rows, error_costs, row_harm, weighted
from ..model.batch import show_images
from ..model.ends import ends_of, untied_head
from ..model.gradients import BACKWARD_SHARE, Backward, NoGradients, Product, surprise
from ..model.interception import MatmulInterceptor
from ..model.linears import Linear
from ..model.siblings import in_any_expert, matrix_name
from ..planning.sizing import Unit
from .job import Job

Harms = dict[str, dict[str, float]]
"""By unit and type."""

BACKWARD_WORK, HEAD_WORK = 6, 1  # in times the forward pass


def measure_harms(job: Job, units: Mapping[str, Unit], journal: Journal, record: Mapping[str, Any]) -> Harms:
    """`record` is the job's. The `journal` gets each layer's figures, and those in it are not measured again."""
    ranks, about = job.ranks, {**record, "recipe": record["recipe"] | NO_TARGET}
    if ranks.is_main:
        if (earlier := journal.job()) and changes(earlier, about):
            journal.discard()
        journal.start(about)
    done = ranks.broadcast(journal.layers() if ranks.is_main else set())
    if ENDS not in done:
        try:
            for stage, harms in _Pass(job, units, done).stages():
                found = _summed(ranks.all_gather(harms))
                if ranks.is_main and stage not in done:
                    journal.record(stage, found, 0, 1)
        except NoGradients as error:
            raise BitpressError(f"{error} A target needs them, so choose a --scheme or a --recipe.") from error
    return ranks.broadcast(_summed(journal.records()) if ranks.is_main else {})


def _summed(parts: Iterable[Harms]) -> Harms:
    whole: Harms = {}
    for unit, harms in (item for part in parts for item in part.items()):
        whole[unit] = {kind: harm + whole.get(unit, {}).get(kind, 0) for kind, harm in harms.items()}
    return whole


class _Matrix:
    """Sums for the linears that an engine would fuse, pooled over experts: one Hessian, and each output's `g²`."""

    def __init__(self, job: Job, width: int, outputs: Mapping[str, tuple[int, int]]) -> None:
        """`outputs` has the number of experts and of outputs in each parameter."""
        self._job, self._inputs = job, InputObserver(width, job.device, Needs())
        self.squares = {parameter: torch.zeros(shape, device=job.device) for parameter, shape in outputs.items()}

    def add(self, product: Product) -> None:
        self._inputs.add_moments(weighted(product.rows, product.gradients))
        sums, squares = self.squares[product.parameter], product.gradients.float().square()
        if product.groups:
            experts = torch.arange(len(sums), device=sums.device)[product.groups.members]
            kernels_for(sums.device).add_rows(sums, product.groups.by_token(experts), squares)
        else:
            sums += squares.sum(0)

    def pool(self) -> None:
        pool(self._inputs, self._job.ranks)
        for sums in self.squares.values():
            self._job.ranks.all_reduce(sums)

    def costs(self, unit: Unit) -> Tensor | None:
        """For outputs whose squares sum to one. None if no gradient came."""
        if not (total := float(sum(sums.sum() for sums in self.squares.values()))):
            return None
        scheme, tokens = next(iter(unit.schemes.values())), sum(len(row.ids) for row in self._job.calibration.rows)
        inputs = self._inputs.statistics(keep=False)
        diagonal = inputs.hessian[0].diagonal()
        return (error_costs(inputs, scheme.grid, tokens) if scheme.uses_gptq else diagonal) / total


class _Pass:
    """Every rank holds whole blocks, and takes its share of the rows and of the pricing."""

    def __init__(self, job: Job, units: Mapping[str, Unit], done: set[int]) -> None:
        self._job, self._lazy, self._units, self._done = job, job.lazy, units, done
        self._rows, self._backward = job.calibration.for_gradients(), Backward(job.lazy, job.device)
        self._blocks: list[dict[Linear, str]] = [{} for _ in job.lazy.blocks]
        for name, unit in units.items():
            for linear in unit.linears:
                self._blocks[linear.block][linear] = name

    @torch.no_grad()
    def stages(self) -> Iterable[tuple[int, Harms]]:
        """This rank's figures for the head, which counts as one block more, for each block, and for the embeddings."""
        job, lazy, depth = self._job, self._lazy, len(self._blocks)
        shards = [BlockShard(lazy, index, [], job.ranks, job.device) for index in range(depth)]
        batches = lazy.in_batches(job.ranks.rows(self._rows), job.budget.batch_tokens // BACKWARD_SHARE)
        job.progress.phase("Measuring how much each matrix matters", depth * (1 + HEAD_WORK + BACKWARD_WORK))
        lazy.prepare_to_run(job.device, towers=show_images(self._rows))
        with self._backward.started(batches):
            lazy.release_embeddings()
            for index in self._loaded(shards):
                linears, integers = self._blocks[index], job.schedule.integers
                interceptor = MatmulInterceptor(lazy.model, linears, in_bf16=lazy.in_bf16, integers=integers)
                self._backward.forward(index, interceptor)
                job.advance(1)
            yield depth, self._of_head()
            for count, index in enumerate(self._loaded(shards[::-1])):
                job.progress.layer(index, depth, depth * (1 + HEAD_WORK) + count * BACKWARD_WORK)
                yield index, self._of_block(index)
            yield ENDS, self._of_embeddings()

    def _loaded(self, shards: Sequence[BlockShard]) -> Iterable[int]:
        with read_ahead([shard.read for shard in shards], self._job.device, self._job.budget.reads_ahead) as tensors:
            for shard in shards:
                shard.load(next(tensors))
                yield shard.index
                self._lazy.release_block(shard.index)

    def _of_block(self, index: int) -> Harms:
        job, lazy, units = self._job, self._lazy, {} if index in self._done else self._blocks[index]
        fused: dict[str, list[Linear]] = {}
        for linear in units:
            fused.setdefault(in_any_expert(matrix_name(linear.name)), []).append(linear)
        # Linears that lie in one parameter are seen in one product, whatever their names.
        alike = {own[0].parameter: own for own in fused.values()}
        for own in (own for own in fused.values() if alike[own[0].parameter] is not own):
            alike[own[0].parameter] += own
        matrices = [
            _Matrix(job, x[0].shape[1], {one.parameter: self._outputs(one) for one in x}) for x in alike.values()
        ]
        by_parameter = {parameter: matrix for matrix in matrices for parameter in matrix.squares}
        for product in self._backward.backward(index, units):
            by_parameter[product.parameter].add(product)
            job.advance(0)

        found = []
        for place, (matrix, linears) in enumerate(zip(matrices, alike.values(), strict=True)):
            matrix.pool()
            if job.ranks.owns(index + place) and (costs := matrix.costs(self._units[units[linears[0]]])) is not None:
                for name in dict.fromkeys(map(units.__getitem__, linears)):
                    own = [linear for linear in linears if units[linear] == name]
                    squares = [_squares_of(linear, matrix.squares[linear.parameter]) for linear in own]
                    found.append(self._priced(name, squares, lambda n, own=own: own[n].weight(lazy), costs))  # type: ignore[misc]
        return _summed(found)

    def _of_head(self) -> Harms:
        job, source, tensor = self._job, self._lazy.source, str(ends_of(self._lazy).head)
        name, (outputs, width) = tensor.removesuffix(".weight"), source.specs[tensor].shape
        name = own if (own := untied_head(self._lazy)) in self._units else name
        wanted = name in self._units and len(self._blocks) not in self._done
        matrix = _Matrix(job, width, {"": (1, outputs)})
        for product in self._backward.through_head(partial(surprise, torch.Generator().manual_seed(job.ranks.rank))):
            if wanted:
                matrix.add(product)
            job.advance(0)
        matrix.pool()
        if not job.ranks.is_main or not wanted or (costs := matrix.costs(self._units[name])) is None:
            return {}
        return self._priced(name, list(matrix.squares[""]), lambda _: source.read([tensor])[tensor], costs)

    def _of_embeddings(self) -> Harms:
        """A row's error is itself the change in the output, so each of its numbers costs its own `g²`."""
        job, source, tensor = self._job, self._lazy.source, ends_of(self._lazy).embedding
        if (name := tensor.removesuffix(".weight")) not in self._units:
            return {}
        squares, costs = (torch.zeros(side, device=job.device) for side in source.specs[tensor].shape)
        if found := self._backward.at_embeddings():
            kernels_for(job.device).add_rows(squares, found[0], found[1].square().sum(1))
            costs += found[1].square().sum(0)
        squares, costs = map(job.ranks.all_reduce, (squares, costs))
        if not (job.ranks.is_main and costs.any()):
            return {}
        return self._priced(name, [squares], lambda _: source.read([tensor])[tensor], costs / squares.sum())

    def _priced(self, name: str, squares: list[Tensor], weight_of: Callable[[int], Tensor], costs: Tensor) -> Harms:
        total, schemes = torch.cat(squares).sum(), self._units[name].schemes
        if not (total + costs.sum()).isfinite():
            raise BitpressError(f"The gradients at {name} overflow. Use --dtype bfloat16 or float32.")
        rows = drawn_rows(squares, weight_of).to(self._job.device).float()
        harms = torch.stack([row_harm(rows, costs, scheme.grid) for scheme in schemes.values()]) * total
        predictions = sum(len(row) - 1 for row in self._rows)
        return {name: dict(zip(schemes, (harms / predictions).tolist(), strict=True))}

    def _outputs(self, linear: Linear) -> tuple[int, int]:
        stored: Any = linear.stored(self._lazy.model)
        return 1 if linear.expert is None else len(stored), linear.operand(stored).shape[linear.transposed]


def _squares_of(linear: Linear, squares: Tensor) -> Tensor:
    """Where loading moves the rows, each gets the mean."""
    if linear.rearranged:
        return squares.mean().expand(linear.shape[0])
    return squares[linear.expert or 0, slice(*linear.rows)]

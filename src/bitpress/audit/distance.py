"""How far each layer is from the source's: by its weights, and by its outputs, which smoothing does not move."""

import math
from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.held_out import HeldOut
from ..config.schemes import Scheme
from ..evaluation.comparison import Comparison, by_bits
from ..evaluation.decoded import Decoded
from ..formats.reader import QuantizedCheckpoint
from ..kernels.groups import Groups
from ..methods.rtn import rounded
from ..model.interception import Observe
from ..model.linears import Linear, Slot
from ..model.padding import real_rows
from ..model.rounding import Rounding
from ..pipeline.comparing import compare
from ..planning.costs.memory import Caps
from ..planning.schedule import Schedule
from ..result import Finding
from ..runtime.devices import CPU
from ..runtime.progress import Progress
from .linears import Summary

# Relative errors, by the bits of a weight, that sound runs stay below.
WEIGHT_LIMITS = {8: 0.3, 4: 0.6, 3: 0.8, 0: 1.5}
BLOCK_LIMITS = {8: 0.3, 4: 0.55, 3: 0.8, 0: 1.5}
BEYOND_NEAREST = 1.3
DOMINATED = 3e3  # the sum of squares of an input's strongest channel, in times the median channel's
LEAST_TOKENS = 64  # to tell that from
COPY_LIMIT = 0.05
ROW_ALLOWANCE = 2  # for the worst row of a matrix
SMOOTHED = 1.3  # the spread of the columns' factors that rounding alone does not cause


class _Fit(NamedTuple):
    """A decoded matrix as its source times a factor for each row and each column. Errors are in times the limit."""

    error: float
    error_left: float
    """The error once the factors are applied."""
    row_gain: float
    """The largest row factor, over the median."""
    column_loss: float
    """The median column factor, over the smallest."""
    spread: float


def _far_weights(
    stored: QuantizedCheckpoint, model: Decoded, dominated: Container[Slot], progress: Progress
) -> Iterator[Finding]:
    """Where an input is `dominated` by a few channels, a sound method may give up the other columns for theirs."""
    lazy = model.lazy
    progress.phase("Comparing the weights", len(lazy.blocks))
    for index, linears in enumerate(model.blocks):
        lazy.load(index, lazy.source.read(lazy.sources(index)), CPU)
        fits = {}
        for linear, name in linears.items():
            if name in stored.linears and linear.slot not in dominated:
                scheme, weight = stored.linear(name)
                found = weight.effective()
                fits[name] = _fit(linear.weight(lazy).float(), found, by_bits(WEIGHT_LIMITS, scheme.bits))
        lazy.release_block(index)
        smoothed = [fit for fit in fits.values() if fit.error_left <= 1 and fit.spread > SMOOTHED]
        undone = 4 * max((fit.column_loss for fit in smoothed), default=0)  # a row's factor is some column's divisor
        for name, fit in fits.items():
            if fit.error > 1 and (fit.error_left > 1 or fit.row_gain > undone):
                yield Finding(name, "is far from the source's weights, in a way that smoothing does not explain.")
        progress.advance(1)

    for name in (name for name in lazy.origins if lazy.block_of(name) is None):
        origin = lazy.origins[name][0].name
        if (own := model.stored_as.get(origin)) in stored.specs and own.removesuffix(".weight") not in stored.linears:
            wanted, found = lazy.source.read([origin])[origin], stored.read([own])[own]
            pieces = zip(wanted.flatten().split(2**22), found.flatten().split(2**22), strict=False)
            if any((a.float() - b.float()).norm() > COPY_LIMIT * a.float().norm() for a, b in pieces):
                yield Finding(own, "is not quantized, yet far from the source's.")


def far_from_source(
    stored: QuantizedCheckpoint, model: Decoded, seen: Mapping[str, Summary], rows: HeldOut, progress: Progress
) -> Iterator[Finding]:
    """`model` loads into the source's `LazyModel`. Each block gets the source's input."""
    spreads: dict[Slot, float] = {}

    def observe(parameter: str, x: Tensor, groups: Groups | None) -> None:
        each = enumerate(x.split(list(groups.sizes)), groups.first) if groups else [(None, real_rows(x))]
        for expert, rows in each:
            power = torch.nn.functional.normalize(rows.float()).square().sum(0)
            spreads[parameter, expert] = (power.max() / power.median()).item() if len(rows) >= LEAST_TOKENS else 0

    errors = _block_errors(model, rows, progress, observe)
    yield from _far_weights(stored, model, {slot for slot, spread in spreads.items() if spread > DOMINATED}, progress)

    schemes = {linear: seen[name].scheme for block in model.blocks for linear, name in block.items() if name in seen}
    rough = any(one.static or (one.activations and one.activations.levels.bits < 8) for one in schemes.values())
    limit = by_bits(BLOCK_LIMITS, min(model.least_bits, 3 if rough else 8))
    if max(errors) <= limit:
        return
    # Some blocks magnify any error. There the checkpoint has only to do about as well as rounding to nearest.
    nearest = _block_errors(_Nearest(model, schemes), rows, progress)
    for index, (error, usual) in enumerate(zip(errors, nearest, strict=True)):
        if error > max(limit, BEYOND_NEAREST * usual):
            yield Finding(
                model.lazy.block_name(index),
                f"gives outputs {error:.0%} off the source's. Its scales or norms do not match its weights.",
            )


class _Nearest(Decoded):
    """The source, rounded to nearest in a checkpoint's schemes. Codebooks have no nearest, and stay exact."""

    def __init__(self, model: Decoded, schemes: Mapping[Linear, Scheme]) -> None:
        super().__init__(model.lazy, model.linears, model.lazy.source, CPU)
        self._schemes = {linear: one for linear, one in schemes.items() if one.method != "aqlm"}

    def weights(self, linears: Mapping[Linear, str]) -> Iterator[tuple[Linear, Tensor, Rounding | None]]:
        for linear, weight, _ in super().weights(linears):
            if (scheme := self._schemes.get(linear)) is None:
                yield linear, weight, None
            else:
                yield linear, rounded(weight, scheme.grid), Rounding(scheme.activations) if scheme.activations else None


def _block_errors(model: Decoded, rows: HeldOut, progress: Progress, observe: Observe | None = None) -> list[float]:
    """Each block's error, relative to what it adds to its input."""
    schedule = Schedule(model.lazy, [], CPU, judged_models=2, scores_head=False)
    comparison = Comparison(schedule, [model], rows, observe=observe)
    compare(comparison, Caps(2**60, None), progress)
    return comparison.layer_errors(comparison.candidates[0])[1]


def _fit(source: Tensor, found: Tensor, limit: float) -> _Fit:
    products, squares, rows = source * found, source.square(), torch.ones(len(source))
    found_amax = found.abs().amax(1)
    for _ in range(3):
        columns = (rows @ products / (rows.square() @ squares)).nan_to_num(1, 1, 1)
        rows = (products @ columns / (squares @ columns.square())).nan_to_num(1, 1, 1)

    def error(wanted: Tensor) -> float:
        misses, sizes, amax = (found - wanted).norm(dim=1), wanted.norm(dim=1), wanted.abs().amax(1)
        # Plain GPTQ can move a whole row to make up for one weight, but only on its grid, so its amax does not grow.
        grown = (found_amax - amax) / (amax + amax.median() / 4)
        worst = torch.minimum(misses / (sizes + sizes.median() / 4), grown).max() / ROW_ALLOWANCE
        return torch.maximum(misses.norm() / sizes.norm(), worst).nan_to_num(0).item() / limit

    least, low, middle, high = columns.abs().quantile(torch.tensor([0, 0.02, 0.5, 0.98]))
    flipped = bool(middle == 0 or columns.median() * rows.median() < 0)
    return _Fit(
        error(source),
        math.inf if flipped else error(source * columns * rows[:, None]),
        (rows.max() / rows.median()).item(),
        (middle / least).item(),
        (high / low).item(),
    )

"""How far each layer is from the source's: by its weights, and by its outputs, which smoothing does not move."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..calibration.held_out import HeldOut
from ..devices import CPU, batch_tokens
from ..formats.reader import QuantizedCheckpoint
from ..progress import Progress
from ..result import Finding
from ..verdict.comparison import Comparison, by_bits
from ..verdict.decoded import Decoded

# Relative errors, by the bits of a weight, that sound runs stay below.
WEIGHT_LIMITS = {8: 0.3, 4: 0.6, 3: 0.8, 0: 1.5}
BLOCK_LIMITS = {8: 0.3, 4: 0.55, 3: 0.8, 0: 1.5}
COPY_LIMIT = 0.05
ROW_ALLOWANCE = 2  # for the worst row of a matrix
SMOOTHED = 1.3  # the spread of the columns' factors that rounding alone does not cause


class _Fit(NamedTuple):
    """A decoded matrix as its source times a factor for each row and each column. Errors are in times the limit."""

    error: float
    error_left: float
    """With the factors."""
    row_gain: float
    """The largest row factor, over the median."""
    column_loss: float
    """The median column factor, over the smallest."""
    spread: float


def far_weights(stored: QuantizedCheckpoint, model: Decoded, progress: Progress) -> Iterator[Finding]:
    """`model` has the source's skeleton."""
    skeleton = model.skeleton
    progress.phase("Comparing the weights", len(skeleton.blocks))
    for index, linears in enumerate(model.blocks):
        skeleton.load(index, skeleton.source.read(skeleton.sources(index)), CPU)
        fits = {}
        for linear, name in linears.items():
            if name in stored.linears:
                scheme, weight = stored.linear(name)
                found = weight.dequantize() * (1 if weight.input_factor is None else weight.input_factor)
                fits[name] = _fit(linear.weight(skeleton).float(), found, by_bits(WEIGHT_LIMITS, scheme.bits))
        skeleton.release_block(index)
        smoothed = [fit for fit in fits.values() if fit.error_left <= 1 and fit.spread > SMOOTHED]
        undone = 4 * max((fit.column_loss for fit in smoothed), default=0)  # a row's factor is some column's divisor
        for name, fit in fits.items():
            if fit.error > 1 and (fit.error_left > 1 or fit.row_gain > undone):
                yield Finding(name, "is far from the source's weights, in a way that smoothing does not explain.")
        progress.advance(1)

    for name in (name for name in skeleton.origins if skeleton.block_of(name) is None):
        origin = skeleton.origins[name][0].name
        if (own := model.stored_as.get(origin)) in stored.specs and own.removesuffix(".weight") not in stored.linears:
            wanted, found = skeleton.source.read([origin])[origin], stored.read([own])[own]
            pieces = zip(wanted.flatten().split(2**22), found.flatten().split(2**22), strict=False)
            if any((a.float() - b.float()).norm() > COPY_LIMIT * a.float().norm() for a, b in pieces):
                yield Finding(own, "is not quantized, yet far from the source's.")


def far_outputs(model: Decoded, rows: HeldOut, rough_inputs: bool, progress: Progress) -> Iterator[Finding]:
    """Each block gets the source's input. `rough_inputs` are those with static or 4-bit scales."""
    comparison = Comparison(model.skeleton, [model], batch_tokens(CPU), rows, CPU)
    with comparison.run((2**40, 0), progress):
        limit = by_bits(BLOCK_LIMITS, min(model.least_bits, 3 if rough_inputs else 8))
    for index, error in enumerate(comparison.layer_errors(comparison.rivals[0])[1]):
        if error > limit:
            yield Finding(
                model.skeleton.block_name(index),
                f"gives outputs {error:.0%} off the source's. Its scales or norms do not match its weights.",
            )


def _fit(source: Tensor, found: Tensor, limit: float) -> _Fit:
    products, squares, rows = source * found, source.square(), torch.ones(len(source))
    found_peaks = found.abs().amax(1)
    for _ in range(3):
        columns = (rows @ products / (rows.square() @ squares)).nan_to_num(1, 1, 1)
        rows = (products @ columns / (squares @ columns.square())).nan_to_num(1, 1, 1)

    def error(wanted: Tensor) -> float:
        misses, sizes, peaks = (found - wanted).norm(dim=1), wanted.norm(dim=1), wanted.abs().amax(1)
        # Plain GPTQ can move a whole row to make up for one weight, but only on its grid, so its peak does not grow.
        grown = (found_peaks - peaks) / (peaks + peaks.median() / 4)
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

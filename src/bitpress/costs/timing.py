"""The seconds that each part of a job takes: its operations, bytes and calls, at a device's rates.

The counts of operations are exact. The other numbers say how often a step passes over its data, and were fitted to runs
on generated models (docs/benchmarks.md).
"""

import math
from functools import cache
from typing import NamedTuple

import torch

from ..devices import CPU
from ..grids import CodebookGrid
from ..kernels.cpu_codebooks import has_table
from ..schemes import Scheme
from ..stats import accumulator_bytes
from .memory import Budget
from .rates import DISK, LINK, RANKS_PER_MACHINE, Rates
from .workload import Layer, Matrix, Rows, Workload

START_UP_CALLS = 2e6  # importing torch and transformers, and loading the kernels
AQLM_PASSES = 6
# Of a model's products, in times that of the square one that was measured. Slow arithmetic hides their overhead.
PRODUCT_COST, SLOW_PRODUCT_COST = 1.5, 1.1
# Bytes passed over, for each:
SCORE_BYTES = 8  # attention score
TOKEN_BYTES = 40  # value that goes into a linear or comes out
GATHER_BYTES = 20  # value that is gathered
LOGIT_BYTES = 200
SQUARE_BYTES = 25  # entry of a Gram matrix that is factorized
LOAD_BYTES = 140  # weight, and so on
SMOOTH_BYTES = 160
SOLVE_BYTES = 300
ROUND_BYTES = 160
DECODE_BYTES = 80
SWEEP_OPERATIONS = 1000  # for each weight
# Calls, for each:
RUN_CALLS = 150  # linear and batch
SMOOTH_CALLS = 4000  # input that is smoothed
GROUP_CALLS = 170  # 64 inputs that are solved


class Seconds(NamedTuple):
    """Of one layer."""

    load: float
    run: float
    """The calibration rows' way through it, which a resumed run repeats."""
    gather: float
    smooth: float
    solve: float
    tune: float
    exchange: float
    """Between ranks."""
    verdict: float

    def total(self, solved: bool, run: bool = True) -> float:
        return sum(self) if solved else self.load + self.run * run + self.verdict


class Timing:
    def __init__(self, workload: Workload, rates: Rates, budget: Budget) -> None:
        self._work, self._rates, self._batch, self._room = workload, rates, budget.batch_tokens, budget.statistics
        self._of_kind = cache(self._layer)

    def layer(self, index: int) -> Seconds:
        return self._of_kind(self._work.layers[index], index <= len(self._work.layers) // 2)

    def expected(self, index: int) -> float:
        """For one layer, without the verdict."""
        if not self._work.calibrates:
            return self._rounding(self._work.layers[index])
        return sum(self.layer(index)) - self.layer(index).verdict

    def moved(self, index: int) -> float:
        """The bytes that each rank sends for a layer."""
        return self._moved(self._work.layers[index])

    def scoring(self) -> float:
        work = self._work
        logits = (1 + len(work.plans)) * work.held.tokens * work.vocabulary
        rate = self._rates.half if work.working == 2 else self._rates.single
        return self._seconds(products=2 * logits * work.hidden / rate, passed=LOGIT_BYTES * logits)

    def whole(self) -> float:
        work, last = self._work, max(max(plan.layers) for plan in self._work.plans)
        around = START_UP_CALLS / self._rates.calls + 2 * work.copied / DISK
        if not work.calibrates:
            reading = sum(map(self._reading, work.layers)) / -(-work.ranks // RANKS_PER_MACHINE)
            return around + max(sum(map(self._rounding, work.layers)) / work.ranks, reading)
        depth = len(work.layers) if work.held.tokens else last + 1
        each = (max(self.layer(i).total(i <= last, i <= last), self._reading(work.layers[i])) for i in range(depth))
        return around + sum(each) + self.scoring()

    def _layer(self, layer: Layer, with_openings: bool) -> Seconds:
        work, rates = self._work, self._rates
        streams = [work.rows, work.openings] if with_openings else [work.rows]
        exact = self._forward(layer, work.rows, rates.half)
        run = sum(self._forward(layer, rows, rates.fine if work.runs_twice else rates.small) for rows in streams)
        solved = [(matrix, scheme) for matrix in layer.matrices for scheme in matrix.schemes]
        gather = sum(self._gather(matrix, rows) for matrix in layer.matrices if matrix.schemes for rows in streams)
        device = CPU if rates.cpu else torch.device("cuda")
        needed = sum(
            m.copies * accumulator_bytes(m.inputs, work.rows.tokens, device) for m in layer.matrices if m.schemes
        )
        shares = min(math.ceil(needed / self._room), max((m.copies for m in layer.matrices), default=1))
        gather += max(shares - 1, 0) * run
        if solved:  # twins run before the outlet is solved, and again after
            run, gather = run + work.twin_share * run, gather + work.twin_share * (run + gather / 2)
        decoding = self._seconds(passed=DECODE_BYTES * layer.weights, calls=60 * sum(m.copies for m in layer.matrices))
        judging = self._forward(layer, work.held, rates.half)
        return Seconds(
            load=self._seconds(passed=LOAD_BYTES * layer.weights * layer.converted, calls=4000),
            run=run,
            gather=gather,
            smooth=self._shared([(m, self._smooth(m)) for m, scheme in solved if scheme.smoothing]),
            solve=self._shared([(m, self._solve(m, scheme)) for m, scheme in solved]),
            exchange=self._moved(layer) / LINK,
            tune=14 * exact * any(plan.tunes for plan in work.plans) * bool(solved),
            verdict=judging + len(work.plans) * (judging * (1 + 1 / work.held.batches(self._batch)) + decoding)
            if work.held.tokens
            else 0,
        )

    def _moved(self, layer: Layer) -> float:
        """Summing round a ring sends everything twice: half of each Gram matrix, and the codes."""
        work, common = self._work, [matrix for matrix in layer.matrices if matrix.schemes and not matrix.owned]
        summed = sum(m.copies * (2 * m.inputs**2 + m.size * len(m.schemes)) for m in common) * work.calibrates
        routed = max((m.share * m.copies for m in layer.matrices if m.owned), default=0) * work.rows.tokens
        return 2 * (1 - 1 / work.ranks) * (summed + routed * work.hidden * work.working)

    def _shared(self, seconds: list[tuple[Matrix, float]]) -> float:
        """What all ranks hold is divided among them, but the widest input's own part of that is not."""
        common = [spent / (1 + matrix.outputs / matrix.inputs) for matrix, spent in seconds if matrix.copies == 1]
        divided = sum(spent for matrix, spent in seconds if not matrix.owned) / self._work.ranks
        return sum(spent for matrix, spent in seconds if matrix.owned) + max([divided, *(x / 2 for x in common)])

    def _reading(self, layer: Layer) -> float:
        """The ranks of a machine share its disk, and what they all read."""
        own = sum(matrix.size * matrix.copies for matrix in layer.matrices if matrix.owned)
        return (layer.weights + own * (min(self._work.ranks, RANKS_PER_MACHINE) - 1)) * self._work.stored / DISK

    def _forward(self, layer: Layer, rows: Rows, rate: float) -> float:
        work, batches = self._work, rows.batches(self._batch)
        total = self._seconds(products=4 * rows.pairs * work.hidden / self._rates.half, calls=400 * batches)
        total += self._seconds(passed=SCORE_BYTES * rows.pairs * work.heads * self._rates.cpu)
        for matrix in layer.matrices:
            tokens, runs = rows.tokens * matrix.share * matrix.copies, batches * matrix.copies
            passed = TOKEN_BYTES * tokens * (matrix.inputs + matrix.outputs) + 2 * runs * matrix.size
            total += self._seconds(2 * tokens * matrix.size / rate, passed, RUN_CALLS * runs)
        return total

    def _gather(self, matrix: Matrix, rows: Rows) -> float:
        tokens, width = rows.tokens * matrix.share * matrix.copies, matrix.inputs
        gram = any(plan.needs.gram for plan in self._work.plans)
        products = gram * 1.2 * tokens * width**2 / self._rates.small
        passed = GATHER_BYTES * tokens * width + gram * 8 * tokens / self._batch * width**2
        return self._seconds(products, passed, RUN_CALLS * rows.batches(self._batch) * matrix.copies)

    def _smooth(self, matrix: Matrix) -> float:
        return self._seconds(passed=SMOOTH_BYTES * matrix.copies * matrix.size, calls=SMOOTH_CALLS)

    def _solve(self, matrix: Matrix, scheme: Scheme) -> float:
        rates, grid, size, width = self._rates, scheme.grid, matrix.size, matrix.inputs
        factorizing = self._seconds(width**3 / 2 / rates.single, SQUARE_BYTES * width**2)
        if isinstance(grid, CodebookGrid):
            options = self._work.plans[0].options
            tabled = rates.cpu and has_table(grid.books, 2**grid.bits)
            searched = 2**grid.bits * (1 + (grid.books - 1) * options.beam / (3 if tabled else 1))
            products = (
                2 * size * searched / (rates.single if rates.cpu else rates.half) + 22 * size * width / rates.half
            )
            one_pass = self._seconds(products, 500 * size, 120 * width / grid.group_size)
            return factorizing + one_pass * (1.3 if options.effort == "fast" else AQLM_PASSES)
        if not scheme.uses_gptq:
            return matrix.copies * self._seconds(passed=(100 if scheme.smoothing else 20) * size, calls=200)
        # Experts are solved in batches, so their calls count once.
        rounding = self._seconds(size * (width / rates.half + SWEEP_OPERATIONS / rates.single), SOLVE_BYTES * size)
        return matrix.copies * (factorizing + rounding) + self._seconds(calls=GROUP_CALLS * width / 64)

    def _rounding(self, layer: Layer) -> float:
        """Without data."""
        quantized = sum(matrix.size * matrix.copies * len(matrix.schemes) for matrix in layer.matrices)
        calls = 300 * sum(matrix.copies * len(matrix.schemes) for matrix in layer.matrices)
        return self._seconds(passed=ROUND_BYTES * quantized, calls=calls)

    def _seconds(self, products: float = 0, passed: float = 0, calls: float = 0) -> float:
        rates = self._rates
        cost = PRODUCT_COST if rates.small > 2.5 * rates.single else SLOW_PRODUCT_COST
        return cost * products + passed / rates.memory + calls / rates.calls

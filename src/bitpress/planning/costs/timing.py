"""The seconds that each part of a job takes: its operations, bytes and calls, at a device's rates.

The counts of operations are exact. The other numbers say how often a step passes over its data, and were fitted to runs
on generated models (docs/benchmarks.md).
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ...calibration import gradient_tokens
from ...config.schemes import Scheme
from ...grids import CodebookGrid
from ...kernels.cpu_codebooks import has_table
from ...model.experts import ROUTED_AT_ONCE
from ...runtime.devices import sweep_inputs
from ..schedule import HELD_OUT, Step, distilling_steps
from .memory import Budget
from .rates import DISK, LINK, RANKS_PER_MACHINE, Rates
from .workload import Layer, Matrix, Rows, Workload

START_UP_CALLS = 2e6  # importing torch and transformers, and loading the kernels
AQLM_PASSES = 6
PRICING_CALLS = 5000  # for one input of a layer, in all types
# The cost of a model's matmuls, relative to the square one that was measured. Slow arithmetic hides their overhead.
PRODUCT_COST, SLOW_PRODUCT_COST = 1.5, 1.1
# Bytes passed over, for each:
SCORE_BYTES = 8  # attention score
TOKEN_BYTES = 40  # value that goes into a linear or comes out
GATHER_BYTES = 20  # value that is gathered
LOGIT_BYTES = 200
SQUARE_BYTES = 25  # entry of a Hessian that is factorized
LOAD_BYTES = 140  # weight, and so on
SMOOTH_BYTES = 160
SOLVE_BYTES = 300
ROUND_BYTES = 160
DECODE_BYTES = 80
SWEEP_OPERATIONS = 1000  # for each weight


class Calls(NamedTuple):
    """How many there are, for each:"""

    block: int
    """Batch that a block runs on."""
    product: int
    gather: int
    """Matmul in such a run, and input that is observed in it."""
    smooth: int
    """Input that is smoothed."""
    solve: int
    sweep: int
    """Batch of matrices that is solved, and kernel call in that."""
    encode: int
    decode: int
    """Matrix that is written, and read back."""


CPU_CALLS = Calls(400, 150, 150, 4000, 0, 340, 0, 60)
GPU_CALLS = Calls(25, 6, 7, 400, 130, 30, 8, 20)  # launches, which tests/test_launches.py counts


class Seconds(NamedTuple):
    """What the steps of one layer take."""

    load: float
    run: float
    """The calibration rows' way through it, which a resumed run repeats."""
    gather: float
    smooth: float
    solve: float
    exchange: float
    """Between ranks."""
    verdict: float


def seconds_in_all(passes: Sequence["Timing"]) -> float:
    return START_UP_CALLS / passes[0].rates.calls + sum(timing.whole() for timing in passes)


class Timing:
    """Prices the schedule of one pass."""

    def __init__(self, workload: Workload, rates: Rates, budget: Budget) -> None:
        self.work, self.schedule, self.rates, self.budget = workload, workload.schedule, rates, budget
        self._batch, self._of_kind = budget.batch_tokens, cache(self._layer)
        self._calls = CPU_CALLS if rates.cpu else GPU_CALLS

    def layer(self, step: Step) -> Seconds:
        return self._of_kind(self.work.layers[step.block], step.with_sinks)

    def total(self, step: Step) -> float:
        if self.schedule.plans and not self.schedule.calibrates:
            return self._rounding(self.work.layers[step.block]) * step.solves
        seconds = self.layer(step)
        return sum(seconds) if step.solves else seconds.load + seconds.run * step.feeds_next + seconds.verdict

    def scoring(self) -> float:
        work = self.work
        logits = self.schedule.judged_models * self.schedule.scores_head * work.held.tokens * work.vocabulary
        rate = self.rates.half if work.working == 2 else self.rates.single
        return self._seconds(products=2 * logits * work.hidden / rate, passed=LOGIT_BYTES * logits)

    def measuring(self) -> float:
        """The pass that a target adds: some rows go forward twice and back once, and each input is factorized."""
        work, rates, ranks = self.work, self.rates, self.schedule.ranks.size
        share, total = gradient_tokens(work.rows.tokens * ranks) / (work.rows.tokens * ranks), 0.0
        for layer in work.layers:
            running = sum(self._forward(layer, work.rows, rate) for rate in (rates.small, rates.half, rates.half))
            total += share * (running + 2 * sum(self._gather(matrix, work.rows) for matrix in layer.matrices))
            total += 2 * self._of_kind(layer, False).load
            total += sum(self._seconds(m.inputs**3 / 2 / rates.single, calls=PRICING_CALLS) for m in layer.matrices)
        logits = share * work.rows.tokens * work.vocabulary
        return total + self._seconds(4 * logits * work.hidden / rates.half, LOGIT_BYTES * logits)

    def whole(self) -> float:
        """Reading goes on beside the work, so the slower of the two counts."""
        ranks, copying, steps = self.schedule.ranks.size, 2 * self.work.copied / DISK, self.schedule.steps()
        copying += self._seconds(SWEEP_OPERATIONS * self.work.ends / self.rates.single, ROUND_BYTES * self.work.ends)
        working, reading = map(self.total, steps), (self._reading(self.work.layers[step.block]) for step in steps)
        if not self.schedule.calibrates:  # ranks take whole layers
            return copying + max(sum(working) / ranks, sum(reading) / -(-ranks // RANKS_PER_MACHINE))
        return copying + self._towers() + sum(map(max, working, reading)) + self.scoring() + self._distilling()

    def _distilling(self) -> float:
        """The source runs once. A step goes forward twice and back once, and passes over the decoded weights thrice."""
        if not self.schedule.distils:
            return 0
        work, rates, ranks = self.work, self.rates, self.schedule.ranks.size
        steps = distilling_steps(max(round(work.rows.count * ranks * (1 - 1 / HELD_OUT)), 1), ranks)
        logits = work.rows.tokens * work.vocabulary
        total = 3 * self._seconds(2 * logits * work.hidden / rates.half, LOGIT_BYTES * logits / 4)
        for layer in work.layers:
            rough, plain = (self._forward(layer, work.rows, rate) for rate in (rates.small, rates.half))
            total += rough + 2 * (rough + plain) + 3 * steps * self._seconds(passed=DECODE_BYTES * layer.weights)
        return total

    def _towers(self) -> float:
        tower, rates = self.work.tower, self.rates
        runs = max(math.ceil(4 * tower.hessians / self.budget.statistics), 1)
        calibrating = tower.patches * (2 * tower.weights * runs + 1.2 * tower.hessians) / rates.small
        return self._seconds(
            calibrating + 2 * tower.held_patches * tower.weights * self.schedule.judged_models / rates.half
        )

    def _layer(self, layer: Layer, with_sinks: bool) -> Seconds:
        work, schedule, rates = self.work, self.schedule, self.rates
        streams = [work.rows, work.sink_rows] if with_sinks else [work.rows]
        run = sum(self._forward(layer, rows, rates.fine if schedule.exact else rates.small) for rows in streams)
        solved = [(matrix, scheme) for matrix in layer.matrices for scheme in matrix.schemes]
        gather = sum(self._gather(matrix, rows) for matrix in layer.matrices if matrix.schemes for rows in streams)
        shard, tokens = schedule.shard(work.layers.index(layer)), sum(rows.tokens for rows in streams)
        gather += (len(schedule.parts(shard, tokens, self.budget.statistics)) - 1) * run
        # The quantized stream runs before the residual linear is solved, and again after.
        if solved and schedule.sequential:
            run, gather = 2 * run, 1.5 * gather + run
        matrices = sum(matrix.copies for matrix in layer.matrices)
        decoding = self._seconds(passed=DECODE_BYTES * layer.weights, calls=self._calls.decode * matrices)
        judging = self._forward(layer, work.held, rates.half)
        candidate = judging * (1 + 1 / max(work.held.batches(self._batch), 1)) + decoding
        return Seconds(
            load=self._seconds(passed=LOAD_BYTES * layer.weights * layer.converted, calls=4000 * rates.cpu),
            run=run,
            gather=gather,
            smooth=self._shared([(m, self._smooth(m)) for m, scheme in solved if scheme.smoothing]),
            solve=self._shared([(m, self._solve(m, scheme)) for m, scheme in solved]),
            exchange=self.moved(layer) / LINK,
            verdict=judging + (schedule.judged_models - 1) * candidate if schedule.judged_models else 0,
        )

    def moved(self, layer: Layer) -> float:
        """Bytes that a rank sends. A ring all-reduce sends everything twice: half of each Hessian, and the codes."""
        work, common = self.work, [matrix for matrix in layer.matrices if matrix.schemes and not matrix.owned]
        summed = sum(m.copies * (2 * m.inputs**2 + m.size * len(m.schemes)) for m in common) * self.schedule.calibrates
        ranks, chosen = (
            self.schedule.ranks.size,
            max((m.share * m.copies for m in layer.matrices if m.owned), default=0),
        )
        routed = ranks * (1 - (1 - 1 / ranks) ** chosen) * work.rows.tokens  # once to each rank with any of its experts
        return 2 * (1 - 1 / ranks) * (summed + routed * work.hidden * work.working)

    def _shared(self, seconds: list[tuple[Matrix, float]]) -> float:
        """What all ranks hold is divided among them, but the widest input's own part of that is not."""
        common = [spent / (1 + matrix.outputs / matrix.inputs) for matrix, spent in seconds if matrix.copies == 1]
        divided = sum(spent for matrix, spent in seconds if not matrix.owned) / self.schedule.ranks.size
        return sum(spent for matrix, spent in seconds if matrix.owned) + max([divided, *(x / 2 for x in common)])

    def _reading(self, layer: Layer) -> float:
        """The ranks of a machine share its disk, and what they all read."""
        own = sum(matrix.size * matrix.copies for matrix in layer.matrices if matrix.owned)
        return (layer.weights + own * (min(self.schedule.ranks.size, RANKS_PER_MACHINE) - 1)) * self.work.stored / DISK

    def _forward(self, layer: Layer, rows: Rows, rate: float) -> float:
        work, batches = self.work, rows.batches(self._batch)
        total = self._seconds(
            products=4 * rows.pairs * work.hidden / self.rates.half, calls=self._calls.block * batches
        )
        total += self._seconds(passed=SCORE_BYTES * rows.pairs * work.heads * self.rates.cpu)
        for matrix in layer.matrices:
            tokens, runs = rows.tokens * matrix.share * matrix.copies, batches * matrix.copies
            passed = TOKEN_BYTES * tokens * (matrix.inputs + matrix.outputs) + 2 * runs * matrix.size
            total += self._seconds(
                2 * tokens * matrix.size / rate, passed, self._calls.product * self._products(matrix, rows)
            )
        return total

    def _gather(self, matrix: Matrix, rows: Rows) -> float:
        tokens, width = rows.tokens * matrix.share * matrix.copies, matrix.inputs
        hessian = self.schedule.needs.hessian
        products = hessian * 1.2 * tokens * width**2 / self.rates.small
        passed = GATHER_BYTES * tokens * width + hessian * 8 * tokens / self._batch * width**2
        return self._seconds(products, passed, self._calls.gather * self._products(matrix, rows))

    def _products(self, matrix: Matrix, rows: Rows) -> float:
        """A GPU takes many experts in each."""
        grouped = 1 + matrix.share * matrix.copies // ROUTED_AT_ONCE
        return rows.batches(self._batch) * (matrix.copies if self.rates.cpu else grouped)

    def _smooth(self, matrix: Matrix) -> float:
        return self._seconds(passed=SMOOTH_BYTES * matrix.copies * matrix.size, calls=self._calls.smooth)

    def _solve(self, matrix: Matrix, scheme: Scheme) -> float:
        rates, grid, size, width = self.rates, scheme.grid, matrix.size, matrix.inputs
        factorizing = self._seconds(width**3 / 2 / rates.single, SQUARE_BYTES * width**2)
        if isinstance(grid, CodebookGrid):
            options = self.schedule.plans[0].options
            tabled = rates.cpu and has_table(grid.books, 2**grid.bits)
            searched = 2**grid.bits * (1 + (grid.books - 1) * options.beam / (3 if tabled else 1))
            products = 2 * size * searched / (rates.single if rates.cpu else rates.half)
            products += 22 * size * width / rates.half
            one_pass = self._seconds(products, 500 * size, 120 * width / grid.group_size)
            return factorizing + one_pass * (1.3 if options.effort == "fast" else AQLM_PASSES)
        # Experts are solved in batches.
        batches = math.ceil(matrix.copies * min(4 * width * (width + matrix.outputs) / self.budget.solver, 1))
        calls = self._calls.solve * batches + self._calls.encode * matrix.copies
        if not scheme.uses_gptq:
            return self._seconds(passed=(100 if scheme.smoothing else 20) * size * matrix.copies, calls=calls)
        calls += self._calls.sweep * batches * math.ceil(width / sweep_inputs(self.schedule.device))
        rounding = self._seconds(size * (width / rates.half + SWEEP_OPERATIONS / rates.single), SOLVE_BYTES * size)
        return matrix.copies * (factorizing + rounding) + self._seconds(calls=calls)

    def _rounding(self, layer: Layer) -> float:
        """For a layer that is rounded to nearest, without data."""
        quantized = sum(matrix.size * matrix.copies * len(matrix.schemes) for matrix in layer.matrices)
        calls = 300 * sum(matrix.copies * len(matrix.schemes) for matrix in layer.matrices)
        return self._seconds(passed=ROUND_BYTES * quantized, calls=calls)

    def _seconds(self, products: float = 0, passed: float = 0, calls: float = 0) -> float:
        rates = self.rates
        cost = PRODUCT_COST if rates.small > 2.5 * rates.single else SLOW_PRODUCT_COST
        return cost * products + passed / rates.memory + calls / rates.calls

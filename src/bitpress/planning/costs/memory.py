"""The memory that a job needs, and the sizes that keep it under its caps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ...config.options import Options, parse_size
from ...errors import BitpressError
from ...methods.observers import observer_bytes
from ...model.experts import ROUTED_AT_ONCE
from ...runtime.devices import CPU, batch_tokens, cpu_has_fast_int16, logits_at_once, total_memory
from ...runtime.display import size
from ...runtime.heap import in_use
from .workload import Layer, Rows, Workload

MB = 2**20
HOST_SHARE, GPU_SHARE = 0.8, 0.9  # the default caps
KERNELS = 140 * MB  # what Numba and oneDNN take once they have run
MANY_SHAPES = 128 * MB  # oneDNN keeps code for each shape of matmul, and experts and ragged rows bring many
GPU_LIBRARIES, GPU_CONTEXT = 1500 * MB, 800 * MB  # on the host, and on the device
PER_BATCH = MB // 4  # each batch has a thread, and its rotary table
MARGIN = 1.1  # on the sizes below, where a cap has to hold
LEVELS = 5
TIGHT_SLACK = 32 * MB
DECODER_BYTES = 12  # for each weight that is being decoded
SCORE_BYTES, MASK_BYTES = 14, 8  # for each query and key: with each head's eager scores, and while a mask is made
SOLVER_BYTES = 14  # for each weight that is being solved
READ_BYTES = 24 * MB  # of small tensors, which a run without data reads together


class Caps(NamedTuple):
    host: int
    gpu: int | None

    @classmethod
    def of(cls, options: Options, device: torch.device, sharers: int = 1) -> "Caps":
        """`sharers` is the number of ranks on this machine."""
        host = parse_size(options.max_memory or int(HOST_SHARE * total_memory(CPU))) // sharers
        if device == CPU:
            return cls(host, None)
        return cls(host, parse_size(options.max_gpu_memory or int(GPU_SHARE * total_memory(device))))

    @property
    def allocator(self) -> int | None:
        """The part of the GPU's that is torch's to give out."""
        return self.gpu and max(self.gpu - GPU_CONTEXT, MB)


@dataclass(frozen=True)
class Budget:
    """Sizes are in bytes. Each `level` takes less memory and more time than the one before."""

    level: int
    batch_tokens: int
    statistics: int
    solver: int
    """Room for the observers of one run of a block, and for the matrices that are solved together."""
    slack: int
    """Freed memory that the allocator may sit on."""
    reads_ahead: bool
    copies: int
    """How many copies of its hidden state a batch holds."""
    per_batch: int = 0
    """What running one batch takes, and the next takes again."""
    on_device: int = 0
    """Room for activations."""
    on_host: int = 0
    on_disk: int = 0
    host_peak: int = 0
    gpu_peak: int | None = None


class CapTooLow(BitpressError):
    def __init__(self, message: str, budget: Budget) -> None:
        super().__init__(message)
        self.budget = budget


def budget_for(passes: Sequence[Workload], caps: Caps, device: torch.device, first_level: int = 0) -> Budget:
    """The fastest budget that fits every pass. Activations get the room that is left."""
    base = in_use() + (KERNELS if device == CPU else GPU_LIBRARIES)
    shortfalls = []
    for level in range(min(first_level, LEVELS - 1), LEVELS):
        budget = _level(level, passes, caps, device)
        alone = sum(len(work.schedule.plans) for work in passes) == 1
        working, host = map(max, zip(*(_working_set(work, budget, device, alone) for work in passes), strict=True))
        host += base
        if caps.gpu is None:
            host, working = host + working, 0
        least_host = int(base + MARGIN * (host - base) + 2 * budget.slack)
        least_gpu = int(GPU_CONTEXT + MARGIN * working)
        host_room, gpu_room = max(caps.host - least_host, 0), max((caps.gpu or 0) - least_gpu, 0)

        activations = max(_hidden_bytes(work, budget.batch_tokens) for work in passes) * budget.copies
        on_gpu = min(activations, int(gpu_room / MARGIN))
        on_host = min(activations - on_gpu, int(host_room / MARGIN))
        running = max(_running(work, layer, budget.batch_tokens) for work in passes for layer in set(work.layers))
        budget = replace(
            budget,
            per_batch=int(2 * running),
            on_device=int((host_room if caps.gpu is None else gpu_room) / MARGIN),
            on_host=0 if caps.gpu is None else int(host_room / MARGIN),
            on_disk=activations - on_gpu - on_host,
            host_peak=int(host + on_host + min(budget.slack, (host - base) / 2)),
            gpu_peak=None if caps.gpu is None else int(GPU_CONTEXT + working + on_gpu),
        )
        if least_host <= caps.host and least_gpu <= (caps.gpu or math.inf):
            return budget
        gpu_over = caps.gpu is not None and least_gpu > caps.gpu
        shortfall = (least_gpu, "--max-gpu-memory", caps.gpu) if gpu_over else (least_host, "--max-memory", caps.host)
        shortfalls.append((gpu_over, *shortfall, budget))
    _, least, flag, cap, budget = min(shortfalls, key=lambda shortfall: shortfall[:2])
    raise CapTooLow(_too_low(flag, least, cap or 0), budget)


def _hidden_bytes(work: Workload, batch: int) -> int:
    """One hidden state for every batch that waits."""
    tokens = round(work.rows.padded(batch) * (1 + work.schedule.sequential)) + work.sink_rows.tokens
    return (tokens + work.held.padded(batch) * work.schedule.judged_models) * work.hidden * work.working


def _too_low(flag: str, least: int, cap: int) -> str:
    return (
        f"This job needs {flag} {math.ceil((least + 32 * MB) / 1e7) * 10}MB or more, and has {size(cap)}. "
        "Allow it that much, or use a shorter --seq-len or a larger machine."
    )


def _level(level: int, passes: Sequence[Workload], caps: Caps, device: torch.device) -> Budget:
    """Sizes follow from the caps, never from the free memory, so that a command gives the same bytes every time."""
    halvings, cap = max(level - 1, 0), caps.gpu or caps.host
    batches = 1 + passes[0].has_experts if device == CPU else 4  # an expert sees only some of the tokens
    slack = 256 * MB if any(work.schedule.calibrates for work in passes) else 3 * READ_BYTES
    return Budget(
        level,
        batch_tokens=batch_tokens(device) * (batches if passes[0].schedule.plans else 1) >> halvings,
        statistics=cap // (4 if device == CPU else 3) >> halvings,
        solver=(32 * MB if device == CPU else cap // 32) >> halvings,  # a CPU gains little from a large batch
        slack=TIGHT_SLACK if level else slack,
        reads_ahead=level < 3,
        copies=2 + any(work.schedule.sequential for work in passes),
    )


def _working_set(work: Workload, budget: Budget, device: torch.device, alone: bool) -> tuple[float, float]:
    """The most that is on the device at once, but for the activations that wait; and on the host, if it is another."""
    schedule = work.schedule
    if not (schedule.calibrates or schedule.judged_models):
        largest = max((matrix.size for layer in work.layers for matrix in layer.matrices), default=0)
        reading = 2 * max(largest * work.stored, READ_BYTES)
        if device == CPU:  # the kernels are loaded after the copying
            return max(work.largest_copy - KERNELS, reading + largest / 2), 0
        return 6 * largest, max(work.largest_copy, reading)
    ahead = max(layer.weights for layer in work.layers) * work.stored * budget.reads_ahead
    loaded = work.vocabulary * work.hidden * work.working
    converting = work.vocabulary * work.hidden * work.stored * (work.working != work.stored)
    converting += work.vocabulary * work.hidden * (DECODER_BYTES + work.working) * bool(schedule.judges)
    heads = loaded * (1 if schedule.plans else schedule.judged_models)  # other tools' checkpoints bring their own
    scoring = heads + max(converting, 20 * max(logits_at_once(device), 64 * work.vocabulary) * bool(work.held.tokens))
    streams = [(work.rows, 1 + schedule.sequential), (work.held, schedule.judged_models)]
    blocks = max(_block(work, layer, budget, device) for layer in set(work.layers))
    if any(plan.sizing for plan in schedule.plans):
        blocks = max(blocks, *(_measuring(work, layer, budget) for layer in set(work.layers)))
    if schedule.distils:
        blocks = max(blocks, *(_distilling(work, layer, budget) for layer in set(work.layers)))
    if schedule.distils or any(plan.sizing for plan in schedule.plans):
        scoring = max(scoring, loaded + work.vocabulary * work.hidden * work.stored + 24 * logits_at_once(device))
    blocks += sum(_masks(work, rows) * count for rows, count in streams)
    blocks = max(blocks, loaded + _tower(work, budget)) if work.tower.weights else blocks
    threads = PER_BATCH * sum(rows.batches(budget.batch_tokens) * count for rows, count in streams)
    if device == CPU:
        varied = work.rows.varied or work.held.varied or work.has_experts
        # A job of one output embeds its rows before any kernel is loaded. Every pass frees them before it scores.
        starting = loaded + converting + ahead - KERNELS * alone
        return max(max(blocks + ahead, starting) + threads, scoring, work.largest_copy), MANY_SHAPES * varied
    return max(blocks, scoring), threads + ahead + max(ahead, work.largest_copy)


def _tower(work: Workload, budget: Budget) -> float:
    """It is loaded whole, for the source and for one checkpoint, and takes all patches of a row at once."""
    tower = work.tower
    weights = tower.weights * (work.working * (1 + (not work.schedule.plans)) + work.stored)
    return weights + min(4 * tower.hessians, budget.statistics) + 5 * tower.most_patches * tower.widest * work.working


def _block(work: Workload, layer: Layer, budget: Budget, device: torch.device) -> float:
    solved = [matrix for matrix in layer.matrices if matrix.schemes]
    each = [(observer_bytes(m.inputs, work.rows.tokens * m.share, work.working), m.copies) for m in solved]
    least = sum(needed for needed, _ in each)
    statistics = max(least, min(sum(needed * copies for needed, copies in each), budget.statistics))
    if work.schedule.shares_factors and not budget.level:  # one for groups of 16, and one for groups of 32
        statistics += 2 * sum(4 * m.inputs**2 for m in solved if m.copies == 1)
    if work.schedule.sequential:
        statistics += layer.weights * (work.working + 1)

    running = _running(work, layer, budget.batch_tokens) * (1 + work.schedule.sequential)  # gradients take as much
    running += layer.weights * (device == CPU) * (1 + cpu_has_fast_int16())  # the weights in integers
    alone = [(SOLVER_BYTES * m.size + 2 * m.inputs**2, m.copies) for m in solved]
    solving = max((max(one, min(4 * budget.solver, one * (2 * copies - 1))) for one, copies in alone), default=0)
    loading = layer.weights * work.stored * layer.converted
    decoding = DECODER_BYTES * max((matrix.size for matrix in layer.matrices), default=0) * bool(work.held.tokens)
    return layer.weights * work.working + max(loading + decoding, statistics + max(running, solving))


def _measuring(work: Workload, layer: Layer, budget: Budget) -> float:
    """For a target, every rank loads whole blocks, and pools the Hessians of their experts."""
    weights = (layer.weights + layer.elsewhere) * (work.working + work.stored * layer.converted)
    hessians = sum(observer_bytes(matrix.inputs, work.rows.tokens, work.working) for matrix in layer.matrices)
    return weights + hessians + _running(work, layer, budget.batch_tokens)


def _distilling(work: Workload, layer: Layer, budget: Budget) -> float:
    """A block with its codes and its weights in integers, and one matrix with its gradient and what that needs."""
    largest = max((matrix.size for matrix in layer.matrices), default=0)
    return layer.weights * (work.working + 5) + 2 * DECODER_BYTES * largest + _running(work, layer, budget.batch_tokens)


def _running(work: Workload, layer: Layer, batch: int) -> float:
    longest = max(work.rows.longest, work.held.longest)
    tokens = min(max(batch, longest), max(work.rows.tokens, work.held.tokens))
    widest = max((matrix.outputs * matrix.share for matrix in layer.matrices), default=0)
    scores = work.heads * SCORE_BYTES if work.eager else MASK_BYTES * (0 < work.window <= longest)
    experts = [m for m in layer.matrices if m.copies > 1 and work.schedule.device != CPU]
    routed = sum(min(m.share * m.copies, ROUTED_AT_ONCE) * (m.inputs + 2 * m.outputs) for m in experts)
    return tokens * (widest * (2 * work.working + 2) + (work.hidden * 10 + routed) * work.working + longest * scores)


def _masks(work: Workload, rows: Rows) -> float:
    """Each waiting batch keeps its own: in floats for eager attention, and otherwise only for a window or padding."""
    needed = 0 < work.window <= rows.longest or rows.masked
    return 2 * rows.pairs * (work.working * (1 + bool(work.window)) if work.eager else needed)

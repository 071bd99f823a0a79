"""The memory that a job needs, and the sizes that keep it under its caps."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ..devices import CPU, batch_tokens, cpu_has_fast_int16, logits_at_once, total_memory
from ..display import size
from ..errors import BitpressError
from ..heap import in_use
from ..options import Options, parse_size
from ..stats import accumulator_bytes
from .workload import Layer, Rows, Workload

MB = 2**20
HOST_SHARE, GPU_SHARE = 0.8, 0.9  # the default caps
KERNELS = 140 * MB  # Numba and oneDNN, once they have run
MANY_SHAPES = 128 * MB  # oneDNN keeps the code for each, and experts and ragged rows bring many
GPU_LIBRARIES, GPU_CONTEXT = 1500 * MB, 800 * MB  # on the host, and on the device
PER_BATCH = MB // 4  # a thread, and its rotary table
MARGIN = 1.1  # on the sizes below, where a cap has to hold
RUNGS = 5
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
    """Sizes are in bytes. Each `rung` is thriftier and slower than the one before."""

    rung: int
    batch_tokens: int
    statistics: int
    solver: int
    slack: int
    """Freed memory that the allocator may sit on."""
    reads_ahead: bool
    copies: int
    """Of its hidden state that a batch holds."""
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


def budget_for(work: Workload, caps: Caps, device: torch.device, first_rung: int = 0) -> Budget:
    """The fastest that fits. Activations get the room that is left."""
    base = in_use() + (KERNELS if device == CPU else GPU_LIBRARIES)
    shortfalls = []
    for rung in range(min(first_rung, RUNGS - 1), RUNGS):
        budget = _rung(rung, work, caps, device)
        working, host = _working_set(work, budget, device)
        host += base
        if caps.gpu is None:
            host, working = host + working, 0
        least_host, least_gpu = (
            int(base + MARGIN * (host - base) + 2 * budget.slack),
            int(GPU_CONTEXT + MARGIN * working),
        )
        host_room, gpu_room = max(caps.host - least_host, 0), max((caps.gpu or 0) - least_gpu, 0)

        tokens = round(work.rows.tokens * (1 + work.twin_share)) + work.openings.tokens
        tokens += work.held.tokens * (1 + len(work.plans))
        activations = tokens * work.hidden * work.working * budget.copies
        on_gpu = min(activations, int(gpu_room / MARGIN))
        on_host = min(activations - on_gpu, int(host_room / MARGIN))
        budget = replace(
            budget,
            per_batch=int(2 * max(_running(work, layer, budget.batch_tokens) for layer in set(work.layers))),
            on_device=on_host if caps.gpu is None else on_gpu,
            on_host=0 if caps.gpu is None else on_host,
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


def room_to_compare(work: Workload, checkpoints: int, caps: Caps, device: torch.device) -> tuple[int, int]:
    """For activations on the device and on the host, in a job that only runs the `held` rows through some models."""
    models, batch = 1 + checkpoints, batch_tokens(device)
    largest = max((matrix.size for layer in work.layers for matrix in layer.matrices), default=0)
    ahead = max(layer.weights for layer in work.layers) * work.stored
    blocks = max(
        layer.weights * (work.working + work.stored) + max(DECODER_BYTES * largest, _running(work, layer, batch))
        for layer in set(work.layers)
    )
    heads = work.vocabulary * work.hidden * (models * work.working + work.stored * (work.working != work.stored))
    working = max(blocks, heads + _logits(work, device)) + models * _masks(work, work.held)
    host: float = ahead + models * PER_BATCH * work.held.batches(batch)
    if caps.gpu is None:
        host, working = host + working + MANY_SHAPES * (work.held.lengths > 8 or work.has_experts), 0
    least_host = int(in_use() + (KERNELS if device == CPU else GPU_LIBRARIES) + MARGIN * host + 2 * TIGHT_SLACK)
    least_gpu = int(GPU_CONTEXT + MARGIN * working)
    if least_host > caps.host:
        raise BitpressError(_too_low("--max-memory", least_host, caps.host))
    if caps.gpu is not None and least_gpu > caps.gpu:
        raise BitpressError(_too_low("--max-gpu-memory", least_gpu, caps.gpu))
    spare = int((caps.host - least_host) / 2)
    return (spare, 0) if caps.gpu is None else (int((caps.gpu - least_gpu) / MARGIN), spare)


def _too_low(flag: str, least: int, cap: int) -> str:
    return (
        f"This job needs {flag} {math.ceil((least + 32 * MB) / 1e7) * 10}MB or more, and has {size(cap)}. "
        "Allow it that much, or use a shorter --seq-len or a larger machine."
    )


def _rung(rung: int, work: Workload, caps: Caps, device: torch.device) -> Budget:
    """From the caps alone, never from what is free just now, so that a command gives the same bytes every time."""
    halvings, cap = max(rung - 1, 0), caps.gpu or caps.host
    batches = 1 + work.has_experts if device == CPU else 4  # an expert sees only a share of the tokens
    return Budget(
        rung,
        batch_tokens=batch_tokens(device) * batches >> halvings,
        statistics=cap // 4 >> halvings,
        solver=(32 * MB if device == CPU else cap // 32) >> halvings,  # a CPU gains little from a large batch
        slack=(256 * MB if work.calibrates else 3 * READ_BYTES) if rung == 0 else TIGHT_SLACK,
        reads_ahead=rung < 3,
        copies=2 + work.runs_twice,
    )


def _working_set(work: Workload, budget: Budget, device: torch.device) -> tuple[float, float]:
    """The most that is on the device at once, but for the activations that wait; and on the host, if it is another."""
    largest = max((matrix.size for layer in work.layers for matrix in layer.matrices), default=0)
    if not work.calibrates:
        reading = 2 * max(largest * work.stored, READ_BYTES)
        if device == CPU:  # the kernels are loaded after the copying
            return max(work.largest_copy - KERNELS, reading + largest / 2), 0
        return 6 * largest, max(work.largest_copy, reading)
    ahead = max(layer.weights for layer in work.layers) * work.stored * budget.reads_ahead
    loaded = work.vocabulary * work.hidden * work.working
    converting = work.vocabulary * work.hidden * work.stored * (work.working != work.stored)
    logits = _logits(work, device)
    blocks = max(_block(work, layer, budget, device) for layer in set(work.layers))
    blocks += _masks(work, work.rows) * (1 + work.twin_share) + _masks(work, work.held) * (1 + len(work.plans))
    threads = PER_BATCH * work.rows.batches(budget.batch_tokens) * (1 + work.twin_share)
    if device == CPU:
        varied = work.rows.lengths > 8 or work.has_experts
        # A lone pass embeds its rows before any kernel is loaded, and every pass lets go of them before it scores.
        starting = loaded + converting + ahead - KERNELS * (len(work.plans) == 1)
        scoring = loaded + max(converting, logits)
        return max(max(blocks + ahead, starting) + threads, scoring, work.largest_copy), MANY_SHAPES * varied
    return max(blocks, loaded + max(converting, logits)), threads + ahead + max(ahead, work.largest_copy)


def _block(work: Workload, layer: Layer, budget: Budget, device: torch.device) -> float:
    solved = [matrix for matrix in layer.matrices if matrix.schemes]
    each = [(accumulator_bytes(m.inputs, work.rows.tokens * m.share, device), m.copies) for m in solved]
    least = sum(needed for needed, _ in each)
    statistics = max(least, min(sum(needed * copies for needed, copies in each), budget.statistics))
    if work.runs_twice:
        statistics += layer.weights * (work.working + (24 if work.plans[0].tunes else 1))

    running = _running(work, layer, budget.batch_tokens) * (1 + work.runs_twice)  # with the gradients of attention
    running += layer.weights * (device == CPU) * (1 + cpu_has_fast_int16())  # also in integers
    alone = [(SOLVER_BYTES * m.size + 2 * m.inputs**2, m.copies) for m in solved]
    solving = max((max(one, min(4 * budget.solver, one * (2 * copies - 1))) for one, copies in alone), default=0)
    loading = layer.weights * work.stored * layer.converted
    return layer.weights * work.working + max(loading, statistics + max(running, solving))


def _running(work: Workload, layer: Layer, batch: int) -> float:
    longest = max(work.rows.longest, work.held.longest)
    tokens = min(max(batch, longest), max(work.rows.tokens, work.held.tokens))
    widest = max((matrix.outputs * matrix.share for matrix in layer.matrices), default=0)
    scores = work.heads * SCORE_BYTES if work.eager else MASK_BYTES * (0 < work.window <= longest)
    return tokens * (widest * (2 * work.working + 2) + work.hidden * 10 * work.working + longest * scores)


def _masks(work: Workload, rows: Rows) -> float:
    """Each waiting batch keeps its own: in floats for eager attention, and otherwise only where a window needs one."""
    windowed = 0 < work.window <= rows.longest
    return 2 * rows.pairs * (work.working * (1 + bool(work.window)) if work.eager else windowed)


def _logits(work: Workload, device: torch.device) -> float:
    return 20 * max(logits_at_once(device), 64 * work.vocabulary) * bool(work.held.tokens)

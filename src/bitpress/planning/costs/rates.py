"""How fast a device is: measured on this one, or taken from a GPU's data sheet."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

from ...kernels import avx2, int8_avx2, int16
from ...runtime.devices import cpu_has_fast_int8, cpu_has_fast_int16, fast_float
from ..engines import Gpu

RANKS_PER_MACHINE = 8
DISK = 3e9  # bytes a second, for each machine; assumed, as measuring it would take as long as a small job
LINK = 20e9  # between ranks, likewise: what one 200 Gb/s adapter gives


@dataclass(frozen=True)
class Rates:
    """What a device does in a second."""

    half: float
    """Operations, in products of the fastest float."""
    fine: float
    """The same in int16, where that is used."""
    small: float
    """The same in int8."""
    single: float
    """The same in float32."""
    memory: float
    """Bytes, in element-wise work."""
    calls: float
    """Torch operations on tiny tensors."""
    cpu: bool

    def among(self, ranks: int) -> "Rates":
        """The rates of each of so many ranks on this machine. They share a CPU, but each has a GPU of its own."""
        share = ranks if self.cpu else 1
        shared = self.half, self.fine, self.small, self.single, self.memory
        half, fine, small, single, memory = (rate / share for rate in shared)
        return Rates(half, fine, small, single, memory, self.calls, self.cpu)


@cache
def measure_rates(device: torch.device, seconds: float = 0.01) -> Rates:
    """Takes about five times `seconds`. The default is enough for a run, whose first layers correct the estimate."""
    cpu = device.type == "cpu"
    side = 1024 if cpu else 4096

    def rate(amount: float, work: Callable[[], object]) -> float:
        times: list[float] = []
        while len(times) < 2 or sum(times[1:]) < seconds:  # the first sets things up
            began = time.perf_counter()
            work()
            if not cpu:
                torch.accelerator.synchronize(device)
            times.append(time.perf_counter() - began)
        return amount / statistics.median(times[1:])

    def product(dtype: torch.dtype) -> float:
        values = torch.ones(side, side, dtype=dtype, device=device)
        if dtype == torch.int16:
            vectors = int16.columns_of(values)
            return rate(2 * side**3, lambda: avx2.products(vectors, vectors))
        if dtype == torch.int8 and cpu_has_fast_int16():
            vectors = int8_avx2.rows_of(values, torch.ones(side).numpy())
            return rate(2 * side**3, partial(avx2.products, vectors, int8_avx2.for_the_right(vectors)))
        multiply = torch._int_mm if dtype == torch.int8 else torch.mm
        return rate(2 * side**3, lambda: multiply(values, values.T))

    half, tiny = product(fast_float(device)), torch.ones(8, device=device)
    fine = product(torch.int16) if cpu and cpu_has_fast_int16() else half
    narrow, wide = (torch.ones(2, 2 * side, side, dtype=x, device=device) for x in (torch.bfloat16, torch.float32))

    def stream() -> None:
        """What a norm and an activation do to a batch: 30 bytes for each value."""
        torch.mul(wide[0].copy_(narrow[0]), wide[0], out=wide[1]).sum(1)
        torch.sigmoid(narrow[1].copy_(wide[1]), out=narrow[0])

    return Rates(
        half=half,
        fine=fine,
        small=product(torch.int8) if cpu and (cpu_has_fast_int8() or cpu_has_fast_int16()) else half,
        single=product(torch.float32),
        memory=rate(30 * wide[0].numel(), stream),
        calls=rate(200, lambda: [tiny.view(2, 4) + 1 for _ in range(100)]),
        cpu=cpu,
    )


def data_sheet_rates(gpu: Gpu) -> Rates | None:
    """The data sheet's figures, cut to the share that large matmuls and copies usually reach."""
    if gpu.teraflops is None or gpu.bandwidth is None:
        return None
    half = 0.6 * gpu.teraflops * 1e12
    return Rates(half, half, half, single=half / 14, memory=0.8 * gpu.bandwidth * 1e9, calls=1.5e5, cpu=False)

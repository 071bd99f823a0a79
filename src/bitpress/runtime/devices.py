"""What a device is good at, and how much to give it at once.

Sizes follow from total memory, never from what is free just now, so that a command gives the same bytes every time.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import psutil
import torch

from ..errors import OptionError, gist

_STATUS = Path("/proc/self/status")
_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


CPU = torch.device("cpu")


def choose(name: str) -> torch.device:
    if name == "auto":
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        probe = torch.ones(1, device=name)
        probe.item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OptionError(f"--device {name} cannot be used here ({gist(error)}). Try --device auto or cpu.") from None
    return probe.device


@cache
def fast_float(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it; elsewhere it is many times slower than float32."""
    if device.type == "cpu":
        native = torch.cpu._is_avx512_bf16_supported() and _uses_avx512()
    else:
        native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native else torch.float32


@cache
def cpu_has_fast_int8() -> bool:
    return torch.cpu._is_vnni_supported() and _uses_avx512()


@cache
def cpu_has_fast_int16() -> bool:
    """Only with AVX2: with AVX-512, float32 is as fast."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"


def working_dtype(device: torch.device, stored: torch.dtype) -> torch.dtype:
    """The type to hold weights in. It loses nothing of `stored`."""
    return torch.float32 if device.type == "cpu" and stored != fast_float(device) else stored


def for_packing(device: torch.device) -> torch.device:
    """Where to pack and unpack weights, which takes FP8 types. Apple's GPUs, for one, have none."""
    return device if device.type == "cuda" else CPU


def batch_tokens(device: torch.device) -> int:
    """Tokens to work on at once: few enough for a CPU's caches, enough to fill an accelerator."""
    return 2048 if device.type == "cpu" else 8192


def sweep_inputs(device: torch.device) -> int:
    """Inputs for one kernel call of the solver: few enough for a CPU's caches, and so many that launches are few."""
    return 128 if device.type == "cpu" else 2048


def moved(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`values.to(device)`. A GPU takes pinned memory several times as fast, and without making the host wait."""
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)


def to_host(tensors: Iterable[torch.Tensor]) -> Callable[[], list[torch.Tensor]]:
    """Starts to copy them. The function that it returns gives the copies, and so a GPU is waited for only once."""
    given = list(tensors)
    copies = [x.contiguous().to(CPU, non_blocking=x.is_cuda) if not x.is_cpu else x for x in given]
    events = [torch.cuda.current_stream(gpu).record_event() for gpu in {x.device for x in given if x.is_cuda}]

    def wait() -> list[torch.Tensor]:
        for event in events:
            event.synchronize()
        return copies

    return wait


def weights_at_once(device: torch.device) -> int:
    return 2**22 if device.type == "cpu" else 2**27


def logits_at_once(device: torch.device) -> int:
    return 2**21 if device.type == "cpu" else 2**26


def tokens_to_score(device: torch.device, vocabulary: int) -> int:
    """Tokens to take through the head at once."""
    return max(64, logits_at_once(device) // vocabulary // 32 * 32)


@cache
def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


@contextmanager
def capped(device: torch.device, cap: int | None) -> Iterator[None]:
    """Torch then gives back what it has cached rather than grow past `cap`."""
    if device.type != "cuda" or cap is None:
        yield
        return
    before = torch.cuda.get_per_process_memory_fraction(device)
    torch.cuda.set_per_process_memory_fraction(min(before, cap / total_memory(device)), device)
    torch.cuda.reset_peak_memory_stats(device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


@contextmanager
def deterministic(device: torch.device) -> Iterator[None]:
    """Makes backward passes repeatable. On a GPU, those of attention and lookups otherwise add in no fixed order."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    if device.type == "cuda":
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.use_deterministic_algorithms(before[0], warn_only=before[1])


def peak_memory(device: torch.device) -> int | None:
    """The whole process's peak, if the system reports it."""
    if device.type == "cpu":
        found = re.search(r"VmHWM:\s*(\d+) kB", _STATUS.read_text()) if _STATUS.exists() else None
        return int(found[1]) * 1024 if found else None
    return torch.cuda.max_memory_reserved(device) if device.type == "cuda" else None


def helper_thread(device: torch.device) -> ThreadPoolExecutor:
    """For reading or writing beside the main thread.

    OpenMP's workers go to sleep between operations once there are more of them than cores, which costs a CPU run an
    eighth of its time. So there, the helper gets none of its own.
    """
    helper, threads = ThreadPoolExecutor(1), torch.get_num_threads()
    if device.type == "cpu":
        helper.submit(use_one_core).result()
        torch.set_num_threads(threads)  # what later threads will start with
    else:  # or it would set up the first device too
        helper.submit(torch.accelerator.set_device_index, device.index)
    return helper


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Limits torch and Numba. Numba would otherwise take every core, and on starting make torch do so too."""
    import numba

    before = torch.get_num_threads(), numba.get_num_threads()
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)
    try:
        yield
    finally:
        numba.set_num_threads(before[1])
        torch.set_num_threads(before[0])


def use_one_core() -> None:
    torch.get_num_threads()  # lets torch set this thread up first, or it would undo the next line
    torch.set_num_threads(1)


def _uses_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()

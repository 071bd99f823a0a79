"""Keeps glibc's allocator between two costs: page faults if it returns memory at once, and a high peak if never."""

import ctypes
import platform

import psutil

_LIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8


class Heap:
    """`slack` is how far the process may grow before freed memory is returned."""

    def __init__(self, slack: int) -> None:
        # glibc returns large blocks to the kernel as soon as they are freed, which costs a CPU run a quarter of its
        # time. It stops once it has seen a larger one freed, of up to 32 MiB (`man mallopt`), so show it one.
        bytes(31 * 2**20)
        self._slack = slack
        self._process = psutil.Process()
        self._lowest = self._process.memory_info().rss

    def trim(self, reused: float = 0) -> None:
        """Return what has been freed, if the process has grown much beyond what is about to be `reused`."""
        resident = self._process.memory_info().rss
        self._lowest = min(self._lowest, resident)
        if resident > self._lowest + max(self._slack, reused):
            self._lowest = in_use()


def use_one_arena() -> None:
    """Holds for the rest of the process. Otherwise each thread gets an arena, whose ends `in_use` cannot return."""
    if _LIBC:
        _LIBC.mallopt(_M_ARENA_MAX, 1)


def in_use() -> int:
    """The process's resident memory, once what has been freed is returned."""
    if _LIBC:
        _LIBC.malloc_trim(0)
    return psutil.Process().memory_info().rss

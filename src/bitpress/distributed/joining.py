"""Brings the ranks together: from workers that we start, or from the process group that this process is already in."""

import gc
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from ..config.options import Options
from ..errors import BitpressError, OptionError, gist
from ..runtime import devices
from . import workers
from .launcher import launch
from .ranks import ONE_RANK, Ranks
from .watchdog import Watchdog

TIMEOUT = timedelta(days=7)  # it is the watchdog that notices a hang, as it can tell waiting from being stuck
EXIT_SECONDS = 2  # for a worker to write what it has finished

Children = Mapping[int, subprocess.Popen[bytes]]


@contextmanager
def joined(options: Options, work: Callable[[], object]) -> Iterator[tuple[Ranks, torch.device]]:
    """Each worker that this starts does `work`, which must be picklable, and which joins in its turn."""
    with ExitStack() as stack:
        children: Children = {}
        in_group, launched = dist.is_available() and dist.is_initialized(), launch()
        several = options.workers > 1 if options.workers else dist.get_world_size() > 1 if in_group else launched
        if not several:
            yield ONE_RANK, devices.choose(options.device)
            return
        if options.dump is not None:
            raise OptionError("--dump needs a single rank. Pass --workers 1.")
        if options.workers:
            if in_group or launched:
                raise OptionError("This process is already one of several ranks. Leave out --workers to use them.")
            children = stack.enter_context(_workers(options, work))
        elif launched and not in_group:
            _take_device(options.device, launched.local_rank)
            try:
                dist.init_process_group("gloo", rank=launched.rank, world_size=launched.size)
            except RuntimeError as error:
                raise BitpressError(
                    f"The ranks could not meet at MASTER_ADDR and MASTER_PORT: {gist(error)}."
                ) from error
        device = devices.choose(options.device)
        yield stack.enter_context(_ranks(device, children)), device


@contextmanager
def _ranks(device: torch.device, children: Children) -> Iterator[Ranks]:
    """Makes process groups of our own, so that neither a caller's traffic nor its timeouts get in the way."""
    rank, size, host = dist.get_rank(), dist.get_world_size(), socket.gethostname()
    groups = [dist.new_group(backend="gloo", timeout=TIMEOUT)]
    if device.type != "cpu":
        groups.append(dist.new_group(backend=dist.get_default_backend_for_device(device), timeout=TIMEOUT))
    hosts = [host] * size
    dist.all_gather_object(hosts, host, groups[0])
    watchdog = Watchdog(groups[0].get_group_store().clone(), hosts, rank, children)
    watchdog.start()
    try:
        yield Ranks(rank, size, hosts.count(host), groups[0], groups[-1], watchdog)
    except BaseException as error:
        watchdog.finish(error)
        raise  # the groups stay, as taking them down would wait for ranks that may never come
    watchdog.finish(None)
    for group in groups:
        dist.destroy_process_group(group)


@contextmanager
def _workers(options: Options, work: Callable[[], object]) -> Iterator[Children]:
    """This process is the first rank. They meet through a private file, and listen on loopback only."""
    assert options.workers is not None
    size, device = options.workers, devices.choose(options.device)
    if device.type != "cpu" and (size > torch.accelerator.device_count() or ":" in options.device):
        raise OptionError(
            f"--workers {size} needs as many devices, and no number in --device. Use fewer, or --device cpu."
        )
    threads = max(torch.get_num_threads() // size, 1)
    loopback = next(name for name, own in psutil.net_if_addrs().items() if any(a.address == "127.0.0.1" for a in own))
    private = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback)
    with ExitStack() as stack:
        meeting = str(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bitpress-"))) / "store")
        stack.enter_context(_environment(private))
        stack.enter_context(devices.using_threads(threads))
        children = {}
        for rank in range(1, size):
            children[rank] = stack.enter_context(_child((meeting, rank, size, options.device, threads, private, work)))
        for rank, child in children.items():
            if child.stdout is None or not child.stdout.read(1):
                raise BitpressError(
                    f"Rank {rank} did not start; its error is above. Mend that, or leave out --workers."
                )
        _meet(meeting, 0, size, options.device)
        stack.callback(dist.destroy_process_group)
        yield children


@contextmanager
def _child(orders: object) -> Iterator[subprocess.Popen[bytes]]:
    with workers.take() as child:
        assert child.stdin is not None
        try:
            pickle.dump(orders, child.stdin)
            child.stdin.flush()
            yield child
        finally:
            with suppress(subprocess.TimeoutExpired):
                child.wait(EXIT_SECONDS)
            child.kill()


def serve() -> None:
    """A worker's whole life. It ends when its parent does, so that nothing writes once the output's lock is free."""
    if not sys.stdin.buffer.peek():  # type: ignore[union-attr]
        os._exit(0)  # the parent has ended without needing it
    meeting, rank, size, device, threads, environment, work = pickle.load(sys.stdin.buffer)
    os.environ.update(environment)
    gc.freeze()  # as in the command: the imports leave no garbage, and looking for some costs a second
    gc.enable()
    threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
    os.write(1, b".")
    os.dup2(2, 1)
    _meet(meeting, rank, size, device)
    with suppress(BitpressError), devices.using_threads(threads):  # the first rank reports it
        work()
    os._exit(0)


def _meet(meeting: str, rank: int, size: int, device: str) -> None:
    _take_device(device, rank)
    store = dist.FileStore(meeting, -1)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def _take_device(name: str, local_rank: int) -> None:
    if name != "cpu" and torch.accelerator.is_available():
        torch.accelerator.set_device_index(local_rank % torch.accelerator.device_count())


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)

"""Ends a job when a rank dies or hangs, and names that rank. It talks through the process group's own store."""

import json
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from subprocess import Popen
from typing import Any

import torch

from ..errors import BitpressError, gist
from ..runtime.progress import Progress

BEAT = 1.0
SILENCE = 60.0  # seconds with no beat, after which a rank is dead or frozen
ALARMED_SILENCE = 5.0  # the same, once a connection has broken
HANG = 1800.0  # seconds with no advance, in a rank that is not waiting for the others
GRACE = 20.0  # for the main thread to stop by itself, before the process is ended
_REMEDY = "Run the same command again to carry on, with any number of ranks."


class RankFailure(BitpressError):
    """Another rank has stopped the job."""


class Watchdog(threading.Thread):
    """The first rank watches all others, and they watch the first. `children` are ranks that this process started."""

    def __init__(self, store: Any, hosts: list[str], rank: int, children: Mapping[int, Popen[bytes]]) -> None:
        super().__init__(daemon=True)
        self.progress = Progress()
        self._store, self._hosts, self._rank, self._children = store, hosts, rank, children
        self._waiting, self._last_wait = False, time.monotonic()
        self._failure: str | None = None
        self._failed, self._finished = threading.Event(), threading.Event()
        store.set_timeout(timedelta(seconds=SILENCE))
        self._beat()

    def check(self) -> None:
        if self._failure is not None:
            raise RankFailure(self._failure)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.check()
        self._waiting = True
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # a broken connection does not say whose fault it is
            with suppress(RuntimeError):
                self._store.set("alarm", "")
            self._failed.wait(3 * ALARMED_SILENCE)
            raise RankFailure(self._failure or f"The ranks lost touch ({gist(error)}). {_REMEDY}") from error
        finally:
            self._waiting, self._last_wait = False, time.monotonic()

    def finish(self, error: BaseException | None) -> None:
        self._finished.set()
        if error is not None:
            cause = str(error) if isinstance(error, BitpressError) else f"{type(error).__name__}. {_REMEDY}"
            who = "" if isinstance(error, RankFailure) else f"{self._rank_name(self._rank)} stopped: "
            self._announce(who + cause)
        self.join(BEAT)

    def run(self) -> None:
        watched = range(1, len(self._hosts)) if self._rank == 0 else [0]
        heard = dict.fromkeys(watched, (b"", time.monotonic()))
        failure = None
        while failure is None and not self._finished.wait(BEAT):
            try:
                self._beat()
                failure = self._look(heard)
            except RuntimeError:
                failure = f"{self._rank_name(0)}, or its machine, no longer answers. {_REMEDY}"
        if failure is None:
            return
        self._failure = self._announce(failure)
        self._failed.set()
        if not self._finished.wait(GRACE):  # the main thread is inside a call that nothing can interrupt
            print(f"Error: {self._failure}", file=sys.stderr, flush=True)
            os._exit(1)

    def _beat(self) -> None:
        idle = 0 if self._waiting else min(self.progress.idle, time.monotonic() - self._last_wait)
        self._store.set(f"beat{self._rank}", json.dumps([time.time(), self.progress.place if idle > HANG else None]))

    def _look(self, heard: dict[int, tuple[bytes, float]]) -> str | None:
        if self._store.check(["failure"]):
            return self._store.get("failure").decode()
        patience = ALARMED_SILENCE if self._store.check(["alarm"]) else SILENCE
        for rank, (last, when) in heard.items():
            beat, child = self._store.get(f"beat{rank}"), self._children.get(rank)
            heard[rank] = beat, time.monotonic() if beat != last else when
            if child is not None and (code := child.poll()):
                problem = (
                    f"was killed by signal {-code}, perhaps for memory" if code < 0 else f"exited with code {code}"
                )
            elif (silence := time.monotonic() - heard[rank][1]) > patience:
                problem = f"has died or frozen: it has been silent for {silence:.0f} s"
            elif place := json.loads(beat)[1]:
                problem = f"hangs: it has not advanced for {HANG:.0f} s, at {place}"
            else:
                continue
            if child is not None:
                child.kill()  # which frees whoever waits for it
            return f"{self._rank_name(rank)} {problem}. {_REMEDY}"
        return None

    def _announce(self, failure: str) -> str:
        """The first to be announced stands."""
        try:
            return self._store.compare_set("failure", "", failure).decode()
        except RuntimeError:
            return failure

    def _rank_name(self, rank: int) -> str:
        return f"Rank {rank} (on {self._hosts[rank]})"

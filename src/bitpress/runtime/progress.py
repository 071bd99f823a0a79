"""Where a run stands and how long it has left, as events for the terminal, a log or a callback."""

import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self

from ..result import Listener
from .display import Terminal, print_json

HEARTBEAT = 15.0  # seconds of silence after which a run shows that it is alive
STALL = 300.0  # seconds with no advance after which it shows its stack
LEAST_GAP = 1.0  # between the events of one layer


class Progress:
    """A run is a series of phases. The long one goes layer by layer, and each layer has steps."""

    def __init__(self, log_level: str = "error", listener: str | Listener = "auto") -> None:
        self.notes: list[str] = []
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """The time spent in each step, or in each phase that has no steps."""
        self.layer_seconds: defaultdict[int, float] = defaultdict(float)
        self.check: Callable[[], None] = lambda: None
        """Called at every advance, to stop the run by raising."""
        self._terminal = Terminal(log_level)
        self._listeners: list[Listener] = [print_json if listener == "json" else self._terminal.show]
        self._listeners += [listener] if callable(listener) else []
        self._gap = 0 if log_level == "debug" else LEAST_GAP
        self._place: dict[str, Any] = {"phase": "Starting", "layer": None, "layers": None, "step": None}
        self._pace = Pace(0)
        self._began = self._step_began = self._last_event = self._last_advance = time.monotonic()
        self._speaking, self._exits = threading.RLock(), ExitStack()

    def __enter__(self) -> Self:
        if self._terminal.show in self._listeners:
            self._exits.enter_context(self._terminal)
        finished = threading.Event()
        heartbeat = threading.Thread(target=self._beat, args=(finished, threading.get_ident()), daemon=True)
        heartbeat.start()
        self._exits.callback(heartbeat.join)
        self._exits.callback(finished.set)
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    @property
    def idle(self) -> float:
        """Seconds since anything advanced."""
        return time.monotonic() - self._last_advance

    @property
    def place(self) -> str:
        return ", ".join(
            f"layer {v}" if key == "layer" else v for key, v in self._place.items() if v and key != "layers"
        )

    def phase(self, label: str, total: float = 0) -> None:
        """Begin a phase of `total` units of work, if that is known."""
        self.step(None)
        self._place, self._pace = {"phase": label, "layer": None, "layers": None, "step": None}, Pace(total)
        self._emit("phase")

    def layer(self, index: int, count: int, done: float) -> None:
        """Begin a layer. `done` is all the work before it."""
        self.step(None)
        self._pace.lap(done)
        self._place |= {"layer": index + 1, "layers": count}
        self._emit("progress")

    def step(self, label: str | None) -> None:
        self._last_advance = now = time.monotonic()
        self.seconds[self._place["step"] or self._place["phase"]] += now - self._step_began
        if self._place["layer"]:
            self.layer_seconds[self._place["layer"] - 1] += now - self._step_began
        self._place["step"], self._step_began = label, now

    def advance(self, work: float = 0) -> None:
        self.reach(self._pace.done + work)

    def reach(self, done: float) -> None:
        self.check()
        self._pace.done = min(max(done, self._pace.done), self._pace.total)
        self._last_advance = time.monotonic()
        if self._last_advance - self._last_event >= self._gap:
            self._emit("progress")

    def note(self, text: str, kind: str = "note") -> None:
        """Say what was chosen for the user, unless it has been said."""
        if text not in self.notes:
            self.notes.append(text)
            self._emit(kind, message=text)

    def warn(self, text: str) -> None:
        self.note(text, "warning")

    def _emit(self, kind: str, **more: str) -> None:
        with self._speaking:
            now = time.monotonic()
            self._last_event = self._last_event if more else now
            event = {
                "event": kind,
                "seconds": round(now - self._began, 2),
                **self._place,
                **self._pace.outlook(),
                **more,
            }
            for listener in self._listeners:
                listener(event)

    def _beat(self, finished: threading.Event, main: int) -> None:
        patience = STALL
        while not finished.wait(HEARTBEAT / 10):
            if self.idle < STALL:
                patience = STALL
            elif self.idle >= patience:
                patience *= 2
                stack = "".join(traceback.format_stack(sys._current_frames()[main]))  # code only, never values
                self._emit(
                    "stalled", message=f"Nothing has advanced for {self.idle:.0f} s. At: {self.place}.", stack=stack
                )
            if time.monotonic() - self._last_event >= HEARTBEAT:
                self._emit("progress")


class Pace:
    """The time left in a phase, from how long its work has taken so far."""

    def __init__(self, total: float) -> None:
        self.total, self.done = total, 0.0
        self._laps = [(time.monotonic(), 0.0)]

    def lap(self, done: float) -> None:
        self.done = done
        if done:
            self._laps.append((time.monotonic(), done))

    def outlook(self) -> dict[str, float | None]:
        if not (self.total and self.done):
            return {"done": 0.0 if self.total else None, "seconds_left": None}
        # Whole layers are the measure once there are some, but not the first, which also loads the kernels.
        laps = self._laps[1:] if len(self._laps) > 2 else [self._laps[0], (time.monotonic(), self.done)]
        (began, before), (ended, after) = laps[0], laps[-1]
        left = (ended - began) / max(after - before, 1e-9) * (self.total - self.done)
        return {"done": round(self.done / self.total, 4), "seconds_left": round(left, 1)}


def by_share(advance: Callable[[float], None], work: float) -> Callable[[float], None]:
    """Turns reports of how far a step is, from 0 to 1, into calls of `advance` with the further `work` done."""
    done = 0.0

    def report(share: float) -> None:
        nonlocal done
        advance((share - done) * work)
        done = share

    return report

"""What the user sees on stderr while a run goes: a bar on a terminal, plain lines elsewhere."""

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Self

import rich.progress
from rich.console import Console

SECONDS_BETWEEN_LINES = 5


class Progress:
    def __init__(self, log_level: str = "info") -> None:
        self.notes: list[str] = []
        self.visible = log_level in ("debug", "info")
        self._warns = log_level != "error"
        self._interval = 0 if log_level == "debug" else SECONDS_BETWEEN_LINES
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[outlook]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not (self.visible and self._console.is_terminal),
        )
        self._task = self._bar.add_task("Starting", total=None, outlook="")
        self._label = ""
        self._total = self._done = self._began = self._last_line = 0.0

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def phase(self, label: str, total: float | None = None) -> None:
        """Begin a phase of `total` units of work, if that is known."""
        self._label, self._total, self._done = label, total or 0.0, 0.0
        self._began = self._last_line = time.monotonic()
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(label, total=total, outlook="")
        self._line(label)

    def rename(self, label: str) -> None:
        self._label = label

    def advance(self, work: float) -> None:
        now = time.monotonic()
        self._done = min(self._done + work, self._total)
        if not self._done:
            return
        left = (now - self._began) * (self._total / self._done - 1)
        outlook = f"{self._done / self._total:.0%}, {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, description=self._label, completed=self._done, outlook=outlook)
        if now - self._last_line >= self._interval:
            self._last_line = now
            self._line(f"{self._label}: {outlook}")

    def note(self, text: str) -> None:
        """Say what was chosen for the user."""
        self.notes.append(text)
        if self.visible:
            self._console.print(text)

    def warn(self, text: str) -> None:
        self.notes.append(text)
        if self._warns:
            self._console.print(f"Warning: {text}", style="yellow")

    def _line(self, text: str) -> None:
        if self.visible and self._bar.disable:
            self._console.print(text)


def by_share(advance: Callable[[float], None], work: float) -> Callable[[float], None]:
    """For a step that tells how far it is, from 0 to 1, rather than how much more it has done."""
    done = 0.0

    def report(share: float) -> None:
        nonlocal done
        advance((share - done) * work)
        done = share

    return report

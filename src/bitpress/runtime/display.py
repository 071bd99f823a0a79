"""A run's events on stderr: a bar on a terminal, plain lines elsewhere, or JSON."""

import json
import sys
from contextlib import suppress
from datetime import timedelta
from typing import Self, TextIO

import rich.progress
from rich.console import Console

from ..result import Event

SECONDS_BETWEEN_LINES = 5


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Nobody is reading any more, which is no reason to stop a run."""
        self.quiet = True


class Terminal:
    def __init__(self, log_level: str) -> None:
        self._informs, self._warns = log_level in ("debug", "info"), log_level != "error"
        self._interval, self._last_line = 0 if log_level == "debug" else SECONDS_BETWEEN_LINES, 0.0
        self._console = _Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = rich.progress.Progress(
            rich.progress.SpinnerColumn(),
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[outlook]}"),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not (self._informs and self._console.is_terminal),
        )
        self._task = self._bar.add_task("Starting", total=None, outlook="")

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def show(self, event: Event) -> None:
        if "message" not in event:
            self._show_progress(event)
        elif event["event"] == "note":
            self._inform(event["message"])
        elif self._warns:
            self._console.print(f"Warning: {event['message']}\n{event.get('stack', '')}".rstrip(), style="yellow")

    def _show_progress(self, event: Event) -> None:
        label = event["phase"] + (f" layer {event['layer']} of {event['layers']}" if event["layer"] else "")
        if event["seconds_left"] is not None:
            outlook = f"{event['done']:.0%}, {duration(event['seconds_left'])} left"
        else:
            outlook = f"running for {duration(event['seconds'])}"
        begins = event["event"] == "phase"
        if begins:
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(label, total=None if event["done"] is None else 1, outlook="")
        self._bar.update(self._task, description=label, completed=event["done"], outlook=outlook)
        if self._bar.disable and (begins or event["seconds"] - self._last_line >= self._interval):
            self._last_line = event["seconds"]
            self._inform(label if begins else f"{label}: {outlook}")

    def _inform(self, text: str) -> None:
        if self._informs:
            self._console.print(text)


def print_json(event: Event) -> None:
    say(json.dumps(event), sys.stderr)


def say(text: str, stream: TextIO) -> None:
    with suppress(BrokenPipeError):
        print(text, file=stream, flush=True)


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def size(count: float) -> str:
    return f"{count / 1e6:,.1f} MB" if count < 1e9 else f"{count / 1e9:,.2f} GB"

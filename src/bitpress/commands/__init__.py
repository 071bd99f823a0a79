"""One module for each command. Its public function is the command in Python."""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ParamSpec

import torch

from ..config.options import TARGETS, Options
from ..errors import OptionError, listing, reporting_disk_errors
from ..runtime.devices import using_threads
from ..runtime.heap import use_one_arena
from ..runtime.progress import Progress

P = ParamSpec("P")


def show_options(function: Callable[..., object], options: Callable[P, Options]) -> object:
    """Show the function's `**options` as the fields of `Options`, to `help`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = inspect.signature(options).parameters.values()
    function.__signature__ = signature.replace(parameters=[*own, *keywords])  # type: ignore[attr-defined]
    return function


@contextmanager
def running(options: Options, disk: Path | str) -> Iterator[Progress]:
    """Around a command that runs on one rank. `disk` is the place to blame for a full one."""
    if options.max_memory:
        use_one_arena()
    with (
        reporting_disk_errors(disk),
        using_threads(torch.get_num_threads()),
        Progress(options.log_level, options.progress) as progress,
    ):
        yield progress


def asks_for_list(options: Mapping[str, Any]) -> bool:
    return any(isinstance(options.get(name), list) for name in ("scheme", *TARGETS))


def only(names: Collection[str], given: Mapping[str, Any]) -> Options:
    """The options of a command that takes just the `names` of them."""
    if unknown := [name for name in given if name not in names]:
        raise OptionError(f"This command has no option {listing(unknown)}. It takes {', '.join(names)}.")
    return Options(**given)

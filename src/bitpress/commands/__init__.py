"""One module for each command. Its public function is the command's twin in Python."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, ParamSpec

from ..errors import OptionError, listing
from ..options import Options

P = ParamSpec("P")


def show_options(function: Callable[..., object], options: Callable[P, Options]) -> object:
    """Show the function's `**options` as the fields of `Options`, to `help`."""
    signature = inspect.signature(function)
    *own, _ = signature.parameters.values()
    keywords = inspect.signature(options).parameters.values()
    function.__signature__ = signature.replace(parameters=[*own, *keywords])  # type: ignore[attr-defined]
    return function


def only(names: Collection[str], given: Mapping[str, Any]) -> Options:
    """For a command that takes just some of the options."""
    if unknown := [name for name in given if name not in names]:
        raise OptionError(f"This command has no option {listing(unknown)}. It takes {', '.join(names)}.")
    return Options(**given)

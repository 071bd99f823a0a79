"""Post-training quantization of large language models, one layer at a time."""

import gc
from importlib import import_module
from typing import TYPE_CHECKING

from .config.options import Options
from .errors import BitpressError, OptionError, QualityError
from .result import Audit, Converted, Evaluation, Forecast, Result, Rewritten, Verdict

if TYPE_CHECKING:
    from .commands.check import check
    from .commands.convert import convert
    from .commands.evaluate import evaluate
    from .commands.load import load
    from .commands.plan import plan
    from .commands.quantize import quantize

__version__ = "0.2.0"
__all__ = [
    "Audit",
    "BitpressError",
    "Converted",
    "Evaluation",
    "Forecast",
    "OptionError",
    "Options",
    "QualityError",
    "Result",
    "Rewritten",
    "Verdict",
    "check",
    "convert",
    "evaluate",
    "load",
    "plan",
    "quantize",
]


def __getattr__(name: str) -> object:
    # torch takes seconds to import, which `bitpress --help` should not pay.
    if name not in __all__:
        raise AttributeError(f"module 'bitpress' has no attribute {name!r}")
    collecting = gc.isenabled()
    gc.disable()  # the imports make a million objects that never die, and searching them for garbage costs a second
    try:
        return getattr(import_module(f".commands.{name}", __name__), name)
    finally:
        if collecting:
            gc.enable()

"""Post-training quantization of large language models, one layer at a time."""

from importlib import import_module
from typing import TYPE_CHECKING

from .errors import BitpressError, OptionError
from .options import Options
from .result import Converted, Result

if TYPE_CHECKING:
    from .api import quantize
    from .conversion import convert

__version__ = "0.1.0"
__all__ = ["BitpressError", "Converted", "OptionError", "Options", "Result", "convert", "quantize"]


def __getattr__(name: str) -> object:
    # torch takes seconds to import, which `bitpress --help` should not pay.
    if module := {"quantize": ".api", "convert": ".conversion"}.get(name):
        return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module 'bitpress' has no attribute {name!r}")

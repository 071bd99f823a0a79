"""Post-training quantization of large language models, one layer at a time."""

from typing import TYPE_CHECKING

from .errors import BitpressError, OptionError
from .options import Options
from .result import Result

if TYPE_CHECKING:
    from .api import quantize

__version__ = "0.1.0"
__all__ = ["BitpressError", "OptionError", "Options", "Result", "quantize"]


def __getattr__(name: str) -> object:
    # torch takes seconds to import, which `bitpress --help` should not pay.
    if name == "quantize":
        from .api import quantize

        return quantize
    raise AttributeError(f"module 'bitpress' has no attribute {name!r}")

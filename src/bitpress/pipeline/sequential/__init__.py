"""`--effort best`: rows also run through the quantized model, and each block corrects the error that they show."""

from .stream import QuantizedStream

__all__ = ["QuantizedStream"]

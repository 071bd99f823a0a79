"""How quantized weights lie on disk. A format is one module with one subclass of `Format`."""

from ..errors import OptionError, listing
from ..options import family
from .aqlm import Aqlm
from .awq import Awq
from .base import Contents, Format
from .bitsandbytes import BitsAndBytes
from .compressed_tensors import CompressedTensors
from .gptq import Gptq
from .mlu import Mlu
from .modelopt import ModelOpt
from .w4afp8 import W4afp8

__all__ = ["FORMATS", "Contents", "Format", "check_contents"]

# A scheme's default format is the first that holds it.
FORMATS: dict[str, type[Format]] = {
    format.name: format for format in (CompressedTensors, Gptq, Awq, BitsAndBytes, ModelOpt, W4afp8, Mlu, Aqlm)
}


def check_contents(format: Format, contents: Contents) -> None:
    """Refuse what the format cannot express, and name those that can."""
    if objection := _objection(format, contents):
        able = [name for name, other in FORMATS.items() if not _objection(other(), contents)]
        others = f" As it is, it fits --format {' or '.join(able)}." if able else ""
        raise OptionError(f"--format {format.name} cannot hold {objection}.{others}")


def _objection(format: Format, contents: Contents) -> str | None:
    for scheme in contents.distinct:
        if family(scheme.name) not in (*format.holds, format.for_dense()):
            return scheme.name
    if len(contents.distinct) > 1 and not format.mixes_schemes:
        return "several schemes in one model"
    if contents.skipped and not format.skips:
        return f"linears that are left unquantized ({listing(contents.skipped, 4)}), as its loader has no list of them"
    if contents.kv_cache and format.kv_scales is None:
        return "scales for a KV cache"
    objections = {name: format.objection(scheme, contents.shapes[name]) for name, scheme in contents.schemes.items()}
    if first := next(filter(None, objections.values()), None):
        misfits = [name for name, objection in objections.items() if objection == first]
        where = "" if len(misfits) == len(objections) else f" for {listing(misfits)}"
        return f"{contents.schemes[misfits[0]].name}{where} with {first}"
    return format.overall_objection(contents)

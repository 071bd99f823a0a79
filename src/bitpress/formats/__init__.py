"""How quantized weights lie on disk. A format is one module with one subclass of `Format`."""

from collections.abc import Mapping

from ..errors import OptionError, listing
from ..options import family
from ..progress import Progress
from .aqlm import Aqlm
from .awq import Awq
from .base import TRANSFORMERS, Contents, Format
from .bitsandbytes import BitsAndBytes
from .compressed_tensors import CompressedTensors
from .gptq import Gptq
from .mlu import Mlu
from .modelopt import ModelOpt
from .w4afp8 import W4afp8

__all__ = ["FORMATS", "Contents", "Format", "check_contents", "report_engines"]

# A scheme's default format is the first that holds it.
FORMATS: dict[str, type[Format]] = {
    format.name: format for format in (CompressedTensors, Gptq, Awq, BitsAndBytes, ModelOpt, W4afp8, Mlu, Aqlm)
}


def check_contents(format: Format, contents: Contents, shapes: Mapping[str, tuple[int, int]]) -> None:
    """Refuse what the format cannot express, and name those that can."""
    if objection := _objection(format, contents, shapes):
        able = [name for name, other in FORMATS.items() if not _objection(other(), contents, shapes)]
        others = f" As it is, it fits --format {' or '.join(able)}." if able else ""
        raise OptionError(f"--format {format.name} cannot hold {objection}.{others}")


def report_engines(format: Format, contents: Contents, progress: Progress) -> None:
    if caveat := format.caveat(contents):
        progress.warn(caveat)
    engines = format.engines(contents)
    if able := [engine for engine, reason in engines.items() if reason is None]:
        progress.note(f"The output is for {', '.join(able)}.")
    for place, (engine, reason) in enumerate(engines.items()):
        if reason is not None:
            expected = place == 0 or engine == TRANSFORMERS  # those that people will try first
            (progress.warn if expected else progress.note)(f"{engine} does not load {reason}.")


def _objection(format: Format, contents: Contents, shapes: Mapping[str, tuple[int, int]]) -> str | None:
    for scheme in contents.distinct:
        if family(scheme.name) not in (*format.holds, format.for_dense()):
            return scheme.name
    if len(contents.distinct) > 1 and not format.mixes_schemes:
        return "several schemes in one model"
    if contents.skipped and not format.skips:
        return f"linears that are left unquantized ({listing(contents.skipped, 4)}), as its loader has no list of them"
    if contents.kv_cache and format.kv_scales is None:
        return "scales for a KV cache"
    objections = {name: format.objection(scheme, shapes[name]) for name, scheme in contents.schemes.items()}
    if first := next(filter(None, objections.values()), None):
        misfits = [name for name, objection in objections.items() if objection == first]
        where = "" if len(misfits) == len(objections) else f" for {listing(misfits)}"
        return f"{contents.schemes[misfits[0]].name}{where} with {first}"
    return format.overall_objection(contents)

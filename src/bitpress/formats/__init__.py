"""How quantized weights lie on disk."""

from importlib import import_module

from ..config.options import FORMAT_NAMES, TOWERS
from ..config.scheme_table import family
from ..errors import OptionError, listing
from .base import Contents, Format

__all__ = ["FORMATS", "Contents", "Format", "check_contents", "holding"]


def _format_in(name: str) -> type[Format]:
    module = import_module(f".layouts.{name.replace('-', '_')}", __name__)
    classes = (found for found in vars(module).values() if isinstance(found, type) and issubclass(found, Format))
    return next(found for found in classes if found.__module__ == module.__name__)


FORMATS = {format.name: format for format in sorted(map(_format_in, FORMAT_NAMES), key=lambda one: -len(one.holds))}


def holding(scheme: str) -> list[str]:
    """The formats for a scheme. The first, which is the most general, is its default."""
    return [name for name, format in FORMATS.items() if family(scheme) in format.holds]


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
    ends = [name for name, part in contents.outside.items() if part != TOWERS]
    if ends and not (format.quantizes_ends or format.adds):
        return f"a quantized {listing(ends)}"
    if contents.kv_cache and format.kv_scales is None:
        return "scales for a KV cache"
    objections = {name: format.objection(scheme, contents.shapes[name]) for name, scheme in contents.schemes.items()}
    if first := next(filter(None, objections.values()), None):
        misfits = [name for name, objection in objections.items() if objection == first]
        where = "" if len(misfits) == len(objections) else f" for {listing(misfits)}"
        return f"{contents.schemes[misfits[0]].name}{where} with {first}"
    return format.overall_objection(contents)

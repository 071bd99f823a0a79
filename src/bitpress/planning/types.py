"""The types that matrices can take one by one: llama.cpp's, or widths of integers. A recipe lists them by unit.

A *unit* is what has to have one type: a projection of a layer's experts, or all that an engine fuses.
"""

from dataclasses import replace

from ..config.scheme_table import WIDTHS
from ..config.schemes import Scheme
from ..errors import OptionError
from ..formats import Format
from ..grids import GGML_TYPES
from ..model.siblings import fused_name, in_any_expert

# Each of llama.cpp's other types has more error than one of these, at no smaller a size.
_K_QUANTS = ("Q2_K", "Q3_K", "IQ4_XS", "Q4_K", "Q5_K", "Q6_K", "Q8_0")
_FOR_ODD_WIDTHS = ("IQ4_NL", "Q4_1", "Q5_0", "Q5_1", "Q8_0")


def unit_of(format: Format, name: str) -> str:
    return in_any_expert(name) if format.takes_any_mix else fused_name(name)


def has_types(format: Format, scheme: Scheme) -> bool:
    return format.name == "gguf" or (format.mixes_schemes and scheme.name in WIDTHS)


def candidates(format: Format, inputs: int) -> list[str]:
    """Those worth trying for a matrix of this width."""
    if format.name == "gguf":
        return list(_FOR_ODD_WIDTHS if inputs % GGML_TYPES["Q4_K"].block else _K_QUANTS)
    return [name for name in WIDTHS if name in format.holds]


def with_type(format: Format, scheme: Scheme, name: str, inputs: int) -> Scheme:
    """The scheme of a matrix of this width, in that type."""
    if format.name == "gguf":
        able = [kind for kind, grid in GGML_TYPES.items() if not inputs % grid.block]
        if name.upper() in able:
            return replace(scheme, grid=GGML_TYPES[name.upper()])
    elif name.lower() in (able := candidates(format, inputs)):
        return replace(scheme, name=name.lower(), grid=replace(scheme.grid, bits=WIDTHS[name.lower()]))  # type: ignore[call-arg]
    raise OptionError(f"The recipe's [types] gives {name!r} to a matrix of {inputs} inputs. Use {', '.join(able)}.")

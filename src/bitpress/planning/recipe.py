"""From options and a TOML recipe to the scheme of each kind of linear, and back to a recipe that repeats the run."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tomli_w
import torch

from ..config.options import NO_TARGET, TARGETS, Options, StrPath, expanded, texts
from ..config.scheme_table import GGUF_LABELS, SCHEMES, family
from ..config.schemes import Scheme, make_scheme
from ..errors import OptionError, listing
from ..formats import FORMATS, Format, holding
from .types import has_types

FILE = "recipe.toml"
MOST_BYTES = 2**20
GROUP_SIZES = (128, 64, 32)
GGUF_DEFAULT = "q4_k_m"
HUB_FILE_LIMIT = "50GB"  # a GGUF model is handiest in one file

PER_LAYER = ("method", "group_size", "weight_scales", "activations", "asymmetric", "signed_scales")
_GRAIN = {"group_size", "weight_scales"}  # two ways to say one thing, so whichever is said later replaces both


@dataclass(frozen=True, eq=False)
class Rule:
    globs: tuple[str, ...]
    scheme: Scheme
    sized: bool
    """Whether the group size was given, rather than left to the widths of the model."""

    def settings(self) -> dict[str, Any]:
        """A group size that was not given stays open, since giving one makes an error of linears that do not fit."""
        return self.scheme.settings() | ({} if self.sized else {"group_size": None})


@dataclass(frozen=True)
class Recipe:
    """What is asked of one output."""

    options: Options
    format: Format
    main: Rule
    layers: Sequence[Rule]
    """Exceptions. The first that matches a linear wins."""
    tables: Sequence[dict[str, Any]] = ()
    """The `[[layers]]` as they were written."""
    largest_group: int = GROUP_SIZES[0]
    """The largest group size to choose, where the user gave none."""
    first_release: bool = False
    """Whether it carries on with a run of bitpress 0.1, and so keeps that release's defaults."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The `[types]` as they were written, by unit."""
    chosen: Mapping[str, str] = field(default_factory=dict)
    """Those of the other units, once a target has chosen them."""

    @property
    def name(self) -> str:
        """Its folder, where there are several."""
        return next(iter(self.options.targets), self.main.scheme.name)

    @property
    def all_types(self) -> dict[str, str]:
        return {**self.types, **self.chosen}

    def changed(self, **changes: Any) -> "Recipe":
        """The recipe with other options. A new scheme goes without those that were meant for the old one."""
        options = _for_scheme(self.options, changes.pop("scheme", self.options.schemes[0]), **changes)
        return replace(_recipe(options, self.tables, self.types, self.first_release), chosen=self.chosen)

    def in_first_release(self) -> "Recipe":
        return _recipe(self.options, self.tables, self.types, first_release=True)

    @property
    def needs_data(self) -> bool:
        return self.options.kv_cache is not None or any(rule.scheme.needs_data for rule in (self.main, *self.layers))

    @property
    def ruin(self) -> str | None:
        """Why the job is refused, unless a stored recipe asks for it or the user has set a limit of their own."""
        options = self.options
        if not self.main.scheme.grid.biased or options.recipe or options.targets or options.max_kl is not None:
            return None
        return (
            "Symmetric w2a16 has ruined every model that it was tried on. For 2 bits, use --scheme aqlm-2x8 or q2_k, "
            "or add --asymmetric; --target-bits 3 gives 2 only where they do least harm. To go on, set --max-kl."
        )

    def settings(self) -> dict[str, Any]:
        """All that shapes the output but the data, as JSON values and with the defaults filled in."""
        settings = self.options.settings() | self.main.settings() | {"format": self.format.name}
        settings |= {"types": dict(self.types)} if self.types else {}
        return settings | {"layers": [{"match": list(rule.globs), **rule.settings()} for rule in self.layers]}


def resolve(given: Mapping[str, Any]) -> tuple[Options, list[Recipe]]:
    """The run's options, and a recipe for each scheme or target. What is `given` outranks the file that it names."""
    stored = _read(given["recipe"]) if given.get("recipe") is not None else {}
    layers, types = stored.pop("layers", []), stored.pop("types", {})
    for alike in (_GRAIN, TARGETS):
        if given.keys() & alike:
            stored = {key: value for key, value in stored.items() if key not in alike}
    options = Options(**stored | dict(given))
    said = stored.keys() | given.keys()
    if "scheme" not in said and _asks_for_gguf(options):
        options = replace(options, scheme=GGUF_DEFAULT)
    each = [options] if len(options.schemes) == 1 else [_for_scheme(options, name) for name in options.schemes]
    if "max_shard_size" not in said:
        each = [replace(own, max_shard_size=HUB_FILE_LIMIT) if own.schemes[0] in GGUF_LABELS else own for own in each]
    each = [replace(each[0], **target) for target in options.targets.values()] or each
    return options, [_recipe(own, layers, types) for own in each]


def _asks_for_gguf(options: Options) -> bool:
    if options.format is not None:
        return options.format == "gguf"
    return options.gguf_template is not None or options.engine in [name.lower() for name in FORMATS["gguf"].readers]


def _recipe(
    options: Options, tables: Sequence[dict[str, Any]], types: Mapping[str, str], first_release: bool = False
) -> Recipe:
    format = _format(options, options.schemes[0])
    # Options about smoothing ask for it, where the default has none.
    smoothed = first_release or options.alpha is not None or options.per_expert_smoothing
    layers = [_layer_rule(options, format, table, smoothed) for table in tables]
    main = _rule(options, format, (), smoothed)
    if (options.targets or types) and (layers or not has_types(format, main.scheme)):
        raise OptionError(
            f"{'A target' if options.targets else 'A recipe with [types]'} mixes llama.cpp's types, or integers of "
            "several widths with 16-bit activations in compressed-tensors or MLX. "
            + ("Put the [[layers]] under [types]." if layers else "Leave out --scheme and --format, or choose those.")
        )
    if options.targets and not main.scheme.needs_data:
        raise OptionError("A target is measured on data, which --method rtn goes without. Leave that out.")
    return Recipe(options, format, main, layers, tables, first_release=first_release, types=types)


def write(folder: Path, recipe: Recipe, data: Sequence[str]) -> None:
    def given(settings: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in settings.items() if value not in (None, [])}

    settings = recipe.settings()
    if recipe.chosen:  # the choice takes the place of the target
        settings |= NO_TARGET | {"types": recipe.all_types}
    values = given(settings | {"layers": list(map(given, settings["layers"])), "data": list(data)})
    heading = f"# bitpress quantize MODEL OUT --recipe {FILE}\n"
    (folder / FILE).write_text(heading + tomli_w.dumps(values), "utf-8", "replace")


def _read(path: StrPath) -> dict[str, Any]:
    try:
        if expanded(path).stat().st_size > MOST_BYTES:
            raise ValueError(f"it is larger than {MOST_BYTES:,} bytes")
        values = tomllib.loads(expanded(path).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise OptionError(f"--recipe {path} cannot be read as TOML in UTF-8: {error}.") from None
    # A recipe may come with somebody else's model, so it has no say in what runs or is overwritten here.
    values = _known(values, [*Options().settings(), "data", "layers", "types"], f"--recipe {path}")
    if "data" in values:  # as paths, so that a name with no file behind it is never taken for text to calibrate on
        values["data"] = [Path(name) for name in texts("data", values["data"])]
    layers = values.get("layers", [])
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise OptionError(f"--recipe {path}: write each exception as a table under [[layers]].")
    types = values.get("types", {})
    if not isinstance(types, dict) or not all(isinstance(name, str) for name in types.values()):
        raise OptionError(
            f'--recipe {path}: under [types], quote both sides: "model.layers.0.mlp.down_proj" = "w8a16".'
        )
    keys = ["match", "scheme", *PER_LAYER]
    return values | {"layers": [_known(layer, keys, f"[[layers]] in {path}") for layer in layers]}


def _known(values: dict[str, Any], keys: Sequence[str], where: str) -> dict[str, Any]:
    """Keys may be spelled as flags are."""
    values = {key.lower().replace("-", "_"): value for key, value in values.items()}
    if unknown := [key for key in values if key not in keys]:
        raise OptionError(f"{where} has no place for {listing(unknown)}. It takes {', '.join(keys)}.")
    return values


def _format(options: Options, scheme: str) -> Format:
    chosen = FORMATS[options.format or holding(scheme)[0]]
    if family(scheme) not in chosen.holds:
        raise OptionError(
            f"--format {chosen.name} holds {', '.join(chosen.holds)}, not {scheme}. "
            f"Change --scheme, or use --format {' or '.join(holding(scheme))}."
        )
    return chosen(options.mlu_qzeros, options.alpha)


def _for_scheme(options: Options, scheme: str, **own: Any) -> Options:
    """The options for one scheme, less those that suit only others."""
    defaults, takes = Options(), SCHEMES[scheme].takes if scheme in SCHEMES else ()
    foreign = [name for name in PER_LAYER if name not in takes and options.schemes != (scheme,)]
    if own.keys() & _GRAIN:
        foreign += _GRAIN
    changes: dict[str, Any] = {name: getattr(defaults, name) for name in foreign} | own
    return replace(options, scheme=scheme, **changes)


def _layer_rule(options: Options, format: Format, layer: dict[str, Any], smoothed: bool) -> Rule:
    own = dict(layer)
    match, scheme = own.pop("match", None), own.pop("scheme", options.schemes[0])
    globs = [match] if isinstance(match, str) else match
    if not (globs and isinstance(globs, list) and all(isinstance(glob, str) for glob in globs)):
        raise OptionError("Each [[layers]] table of the recipe needs a glob or a list of them: match = '*.down_proj'.")
    if not isinstance(scheme, str):
        raise OptionError(f"The scheme for {globs[0]!r} in the recipe must be one name.")
    return _rule(_for_scheme(options, scheme, **own), format, tuple(globs), smoothed)


def _rule(options: Options, format: Format, globs: tuple[str, ...], smoothed: bool) -> Rule:
    (name,) = options.schemes
    chosen = {key: value for key in PER_LAYER if (value := getattr(options, key)) is not None}
    defaults = format.defaults(name)
    if chosen.keys() & _GRAIN:
        defaults = {key: value for key, value in defaults.items() if key not in _GRAIN}
    settings = defaults | chosen
    return Rule(globs, format.adapted(make_scheme(name, smoothed=smoothed, **settings)), "group_size" in settings)


def scale_dtype(format: Format, asked: str, model: torch.dtype) -> torch.dtype:
    if asked == "auto":
        return format.scale_dtypes[0] or model
    if getattr(torch, asked) not in (able := [dtype or model for dtype in format.scale_dtypes]):
        names = " or ".join(str(dtype).removeprefix("torch.") for dtype in able)
        raise OptionError(f"--format {format.name} stores its scales in {names}. Leave out --scale-dtype.")
    return getattr(torch, asked)

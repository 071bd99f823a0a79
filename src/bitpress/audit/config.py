"""A checkpoint's config against its source's. An engine builds the model from the checkpoint's."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from ..formats.base import TIED
from ..result import Finding

# These change no number that the model computes, and tools rewrite them.
_HARMLESS = (
    "dtype",
    "use_cache",
    "transformers_version",
    "architectures",
    "_dropout",
    "_token_id",
    "id2label",
    "label2id",
)


def against_source(own: Any, source: Any, path: str = "") -> Iterator[Finding]:
    """Both are transformers' configs, so that defaults are filled in and old spellings are brought up to date."""
    if type(own).__name__ != type(source).__name__:
        yield Finding("config.json", f"has {path}model_type {own.model_type}, but the source has {source.model_type}.")
        return
    declared = [field.name for field in fields(source)] if is_dataclass(source) else []
    for name in dict.fromkeys([*declared, *vars(source)]):
        if name.startswith("_") or name.endswith(_HARMLESS) or not (name in declared or name in vars(own)):
            continue
        found, wanted = vars(own).get(name), vars(source).get(name)
        if hasattr(found, "model_type") and hasattr(wanted, "model_type"):
            yield from against_source(found, wanted, f"{path}{name}.")
        elif _plain(found) != _plain(wanted) and (name, found) != (TIED, False):  # a lost head shows by itself
            yield Finding("config.json", f"has {path}{name} {found}, but the source has {wanted}.")


def _plain(value: Any) -> Any:
    """Rotary settings may name their kind twice, in the old spelling too."""
    if not isinstance(value, dict):
        return value
    return {key: _plain(own) for key, own in value.items() if (key, own) != ("type", value.get("rope_type"))}

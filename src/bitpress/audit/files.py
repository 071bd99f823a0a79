"""Side files that a checkpoint has lost."""

from collections.abc import Iterator
from fnmatch import filter as matching
from itertools import chain

from ..checkpoint.location import Location, module_folders, read_json
from ..checkpoint.output import MANIFEST
from ..checkpoint.side_files import side_files
from ..result import Finding

# What an engine needs, each with the files that can provide it. Tools rewrite one form as another.
_NEEDS = {
    "tokenizer": ("tokenizer.json", "*.model", "vocab.json", "vocab.txt", "*.tiktoken", "tekken.json"),
    "tokenizer's settings": ("tokenizer_config.json",),
    "chat template": ("chat_template.jinja", "chat_template.json", "tokenizer_config.json (chat_template)"),
    "generation settings": ("generation_config.json",),
    "image or audio processor": ("preprocessor_config.json", "processor_config.json"),
}


def lost_files(checkpoint: Location, source: Location | None) -> Iterator[Finding]:
    own, before = _files(checkpoint), _files(source) if source else []
    if (checkpoint.folder / MANIFEST).exists():
        listed = read_json(checkpoint.folder / MANIFEST).get("files") or ()
        before += [name for name in listed if not (checkpoint.folder / name).exists()]
    if "tokenizer_config.json" in own:
        before.append("tokenizer.json")
    for need, patterns in _NEEDS.items():
        had = [name for pattern in patterns for name in matching(before, pattern)]
        if had and not any(matching(own, pattern) for pattern in patterns):
            yield Finding(had[0], f"is missing, and with it the {need}. Copy it from the source.")
    inside = tuple(f"{path}/" for path in module_folders(checkpoint.folder))
    for name in sorted({name for name in before if name.startswith(inside) or name == "modules.json"} - {*own}):
        yield Finding(name, "is missing, and sentence-transformers needs it. Copy it from the source.")
    for target in (read_json(checkpoint.folder / "config.json").get("auto_map") or {}).values():
        if isinstance(target, str) and "--" not in target and (code := f"{target.partition('.')[0]}.py") not in own:
            yield Finding(code, "is missing, though config.json names it. Copy it from the source.")


def other_lost_files(checkpoint: Location, source: Location | None) -> list[str]:
    """Lost files that no engine needs, such as a licence."""
    own = _files(checkpoint)
    if source is None:
        return [] if has_tokenizer(checkpoint) else ["a tokenizer"]
    needed = {name for pattern in chain(*_NEEDS.values()) for name in matching(_files(source), pattern)}
    return [name for name in _files(source) if name not in own and name not in needed and not name.startswith(".")]


def has_tokenizer(location: Location) -> bool:
    return any(matching(side_files(location).needed, pattern) for pattern in _NEEDS["tokenizer"])


def _files(location: Location) -> list[str]:
    names = side_files(location).needed
    settings = read_json(location.folder / "tokenizer_config.json") if "tokenizer_config.json" in names else {}
    return names + ["tokenizer_config.json (chat_template)"] * bool(settings.get("chat_template"))

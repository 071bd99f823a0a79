"""The model card: how the output was made, followed by the source's own card under the source's licence."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from ..options import Options, flag
from ..result import Result
from .location import Location

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(?:\n|\Z)", re.DOTALL)


def model_card(source: Location, recipe: Mapping[str, Any], data: Sequence[Mapping[str, str]], result: Result) -> str:
    metadata, body = _source_card(source)
    # Scores and lineage were the source's, and are not true of this model.
    for key in ("model-index", "base_model", "base_model_relation"):
        metadata.pop(key, None)
    if source.commit:
        metadata["base_model"] = source.name
        metadata["base_model_relation"] = "quantized"
    tags = metadata.get("tags") or []
    metadata["tags"] = [*(tags if isinstance(tags, list) else [tags]), "bitpress", result.format]

    groups = "one scale per channel" if result.group_size == -1 else f"groups of {result.group_size}"
    parts = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---",
        f"# Quantized to {result.scheme} with bitpress",
        f"{result.quantized_share:.1%} of the weights are quantized with {result.method.upper()}, {groups}, at "
        f"{result.bits_per_weight:.2f} bits each, in the {result.format} format. The source's licence applies.",
        _verbatim(_command(source, recipe, data)),
    ]
    if result.data:
        parts.append(f"It was calibrated on {result.data.tokens:,} tokens in {result.data.rows:,} rows of:")
        parts.append(_verbatim("\n".join(f"{item['name']}  sha256:{item['sha256']}" for item in data)))
    if body.strip():
        parts += ["---", "The source model's card follows. Its figures are those of the unquantized model.", body]
    return "\n\n".join(parts).rstrip("\n") + "\n"


def _source_card(source: Location) -> tuple[dict[str, Any], str]:
    cards = sorted(path for path in source.folder.iterdir() if path.name.lower() == "readme.md")
    text = cards[0].read_text(encoding="utf-8-sig", errors="replace") if cards else ""
    found = _FRONT_MATTER.match(text)
    try:
        metadata = found and yaml.safe_load(found[1])
    except (yaml.YAMLError, ValueError):
        metadata = None
    return (metadata, text[found.end() :].lstrip("\n")) if found and isinstance(metadata, dict) else ({}, text)


def _command(source: Location, recipe: Mapping[str, Any], data: Sequence[Mapping[str, str]]) -> str:
    defaults = Options().recipe()
    chosen = {**recipe, "revision": source.commit, "data": [item["name"] for item in data if item["kind"] == "named"]}
    words = ["bitpress", "quantize", source.name, "OUT"]
    for name, value in chosen.items():
        if value is True:
            words.append(flag(name))
        elif name in ("scheme", "method") or value != defaults.get(name):
            for one in value if isinstance(value, list) else [value]:
                words += [flag(name), str(one)]
    return shlex.join(words)


def _verbatim(text: str) -> str:
    """A code block with a fence that nothing inside it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"

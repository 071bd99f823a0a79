"""The model card: how the output was made, followed by the source's own card under the source's licence."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from ..config.options import NO_TARGET, Options, flag
from ..config.scheme_table import SCHEMES, family
from ..result import NOT_CHECKED, Converted, Result, Verdict
from .location import Location
from .side_files import belongs

_HERE = "."
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?\n)---[ \t]*(?:\n|\Z)", re.DOTALL)


def model_card(source: Location, recipe: Mapping[str, Any], data: Sequence[Mapping[str, str]], result: Result) -> str:
    parts = [
        f"# Quantized to {result.scheme} with bitpress",
        f"{result.quantized_share:.1%} of the weights are quantized with {result.method.upper()}, {result.grain}, at "
        f"{result.bits_per_weight:.2f} bits each, in the {result.format} format. The source's licence applies.",
        *_verdict(result.verdict),
        *_usage(result),
        _engines(result.engines),
        "It was made with:",
        _verbatim(_command(source, recipe, data)),
    ]
    if result.data:
        parts.append(f"It was calibrated on {result.data.tokens:,} tokens in {result.data.rows:,} rows of:")
        parts.append(_verbatim("\n".join(f"{item['name']}  sha256:{item['sha256']}" for item in data)))
    return _card(source, result.format, parts, "Its figures are those of the unquantized model.")


def conversion_card(source: Location, result: Converted) -> str:
    parts = [
        f"# Repacked as {result.format} with bitpress",
        f"The codes and scales are those of the {result.source_format} source, whose licence applies.",
        _engines(result.engines),
    ]
    return _card(source, result.format, parts, "What it says of formats and engines is about the source.")


def _card(source: Location, format: str, parts: list[str], caution: str) -> str:
    metadata, body = source_card(source)
    # Scores and lineage were the source's, and are not true of this model.
    for key in ("model-index", "base_model", "base_model_relation"):
        metadata.pop(key, None)
    if source.commit:
        metadata["base_model"] = source.name
        metadata["base_model_relation"] = "quantized"
    tags = metadata.get("tags") or []
    tags = tags if isinstance(tags, list) else [tags]
    metadata["tags"] = tags + [tag for tag in ("bitpress", format) if tag not in tags]

    parts = [f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---", *parts]
    if body.strip():
        parts += ["---", f"The source model's card follows. {caution}", body]
    return "\n\n".join(parts).rstrip("\n") + "\n"


def _verdict(verdict: Verdict | None) -> list[str]:
    if verdict is None:
        return []
    failed = [] if verdict.passed else ["> **This model failed its quality check. Do not use it as it is.**"]
    return [*failed, f"Quality: {verdict.grade}. {verdict} `bitpress_report.html` has more."]


def _usage(result: Result) -> list[str]:
    loading = result.loading(_HERE)
    python = f"```python\nimport {loading.partition('.')[0]}\n\nmodel = {loading}\n```"
    served = [f"```sh\n{result.serving(_HERE)}\n```"] if result.server else []
    if result.format == "gguf":
        ollama = [] if "ollama" in result.server else ["```sh\nollama create NAME -f Modelfile\n```"]
        return ["To use it, from this folder:", *served, *ollama, python]
    return [f"To use it, from this folder or with its hub id in place of `{_HERE}`:", python, *served]


def _engines(engines: Mapping[str, str | None]) -> str:
    said = {None: "loads it", NOT_CHECKED: "is not checked with this model class and scheme"}
    lines = [f"- {name} {said.get(why, f'does **not** load {why}')}." for name, why in engines.items()]
    return "\n".join([*lines, "- `bitpress.load` gives it as a transformers model."])


def source_card(source: Location) -> tuple[dict[str, Any], str]:
    cards = sorted(x for x in source.folder.iterdir() if x.name.lower() == "readme.md" and belongs(source, x.name))
    text = cards[0].read_text(encoding="utf-8-sig", errors="replace") if cards else ""
    found = _FRONT_MATTER.match(text)
    try:
        metadata = found and yaml.safe_load(found[1])
    except (yaml.YAMLError, ValueError):
        metadata = None
    return (metadata, text[found.end() :].lstrip("\n")) if found and isinstance(metadata, dict) else ({}, text)


def _command(source: Location, recipe: Mapping[str, Any], data: Sequence[Mapping[str, str]]) -> str:
    defaults = Options().settings()
    chosen = {**recipe, "revision": source.commit, "data": [item["name"] for item in data if item["kind"] == "named"]}
    words = ["bitpress", "quantize", source.name, "OUT"]
    if any([chosen.pop("layers"), chosen.pop("types", None)]):
        words += ["--recipe", "recipe.toml"]
        chosen |= NO_TARGET  # that file has the types which they gave
    implied = {"format": "compressed-tensors", "weight_scales": "group"}
    row = SCHEMES[family(recipe["scheme"])]
    defaults |= implied | ({} if row.dynamic or row.static else {"activations": "none"})
    for name, value in chosen.items():
        if value is True:
            words.append(flag(name))
        elif name == "scheme" or value != defaults.get(name):
            for one in value if isinstance(value, list) else [value]:
                words += [flag(name), str(one)]
    return shlex.join(words)


def _verbatim(text: str) -> str:
    """A code block with a fence that nothing inside it can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"

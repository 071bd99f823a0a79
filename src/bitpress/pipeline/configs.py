"""The output's config.json, and its format's side files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..checkpoint.output import write_json
from ..checkpoint.source import Stored
from ..formats import Contents, Format
from ..planning.engines import Serving, refusal

# transformers takes this entry for the name of a weight file, and stops with it in its message. Engines ignore it.
GUARD = "transformers_weights"
_DTYPES = ("dtype", "torch_dtype")


def write_configs(
    folder: Path,
    source: Stored,
    format: Format,
    contents: Contents,
    summaries: Mapping[str, Any],
    sets_dtype: bool = False,
) -> None:
    """`sets_dtype` says that the user chose the type, which the source's config may not name, or may name wrongly."""
    dtype = str(contents.dtype).removeprefix("torch.")

    def revised(config: dict[str, Any]) -> dict[str, Any]:
        kept = {
            key: value for key, value in config.items() if key not in ("quantization_config", "quantization", GUARD)
        }
        kept |= {key: revised(x) for key, x in kept.items() if key.endswith("_config") and isinstance(x, dict)}
        return kept | {key: dtype for key in _DTYPES if key in kept and sets_dtype}

    config = revised(source.config)
    if sets_dtype and not config.keys() & _DTYPES:
        config["dtype"] = dtype
    if "_name_or_path" in config and not source.location.commit:
        config["_name_or_path"] = source.location.name
    config["quantization_config"] = format.config(contents)
    config = format.revised(config, contents)
    if format.name == "compressed-tensors" and (source.location.folder / "modules.json").exists():
        # sentence-transformers calls the model past the hook that would unpack it. Engines ignore this entry.
        config["quantization_config"]["dequantize"] = True
    if reason := refusal("transformers", format.name, contents, Serving()):
        config[GUARD] = (
            f"bitpress set this entry on purpose, as transformers does not load {reason}. "
            "Use bitpress.load(folder) instead, or an engine that README.md names."
        )
    write_json(folder / "config.json", config)
    for name, value in format.files(contents, summaries).items():
        write_json(folder / name, value)

"""The output's config.json, and its format's side files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .checkpoint.output import write_json
from .checkpoint.source import Stored
from .formats import Contents, Format


def write_configs(
    folder: Path, source: Stored, format: Format, contents: Contents, summaries: Mapping[str, Any]
) -> None:
    def revised(config: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in config.items() if key != "quantization_config"}
        kept |= {
            key: revised(value) for key, value in kept.items() if key.endswith("_config") and isinstance(value, dict)
        }
        if contents.dtype != source.dtype:
            name = str(contents.dtype).removeprefix("torch.")
            kept |= {key: name for key in ("dtype", "torch_dtype") if key in kept}
        return kept

    config = revised(source.config)
    if "_name_or_path" in config and not source.location.commit:
        config["_name_or_path"] = source.location.name
    write_json(folder / "config.json", config | {"quantization_config": format.config(contents)})
    for name, value in format.files(contents, summaries).items():
        write_json(folder / name, value)

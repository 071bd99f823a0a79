"""Says how one job differs from another, so that a user who meant to repeat a command can see what changed."""

from collections.abc import Mapping
from typing import Any

from ..config.options import flag


def changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Jobs are as `bitpress.json` records them."""
    found = []
    source, recipe, data = (old.get(key) or {} for key in ("source", "recipe", "data"))
    if source.get("identity") != new["source"]["identity"]:
        same = source.get("name") == new["source"]["name"]
        found.append("the source's weights or files have changed" if same else f"the source was {source.get('name')}")
    for name in dict.fromkeys([*recipe, *new["recipe"]]):
        if (was := recipe.get(name)) != (now := new["recipe"].get(name)):
            what = "the recipe's [[layers]]" if name == "layers" else flag(name)
            said = f"{what} was {_shown(was)} and is now {_shown(now)}"
            found.append("the recipe's [types] have changed" if name == "types" else said)
    hashes, new_hashes = ([item["sha256"] for item in items] for items in (data, new["data"]))
    # Data that is no file is hashed by its tokens, which other options change too.
    if hashes != new_hashes and (not found or {item["kind"] for item in data} == {"named"}):
        found.append(f"the calibration data ({', '.join(item['name'] for item in data) or 'none'}) has changed")
    if not found and old.get("tokens") != new["tokens"]:
        found.append("the calibration tokens have changed")
    return found


def _shown(value: Any) -> str:
    return "not given" if value is None or value == [] else str(value)

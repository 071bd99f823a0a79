"""The shapes that a row of calibration data comes in, brought down to three: text, chat and token ids."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# A row with several of these is read by the first.
CONTENT_KEYS = ("input_ids", "messages", "conversations", "text", "prompt")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "chatgpt": "assistant", "observation": "tool"}


class BadRow(Exception):
    """Says what is wrong with a row, without quoting its text."""


@dataclass(frozen=True, slots=True)
class Chat:
    messages: list[dict[str, Any]]
    """Each with a `role`, and a `content` that is a string or None."""
    tools: list[Any] | None = None


Row = str | Chat | list[int]


def interpret(value: Any, field: str | None = None) -> Row | None:
    """The row in `value`, or None if it is empty."""
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, Mapping):
        return _keyed(value, field)
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    if isinstance(value, list):
        return _chat(value, None) if value and isinstance(value[0], Mapping) else _ids(value, None)
    raise BadRow(f"it is of type {type(value).__name__}; expected text, token ids or an object")


def _keyed(value: Mapping[Any, Any], field: str | None) -> Row | None:
    row = {str(key).lower(): item for key, item in value.items() if item is not None}
    wanted = (field.lower(),) if field else CONTENT_KEYS
    present = [key for key in wanted if key in row]
    if not present:
        if isinstance(row.get("body"), Mapping):  # an OpenAI batch request
            return _keyed(row["body"], field)
        if any(str(key).lower() in wanted for key in value):
            return None
        keys = ", ".join(str(key)[:40] for key in list(value)[:12]) or "none"
        raise BadRow(f"its keys are {keys}; expected {'one of ' * (not field)}{', '.join(wanted)}")

    key = next((key for key in present if row[key] not in ("", [])), present[0])
    content = _from_cell(row[key], key) if key in CONTENT_KEYS[:3] else row[key]
    if key == "input_ids" or (isinstance(content, list) and content and isinstance(content[0], int)):
        return _ids(content, _from_cell(row.get("attention_mask"), "attention_mask"))
    completion = row.get("completion") if key == "prompt" else None
    if isinstance(content, str) and key not in CONTENT_KEYS[:3]:
        if not isinstance(completion, str | None):
            raise BadRow("its prompt is text, but its completion is not")
        return interpret(content + (completion or ""))
    if not isinstance(content, list):
        raise BadRow(f"its {key} is of type {type(content).__name__}")
    if isinstance(row.get("system"), str) and row["system"]:
        content = [{"role": "system", "content": row["system"]}, *content]
    if completion:
        content = content + (
            completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
        )
    return _chat(content, _from_cell(row.get("tools"), "tools"))


def _from_cell(value: Any, key: str) -> Any:
    """Tables hold lists as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "[]")
    except (ValueError, RecursionError):
        raise BadRow(f"its {key} is text, but not a list in JSON") from None


def _ids(ids: Any, mask: Any) -> list[int] | None:
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise BadRow("its token ids are not a flat list of whole numbers")
    if mask is None:
        return ids or None
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise BadRow("its attention_mask is not as long as its input_ids")
    return [token for token, shown in zip(ids, mask, strict=True) if shown] or None


def _chat(messages: list[Any], tools: Any) -> Chat | None:
    if not isinstance(tools, list | None):
        raise BadRow("its tools are not a list")
    return Chat([_message(message) for message in messages], tools or None) if messages else None


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise BadRow(f"a message is of type {type(message).__name__}; expected an object with role and content")
    if "from" in message and "role" not in message:  # ShareGPT
        role = message["from"]
        message = {"role": _ROLES.get(role, role) if isinstance(role, str) else role, "content": message.get("value")}
    if not isinstance(message.get("role"), str) or not (message.keys() & {"content", "tool_calls"}):
        raise BadRow(f"a message has the keys {', '.join(map(str, message))[:200]}; expected role and content")
    content = message.get("content")
    if isinstance(content, list):  # images and audio are left out, as only the language model is calibrated
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
        content = "\n".join(text for text in texts if isinstance(text, str))
    if not isinstance(content, str | None):
        raise BadRow(f"a message's content is of type {type(content).__name__}")
    plain = {key: item for key, item in message.items() if item is not None} | {"content": content}
    plain["role"] = message["role"].strip().lower()
    if isinstance(calls := plain.get("tool_calls"), list):
        plain["tool_calls"] = [_tool_call(call) for call in calls]
    return plain


def _tool_call(call: Any) -> Any:
    """The OpenAI API sends arguments as JSON text; chat templates want the object."""
    try:
        return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
    except (TypeError, KeyError, ValueError, RecursionError):
        return call

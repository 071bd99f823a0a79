"""Messages and tools as OpenAI, Anthropic, Gemini and ShareGPT write them, in the form that chat templates take."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]

MEDIA = "all_parts"
"""In a message that has images, audio or files: its texts and its `Media`, in order. No template sees it."""

_ROLES = {
    **dict.fromkeys(["gpt", "bot", "chatgpt", "model", "ai"], "assistant"),
    **{"human": "user", "observation": "tool", "function_response": "tool"},
}
# Where a part has these, as Anthropic, OpenAI's Responses and Gemini spell them.
_CALLS = ("tool_use", "function_call", "functionCall")
_RESULTS = ("tool_result", "function_call_output", "functionResponse", "function_response")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")
_GEMINI_FILES = ("inline_data", "inlineData", "file_data", "fileData")
_IMAGE_KEYS = ("image_url", "image", "source", *_GEMINI_FILES, "bytes", "url", "path", "file_uri", "fileUri")
_SCHEMAS = ("parameters", "input_schema", "parametersJsonSchema")


@dataclass(frozen=True)
class Media:
    is_image: bool
    where: Any = None
    """A path or a URL, an image's bytes, or one of PIL's. None if the part does not say."""


class BadRow(Exception):
    """Says what is wrong with a row, without quoting its text."""


def to_messages(items: list[Any], role: str | None = None) -> list[Message]:
    """`role` is that of items which name none."""
    messages: list[Message] = []
    for item in items:
        if not isinstance(item, Mapping):
            raise BadRow(f"a message is of type {type(item).__name__}; expected an object with role and content")
        if len(item) == 2 and isinstance(item.get("content"), str) and isinstance(item.get("role"), str):
            messages.append({"role": item["role"].strip().lower(), "content": item["content"]})  # most are so
        elif item.get("type") in (*_CALLS, *_RESULTS, *_THOUGHTS) or _continues(messages, item):
            # OpenAI's Responses list the parts of one turn as items of their own.
            _extend_turn(messages, _from_parts("assistant", item["content"] if "role" in item else [item]))
        else:
            messages += _converted(item, role)
    return messages


def to_tools(tools: list[Any]) -> list[Any]:
    """Gives each tool as `{"type": "function", "function": {…}}`. What is no function stays as it is."""

    def converted(tool: Any) -> list[Any]:
        if not isinstance(tool, Mapping):
            return [tool]
        if isinstance(declared := tool.get("functionDeclarations", tool.get("function_declarations")), list):
            return to_tools(declared)
        if "name" not in tool:
            return [tool]
        function = {key: tool[key] for key in ("name", "description") if key in tool}
        return [{"type": "function", "function": function | _given(parameters=_first(tool, *_SCHEMAS))}]

    return [one for tool in tools for one in converted(tool)]


def text_of(content: Any) -> str:
    """The text of a system prompt or a tool's result, which may be text, parts or data."""
    if isinstance(content, Mapping) and "parts" in content:
        content = content["parts"]
    if isinstance(content, list) and all(isinstance(x, Mapping) and x.keys() & {"text", "type"} for x in content):
        return "\n".join(part["text"] for part in content if isinstance(part.get("text"), str))
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _continues(messages: list[Message], item: Mapping[str, Any]) -> bool:
    """Whether this is the text of a turn of which only the reasoning has come."""
    only_thought = bool(messages) and messages[-1]["content"] is None and "tool_calls" not in messages[-1]
    return only_thought and item.get("role") == "assistant" and isinstance(item.get("content"), list)


def _extend_turn(messages: list[Message], more: list[Message]) -> None:
    for message in more:
        if not (messages and messages[-1]["role"] == message["role"] == "assistant"):
            messages.append(message)
            continue
        for key, value in (item for item in message.items() if item[0] != "role"):
            earlier = messages[-1].get(key)
            messages[-1][key] = earlier + value if earlier and value else earlier or value


def _converted(item: Mapping[str, Any], default: str | None) -> list[Message]:
    if "parts" in item and "content" not in item:  # Gemini
        item = {"role": _known(item.get("role") or default or "user"), "content": item["parts"]}
    elif "from" in item and "role" not in item:  # ShareGPT
        if item["from"] == "function_call":
            calls = _from_json(item.get("value"))
            calls = calls if isinstance(calls, list) else [calls]
            return _from_parts("assistant", [{"function_call": call} for call in calls])
        item = {"role": _known(item["from"]), "content": item.get("value")}
    role, content = item.get("role") or default, item.get("content")
    if not isinstance(role, str) or not (item.keys() & {"content", "tool_calls"}):
        raise BadRow(f"a message has the keys {', '.join(map(str, item))[:200]}; expected role and content")
    if not isinstance(content, str | list | None):
        raise BadRow(f"a message's content is of type {type(content).__name__}")
    others = {key: value for key, value in item.items() if value is not None and key not in ("role", "content")}
    if isinstance(calls := others.pop("tool_calls", None), list) and calls:  # templates take an empty list for a call
        others["tool_calls"] = [_with_arguments(call) for call in calls]
    role = role.strip().lower()
    *results, own = _from_parts(role, content) if isinstance(content, list) else [{"role": role, "content": content}]
    return [*results, own | others]


def _known(role: Any) -> Any:
    return _ROLES.get(role.lower(), role) if isinstance(role, str) else role


def _from_parts(role: str, parts: list[Any]) -> list[Message]:
    """The results of tools become messages of their own, ahead of the rest."""
    texts, thoughts, calls, results, shown = [], [], [], [], list[str | Media]()
    for part in ({"text": part} if isinstance(part, str) else part for part in parts):
        if not isinstance(part, Mapping):
            raise BadRow(f"a message has a part of type {type(part).__name__}")
        if (call := _of_kind(part, _CALLS)) is not None:
            function = {"name": call.get("name"), "arguments": _first(call, "input", "arguments", "args") or {}}
            calls.append(_with_arguments(_given(id=_first(call, "call_id", "id"), type="function", function=function)))
        elif (result := _of_kind(part, _RESULTS)) is not None:
            content = text_of(_first(result, "content", "output", "response") or "")
            call_id = _first(result, "tool_use_id", "call_id", "id")
            results.append(_given(role="tool", content=content, tool_call_id=call_id, name=result.get("name")))
        elif part.get("thought") or part.get("type") in _THOUGHTS:
            thoughts.append(text_of(_first(part, "thinking", "text", "content", "summary") or ""))
        elif isinstance(part.get("text"), str):
            texts.append(part["text"])
            shown.append(part["text"])
        else:
            shown.append(_media(part))
    thought, media = "\n".join(filter(None, thoughts)), shown if len(shown) > len(texts) else None
    if results and not (texts or calls or thought or media):
        return results
    own = {"role": role, "content": "\n".join(texts) if texts or not (calls or thoughts) else None}
    given = _given(tool_calls=calls or None, reasoning_content=thought or None, **{MEDIA: media})
    return [*results, own | given]


def image_at(value: Any) -> Media:
    """APIs and data sets wrap an image's place in objects, and give its data as base64 with no `data:` before it."""
    if not isinstance(value, Mapping):
        return Media(True, value)
    if isinstance(data := value.get("data"), str):
        return Media(True, f"data:;base64,{data}")
    return image_at(next((value[key] for key in _IMAGE_KEYS if value.get(key) is not None), None))


def _media(part: Mapping[str, Any]) -> Media:
    inner = _first(part, *_GEMINI_FILES)
    kind = _first(inner, "mime_type", "mimeType") if isinstance(inner, Mapping) else part.get("type")
    return image_at(part) if "image" in str(kind or list(part)) else Media(False)


def _of_kind(part: Mapping[str, Any], kinds: tuple[str, ...]) -> Mapping[str, Any] | None:
    """The kind is either the part's `type`, or the key that holds it."""
    found = part if part.get("type") in kinds else _first(part, *kinds)
    if not isinstance(found, Mapping | None):
        raise BadRow("a tool's call or result is not an object")
    return found


def _first(mapping: Mapping[str, Any], *keys: str) -> Any:
    return next((mapping[key] for key in keys if mapping.get(key) not in (None, [])), None)


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _with_arguments(call: Any) -> Any:
    """The OpenAI API sends arguments as JSON text; chat templates want the object."""
    try:
        return {**call, "function": {**call["function"], "arguments": _from_json(call["function"]["arguments"])}}
    except (TypeError, KeyError):
        return call


def _from_json(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return text

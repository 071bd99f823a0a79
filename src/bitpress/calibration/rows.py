"""The shapes that a row of calibration data comes in, brought down to three: text, chat and token ids."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .messages import MEDIA, BadRow, Media, Message, image_at, text_of, to_messages, to_tools

# What each key holds, in lower case. Of a row with several keys of one kind, the first is read.
IDS = ("input_ids", "prompt_token_ids")
TURNS = ("messages", "conversations", "conversation", "contents")
TEXTS = ("text", "prompt")
QUESTIONS = ("instruction", "question", "query", "problem", "input", "inputs")
CONTEXTS = ("input", "context", "article")  # which follow a question
SYSTEM_PROMPTS = ("system", "system_prompt", "system_instruction", "systeminstruction", "instructions")
_OF_APIS = ("choices", "candidates", "message", "content")
ANSWERS = ("completion", *_OF_APIS, "response", "output", "generation", "solution", "answer", "targets", "chosen")
TEMPLATE_OPTIONS = ("reasoning_effort", "documents")  # beside chat_template_kwargs, as vLLM passes them
# Objects that hold further keys of the row: those of requests, then those of responses.
ENVELOPES = (
    *("request", "request_body", "proxy_server_request", "body", "params", "extra_body", "input"),
    *("response", "response_body", "result", "output"),
)

CONTENT_KEYS = ("input_ids", *TURNS[:2], *TEXTS, *TURNS[2:], *QUESTIONS, *IDS[1:])
IMAGE_MARK = "<image>"
LONG_TEXT = 200  # characters; shorter text that nothing reads is taken for a label or an id
_LISTS = (*IDS, *TURNS)
_ENVELOPES = frozenset(ENVELOPES)


@dataclass(slots=True)
class Chat:
    messages: list[Message]
    """Each with a `role`, and a `content` that is a string or None."""
    tools: list[Any] | None = None
    options: Mapping[str, Any] | None = None
    """Further keywords for the chat template."""

    @property
    def media(self) -> list[Media]:
        return [part for message in self.messages for part in message.get(MEDIA, ()) if isinstance(part, Media)]


Row = str | Chat | list[int]


def interpret(value: Any, field: str | None = None) -> Row | None:
    """The row in `value`, or None if it is empty."""
    if isinstance(value, Mapping):
        return _keyed(value, field and field.lower())
    if isinstance(value, BadRow):
        raise value
    if isinstance(value, str):
        return value if value and not value.isspace() else None
    if isinstance(value, list):
        return Chat(to_messages(value)) if value and isinstance(value[0], Mapping) else _ids(value, None)
    raise BadRow(f"it is of type {type(value).__name__}; expected text, token ids or an object")


def unread(value: Any, row: Row) -> set[str]:
    """The keys under which `value` has a long text that is not in its `row`. Token ids stand for all of it."""
    if isinstance(row, list):
        return set()
    parts = row if isinstance(row, str) else [row.messages, row.tools, row.options]
    read = "\n".join(text for _, text in _texts(parts, ""))
    return {key for key, text in _texts(value, "") if len(text) >= LONG_TEXT and text not in read and _is_prose(text)}


def _keyed(value: Mapping[Any, Any], field: str | None) -> Row | None:
    row = _opened(value, keep=field)
    wanted = (field,) if field else CONTENT_KEYS
    # OpenAI's Responses have settings under `text`.
    key = next((key for key in wanted if row.get(key) and not (key == "text" and isinstance(row[key], dict))), None)
    answers = ANSWERS[:1] if field else ANSWERS
    answer = next((key for key in answers if key in row and _is_answer(key, row[key])), None)
    if key is None and answer == "chosen" and isinstance(row[answer], str):  # it holds the prompt too
        return interpret(row[answer])
    if key is None and (field or answer is None or isinstance(row[answer], str)):
        if any(str(key).lower() in wanted for key in (*value, *row)) or row.get("error"):
            return None
        keys = ", ".join(str(key)[:40] for key in list(value)[:12]) or "none"
        raise BadRow(f"its keys are {keys}; expected {field or 'one of ' + ', '.join(CONTENT_KEYS[:5]) + ' or others'}")

    content = _from_cell(row[key], key) if key in _LISTS else row.get(key or "", "")
    if key in IDS or (isinstance(content, list) and content and isinstance(content[0], int)):
        return _ids(content, _from_cell(row.get("attention_mask"), "attention_mask"))
    if not isinstance(content, str | list) or (isinstance(content, str) and key in TURNS):
        raise BadRow(f"its {key} is of type {type(content).__name__}")
    if isinstance(content, str) and (key == "text" or (field and key != "prompt")):
        return interpret(content)
    reply = _reply(answer, row[answer]) if answer else ""
    if isinstance(content, str) and isinstance(reply, str) and key not in QUESTIONS:
        return interpret(content + reply)
    return _chat(row, _asked(row, key, content), reply)


def _is_answer(key: str, value: Any) -> bool:
    """Loggers have a `message` too, and quizzes have `choices`, but those are no objects."""
    first = value[0] if isinstance(value, list) and value else value
    return value not in ("", []) and (key not in _OF_APIS or isinstance(first, Mapping))


def _opened(value: Mapping[Any, Any], keep: str | None, depth: int = 0) -> dict[str, Any]:
    """One flat row. A response may repeat its request's keys, so the first to have a key keeps it."""
    row = {str(key).lower(): item for key, item in value.items() if item is not None}
    for key in () if _ENVELOPES.isdisjoint(row) or depth > len(ENVELOPES) else ENVELOPES:
        inner = row.get(key)
        if isinstance(inner, str) and inner.startswith("{") and _is_body(body := _parsed(inner)):
            row[key] = inner = body
        if isinstance(inner, Mapping) and key != keep and "role" not in inner:
            del row[key]
            row = _opened(inner, keep, depth + 1) | {name: item for name, item in row.items() if item != {}}
    return row


def _is_body(value: Any) -> bool:
    """Whether it is a request or a response, as opposed to an answer that happens to be JSON."""
    return isinstance(value, dict) and (
        "model" in value or not value.keys().isdisjoint((*TURNS, "choices", "candidates"))
    )


def _asked(row: dict[str, Any], key: str | None, content: str | list[Any]) -> list[Message]:
    if isinstance(content, list):
        return to_messages(content)
    context = next((row[name] for name in CONTEXTS if name != key and row.get(name)), "") if key in QUESTIONS else ""
    history = _parsed(row["history"]) if isinstance(row.get("history"), str) else row.get("history")
    pairs = history if isinstance(history, list) else []  # LLaMA-Factory's earlier questions and answers
    texts = [text for pair in pairs if isinstance(pair, list) and len(pair) == 2 for text in pair]
    texts += ["\n\n".join(filter(None, [content, text_of(context)]))] if content else []
    return [{"role": ("user", "assistant")[place % 2], "content": text_of(text)} for place, text in enumerate(texts)]


def _reply(key: str, value: Any) -> str | list[Message]:
    """The answer as messages, or as text if it continues a prompt rather than answering it."""
    if key in ("choices", "candidates") and isinstance(value, list) and isinstance(first := value[0], Mapping):
        if isinstance(first.get("text"), str):
            return first["text"]
        value = first.get("message") or first.get("content") or []
    if key == "completion" and isinstance(value, str):
        return value
    is_message = isinstance(value, Mapping) and not value.keys().isdisjoint(("role", "from", "parts", "content"))
    items = [value] if is_message else value
    if not isinstance(items, list) or not all(isinstance(item, Mapping) for item in items):
        return [{"role": "assistant", "content": text_of(value)}]
    return to_messages([{"content": items}] if key == "content" else items, "assistant")


def _chat(row: dict[str, Any], messages: list[Message], reply: str | list[Message]) -> Chat | None:
    if isinstance(reply, str):
        reply = [{"role": "assistant", "content": reply}] if reply else []
    if len(reply) > len(messages) and reply[: len(messages)] == messages:  # `chosen` may repeat the prompt
        messages = []
    elif reply and messages and _same_answer(messages[-1], reply[-1]):
        reply = []
    system = next((text_of(row[key]) for key in SYSTEM_PROMPTS if row.get(key)), None)
    if not (messages := messages + reply):
        return None
    if system and messages[0] != (first := {"role": "system", "content": system}):
        messages.insert(0, first)
    tools, options = _from_cell(row.get("tools"), "tools"), _from_cell(row.get("chat_template_kwargs"), "options") or {}
    if not isinstance(tools, list | None):
        raise BadRow("its tools are not a list")
    if not isinstance(options, Mapping):
        raise BadRow("its chat_template_kwargs are not an object")
    options = {key: row[key] for key in TEMPLATE_OPTIONS if key in row} | dict(options)
    return Chat(
        _with_images(messages, row.get("images", row.get("image"))), to_tools(tools) if tools else None, options
    )


def _with_images(messages: list[Message], given: Any) -> list[Message]:
    """Data sets keep images beside the messages, which mark their places. Unmarked ones open the first question."""
    if not (images := [image_at(one) for one in (given if isinstance(given, list) else [given]) if one is not None]):
        return messages

    def filled(message: Message) -> Message:
        parts: list[str | Media] = []
        for part in message.get(MEDIA) or re.split(f"({IMAGE_MARK})", message["content"] or ""):
            parts.append(images.pop(0) if images and part in (IMAGE_MARK, Media(True)) else part)
        if MEDIA not in message and len(parts) == 1:
            return message
        return message | {MEDIA: parts, "content": "".join(part for part in parts if isinstance(part, str))}

    messages = list(map(filled, messages))
    if images:
        first = next((message for message in messages if message["role"] == "user"), messages[0])
        first[MEDIA] = [*images, *first.get(MEDIA, [first["content"] or ""])]
    return messages


def _same_answer(last: Message, reply: Message) -> bool:
    """Data sets often have the last answer both among the messages and on its own."""
    return last["role"] == "assistant" and bool(last["content"]) and last["content"] == reply["content"]


def _from_cell(value: Any, key: str) -> Any:
    """Tables hold lists as JSON text."""
    if not isinstance(value, str):
        return value
    if (parsed := _parsed(value.strip() or "[]")) is None:
        raise BadRow(f"its {key} is text, but not a list in JSON")
    return parsed


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _ids(ids: Any, mask: Any) -> list[int] | None:
    if not isinstance(ids, list) or not set(map(type, ids)) <= {int}:
        raise BadRow("its token ids are not a flat list of whole numbers")
    if mask is None:
        return ids or None
    if not isinstance(mask, list) or len(mask) != len(ids):
        raise BadRow("its attention_mask is not as long as its input_ids")
    return [token for token, shown in zip(ids, mask, strict=True) if shown] or None


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Every string in it, with its key. JSON inside a string counts by what it holds."""
    if isinstance(value, str):
        inner = _parsed(value) if value.startswith(("{", "[")) else None
        yield from [(key, value)] if inner is None else _texts(inner, key)
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, str(name)[:40])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)


def _is_prose(text: str) -> bool:
    """Whether it reads as text, unlike a signature, an address or an image in base64."""
    return " " in text or not text.isascii()

"""Logs and data sets as servers and trainers write them give the tokens of the same conversations as `messages`."""

import bz2
import csv
import gzip
import json
import lzma

import pyarrow
import pytest
from tiny import jsonl

from bitpress import BitpressError

# It shows all that a template can be given.
TEMPLATE = (
    "{{ bos_token }}{{ tools | tojson if tools }}{{ mood }}{{ reasoning_effort }}{% for m in messages %}[{{ m.role }}]"
    "{{ m.reasoning_content }}|{{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}"
    "{% endfor %}{% endfor %}"
)
SYSTEM, ASKED, ANSWER = (
    {"role": role, "content": text} for role, text in (("system", "Be brief."), ("user", "Why?"), ("assistant", "So."))
)
CHAT, SHORT = {"messages": [SYSTEM, ASKED, ANSWER]}, {"messages": [ASKED, ANSWER]}
REQUEST = {"model": "m", "messages": [SYSTEM, ASKED]}
RESPONSE = {"model": "m", "choices": [{"index": 0, "message": ANSWER | {"tool_calls": [], "refusal": None}}]}
CLAUDE = {"system": [{"type": "text", "text": "Be brief."}], "messages": [ASKED]}
CLAUDE_ANSWER = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": "So."}]}
GEMINI = {"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [{"parts": [{"text": "Why?"}]}]}
GEMINI_ANSWER = {"candidates": [{"content": {"role": "model", "parts": [{"text": "So."}]}, "finishReason": "STOP"}]}
OUTPUT = [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "So."}]}]

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": SCHEMA}
CALLED = {"role": "assistant", "content": None, "reasoning_content": "Hm."}
CALLED |= {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}]}
WITH_TOOLS = {
    "messages": [ASKED, CALLED, {"role": "tool", "content": '{"sum": 5}'}, ANSWER],
    "tools": [{"type": "function", "function": FUNCTION}],
}
THOUGHTLESS = WITH_TOOLS | {"messages": [ASKED, CALLED | {"reasoning_content": None}, *WITH_TOOLS["messages"][2:]]}

SHAPES = {
    "messages and response": ({"messages": [SYSTEM, ASKED], "response": "So."}, CHAT),
    "messages and choices": (REQUEST | RESPONSE, CHAT),
    "messages that hold the response": (CHAT | {"response": "So."}, CHAT),
    "prompt and response": ({"system": "Be brief.", "prompt": "Why?", "response": "So."}, CHAT),
    "request and response": ({"request": REQUEST, "response": RESPONSE}, CHAT),
    "bodies as text": ({"request_body": json.dumps(REQUEST), "response_body": json.dumps(RESPONSE)}, CHAT),
    "batch request and result": ({"body": REQUEST, "response": {"status_code": 200, "body": RESPONSE}}, CHAT),
    "batch result": ({"custom_id": "1", "response": {"body": RESPONSE}, "error": None}, {"messages": [ANSWER]}),
    "completions": ({"request": {"prompt": "Why?"}, "response": {"choices": [{"text": " So."}]}}, {"text": "Why? So."}),
    "responses": (
        {
            "request": {"instructions": "Be brief.", "input": "Why?", "text": {"format": {"type": "text"}}},
            "response": {"instructions": "Be brief.", "output": OUTPUT},
        },
        CHAT,
    ),
    "anthropic": ({"request": CLAUDE, "response": CLAUDE_ANSWER}, CHAT),
    "anthropic batch": ({"params": CLAUDE, "result": {"type": "succeeded", "message": CLAUDE_ANSWER}}, CHAT),
    "gemini": ({"request": GEMINI, "response": GEMINI_ANSWER, "status": ""}, CHAT),
    "gemini tuning": ({"contents": [*GEMINI["contents"], GEMINI_ANSWER["candidates"][0]["content"]]}, SHORT),
    "ollama": ({"model": "m", "messages": [SYSTEM, ASKED], "message": ANSWER}, CHAT),
    "litellm": ({"call_type": "acompletion", "messages": [SYSTEM, ASKED], "response": RESPONSE}, CHAT),
    "litellm spend": ({"messages": {}, "proxy_server_request": REQUEST, "response": RESPONSE}, CHAT),
    "langfuse": ({"input": [SYSTEM, ASKED], "output": ANSWER}, CHAT),
    "alpaca": ({"instruction": "Why?", "input": "", "output": "So."}, SHORT),
    "alpaca with input": (
        {"Instruction": "Why?", "Input": "Rain.", "Output": "So."},
        {"messages": [{"role": "user", "content": "Why?\n\nRain."}, ANSWER]},
    ),
    "llama-factory history": (
        {"instruction": "Why?", "output": "So.", "system": "Be brief.", "history": [["Why?", "So."]]},
        {"messages": [SYSTEM, ASKED, ANSWER, ASKED, ANSWER]},
    ),
    "metharme": ({"prompt": "Why?", "generation": "So."}, SHORT),
    "question on an article": (
        {"article": "Rain.", "question": "Why?", "answer": "So."},
        {"messages": [{"role": "user", "content": "Why?\n\nRain."}, ANSWER]},
    ),
    "sharegpt preferences": (
        {"conversations": [{"from": "human", "value": "Why?"}], "chosen": {"from": "gpt", "value": "So."}},
        SHORT,
    ),
    "question and answer": ({"question": "Why?", "answer": "So."}, SHORT),
    "multiple choice": ({"question": "Why?", "choices": ["As.", "So."], "answer": "So."}, SHORT),
    "openorca": ({"system_prompt": "Be brief.", "question": "Why?", "response": "So."}, CHAT),
    "preferences": ({"prompt": [ASKED], "chosen": [ANSWER], "rejected": [ANSWER | {"content": "No."}]}, SHORT),
    "preferences that repeat": ({"prompt": "Why?", "chosen": [ASKED, ANSWER], "rejected": [ASKED]}, SHORT),
    "preferences alone": ({"chosen": [ASKED, ANSWER], "rejected": [ASKED]}, SHORT),
    "preferences as text": ({"chosen": "Human: Why?", "rejected": "No"}, {"text": "Human: Why?"}),
    "template options": (
        {"request": REQUEST | {"extra_body": {"chat_template_kwargs": {"mood": "calm"}}, "reasoning_effort": "low"}},
        {"text": "calmlow[system]|Be brief.[user]|Why?"},
    ),
    "anthropic tools": (
        {
            "tools": [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}],
            "messages": [
                ASKED,
                {
                    "role": "assistant",
                    "content": [
                        {"type": "thinking", "thinking": "Hm.", "signature": "x" * 300},
                        {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 2}},
                    ],
                },
                {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": '{"sum": 5}'}]},
            ],
            "response": CLAUDE_ANSWER,
        },
        WITH_TOOLS,
    ),
    "gemini tools": (
        {
            "tools": [{"functionDeclarations": [FUNCTION]}],
            "contents": [
                *GEMINI["contents"],
                {
                    "role": "model",
                    "parts": [{"text": "Hm.", "thought": True}, {"functionCall": {"name": "add", "args": {"a": 2}}}],
                },
                {"role": "user", "parts": [{"functionResponse": {"name": "add", "response": {"sum": 5}}}]},
            ],
            **GEMINI_ANSWER,
        },
        WITH_TOOLS,
    ),
    "responses tools": (
        {
            "tools": [{"type": "function", **FUNCTION}],
            "input": [
                {"role": "user", "content": [{"type": "input_text", "text": "Why?"}]},
                {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
                {"type": "function_call", "call_id": "1", "name": "add", "arguments": '{"a": 2}'},
                {"type": "function_call_output", "call_id": "1", "output": '{"sum": 5}'},
            ],
            "output": OUTPUT,
        },
        WITH_TOOLS,
    ),
    "sharegpt tools": (
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                {"from": "human", "value": "Why?"},
                {"from": "function_call", "value": '{"name": "add", "arguments": {"a": 2}}'},
                {"from": "observation", "value": '{"sum": 5}'},
                {"from": "gpt", "value": "So."},
            ],
        },
        THOUGHTLESS,
    ),
}
ROWS = [{"messages": [{"role": "user", "content": f'Row {n}, "über"'}], "response": "So."} for n in range(40)]


@pytest.mark.parametrize(("odd", "clean"), SHAPES.values(), ids=SHAPES)
def test_a_shape_gives_the_tokens_of_its_messages(draw, tmp_path, odd, clean):
    found = draw(jsonl(tmp_path / "log.jsonl", [odd]), TEMPLATE)
    assert (found.texts, found.notes) == (draw([clean], TEMPLATE).texts, [])


def test_a_table_may_hold_requests_and_responses(draw, tmp_path):
    with (path := tmp_path / "bodies.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["request_body", "response_body"], [json.dumps(REQUEST), json.dumps(RESPONSE)]])
    assert draw(path, TEMPLATE).ids == draw([CHAT], TEMPLATE).ids


def test_what_is_not_read_is_named(draw):
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:" + "A" * 500}}]}
    rows = [SHORT | {"meta": {"reply": "long text " * 30}}, SHORT | {"id": "x" * 500}, {"messages": [picture]}]
    text, media = draw(rows).notes
    assert media.startswith("1 of the 3 rows drawn from data have images")
    assert text.startswith("1 of the 3 rows drawn from data have long text that is not read, under reply.")
    assert "long text long" not in text


def test_rows_that_a_template_refuses_are_counted(draw):
    strict = "{% if messages[0].role != 'user' %}{{ raise_exception('users first') }}{% endif %}" + TEMPLATE
    with pytest.raises(BitpressError, match=r"users first.* 60 of the 100 rows drawn fail so"):
        draw([CHAT] * 60 + [SHORT] * 40, strict)
    assert draw([{"response": RESPONSE}], strict).texts == ["<s>[user]|[assistant]|So."]


def compressed(data, kind):
    sink = pyarrow.BufferOutputStream()
    with pyarrow.CompressedOutputStream(sink, kind) as stream:
        stream.write(data)
    return sink.getvalue().to_pybytes()


LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
PACKED = {
    "log.jsonl.gz": gzip.compress(LINES),
    "log.jsonl.bz2": bz2.compress(LINES),
    "log.jsonl.xz": lzma.compress(LINES),
    "log.JSONL.ZST": compressed(LINES, "zstd"),
    "server.log.1.lz4": compressed(LINES, "lz4"),
}
FILES = PACKED | {
    "mac.jsonl": LINES.replace(b"\n", b"\r"),
    "joined.jsonl": b"".join(b"\xef\xbb\xbf" + line for line in LINES.splitlines(keepends=True)),
    "wrapped.json": json.dumps({"object": "list", "data": ROWS, "has_more": False}).encode(),
    "indented.json": json.dumps({"meta": {"v": 1}, "Data": ROWS, "n": 40}, indent=1).encode("utf-8-sig"),
    "long.json": json.dumps({"data": [row | {"id": "x" * 3000} for row in ROWS]}).encode(),
    "pages.jsonl": "\r\n".join(json.dumps({"data": ROWS[start : start + 8]}) for start in range(0, 40, 8)).encode(),
    "jq.json": "\r\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_rows_of_plain_jsonl(draw, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    found = draw(tmp_path / name)
    assert (found.ids, found.notes) == (draw(ROWS).ids, [])


def test_globs_folders_and_saved_datasets(draw, tmp_path):
    import datasets

    (logs := tmp_path / "logs" / "day").mkdir(parents=True)
    jsonl(logs / "1.jsonl", ROWS[:25])
    (logs / "2.jsonl.gz").write_bytes(gzip.compress(jsonl(tmp_path / "rest", ROWS[25:]).read_bytes()))
    (logs / ".DS_Store").write_bytes(b"\0")
    (logs / "README.md").write_text("About the logs.")
    saved = datasets.Dataset.from_list(ROWS)
    saved.save_to_disk(tmp_path / "saved", num_shards=3)
    datasets.DatasetDict(test=saved, train=saved.select([0])).save_to_disk(tmp_path / "splits")
    wanted = draw(ROWS).ids
    for data in (logs.parent, f"{tmp_path}/logs/**/*.jsonl*", tmp_path / "saved", f"{tmp_path}/splits::test"):
        assert (draw(data).ids, draw(data).notes) == (wanted, [])
    assert len(draw(tmp_path / "splits").ids) == 1

    (logs / "notes.txt").write_text("Not rows.")
    assert draw(logs).notes == [f"Of {logs}, these are not read: notes.txt."]
    jsonl(logs / "train.jsonl", ROWS[:1])
    jsonl(logs / "test.jsonl", ROWS[1:3])
    assert [len(draw(f"{logs}{split}").ids) for split in ("", "::test")] == [1, 2]
    assert "1.jsonl" in draw(logs).notes[0]
    for data, message in ((f"{logs}/*.csv", "matches no file"), (f"{tmp_path}/splits::dev", "test, train")):
        with pytest.raises(BitpressError, match=message):
            draw(data)


@pytest.mark.parametrize("name", PACKED)
def test_a_compressed_file_that_is_cut_short_is_refused(draw, tmp_path, name):
    (tmp_path / name).write_bytes(PACKED[name][:-20])
    with pytest.raises(BitpressError, match="is not a whole"):
        draw(tmp_path / name)


@pytest.mark.parametrize("separator", ",\t")
def test_an_unclosed_quote_swallows_no_rows(draw, tmp_path, separator):
    lines = [f"id{separator}text", *(f"{n}{separator}row {n}" for n in range(199))]
    (path := tmp_path / "rows.csv").write_text("\n".join([*lines, f'1{separator}"Hi," she said']))
    assert draw(path, samples=500).use.rows == 200
    path.write_text("\n".join([*lines[:2], f'1{separator}"open', *lines[2:]]))
    with pytest.raises(BitpressError, match=r"line 3: .*never closed"):
        draw(path)


def test_other_damage_is_named(draw, tmp_path):
    import datasets

    (path := tmp_path / "rows.json").write_text(json.dumps(ROWS)[:-1])
    assert "ends before its array" in draw(path).notes[0]
    for indent in (None, 1):
        path.write_text(json.dumps({"train": ROWS, "test": ROWS}, indent=indent))
        with pytest.raises(BitpressError, match="more after the array"):
            draw(path)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    (shard,) = (tmp_path / "saved").glob("*.arrow")
    shard.write_bytes(shard.read_bytes()[:-200])
    with pytest.raises(BitpressError, match="cannot be read as Arrow"):
        draw(tmp_path / "saved")

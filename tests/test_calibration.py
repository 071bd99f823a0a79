import csv
import gzip
import json
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import torch
import transformers
from tiny import TEMPLATE, jsonl, make_tokenizer, token_rows, weight_bytes

from bitpress import BitpressError, Options
from bitpress.calibration import Calibration, files
from bitpress.calibration.generate import answer
from bitpress.calibration.tokens import Tokens
from bitpress.checkpoint.location import locate
from bitpress.checkpoint.source import Source
from bitpress.model.lazy import LazyModel
from bitpress.runtime.progress import Progress

TEXTS = [f'Row {number}, "quoted"; über\nand a second line' + "!" * number for number in range(30)]
HELLO = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"text": "hi"}, "<s>hi"),
        ({"TEXT": "<s>hi"}, "<s>hi"),
        ({"text": "half \ud800"}, "<s>half ?"),
        ({"prompt": "hi"}, "<s>hi"),
        ({"prompt": "hi", "completion": " yo"}, "<s>hi yo"),
        ({"messages": HELLO}, "<s>[user]hi[assistant]yo"),
        ({"prompt": HELLO[:1], "completion": HELLO[1:]}, "<s>[user]hi[assistant]yo"),
        (
            {"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "yo"}]},
            "<s>[user]hi[assistant]yo",
        ),
        ({"custom_id": "1", "url": "/v1/chat/completions", "body": {"messages": HELLO}}, "<s>[user]hi[assistant]yo"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": "hi"}]}]},
            "<s>[user]hi",
        ),
        ({"input_ids": [0, 2, 1, 0], "attention_mask": [0, 1, 1, 0], "text": "ignored"}, "</s><s>"),
    ],
)
def test_shapes_of_a_row(draw, tmp_path, row, text):
    assert draw(jsonl(tmp_path / "rows.jsonl", [row])).texts == [text]


@pytest.mark.parametrize("arguments", [{"a": 2}, '{"a": 2}'])
def test_tools_and_their_calls_go_through_the_template(draw, arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    messages = [
        HELLO[0],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "5"},
    ]
    found = draw([{"messages": messages, "tools": [{"type": "function"}]}])
    assert found.texts == ['<s>[{"type": "function"}][user]hi[assistant]2[tool]5']


@pytest.mark.parametrize(
    ("template", "options", "text"),
    [
        (TEMPLATE.removeprefix("{{ bos_token }}"), {}, "<s>[user]hi[assistant]yo"),
        (TEMPLATE, {"no_special_tokens": True}, "[user]hi[assistant]yo"),
        (TEMPLATE, {"generate": 4}, "<s>[user]hi[assistant]"),
        ("{% for m in messages %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}", {}, "<s>hiyo"),
        (None, {}, "<s>hi\n\nyo"),
    ],
)
def test_templates(draw, template, options, text):
    assert draw([{"messages": HELLO}], template, **options).texts == [text]


def test_rows_are_counted_as_used_cut_and_skipped(draw, tmp_path):
    rows = [{"text": "abc"}, {"text": "a" * 5000}, {"input_ids": [7] * 3000}, {"text": ""}, {"txet": "misspelt key"}]
    found = draw(jsonl(tmp_path / "rows.jsonl", rows))
    assert sorted(map(len, found.ids)) == [4, 2048, 3000]
    assert (found.use.rows, found.use.rows_cut, found.use.rows_skipped) == (3, 1, 2)
    assert "rows.jsonl, line 5: its keys are txet; expected one of input_ids, messages" in found.notes[0]


def test_one_bad_row_in_a_hundred_and_a_cut_last_line_are_skipped_but_no_more(draw, tmp_path):
    path, good = tmp_path / "log.jsonl", '{"text": "fine"}\n'
    path.write_bytes((good * 50 + "oops\n" + good * 50 + '{"text": "é').encode()[:-1])
    assert draw(path).use.rows == 100
    assert draw(path).use.rows_skipped == 2
    path.write_text(good * 50 + "oops\n" * 2 + good * 50)
    with pytest.raises(BitpressError, match=r"log.jsonl, line 51: it is not valid JSON.*2 of 102 rows are bad"):
        draw(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b" \n", "holds no calibration data"),
        ("empty.jsonl", b"", "holds no calibration data"),
        ("empty.json", b"[]", "holds no calibration data"),
        ("wide.txt", "text".encode("utf-16"), "not UTF-8"),
        ("plain.jsonl.gz", b"{}", "not a whole gzip file"),
        ("rows.parquet", b"PAR1", "cannot be read as Parquet"),
        ("rows.csv", b"id,body\n1,hi\n", "--data-field"),
        ("ids.jsonl", b'{"input_ids": [9999]}', "line 1: .*outside the model's vocabulary"),
        (
            "broken.json",
            b'[{"text": "a"},\n{"text" "b"}, {"text": "and a good deal more"}]',
            "line 2, row 2: not valid",
        ),
        ("deep.jsonl", b'{"text": ' + b"[" * 101 + b"]" * 101 + b"}", "line 1: .*100 levels"),
        ("deeper.jsonl", b'{"text": ' + b"[" * 10**5, "line 1: .*100 levels"),
        ("long.jsonl", b'{"text": "a"}\n{"text": "' + b"a" * 300_000 + b'"}', "line 2: .*characters at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_files_are_named(draw, tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(files, "MAX_ROW_LENGTH", 200_000)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BitpressError, match=f"{name}.*{message}"):
        draw(tmp_path / name)


def as_users_save_them(folder, key, values):
    rows = [{"id": number, key: value} for number, value in enumerate(values)]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    texts = {
        "plain.jsonl": "\n".join(lines),
        "windows.JSONL": "\ufeff\r\n" + "\r\n\r\n".join(lines) + "\r\n\r\n",
        "lines.json": "\n".join(lines),
        "requests.log": "\n".join(lines),
        "array.json": json.dumps(rows),
        "pretty.json": "\ufeff" + json.dumps(rows, indent=2).replace("\n", "\r\n"),
    }
    for name, text in texts.items():
        (folder / name).write_bytes(text.encode())
    (folder / "packed.jsonl.gz").write_bytes(gzip.compress(texts["plain.jsonl"].encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "rows.parquet")
    cells = [[number, value if isinstance(value, str) else json.dumps(value)] for number, value in enumerate(values)]
    for name, delimiter, top in [
        ("plain.csv", ",", [["id", key]]),
        ("sheet.csv", ";", [["Export"], [], ["ID", key.upper()]]),
    ]:
        with (folder / name).open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file, delimiter=delimiter).writerows([*top, *cells[:5], [], ["", ""], *cells[5:]])
    return sorted(folder.iterdir())


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("text", TEXTS),
        ("input_ids", token_rows(30, 9).tolist()),
        ("messages", [[{"role": "user", "content": text}, {**HELLO[1], "name": "bot"}] for text in TEXTS]),
    ],
)
def test_every_file_format_gives_the_same_checkpoint(own_llama, run, tmp_path, key, values):
    make_tokenizer(TEMPLATE).save_pretrained(own_llama)
    (tmp_path / "data").mkdir()
    results = [run(own_llama, data=path, samples=8) for path in as_users_save_them(tmp_path / "data", key, values)]
    assert len(results) == 10
    assert all(result.data == results[0].data for result in results)
    assert all(weight_bytes(result.out) == weight_bytes(results[0].out) for result in results)


def test_hand_typed_tables_and_roles(draw, tmp_path):
    (tmp_path / "typed.csv").write_text('id, text\n1, "a, b"\n2,\n3, c\n')
    found = draw(tmp_path / "typed.csv")
    assert (sorted(found.texts), found.use.rows_skipped, found.notes) == (["<s>a, b", "<s>c"], 1, [])
    assert draw([{"messages": [{"role": "User ", "content": "hi"}]}]).texts == ["<s>[user]hi"]


def test_fields_and_lines(draw, tmp_path):
    path = jsonl(tmp_path / "rows.jsonl", [{"text": "no", "Question": "yes"}])
    assert draw(path, data_field="question").texts == ["<s>yes"]
    path.write_bytes(b"one\r\n\r\ntwo")
    assert sorted(draw(path, data_lines=True).texts) == ["<s>one", "<s>two"]


def test_rows_are_drawn_by_seed_from_the_whole_file(draw, tmp_path):
    path = jsonl(tmp_path / "rows.jsonl", [{"text": str(number)} for number in range(5000)])
    first, again, other = (draw(path, samples=50, seed=seed).texts for seed in (0, 0, 1))
    assert first == again != other
    assert {int(text.removeprefix("<s>")) // 1000 for text in first} == {0, 1, 2, 3, 4}


def test_running_text_is_cut_into_windows(draw, tmp_path):
    path, text = tmp_path / "book.txt", " ".join(map(str, range(20_000)))
    path.write_text(text)
    found = draw(path, samples=20, seq_len=64)
    assert [len(row) for row in found.ids] == [64] * 20
    assert all(row.startswith("<s>") and (row[3:33] in text or row[-30:] in text) for row in found.texts)
    assert found.texts != draw(path, samples=20, seq_len=64, seed=1).texts
    assert draw(path, context=1000).use.tokens == len(text) + -(-len(text) // 999)


def test_sources_share_the_samples_until_one_runs_out(draw, tmp_path):
    paths = [
        jsonl(tmp_path / f"{name}.jsonl", [{"text": name}] * count)
        for name, count in zip("abc", (2, 50, 50), strict=True)
    ]
    texts = draw([str(paths[0]), *paths[1:]], samples=12).texts
    assert [texts.count(f"<s>{name}") for name in "abc"] == [2, 5, 5]


def test_python_iterables(draw):
    ids, mask = torch.tensor([[5, 6, 7], [8, 0, 0]]), torch.tensor([[1, 1, 1], [1, 0, 0]])
    rows = [{"input_ids": one, "attention_mask": shown} for one, shown in zip(ids, mask, strict=True)]
    loader = torch.utils.data.DataLoader
    for data in (
        [[5, 6, 7], [8]],
        (torch.tensor(row) for row in ([5, 6, 7], [8])),
        loader(rows, batch_size=2),
        loader(torch.utils.data.TensorDataset(ids, mask), batch_size=2),
        transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask}),
    ):
        assert sorted(draw(data).ids) == [[5, 6, 7], [8]]
    for data in (["Hello.", "a b"], iter(["Hello.", {"text": "a b"}]), loader(["Hello.", "a b"], batch_size=2)):
        assert sorted(draw(data).texts) == ["<s>Hello.", "<s>a b"]


def test_datasets_by_config_and_split(draw, tmp_path):
    folder = tmp_path / "corpus"
    folder.mkdir()
    for name in ("en-train", "en-test", "de-train"):
        jsonl(folder / f"{name}.jsonl", [{"text": name}])
    (folder / "README.md").write_text(
        "---\nconfigs:\n- config_name: en\n  default: true\n  data_files:\n  - {split: train, path: en-train.jsonl}\n"
        "  - {split: test, path: en-test.jsonl}\n- config_name: de\n  data_files: de-train.jsonl\n---\n"
    )
    found = [draw(f"{folder}{choice}").texts for choice in ("", ":de", "::test", ":en:test")]
    assert found == [["<s>en-train"], ["<s>de-train"], ["<s>en-test"], ["<s>en-test"]]
    with pytest.raises(BitpressError, match=r"corpus:fr .*could not be read as a dataset"):
        draw(f"{folder}:fr")


def test_hub_names_reach_the_datasets_library(draw, monkeypatch):
    calls = []
    monkeypatch.setattr("datasets.load_dataset", lambda **given: calls.append(given) or [{"text": "a"}, {"text": "b"}])
    assert draw("wikitext2").texts == ["<s>a\n\nb\n\n"]
    assert sorted(draw("c4").texts) == sorted(draw("owner/set:small:dev@v2").texts) == ["<s>a", "<s>b"]
    assert [call["path"] for call in calls] == ["Salesforce/wikitext", "allenai/c4", "owner/set"]
    assert calls[2] == {"path": "owner/set", "name": "small", "split": "dev", "revision": "v2", "streaming": True}


@pytest.mark.parametrize("template", [TEMPLATE, None, "{{ raise_exception('no') }}"])
def test_the_built_in_mix_is_large_and_varied(draw, template):
    found = draw(None, template)
    assert found.use.tokens > 120_000  # bytes, to this tokenizer
    assert all(sign in "".join(found.texts) for sign in ("def ", " the ", " und ", "的"))


def test_fast_takes_an_eighth_in_short_rows(draw):
    assert [len(row) for row in draw(token_rows(32, 2048), effort="fast").ids] == [512] * 16
    assert draw(token_rows(128, 2048), effort="fast").use.tokens == 16384
    assert draw(token_rows(2, 4096), effort="fast").use.tokens == 4096
    assert draw(token_rows(3, 600), effort="fast").use.tokens == 1800


def test_generation_is_the_models_own_and_seeded(llama, run):
    lazy, prompts = LazyModel(Source(locate(llama, None)), torch.float32, False), [[5, 6, 7, 8, 9], [10, 11]]

    def extend(**options):
        return answer(prompts, lazy, Options(generate=6, **options), torch.device("cpu"), Progress("error"))

    model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    greedy = [model.generate(torch.tensor([row]), min_new_tokens=6, max_new_tokens=6)[0].tolist() for row in prompts]
    assert extend(temperature=0) == extend(top_k=1) == greedy
    assert extend(top_p=0.9, repetition_penalty=1.2) == extend(top_p=0.9, repetition_penalty=1.2) != extend(seed=1)
    result = run(llama, data=prompts, generate=6)
    assert result.data.tokens == 7 + 12
    assert any("loads the whole model" in note for note in result.notes)


def test_generation_offloads_what_does_not_fit(llama, run, monkeypatch):
    whole = run(llama, generate=3, temperature=0)
    monkeypatch.setattr("bitpress.calibration.generate.total_memory", lambda device: 10**6)
    offloaded = run(llama, generate=3, temperature=0)
    assert any("on disk" in note for note in offloaded.notes)
    assert weight_bytes(offloaded.out) == weight_bytes(whole.out)


def test_a_sentencepiece_model_is_enough_of_a_tokenizer(own_llama, run):
    import sentencepiece

    for path in own_llama.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(BitpressError, match="--tokenizer"):
        run(own_llama, data=TEXTS)
    with (own_llama / "tokenizer.model").open("wb") as file:
        settings = {"vocab_size": 320, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=file, **settings)
    pieces = sentencepiece.SentencePieceProcessor(str(own_llama / "tokenizer.model"))
    assert 0 <= run(own_llama, data=["and a second line"]).data.tokens - len(pieces.encode("and a second line")) <= 1


def test_one_token_rows_are_added_only_where_rows_begin_differently():
    model = SimpleNamespace(scans_in_chunks=False)
    rows = [[first, *[7] * 20, *[8] * 11] for first in (3, 4)]
    assert Calibration([Tokens(ids) for ids in rows]).sink_tokens(model) == [7, 8, 3, 4]
    assert not Calibration([Tokens([1, *ids]) for ids in rows]).sink_tokens(model)
    assert not Calibration([Tokens(ids) for ids in rows]).sink_tokens(SimpleNamespace(scans_in_chunks=True))

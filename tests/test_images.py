"""Images in the calibration data, and what `--also` quantizes outside the layers."""

import base64
import io
import json
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import torch
import transformers
from PIL import Image
from tiny import (
    decompress,
    jsonl,
    make_tokenizer,
    read_tensors,
    relative_error,
    save_model,
    token_rows,
    weight_bytes,
)

import bitpress
from bitpress import OptionError, Options
from bitpress.calibration import prepare
from bitpress.calibration.sources import find_sources
from bitpress.checkpoint.location import locate
from bitpress.checkpoint.source import Source
from bitpress.model.batch import WithImages
from bitpress.model.lazy import open_model
from bitpress.pipeline.writer import OutputWriter
from bitpress.runtime.devices import CPU
from bitpress.runtime.progress import Progress

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)
TOKENS_AN_IMAGE = 16
FC2 = "vision_tower.encoder.layers.0.mlp.fc2"


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("models") / "llava", make_tokenizer(TEMPLATE)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"image_token_index": len(tokenizer) - 1, "text_config": {"num_hidden_layers": 1}}
    save_model(folder, "llava", auto=transformers.AutoModelForImageTextToText, **sizes)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    settings = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    transformers.LlavaProcessor(images, tokenizer, chat_template=TEMPLATE, **settings).save_pretrained(folder)
    return folder


def picture(seed):
    """A few smooth patches of colour, so that the tower's inputs are far from independent."""
    colours = torch.randint(256, (2, 2, 3), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    Image.fromarray(colours.numpy()).resize((40, 32)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def in_base64(seed):
    return base64.b64encode(picture(seed)).decode()


def chat(part, **more):
    question = {"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}
    return {"messages": [question, {"role": "assistant", "content": "Some colours."}], **more}


def linked(url):
    return chat({"type": "image_url", "image_url": {"url": url}})


def rows_of(seeds):
    return [linked(f"data:image/png;base64,{in_base64(seed)}") for seed in seeds]


def drawn(model, data, **options):
    chosen, progress = Options(data=data, no_eval=True, **options), Progress("error")
    lazy = open_model(Source(locate(model, None)), chosen, CPU)
    return [row.ids for row in prepare(find_sources(chosen), lazy, chosen, progress).rows], progress.notes


def test_every_spelling_of_an_image_gives_the_same_row(llava, tmp_path):
    (file := tmp_path / "a b.png").write_bytes(picture(0))
    marked = [{"from": "human", "value": "<image>What is this?"}, {"from": "gpt", "value": "Some colours."}]
    unmarked = [{"role": "user", "content": "What is this?"}, {"role": "assistant", "content": "Some colours."}]
    rows = [
        *rows_of([0]),
        *map(linked, [file.name, str(file), file.as_uri()]),
        chat({"type": "input_image", "image_url": f"data:image/png;base64,{in_base64(0)}"}),
        chat({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(0)}}),
        chat({"inlineData": {"mimeType": "image/png", "data": in_base64(0)}}),
        chat({"type": "image", "path": file.name}),
        chat({"type": "image"}, images=[file.name]),
        {"conversations": marked, "image": file.name},
        {"messages": unmarked, "images": [{"path": file.name}]},
    ]
    (first, *others), notes = drawn(llava, jsonl(tmp_path / "rows.jsonl", rows))
    assert (len(others), notes) == (len(rows) - 1, [])
    assert sum(token in first.placeholders for token in first) == TOKENS_AN_IMAGE
    assert {repr(row) for row in others} == {repr(first)}
    (given,), _ = drawn(llava, [chat({"type": "image", "image": Image.open(file)})])
    assert torch.equal(given.inputs()["pixel_values"], first.inputs()["pixel_values"])


def test_links_are_followed_only_if_asked(llava, tmp_path):
    (tmp_path / "a.png").write_bytes(picture(0))
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        rows = [linked(f"http://127.0.0.1:{server.server_port}/a.png")]
        (row,), (note,) = drawn(llava, rows)
        assert not asked and not isinstance(row, WithImages) and "only with --fetch-images" in note
        (row,), notes = drawn(llava, rows, fetch_images=True)
        server.shutdown()
    assert isinstance(row, WithImages) and (asked, notes) == (["/a.png"], [])


def test_an_image_that_cannot_be_read_leaves_the_text_and_a_warning(llava):
    rows, notes = drawn(llava, [linked("secret-name.png"), linked("data:image/png;base64,AAAA"), *rows_of([0])])
    assert sorted(isinstance(row, WithImages) for row in rows) == [False, False, True]
    assert len(notes) == 2 and all(note.startswith("1 of the 3 rows") and "secret" not in note for note in notes)


def test_a_short_row_keeps_its_images_whole(llava):
    (row,), _ = drawn(llava, rows_of([0]), seq_len=12)
    assert len(row) == 12 + TOKENS_AN_IMAGE


def test_images_calibrate_the_tower_and_are_judged(llava, run, tmp_path):
    options, others = {"scheme": "w3a16", "also": "towers", "samples": 24}, rows_of(range(100, 108))
    seeing = run(llava, data=rows_of(range(28)), **options)
    blind = run(llava, **options)
    assert seeing.verdict.data == "rows that calibration did not use"
    assert "vision or audio" in seeing.left and f"{FC2}.weight_packed" in read_tensors(seeing.out)
    found = bitpress.evaluate(llava, seeing.out, blind.out, data=others, log_level="error")
    with_images, without = (verdict.kl for verdict in found.checkpoints.values())
    assert with_images < 0.8 * without

    # The same figure from whole models, on the tokens that are not the image's.
    source = transformers.AutoModelForImageTextToText.from_pretrained(llava, dtype=torch.float32)
    models, divergences = (source, bitpress.load(blind.out, dtype="float32", device="cpu", log_level="error")), []
    for row in drawn(llava, others)[0]:
        with torch.no_grad():
            p, q = (model(**row.inputs()).logits[0, :-1].log_softmax(-1) for model in models)
        divergences += (p.exp() * (p - q)).sum(1)[[token not in row.placeholders for token in row[1:]]].tolist()
    assert found.tokens == len(divergences)
    assert without == pytest.approx(sum(divergences) / len(divergences), rel=0.1)


def test_towers_give_the_same_bytes_in_parts_and_when_resumed(llava, run, tmp_path, squeeze, monkeypatch):
    options = {"data": rows_of(range(4)), "also": "towers,head", "no_eval": True}
    wanted, commit = weight_bytes(run(llava, **options).out), OutputWriter.commit

    def interrupted(self, layer, *parts):
        if layer == 0:
            raise KeyboardInterrupt
        commit(self, layer, *parts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputWriter, "commit", interrupted)
        run(llava, tmp_path / "resumed", **options)
    assert weight_bytes(run(llava, tmp_path / "resumed", **options).out) == wanted
    squeeze(statistics=2**20)
    assert weight_bytes(run(llava, **options).out) == wanted


def test_a_target_is_measured_on_rows_with_images(llava, run):
    result = run(llava, data=rows_of(range(4)), target_bits=5, also="towers", no_eval=True)
    assert 4.9 < result.bits_per_weight <= 5
    assert f'"{FC2}"' in (result.out / "recipe.toml").read_text()


@pytest.mark.parametrize("tied", [False, True])
def test_the_embeddings_and_the_head_are_quantized_if_asked(tied, run, tmp_path):
    source = save_model(tmp_path / "source", num_hidden_layers=1, tie_word_embeddings=tied)
    result = run(source, scheme="w3a16", also=["head"] if tied else ["embeddings", "head"])
    exact, stored, decoded = read_tensors(source), read_tensors(result.out), decompress(result.out)
    assert result.quantized_share > 0.99
    assert not json.loads((result.out / "config.json").read_text())["tie_word_embeddings"]
    # vLLM has no embeddings of 3 bits.
    assert [stored[f"{name}.weight_packed"].shape[1] for name in ("model.embed_tokens", "lm_head")] == [16, 12]
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert relative_error(decoded[name], exact.get(name, exact["model.embed_tokens.weight"])) < 0.3

    plain, loaded = (
        transformers.AutoModelForCausalLM.from_pretrained(source),
        bitpress.load(result.out, log_level="error"),
    )
    assert relative_error(loaded.lm_head.weight.cpu(), decoded["lm_head.weight"]) < 0.01
    rows = token_rows(2, 40, seed=1)
    with torch.no_grad():
        p, q = (model.cpu().float()(rows).logits[:, :-1].log_softmax(-1) for model in (plain, loaded))
    (verdict,) = bitpress.evaluate(source, result.out, data=rows, log_level="error").checkpoints.values()
    assert verdict.kl == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.1)
    assert result.verdict.kl == pytest.approx(verdict.kl, rel=0.3)
    assert bitpress.check(result.out, source=source, log_level="error").faults == []


def test_formats_that_cannot_hold_a_part_refuse_it(llama, run, tmp_path):
    with pytest.raises(OptionError, match="gptq cannot hold quantized head"):
        run(llama, also="head", format="gptq")
    with pytest.raises(OptionError, match="choose from embeddings, head, towers"):
        run(llama, also="norms")
    result = run(llama, also="head,towers", method="rtn")
    assert any("--also towers has no effect" in note for note in result.notes)
    with pytest.raises(OptionError, match="cannot hold a quantized lm_head"):
        bitpress.convert(result.out, tmp_path / "gptq", format="gptq", log_level="error")

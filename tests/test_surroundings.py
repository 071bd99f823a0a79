"""Nothing around a good run stops it, and its last screen says what to do next."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch
from tiny import sampled, save_model, token_rows, weight_bytes

import bitpress
from bitpress import BitpressError, OptionError
from bitpress.checkpoint.location import Location
from bitpress.cli import summaries

COMMIT = "a" * 40


@pytest.fixture
def busy_hub(monkeypatch, tmp_path):
    """A hub that fails every request, and an empty cache."""

    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404 if "mirrored" in self.path and self.path.endswith("model.safetensors") else 403)

        do_HEAD, log_message = do_GET, lambda *_: None

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setattr(
            huggingface_hub.constants,
            "HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield tmp_path / "cache"
        server.shutdown()


@pytest.mark.parametrize("offline", [True, False])
def test_a_cached_model_needs_no_hub(llama, run, busy_hub, monkeypatch, offline):
    repository = busy_hub / "models--owner--tiny"
    shutil.copytree(llama, repository / "snapshots" / COMMIT)
    for name, text in {"refs/main": COMMIT, f"trees/{COMMIT}.json": json.dumps(TREE)}.items():
        (repository / name).parent.mkdir()
        (repository / name).write_text(text)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
    assert weight_bytes(run("owner/tiny", method="rtn").out) == weight_bytes(run(llama, method="rtn").out)


# The hub's listing of the model, in which there is a file that transformers never fetches.
TREE = {"format_version": 1, "files": {name: {"size": 1, "blob_id": "b" * 40} for name in ("config.json", "README.md")}}


def test_a_hub_error_is_not_taken_for_a_missing_file(run, busy_hub, tmp_path):
    location = Location(tmp_path, "owner/tiny", COMMIT)
    for ask in (location.weight_files, lambda: location.header_on_hub(tmp_path / "a.safetensors")):
        with pytest.raises(BitpressError, match=r"could not be fetched from the hub.*403"):
            ask()
    with pytest.raises(BitpressError, match="could not be fetched from the hub"):
        run("owner/tiny")


def test_a_mirrors_bare_404_means_that_there_is_no_such_file(busy_hub, tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "one.safetensors"}}))
    assert Location(tmp_path, "owner/mirrored", COMMIT).weight_files()[0] == [tmp_path / "one.safetensors"]


def test_a_timeout_of_decades_still_reaches_the_hub(busy_hub, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    with pytest.raises(BitpressError, match="403"):
        Location(tmp_path, "owner/tiny", COMMIT).weight_files()


@pytest.mark.parametrize("style", sampled(["auto", "json"], ["auto"]))
def test_a_closed_pipe_does_not_stop_the_run(llama, tmp_path, style):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "bitpress", "quantize", llama, tmp_path, "--method", "rtn", "--progress", style]
    assert subprocess.run(command, stdout=writing, stderr=writing).returncode == 0
    os.close(writing)
    assert (tmp_path / "config.json").exists()


def test_what_git_and_file_managers_leave_is_no_content(own_llama, run, tmp_path):
    (own_llama / ".gitattributes").write_text("the source's")
    (out := tmp_path / "out").mkdir()
    for name in (".DS_Store", ".gitattributes", "Thumbs.db"):
        (out / name).write_text("mine")
    run(own_llama, out, method="rtn")
    run(own_llama, out, method="rtn", scheme="fp8", overwrite=True)
    assert {(out / name).read_text() for name in (".DS_Store", ".gitattributes", "Thumbs.db")} == {"mine"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": "~nouser/x.jsonl"}, "no such file"),
        ({"recipe": "~nouser/x"}, "cannot be read"),
        ({"tokenizer": "~nouser/x", "data": ["some text"]}, "neither a folder nor a hub id"),
        ({"generate": 1, "temperature": float("inf")}, "finite"),
        ({"generate": 1, "seed": 2**70}, "below 2"),
    ],
)
def test_odd_values_are_named(llama, run, options, message):
    with pytest.raises(BitpressError, match=message):
        run(llama, **options)


def test_a_recipe_may_use_capitals(llama, run, tmp_path):
    text = 'method = "GPTQ"\nformat = "GPTQ"\n[[layers]]\nmatch = "*.o_proj"\nscheme = "W4A16"\nmethod = "RTN"'
    (tmp_path / "loud.toml").write_text(text)
    (tmp_path / "plain.toml").write_text(text.lower())
    loud, plain = (run(llama, recipe=tmp_path / f"{name}.toml").out for name in ("loud", "plain"))
    assert weight_bytes(loud) == weight_bytes(plain)


def test_the_output_may_be_meant_for_a_cpu(llama, run):
    assert run(llama, method="rtn", engine="vllm", gpu="CPU").engines["vLLM"] is None
    with pytest.raises(BitpressError, match="on a CPU"):
        run(llama, scheme="mxfp4", method="rtn", engine="vllm", gpu="cpu")
    with pytest.raises(OptionError, match="cpu"):
        run(llama, method="rtn", gpu="abacus")


def test_the_last_screen(llama, run, tmp_path):
    result = run(llama, tmp_path / "my model", engine="sglang", tp=2, group_size=32)
    lines = summaries.of_result(result).splitlines()
    assert len(lines) <= 9
    assert (
        f"{(llama / 'model.safetensors').stat().st_size / 1e6:.1f} MB became {result.size_bytes / 1e6:.1f} MB"
        in lines[0]
    )
    serve, python, report = (line[11:] for line in lines[-3:])
    assert shlex.split(serve)[-5:] == ["sglang.launch_server", "--model-path", str(result.out), "--tp-size", "2"]
    assert python == f"transformers.AutoModelForCausalLM.from_pretrained({str(result.out)!r})"
    assert report == str(result.out / "bitpress_report.html")
    assert not any(engine in text for text in (*lines, *result.notes) for engine in ("vLLM", "TensorRT"))
    poor = replace(result, verdict=replace(result.verdict, kl=1.4))
    assert "Much worse than the source" in summaries.of_result(poor)


def test_an_engine_that_would_misread_is_named_unasked(llama, run):
    assert any("takes for FP8" in note for note in run(llama, scheme="w8a8").notes)


def test_starved_experts_take_one_short_line(moe, run):
    (warning,) = [note for note in run(moe, data=token_rows(1, 8)).notes if "Few calibration" in note]
    assert len(warning) < 120


@pytest.mark.parametrize("kind", ["llama", "granitemoe"])
def test_the_cards_snippet_loads_the_model(kind, run, tmp_path, monkeypatch):
    out = run(save_model(tmp_path / "source", kind, num_hidden_layers=1), method="rtn").out
    monkeypatch.chdir(out)
    exec((out / "README.md").read_text().partition("```python")[2].partition("```")[0], names := {})
    ids, wanted = token_rows(1, 8), bitpress.load(out, device="cpu", log_level="error")
    assert torch.equal(names["model"].cpu()(ids).logits, wanted(ids).logits)

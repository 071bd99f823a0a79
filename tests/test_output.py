"""The output folder: complete, private, repeatable, and never half there."""

import errno
import json
import shutil
import threading
from pathlib import Path

import pytest
import yaml
from tiny import load_quantized, read_tensors, weight_bytes

from bitpress import BitpressError
from bitpress.checkpoint.output import claim
from bitpress.formats.containers.safetensors import Safetensors


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def repeatable(folder):
    """The report has times in it."""
    return {name: content for name, content in contents(folder).items() if not name.startswith("bitpress_report")}


def test_side_files_are_copied_and_the_rest_is_not(own_llama, run, tmp_path):
    """In the hub's cache, every file is a link to a blob."""
    kept = [
        "LICENSE",
        "NOTICE.md",
        "chat_template.jinja",
        "preprocessor_config.json",
        "modeling_own.py",
        ".gitattributes",
    ]
    dropped = [".git/config", ".env", "training_args.bin", "onnx/model.onnx", "old.pkl", "quantization_config.json"]
    (tmp_path / "blobs").mkdir()
    for name in [*kept, *dropped, "pytorch_model.bin.index.json"]:
        blob = tmp_path / "blobs" / name.encode().hex()
        blob.write_bytes(b"\xef\xbb\xbf{ }\r\n" + name.encode())
        (own_llama / name).parent.mkdir(exist_ok=True)
        (own_llama / name).symlink_to(blob)
    config = json.loads((own_llama / "config.json").read_text()) | {"unknown_key": [1]}
    (own_llama / "config.json").write_text(json.dumps(config))
    before = contents(own_llama)

    out = run(own_llama).out
    found, own = contents(out), ["README.md", "bitpress.json", "config.json", "model.safetensors", "recipe.toml"]
    kept += ["generation_config.json", "tokenizer.json", "tokenizer_config.json"]
    assert sorted(found) == sorted(
        [*kept, *own, "model.safetensors.index.json", "bitpress_report.json", "bitpress_report.html"]
    )
    assert all(found[name] == before[name] and not (out / name).is_symlink() for name in kept)
    assert json.loads(found["config.json"]).items() > config.items()
    assert contents(own_llama) == before


def test_what_the_model_does_not_need_stays_behind(own_llama, run, tmp_path):
    private = "secrets.env token.txt calib.jsonl train.py data/rows.jsonl wandb/run/log.txt checkpoint-9/tokenizer.json"
    files = dict.fromkeys([*private.split(), "trainer_state.json"], "PRIVATE") | {
        "processor_config.json": json.dumps({"auto_map": {"AutoProcessor": "own.Processor"}}),
        "own.py": "from .parts.more import x\nopen('table.csv')",
        "parts/more.py": "",
        "table.csv": "",
        "README.md": "![logo](assets/logo.png) See token.txt.",
        "assets/logo.png": "",
    }
    for name, text in files.items():
        (own_llama / name).parent.mkdir(parents=True, exist_ok=True)
        (own_llama / name).write_text(text)
    (tmp_path / "id_rsa").write_text("PRIVATE")
    (own_llama / "LICENSE").symlink_to(tmp_path / "id_rsa")
    (own_llama / "NOTICE").symlink_to(own_llama / "token.txt")

    result = run(own_llama, scheme="nf4", data=None)
    found = contents(result.out)
    assert not any(b"PRIVATE" in content for content in found.values())
    assert found.keys() >= {name for name, text in files.items() if text != "PRIVATE"}
    assert any("10 files" in note and "calib.jsonl" in note and "data/" in note for note in result.notes)


def test_a_card_that_links_outside_is_not_read(own_llama, run, tmp_path):
    (tmp_path / "diary.md").write_text("PRIVATE")
    (own_llama / "README.md").symlink_to(tmp_path / "diary.md")
    assert "PRIVATE" not in (run(own_llama, method="rtn").out / "README.md").read_text()


def test_no_path_and_no_calibration_text_reach_the_output(own_llama, run, tmp_path):
    data = own_llama / "log.jsonl"
    data.write_text('{"text": "the secret is swordfish"}\n{"swordfish": 1}\n')
    found = contents(run(own_llama, data=data, tokenizer=own_llama).out)
    assert not any(b"swordfish" in content or str(tmp_path).encode() in content for content in found.values())
    assert b"log.jsonl  sha256:" in found["README.md"]


def test_the_card_keeps_the_sources_and_user_text_stays_text(own_llama, run, tmp_path):
    (own_llama / "README.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlicense: mit\r\ntags: [tiny]\r\n---\r\n# Tiny\r\nBe kind."
    )
    data = tmp_path / "a b\n```\n<img>.txt"
    data.write_text("some words " * 50)
    _, metadata, body = (run(own_llama, data=data).out / "README.md").read_text().split("---\n", 2)
    assert yaml.safe_load(metadata) == {"license": "mit", "tags": ["tiny", "bitpress", "compressed-tensors"]}
    assert body.endswith("# Tiny\nBe kind.\n")
    assert "````\nbitpress quantize source OUT --scheme w4a16 --method gptq --data 'a b\n```" in body


def test_shards_keep_to_their_size(llama, run):
    out = run(llama, max_shard_size="140KB").out
    index = json.loads((out / "model.safetensors.index.json").read_text())
    tensors, shards = read_tensors(out), weight_bytes(out)
    assert len(shards) > 2
    assert max(map(len, shards.values())) <= 140_000
    assert (index["weight_map"].keys(), set(index["weight_map"].values())) == (tensors.keys(), shards.keys())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    load_quantized(out)


@pytest.mark.parametrize("effort", ["fast", "balanced", "best"])
def test_the_same_job_gives_the_same_bytes(llama, run, effort):
    options = {"data": None, "samples": 24, "effort": effort}
    assert repeatable(run(llama, **options).out) == repeatable(run(llama, **options).out)


def test_repeating_a_finished_run_does_nothing(llama, run):
    first = run(llama)
    stamps = {path: path.stat().st_mtime_ns for path in first.out.iterdir()}
    again = run(llama, first.out)
    assert (first.reused, again.reused) == (False, True)
    assert (again.data, again.left, again.out) == (first.data, first.left, first.out)
    assert {path: path.stat().st_mtime_ns for path in first.out.iterdir()} == stamps


@pytest.mark.parametrize("change", ["options", "data", "source", "side file", "damage"])
def test_another_job_needs_overwrite(own_llama, run, change):
    out = run(own_llama, max_shard_size="200KB").out
    options = {"options": {"max_shard_size": "5GB"}, "data": {"data": [[1, 2, 3]]}}.get(change, {})
    options = {"max_shard_size": "200KB"} | options
    if change == "source":
        (own_llama / "model.safetensors").touch()
    if change == "side file":
        (own_llama / "LICENSE").write_text("new")
    if change == "damage":
        min(out.glob("*.safetensors")).write_bytes(b"")
    with pytest.raises(BitpressError, match="--overwrite"):
        run(own_llama, out, **options)
    run(own_llama, out, overwrite=True, **options)
    assert repeatable(out) == repeatable(run(own_llama, **options).out)


@pytest.mark.parametrize("earlier", [False, True])
def test_other_peoples_files_are_never_replaced(llama, run, tmp_path, earlier):
    out = run(llama, method="rtn").out if earlier else tmp_path / "out"
    out.mkdir(exist_ok=True)
    (out / "thesis.tex").write_text("mine")
    before = contents(out)
    with pytest.raises(BitpressError, match=r"did not write \(thesis.tex\)"):
        run(llama, out, overwrite=True)
    assert contents(out) == before


def test_the_output_may_not_overlap_the_source(own_llama, run, tmp_path):
    (tmp_path / "link").symlink_to(own_llama)
    for out in (own_llama, own_llama / "quantized", own_llama.parent, tmp_path / "link"):
        with pytest.raises(BitpressError, match="overlaps the source"):
            run(own_llama, out, overwrite=True)


def test_a_full_disk_loses_nothing(llama, run, monkeypatch):
    out = run(llama, method="rtn").out
    before, write, threads = contents(out), Safetensors.write, threading.active_count()

    def fill_up(self, tensors):
        assert contents(out).items() >= before.items()
        if any(name.endswith("packed") for name in tensors):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, tensors)

    monkeypatch.setattr(Safetensors, "write", fill_up)
    with pytest.raises(BitpressError, match="is full"):
        run(llama, out, overwrite=True)
    assert contents(out) == before
    assert not any(type(thread).__name__ == "Forward" for thread in threading.enumerate()[threads:])


def test_too_little_room_is_found_before_any_work(llama, run, monkeypatch):
    usage = shutil.disk_usage(llama)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(BitpressError, match=r"needs 0\.4 MB"):
        run(llama)


@pytest.mark.parametrize("moves", range(8))
def test_a_run_that_dies_while_publishing_is_no_model_and_is_finished_by_the_next(llama, run, monkeypatch, moves):
    out, replace, allowed = run(llama, method="rtn").out, Path.replace, iter(range(moves))

    def die(self, target):
        if "ready" in self.parts and next(allowed, None) is None:
            raise KeyboardInterrupt
        return replace(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", die)
        with pytest.raises(KeyboardInterrupt):
            run(llama, out, overwrite=True)
    assert not (out / "config.json").exists()
    assert run(llama, out).reused
    assert repeatable(out) == repeatable(run(llama).out)


def test_two_runs_cannot_share_a_folder(llama, run, tmp_path):
    with claim(tmp_path / "out", llama), pytest.raises(BitpressError, match="Another run"):
        run(llama, tmp_path / "out")

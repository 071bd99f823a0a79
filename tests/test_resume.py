"""A run that stops carries on from its last finished layer, to the same bytes."""

import errno
import json
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import save_model, token_rows, weight_bytes

from bitpress import BitpressError, convert
from bitpress.formats.containers.safetensors import Safetensors


def stop_at(layer):
    def listen(event):
        if event["phase"] == "Quantizing" and event["layer"] == layer + 1:
            raise KeyboardInterrupt

    return listen


@pytest.fixture
def interrupted(run, tmp_path):
    def interrupted(source, layer=2, **options):
        with pytest.raises(KeyboardInterrupt):
            run(source, tmp_path / "stopped", progress=stop_at(layer), **options)
        return tmp_path / "stopped"

    return interrupted


def test_a_run_of_the_first_release_keeps_its_method(interrupted, run, tmp_path):
    source = save_model(tmp_path / "source")
    out = interrupted(source, method="awq+gptq")
    job = out / ".bitpress/partial/.journal/job.json"
    job.write_text(json.dumps(json.loads(job.read_text()) | {"bitpress": "0.1.0"}))
    interrupted(source, layer=3)
    resumed = run(source, out)
    assert (resumed.method, resumed.resumed_layers) == ("awq+gptq", 3)
    assert weight_bytes(out) == weight_bytes(run(source, recipe=out / "recipe.toml").out)
    assert run(source, out).reused
    assert run(source, out, overwrite=True).method == "gptq"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {}),
        ("qwen3_moe", {"method": "awq+gptq"}),
        ("llama", {"method": "awq", "skip": "*layers.1.*"}),
        ("llama", {"method": "rtn"}),
        ("llama", {"effort": "best"}),
        (
            "llama",
            {"scheme": "aqlm-2x6", "effort": "best", "data": [row[: 30 + n] for n, row in enumerate(token_rows(3))]},
        ),
        ("llama", {"scheme": "w8a8", "format": "mlu"}),
        ("llama", {"scheme": "fp8", "kv_cache": "fp8", "activations": "static"}),
        ("glm4_moe", {"scheme": "w4a8", "data": token_rows(1, 9)}),
        ("gpt_oss", {"method": "gptq", "effort": "best"}),
    ],
    ids=lambda value: str(value)[:50],
)
def test_the_rest_is_done_and_nothing_twice(kind, options, tmp_path, run, interrupted, computed):
    source = save_model(tmp_path / "source", kind, hidden_size=256 if not options else 128)
    whole = run(source, **options)
    out = interrupted(source, **options)
    computed.clear()
    resumed = run(source, out, **options)
    distilled = options.get("scheme") == "aqlm-2x6"  # which writes every layer again
    assert {name.split(".")[2] for name in computed} == set("0123" if distilled else "23")
    assert weight_bytes(out) == weight_bytes(whole.out)
    assert resumed.resumed_layers == 2 - ("skip" in options)
    assert (resumed.verdict, resumed.starved, resumed.worst_linears) == (
        whole.verdict,
        whole.starved,
        whole.worst_linears,
    )
    assert all((out / path.name).read_bytes() == path.read_bytes() for path in whole.out.glob("*info.json"))
    assert not (out / ".bitpress").exists()


def test_several_schemes_and_a_dump_carry_on_too(llama, run, interrupted, tmp_path):
    options = {"scheme": ["w4a16", "fp8"], "dump": tmp_path / "dump"}
    results = run(llama, interrupted(llama, 1, **options), **options)
    for result in results:
        assert result.resumed_layers == 1
        assert weight_bytes(result.out) == weight_bytes(run(llama, scheme=result.scheme).out)
    assert len(list((tmp_path / "dump").rglob("ranges-*"))) == 4


def test_a_full_disk_keeps_the_finished_layers(llama, run, tmp_path, monkeypatch):
    write = Safetensors.write

    def fill_up(self, tensors):
        if any("layers.1.mlp" in name for name in tensors):
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, tensors)

    with monkeypatch.context() as patch:
        patch.setattr(Safetensors, "write", fill_up)
        with pytest.raises(BitpressError, match="is full"):
            run(llama, tmp_path / "out")
    assert run(llama, tmp_path / "out").resumed_layers == 1
    assert weight_bytes(tmp_path / "out") == weight_bytes(run(llama).out)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"group_size": 64}, "--group-size was not given and is now 64"),
        ({"method": "awq"}, "--method was gptq and is now awq"),
        ({"data": token_rows(seed=5)}, "the calibration data .* has changed"),
        (None, "the source's weights or files have changed"),
    ],
)
def test_a_changed_job_is_named_and_nothing_is_lost(own_llama, run, interrupted, change, named):
    out = interrupted(own_llama, 1)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    if change is None:
        (own_llama / "model.safetensors").touch()
    with pytest.raises(BitpressError, match=f"unfinished run, but {named}.*--overwrite"):
        run(own_llama, out, **change or {})
    assert {path: path.read_bytes() for path in before} == before
    assert run(own_llama, out, overwrite=True, **change or {}).resumed_layers == 0
    assert weight_bytes(out) == weight_bytes(run(own_llama, **change or {}).out)


def test_what_does_not_shape_the_output_may_change(llama, run, interrupted):
    out = interrupted(llama, 1, overwrite=True)
    assert run(llama, out, overwrite=True, no_eval=True, max_memory="100GB").resumed_layers == 1


def test_converting_does_not_destroy_an_unfinished_run(llama, run, interrupted):
    with pytest.raises(BitpressError, match="unfinished run"):
        convert(run(llama, method="rtn").out, interrupted(llama, 1), format="gptq", log_level="error")


def test_a_lost_shard_means_starting_over(llama, run, interrupted):
    out = interrupted(llama, 1)
    next(out.rglob("*.safetensors")).unlink()
    assert run(llama, out).resumed_layers == 0
    assert weight_bytes(out) == weight_bytes(run(llama).out)


def test_the_journal_holds_no_data(llama, interrupted, tmp_path):
    (tmp_path / "log.txt").write_text("the secret is swordfish. " * 40)
    out = interrupted(llama, 1, data=tmp_path / "log.txt")
    held = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert b"swordfish" not in held
    assert str(tmp_path).encode() not in held


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_run_that_is_killed_gives_the_same_bytes():
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("kill_checks.py"), "2", "gptq"], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert len(json.loads(done.stdout.removeprefix(b"gptq"))) == 2

"""An option takes effect, or is named."""

import json

import pytest
import torch
from tiny import read_tensors, weight_bytes
from typer.testing import CliRunner

from bitpress import BitpressError, OptionError, QualityError
from bitpress.cli import app


@pytest.mark.parametrize("options", [{"method": "rtn"}, {"no_eval": True}, {"scheme": ["w4a16", "nf4"]}], ids=str)
def test_a_limit_that_nothing_would_enforce_is_refused(options, llama, run, tmp_path):
    with pytest.raises(OptionError, match="--max-kl needs a verdict"):
        run(llama, tmp_path / "out", max_kl=0.1, **options)
    assert not (tmp_path / "out").exists()


def test_a_limit_holds_when_a_finished_run_is_repeated(llama, run):
    with pytest.raises(QualityError):
        run(llama, run(llama).out, max_kl=1e-9)
    with pytest.raises(BitpressError, match="no verdict to hold to --max-kl"):
        run(llama, run(llama, no_eval=True).out, max_kl=1e-9)


def test_overwrite_replaces_a_damaged_output(llama, run):
    out = run(llama, method="rtn").out
    whole, damaged = weight_bytes(out), bytearray((out / "model.safetensors").read_bytes())
    damaged[-100:] = bytes(100)
    (out / "model.safetensors").write_bytes(damaged)
    assert not run(llama, out, method="rtn", overwrite=True).reused
    assert weight_bytes(out) == whole


@pytest.mark.parametrize("flag", ["--data-field", "--tokenizer"])
def test_a_flag_that_takes_one_value_cannot_be_given_twice(flag, llama, tmp_path):
    done = CliRunner().invoke(app, ["quantize", str(llama), str(tmp_path / "out"), flag, "a", f"{flag}=b"])
    assert done.exit_code == 2
    assert "is given 2 times" in done.output


def test_plain_text_has_no_fields(llama, run, tmp_path):
    (tmp_path / "a.txt").write_text("some words " * 100)
    with pytest.raises(OptionError, match="is plain text"):
        run(llama, data=tmp_path / "a.txt", data_field="prompt")


@pytest.mark.parametrize("said", [{"dtype": "float32"}, {"torch_dtype": "float32"}, {}], ids=str)
def test_the_config_names_the_dtype_that_was_asked_for(said, own_llama, run):
    config = json.loads((own_llama / "config.json").read_text())
    (own_llama / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "dtype"} | said))
    out = run(own_llama, method="rtn", dtype="bfloat16").out
    assert json.loads((out / "config.json").read_text())[next(iter(said), "dtype")] == "bfloat16"
    assert read_tensors(out)["model.norm.weight"].dtype == torch.bfloat16


def test_several_schemes_need_a_folder_of_their_own(llama, run, tmp_path):
    out, options = tmp_path / "out", {"method": "rtn"}
    run(llama, out, scheme=["w4a16", "fp8"], **options)
    run(llama, out, scheme=["w8a16", "fp8"], **options)
    (out / "thesis.tex").touch()
    for folder, named in ((out, r"thesis\.tex"), (out / "fp8", "README")):
        with pytest.raises(BitpressError, match=f"holds {named}"):
            run(llama, folder, scheme=["w3a16", "fp8"], **options)
    assert not (out / "w3a16").exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"scheme": "nf4", "samples": 3}, "--samples"),
        ({"method": "rtn", "effort": "best"}, "--effort"),
        ({"method": "awq", "effort": "best"}, "--effort"),
        ({"method": "gptq", "alpha": 0.5}, "--alpha"),
        ({"per_expert_smoothing": True}, "--per-expert-smoothing"),
        ({"beam": 4}, "--beam"),
        ({"top_k": 5}, "--top-k"),
        ({"data": None, "data_lines": True, "samples": 1, "seq_len": 32}, "--data-lines"),
        ({"max_gpu_memory": "9GB"}, "--max-gpu-memory"),
        ({"scheme": ["fp8", "w8a8"], "asymmetric": True}, "--asymmetric"),
    ],
    ids=str,
)
def test_an_option_with_no_effect_is_named(options, named, llama, run):
    results = run(llama, **options)
    notes = (results[0] if isinstance(results, list) else results).notes
    assert sum(named in note and "no effect" in note for note in notes) == 1


def test_a_stored_recipe_raises_no_warning(llama, run):
    first = run(llama, scheme="w8a8")
    assert not any("no effect" in note for note in run(llama, recipe=first.out / "recipe.toml").notes + first.notes)

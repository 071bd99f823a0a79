"""What bitpress 0.1.0 stored still opens. `stored/` has a random model, and what that release made of it by default."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from tiny import load_quantized, read_tensors

import bitpress

ROWS = [[(7 * row + token**2) % 61 + 3 for token in range(48)] for row in range(8)]


@pytest.fixture
def stored(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored")
    for path in (folder / "source").iterdir():  # a local source is known by its files' times, which git does not keep
        os.utime(path, ns=(0, 0))
    return folder


def test_an_output_loads_passes_the_audit_and_converts(stored):
    ours, theirs = bitpress.load(stored / "finished", log_level="error"), load_quantized(stored / "finished")
    assert all(torch.equal(x.cpu(), theirs.state_dict()[name]) for name, x in ours.state_dict().items())
    assert bitpress.check(stored / "finished", source=stored / "source", log_level="error").faults == []
    assert bitpress.convert(stored / "finished", stored / "gptq", format="gptq", log_level="error").linears == 21


def test_the_same_command_finds_its_output_and_its_verdict(stored, run):
    result = run(stored / "source", stored / "finished", data=ROWS)
    report = json.loads((stored / "finished/bitpress_report.json").read_text())
    assert (result.reused, result.method, result.verdict.kl) == (True, "awq+gptq", report["verdict"]["kl"])


def test_a_recipe_keeps_its_meaning_and_a_report_its_fields(stored, run):
    out = run(stored / "source", recipe=stored / "finished/recipe.toml", data=ROWS).out
    assert (out / "recipe.toml").read_text() == (stored / "finished/recipe.toml").read_text()
    old, new = (json.loads((one / "bitpress_report.json").read_text()) for one in (stored / "finished", out))
    assert new["version"] == old["version"]
    for was, now in [(old, new), *((old[key], new[key]) for key in ("verdict", "memory", "seconds", "tensors"))]:
        assert was.keys() <= now.keys()


def test_an_interrupted_run_keeps_its_layers_and_its_method(stored, run):
    result = run(stored / "source", stored / "interrupted", data=ROWS)
    assert (result.resumed_layers, result.method) == (2, "awq+gptq")
    resumed, whole = read_tensors(result.out), read_tensors(stored / "finished")
    assert resumed.keys() == whole.keys()
    assert all(torch.equal(x, whole[name]) for name, x in resumed.items() if ".layers.2." not in name)
    assert bitpress.check(result.out, source=stored / "source", log_level="error").faults == []

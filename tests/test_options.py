"""Options, through Python and through the command."""

import inspect
import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
from tiny import load_quantized, read_tensors, sampled, save_model, weight_bytes
from typer.testing import CliRunner

import bitpress
from bitpress import OptionError, Options
from bitpress.cli import app
from bitpress.config.options import flag

COMMAND = [sys.executable, "-m", "bitpress"]


def quantized(result):
    return {name.removesuffix(".weight_packed") for name in read_tensors(result.out) if name.endswith("packed")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "w7a16"}, "--scheme is 'w7a16'; choose one of w2a16"),
        ({"samples": 0}, "--samples is 0"),
        ({"samples": "8"}, "must be a whole number"),
        ({"group_size": 0}, "--group-size is 0"),
        ({"max_shard_size": "big"}, "--max-shard-size"),
        ({"asymmetric": True, "signed_scales": True}, "choose one"),
        ({"device": "toaster"}, "--device toaster"),
        ({"revision": "main"}, "is a folder"),
        ({"skip": "down_proj"}, r"--skip 'down_proj' matches no linear.*'\*down_proj\*'"),
        ({"only": "lm_head"}, "--only 'lm_head' matches no linear"),
        ({"skip": "*"}, "Nothing is left"),
        ({"data": "no-such.jsonl"}, "no-such.jsonl: no such file"),
        ({"data": ["no-such.jsonl", "other.txt"]}, "no-such.jsonl: no such file"),
        ({"data": os.devnull}, "a pipe or a device"),
        ({"generate": 256}, "leaves no room"),
    ],
)
def test_bad_options_are_named(llama, run, options, message):
    with pytest.raises(OptionError, match=message):
        run(llama, **options)


@pytest.mark.parametrize(("width", "size"), [(256, 128), (192, 64), (160, 32)])
def test_the_default_group_size_is_the_largest_that_divides(tmp_path, run, width, size):
    result = run(save_model(tmp_path / "source", intermediate_size=width), method="rtn")
    assert result.group_size == size
    assert f"groups of {size}" in result.notes[0]


@pytest.mark.parametrize("group_size", [None, 128])
def test_widths_that_do_not_divide_get_remedies_that_work(tmp_path, run, group_size):
    source = save_model(tmp_path / "source", intermediate_size=200)
    message = r"\(200\) of model.layers.\{0-3\}.mlp.down_proj. Use --group-size -1, or --skip '\*.down_proj'"
    with pytest.raises(OptionError, match=message):
        run(source, group_size=group_size)
    load_quantized(run(source, group_size=-1).out)
    load_quantized(run(source, group_size=group_size, skip="*.down_proj").out)
    with pytest.raises(
        OptionError, match=r"gptq cannot hold w3a16 for .*gate_proj.*multiples of 32.*--format compressed-tensors"
    ):
        run(source, group_size=-1, scheme="w3a16", format="gptq")


def test_globs_choose_linears_and_keep_fused_siblings_in_step(llama, run):
    result = run(llama, only=["*layers.[1-2].*"], skip=["*.k_proj", "*down_proj", "lm_head"])
    assert quantized(result) == {f"model.layers.1.{name}_proj" for name in ("self_attn.o", "mlp.gate", "mlp.up")}
    assert any("also takes" in note and "q_proj" in note for note in result.notes)
    load_quantized(result.out)
    assert quantized(run(llama, only="*.0.*up_proj")) == {f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up")}


def test_a_layers_experts_go_together(moe, run):
    names = quantized(run(moe, skip="*layers.0.mlp.experts.3.up_proj"))
    assert [sum(f"layers.{layer}.mlp.experts" in name for name in names) for layer in (0, 1)] == [0, 24]


def test_python_the_command_and_the_manual_have_the_same_options():
    names = [option.name for option in fields(Options)]
    assert list(inspect.signature(bitpress.quantize).parameters) == ["model", "out", *names]
    shown = re.sub(r"\x1b\[[\d;]*m", "", CliRunner().invoke(app, ["quantize", "--help"], env={"COLUMNS": "200"}).output)
    manual = (Path(__file__).parents[1] / "docs" / "usage.md").read_text(encoding="utf-8")
    assert all(flag(name) in shown and f"`{flag(name)}" in manual for name in names)


def test_the_command_does_what_python_does(llama, run, tmp_path):
    flags = ["--samples", "3", "--skip", "*o_proj", "--skip", "*down_proj", "--asymmetric", "--device", "cpu", "--json"]
    done = subprocess.run([*COMMAND, "quantize", llama, tmp_path / "cli", *flags], capture_output=True, text=True)
    wanted = run(llama, data=None, samples=3, skip=["*o_proj", "*down_proj"], asymmetric=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["left"] == wanted.left
    assert "Quantizing" in done.stderr
    assert weight_bytes(tmp_path / "cli") == weight_bytes(wanted.out)


def test_exit_codes_and_messages(llama, tmp_path):
    def command(*words):
        return CliRunner().invoke(app, ["quantize", *map(str, words)])

    assert command(llama, tmp_path / "out", "--samples", "0").exit_code == 2
    failed = command(llama, llama)
    assert (failed.exit_code, failed.stdout) == (1, "")
    assert "overlaps the source" in failed.stderr
    assert "Quantized 14 linears" in command(llama, tmp_path / "out", "--method", "rtn").stdout
    assert "nothing to do" in command(llama, tmp_path / "out", "--method", "rtn").stdout


@pytest.mark.parametrize("stop", sampled([signal.SIGTERM, signal.SIGKILL], [signal.SIGTERM]))
def test_a_stopped_run_leaves_no_model_and_carries_on(tmp_path, run, stop):
    source, out = save_model(tmp_path / "source", num_hidden_layers=16), tmp_path / "out"
    (tmp_path / "rows.jsonl").write_text(f"{list(range(256))}\n" * 128)
    words = ["quantize", source, out, "--data", tmp_path / "rows.jsonl", "--device", "cpu", "--log-level", "debug"]
    with subprocess.Popen([*COMMAND, *words], stderr=subprocess.PIPE, text=True) as process:
        assert "left" in next(line for line in process.stderr if "layer 4 of" in line)
        process.send_signal(stop)
        process.communicate()
    assert process.returncode == (130 if stop == signal.SIGTERM else -stop)
    assert [path.name for path in out.glob("*")] == [".bitpress"]
    assert not list(out.rglob("config.json"))
    result = run(source, out, data=tmp_path / "rows.jsonl")
    assert result.resumed_layers >= 2
    load_quantized(result.out)


def test_the_kernels_leave_torch_the_threads_that_it_was_given(llama, tmp_path):
    """Numba takes every core on starting, which each process does once. So each command is the first in its own."""
    out, program = tmp_path / "out", "import bitpress as b, sys, torch; {}; print(torch.get_num_threads())"
    for call, *paths in [
        ("b.quantize(*sys.argv[1:], method='rtn')", llama, out),
        ("b.convert(*sys.argv[1:], format='gptq')", out, tmp_path / "converted"),
    ]:
        command = [sys.executable, "-c", program.format(call), *paths]
        assert subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, text=True) == "1\n"


def test_help_imports_no_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bitpress", "--help"], capture_output=True, text=True
    )
    assert "quantize" in done.stdout
    assert not re.search(r"\| +(torch|transformers|numba)$", done.stderr, re.MULTILINE)


def test_symmetric_two_bits_are_refused_unless_insisted_on(llama, run):
    with pytest.raises(OptionError, match=r"ruined every model.*aqlm-2x8.*--max-kl"):
        run(llama, scheme="w2a16", recipe=None)
    assert "ruined every model" in bitpress.plan(llama, scheme="w2a16", log_level="error").obstacles[0]
    for way in ({"max_kl": 9}, {"asymmetric": True}, {"format": "mlx"}):
        assert run(llama, scheme="w2a16", recipe=None, **way).verdict.passed

"""Checks against software that we do not depend on. Each runs if a variable names an interpreter that has it."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from loaders import NO_KERNEL
from readers import PAIRS, read_back
from safetensors.torch import load_file, save_file
from tiny import load_quantized, quantization_config, read_tensors, relative_error

import bitpress

OUTSIDE = Path(__file__).parent / "outside"
CAUSAL = transformers.AutoModelForCausalLM


@pytest.mark.parametrize(("tool", "format"), [("autoround", "gptq"), ("autoawq", "awq")])
def test_the_formats_own_unpacker_gets_our_numbers(llama, glm, run, computed, python_with, tool, format):
    python, outputs = python_with(f"BITPRESS_{tool.upper()}_PYTHON"), {}
    for source in (llama, glm):
        for scheme in {options["scheme"] for options in PAIRS if options["format"] == format}:
            for options in ({}, {"asymmetric": True, "group_size": 32}, {"signed_scales": True}):
                computed.clear()
                out = run(source, scheme=scheme, format=format, **options).out
                outputs[out] = dict(computed)
    subprocess.run([python, OUTSIDE / f"{tool}_decode.py", *outputs], check=True)
    for out, weights in outputs.items():
        torch.testing.assert_close(load_file(out.with_suffix(".decoded")), weights, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["llama", "glm"])
@pytest.mark.parametrize("scheme", ["w4a8", "fp8", "nvfp4"])
def test_modelopt_exports_the_same_layout(kind, scheme, request, run, computed, python_with, tmp_path):
    python, source, theirs = python_with("BITPRESS_MODELOPT_PYTHON"), request.getfixturevalue(kind), tmp_path / "theirs"
    ours = run(source, scheme=scheme, format="modelopt").out
    save_file({name: weight.contiguous() for name, weight in computed.items()}, ours.with_suffix(".computed"))
    subprocess.run([python, OUTSIDE / "modelopt_export.py", source, ours, theirs], check=True)

    found, wanted = read_tensors(ours), read_tensors(theirs)
    assert not wanted.keys() - found.keys()
    assert all(name.endswith("pre_quant_scale") for name in found.keys() - wanted.keys())  # which it folds
    assert {name: (found[name].shape, found[name].dtype) for name in wanted} == {
        name: (x.shape, x.dtype) for name, x in wanted.items()
    }
    config = quantization_config(theirs)  # it calls a model mixed if only some linears are smoothed
    algorithms = {layer["quant_algo"] for layer in config.get("quantized_layers", {"": config}).values()}
    assert algorithms == {quantization_config(ours)["quant_algo"]}
    save_file(
        found | {f"{name}.weight": x for name, x in load_file(theirs.with_suffix(".repacked")).items()},
        ours / "model.safetensors",
    )
    assert all(
        torch.equal(weight, computed[name]) for name, (weight, _) in read_back(ours, "modelopt", computed).items()
    )
    if scheme != "w4a8":  # whose smoothing differs
        name = "model.layers.0.self_attn.q_proj.input_scale"
        assert 0.5 < found[name] / wanted[name] < 2.1
        converted = bitpress.convert(theirs, tmp_path / "converted", format="compressed-tensors").out
        weights = read_tensors(source)
        for name, (weight, _) in read_back(converted, "compressed-tensors", computed).items():
            assert relative_error(weight, weights[f"{name}.weight"]) < 0.12


def served_scores(python, folder, ids):
    command = [python, OUTSIDE / "vllm_scores.py", folder, str(ids[0].tolist())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode and (missing := NO_KERNEL.search(done.stderr)):
        pytest.skip(f"this build of vLLM lacks it: {missing[0]}")
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return torch.tensor(json.loads(re.search("^scores: (.*)", done.stdout, re.MULTILINE)[1]))


@torch.no_grad()
def scores(model, ids):
    return model(ids).logits[0, :-1].float().log_softmax(1).gather(1, ids[0, 1:, None])[:, 0]


@pytest.mark.parametrize(
    "options", [{}, {"format": "gptq"}, {"format": "awq", "asymmetric": True}, {"scheme": "w8a8"}], ids=str
)
def test_vllm_serves_a_real_model_as_transformers_does(run, python_with, options, tmp_path):
    python, name = python_with("BITPRESS_VLLM_PYTHON"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    out = readable = run(name, data=None, samples=4, seq_len=512, **options).out
    if "format" in options:
        readable = bitpress.convert(out, tmp_path / "readable", format="compressed-tensors").out
    text = "Gravity pulls water downhill, so rivers run from the mountains to the sea, carving valleys on their way."
    ids = transformers.AutoTokenizer.from_pretrained(out)(text, return_tensors="pt").input_ids
    served, wanted = served_scores(python, out, ids), scores(load_quantized(readable), ids)
    unquantized = scores(CAUSAL.from_pretrained(name), ids)
    print(f"mean gap {(served - wanted).abs().mean():.4f}; to the source {(served - unquantized).abs().mean():.4f}")
    if "scheme" in options:  # its activations are rounded too
        assert (served - wanted).abs().mean() < 0.15
    else:
        assert (served - wanted).abs().mean() < 0.06
        assert relative_error(served, wanted) < 0.3 * relative_error(served, unquantized)


def test_ray_train_workers_share_a_job(moe, python_with, tmp_path):
    command = [python_with("BITPRESS_RAY_PYTHON"), Path(__file__).parent / "outside" / "ray_train.py", moe, tmp_path]
    subprocess.run(command, check=True, timeout=300)
    assert json.loads((tmp_path / "out" / "bitpress_report.json").read_text())["ranks"] == 2
    assert bitpress.check(tmp_path / "out", source=moe, log_level="error").passed

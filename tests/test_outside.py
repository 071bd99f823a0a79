"""Checks against software that we do not depend on. Each runs if a variable names an interpreter that has it."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from readers import PAIRS, label, read_back
from safetensors.torch import load_file, save_file
from tiny import load_quantized, quantization_config, read_tensors, relative_error, save_model, token_rows

import bitpress

OUTSIDE = Path(__file__).parent / "outside"
CAUSAL = transformers.AutoModelForCausalLM
NO_KERNEL = re.compile(
    r"Failed to find a kernel|No \w+ MoE backend|MoE backend: NONE|Marlin (FP4 not available|does not support)"
    r"|No compressed-tensors compatible scheme.*num_bits=4, type='int'.*num_bits=8, type='float'"  # which needs sm_90
    r"|static_scaled_fp8_quant\(\) expected|no attribute 'silu_and_mul_quant'|Unknown quantization method: w4afp8"
)
FOR_VLLM = [options for options in PAIRS if options["format"] not in ("bitsandbytes", "mlu", "aqlm")]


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


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def servable(request, tmp_path_factory):
    sizes = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 2, "initializer_range": 0.05}
    sizes |= {"moe_intermediate_size": 256, "num_local_experts": 2} if "moe" in request.param else {}
    return save_model(tmp_path_factory.mktemp("models") / request.param, request.param, **sizes)


@pytest.mark.parametrize("options", FOR_VLLM, ids=label)
def test_vllm_serves_what_was_computed(servable, options, run, computed, python_with, tmp_path):
    python, ids = python_with("BITPRESS_VLLM_PYTHON"), token_rows(1, 96, seed=1)
    if options["format"] == "w4afp8" and servable.name == "llama":
        pytest.skip("only for experts")
    result = run(servable, dump=tmp_path / "dump", **options)
    if result.engines["vLLM"] is not None:
        pytest.skip(f"vLLM does not load {result.engines['vLLM']}")
    served = served_scores(python, result.out, ids)

    written = read_tensors(result.out)
    weights = {name: written.get(name) for name in read_tensors(servable)}
    weights |= {f"{name}.weight": weight.bfloat16() for name, weight in computed.items()}
    kind = CAUSAL._model_mapping[type(config := transformers.AutoConfig.from_pretrained(servable))]
    wanted = scores(kind.from_pretrained(None, config=config, state_dict=weights), ids)
    gap = relative_error(served - served.mean(), wanted - wanted.mean())
    print(f"gap {gap:.4f}")
    # The reference does not round activations.
    rounded = "activations" in json.dumps(options) or not result.scheme.endswith("a16")
    assert gap < (
        0.03 if not rounded or options.get("activations") == "none" else 0.45 if "fp4" in result.scheme else 0.15
    )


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

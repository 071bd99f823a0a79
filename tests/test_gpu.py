"""Whole runs on a GPU, or else on its stand-in, against the same runs on the CPU.

They need nothing but bitpress's own dependencies, and Triton.
"""

import json
from contextlib import nullcontext
from statistics import fmean

import pytest
import torch
from stand_in import standing_in
from tiny import read_tensors, relative_error, save_model, token_rows, weight_bytes

import bitpress
from bitpress.checkpoint.location import locate
from bitpress.formats.reader import QuantizedCheckpoint
from bitpress.runtime.devices import CPU

pytest.importorskip("triton")
REAL = torch.cuda.is_available()
gpu = nullcontext if REAL else standing_in

METHODS = [
    *({}, {"effort": "best"}, {"method": "rtn"}, {"format": "gptq", "asymmetric": True}, {"method": "awq"}),
    *({"scheme": "w4a8", "format": "modelopt"}, {"scheme": "nvfp4"}, {"scheme": "nf4", "method": "gptq"}),
    *({"scheme": "w8a8", "kv_cache": "fp8"}, {"scheme": "fp8-block"}),
]
# Each method meets a dense model or experts, and one of the types. A real GPU has time for all their combinations.
KINDS, TYPES = ["qwen3_moe", "llama"], [torch.bfloat16, torch.float16, torch.float32]
CASES = [
    pytest.param(kind, dtype, options, marks=[] if (kind, dtype) == (KINDS[n % 2], TYPES[n % 3]) else pytest.mark.gpu)
    for n, options in enumerate(METHODS)
    for kind in KINDS
    for dtype in TYPES
]
SMOOTHED = {"method": "awq+gptq", "only": "*"}
CASES += [(kind, torch.bfloat16, SMOOTHED) for kind in ("gpt2", "gpt_oss")]
CASES += [
    pytest.param(kind, torch.bfloat16, SMOOTHED, marks=pytest.mark.exhaustive)
    for kind in "llama4_text deepseek_v3 bamba gemma3n_text qwen3_next".split()
]


def ragged_rows(count=12):
    return [row[: 8 + 9 * place] for place, row in enumerate(token_rows(count, 8 + 9 * count))]


@pytest.mark.parametrize(("kind", "dtype", "options"), CASES, ids=str)
def test_a_gpu_gives_what_a_cpu_does(kind, dtype, options, tmp_path, run, computed):
    sizes = {"moe_intermediate_size": 128} if kind == "qwen3_moe" else {}
    source = save_model(tmp_path / "source", kind, dtype=dtype, num_hidden_layers=2, **sizes)
    options = options if options.get("method") == "rtn" else options | {"data": ragged_rows()}
    on_cpu = run(source, **options)
    with gpu():
        result = run(source, device="cuda", **options)
    stored = QuantizedCheckpoint(locate(result.out, None))
    for name, weight in computed.items():
        assert torch.equal(stored.linear(name)[1].dequantize(), weight)
    assert mean_error(result) == pytest.approx(mean_error(on_cpu), rel=0.03)
    assert result.verdict is None or result.verdict.passed
    # On so few tokens, one that goes to another expert decides a layer's error. At 8 bits, 16-bit arithmetic shows too.
    if result.verdict and not any("experts" in name for name in computed):
        assert result.verdict.layer_errors == pytest.approx(on_cpu.verdict.layer_errors, rel=0.3, abs=0.01)
    if REAL:
        assert weight_bytes(run(source, device="cuda", **options).out) == weight_bytes(result.out)


def test_a_gpu_measures_a_target_as_a_cpu_does(moe, run):
    options = {"format": "mlx", "target_bits": 4, "data": ragged_rows(), "no_eval": True}
    on_cpu = run(moe, **options)
    with gpu():
        result = run(moe, device="cuda", **options)
    there, here = (json.loads((x.out / "bitpress_report.json").read_text())["target"] for x in (result, on_cpu))
    assert there["predicted_kl"] == pytest.approx(here["predicted_kl"], rel=0.15)


def mean_error(result):
    return fmean(json.loads((result.out / "bitpress_report.json").read_text())["weight_errors"].values())


def test_the_stand_in_refuses_to_mix_devices_and_counts():
    if REAL:
        pytest.skip("the stand-in cannot share a process with a GPU")
    with standing_in() as counts:
        there = torch.ones(4, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(4)
        assert ((there + 1).view(2, 2).device, there.cpu().device, there.sum().item()) == (there.device, CPU, 4)
        torch.ones(8).pin_memory().to("cuda", non_blocking=True)
        assert counts == {"launches": 3, "syncs": 2, "to_host": 16, "to_device": 32}


@pytest.mark.parametrize("options", [{}, {"scheme": "w8a8", "format": "mlu"}, {"scheme": "nf4"}], ids=str)
def test_a_gpu_evaluates_as_a_cpu_does(moe, run, options):
    out = run(moe, **options).out
    with gpu():
        both = [
            bitpress.evaluate(moe, out, data=ragged_rows(6), device=x, log_level="error").checkpoints[str(out)]
            for x in ("cpu", "cuda")
        ]
    assert both[1].layer_errors == pytest.approx(both[0].layer_errors, rel=0.2)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_do_as_well_as_one(moe, run):
    one, two = (
        run(moe, device="cuda", workers=count, data=token_rows(80, 128), samples=64).verdict for count in (1, 2)
    )
    assert two.layer_errors == pytest.approx(one.layer_errors, rel=0.1)


@pytest.mark.parametrize("effort", [pytest.param("balanced", marks=pytest.mark.gpu), "best"])
def test_a_gpu_fits_codebooks_as_a_cpu_does_with_its_activations_on_the_host(llama, run, computed, squeeze, effort):
    squeeze(on_device=0, on_host=2**30)
    weights, errors = read_tensors(llama), []
    for device in ("cpu", "cuda"):
        with gpu() if device == "cuda" else nullcontext():
            run(llama, scheme="aqlm-2x8", effort=effort, device=device, data=token_rows(20, 128), only="*0.self_attn.*")
        errors.append(sum(relative_error(weight, weights[f"{name}.weight"]) for name, weight in computed.items()))
    assert errors[1] == pytest.approx(errors[0], rel=0.03)

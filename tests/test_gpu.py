"""Whole runs on a GPU, against the same runs on the CPU. They need nothing but bitpress's own dependencies."""

import pytest
import torch
from tiny import read_tensors, relative_error, save_model, token_rows, weight_bytes

import bitpress
from bitpress.checkpoint.location import locate
from bitpress.formats.reader import QuantizedCheckpoint

pytestmark = pytest.mark.gpu
OPTIONS = [
    *({}, {"effort": "best"}, {"method": "rtn"}, {"format": "gptq", "asymmetric": True}, {"method": "awq"}),
    *({"scheme": "w4a8", "format": "modelopt"}, {"scheme": "nvfp4"}, {"scheme": "nf4", "method": "gptq"}),
]


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_gpu_gives_what_a_cpu_does(kind, dtype, options, tmp_path, run, computed):
    source = save_model(tmp_path / "source", kind, dtype=dtype, num_hidden_layers=2)
    weights, errors = read_tensors(source), []
    options = options if options.get("method") == "rtn" else options | {"data": token_rows(80, 128)}
    for device in ("cpu", "cuda"):
        result = run(source, device=device, **options)
        errors.append(sum(relative_error(weight, weights[f"{name}.weight"]) for name, weight in computed.items()))
    assert errors[1] == pytest.approx(errors[0], rel=0.02)

    stored = QuantizedCheckpoint(locate(result.out, None))
    for name, weight in computed.items():
        assert torch.equal(stored.linear(name)[1].dequantize(), weight)
    assert weight_bytes(run(source, device="cuda", **options).out) == weight_bytes(result.out)
    assert result.verdict is None or result.verdict.passed


@pytest.mark.parametrize(
    "options", [{}, {"scheme": "w8a8", "format": "mlu", "activations": "static"}, {"scheme": "nf4"}], ids=str
)
def test_a_gpu_evaluates_as_a_cpu_does(moe, run, options):
    out = run(moe, **options).out
    cpu, gpu = (
        bitpress.evaluate(moe, out, data=token_rows(), device=one).checkpoints[str(out)] for one in ("cpu", "cuda")
    )
    assert gpu.layer_errors == pytest.approx(cpu.layer_errors, rel=0.2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_do_as_well_as_one(moe, run):
    one, two = (
        run(moe, device="cuda", workers=count, data=token_rows(80, 128), samples=64).verdict for count in (1, 2)
    )
    assert two.layer_errors == pytest.approx(one.layer_errors, rel=0.1)


@pytest.mark.parametrize("effort", ["balanced", "best"])
def test_a_gpu_fits_codebooks_as_a_cpu_does_with_its_activations_on_the_host(llama, run, computed, squeeze, effort):
    squeeze(on_device=0, on_host=2**30)
    weights, errors = read_tensors(llama), []
    for device in ("cpu", "cuda"):
        run(llama, scheme="aqlm-2x8", effort=effort, device=device, data=token_rows(160, 128))
        errors.append(sum(relative_error(weight, weights[f"{name}.weight"]) for name, weight in computed.items()))
    assert errors[1] == pytest.approx(errors[0], rel=0.03)

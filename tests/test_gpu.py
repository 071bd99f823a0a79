"""Whole runs on a GPU, against the same runs on the CPU. They need nothing but bitpress's own dependencies."""

import pytest
import torch
from tiny import read_tensors, relative_error, save_model, token_rows, weight_bytes

from bitpress.formats import FORMATS
from bitpress.grids import IntGrid

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("options", [{}, {"effort": "best"}, {"method": "rtn"}, {"format": "gptq", "asymmetric": True}])
def test_a_gpu_gives_what_a_cpu_does(kind, dtype, options, tmp_path, run, computed):
    source = save_model(tmp_path / "source", kind, dtype=dtype, num_hidden_layers=2)
    weights, errors = read_tensors(source), []
    options = options if "method" in options else options | {"data": token_rows(80, 128)}
    for device in ("cpu", "cuda"):
        result = run(source, device=device, **options)
        errors.append(sum(relative_error(weight, weights[f"{name}.weight"]) for name, weight in computed.items()))
    assert errors[1] == pytest.approx(errors[0], rel=0.02)

    tensors, grid = read_tensors(result.out), IntGrid(4, result.group_size, not options.get("asymmetric"))
    for name, weight in computed.items():
        parts = {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}
        assert torch.equal(FORMATS[result.format].decode(parts, grid).dequantize(), weight)
    assert weight_bytes(run(source, device="cuda", **options).out) == weight_bytes(result.out)

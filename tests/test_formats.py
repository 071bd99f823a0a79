"""A format is right when somebody else's reader gets the numbers that the solver chose."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from readers import fields
from tiny import decompress, load_quantized, logits, quantization_config, read_tensors

import bitpress
from bitpress.grids import IntGrid
from bitpress.methods.rtn import rtn

GRIDS = [
    {"scheme": scheme, "group_size": 32, "asymmetric": asymmetric}
    for scheme in ("w2a16", "w3a16", "w4a16", "w8a16")
    for asymmetric in (False, True)
] + [{"group_size": -1}, {"group_size": -1, "asymmetric": True}, {"signed_scales": True}, {"method": "rtn"}]


@pytest.mark.parametrize("options", [*GRIDS, {"scheme": "w5a16"}, {"scheme": "w6a16", "asymmetric": True}], ids=str)
def test_transformers_decodes_compressed_tensors_exactly(llama, run, computed, options):
    model = load_quantized(run(llama, **options).out)
    assert logits(model).isfinite().all()
    assert len(computed) == 14
    for name, weight in computed.items():
        assert torch.equal(model.get_submodule(name).weight, weight.bfloat16()), name


@pytest.mark.parametrize("options", [{}, {"skip": "*layers.0.self_attn*"}, {"effort": "best"}], ids=str)
def test_transformers_loads_experts(moe, run, computed, options):
    model = load_quantized(run(moe, **options).out)
    experts = model.model.layers[1].mlp.experts
    gate, up, down = (computed[f"model.layers.1.mlp.experts.5.{part}_proj"] for part in ("gate", "up", "down"))
    assert torch.equal(experts.gate_up_proj[5], torch.cat([gate, up]).bfloat16())
    assert torch.equal(experts.down_proj[5], down.bfloat16())


def test_float_offsets_follow_their_rows():
    weight = rtn(torch.randn(1, 6, 64), IntGrid(32, 4))[0]
    shifted = replace(weight, offsets=torch.randn(6, 2))
    assert torch.equal(shifted[2:5].dequantize(), (weight.dequantize() + shifted.offsets.repeat_interleave(32, 1))[2:5])


@pytest.mark.parametrize("options", [{"skip": "*layers.0.mlp.experts*"}, {"asymmetric": True}], ids=str)
def test_what_transformers_cannot_load_is_said_and_is_still_sound(moe, run, computed, options):
    result = run(moe, **options)
    assert result.loading("OUT") == "bitpress.load('OUT')"
    assert "experts" in result.engines["transformers"]
    decoded = decompress(result.out)
    assert all(torch.equal(decoded[f"{name}.weight"], weight.bfloat16()) for name, weight in computed.items())


@pytest.mark.parametrize("options", GRIDS, ids=str)
def test_gptq_format_follows_its_definition(llama, run, computed, options):
    out = run(llama, format="gptq", **options).out
    config, tensors = quantization_config(out), read_tensors(out)
    assert config == json.loads((out / "quantize_config.json").read_text())
    assert (config["sym"], config["desc_act"]) == (not options.get("asymmetric"), False)
    assert len(computed) == 14
    for name, weight in computed.items():
        codes, zeros = (
            fields(tensors[f"{name}.qweight"], config["bits"]),
            fields(tensors[f"{name}.qzeros"].T, config["bits"]).T,
        )
        groups = tensors[f"{name}.g_idx"]
        assert (zeros + 1 < 2 ** config["bits"]).all()  # or readers that add one to the whole word would carry
        assert torch.equal(((codes - (zeros + 1)[groups]) * tensors[f"{name}.scales"][groups].float()).T, weight)


def test_gptq_config_exempts_skipped_linears_in_both_spellings(llama, run):
    rules = quantization_config(run(llama, format="gptq", skip="*.0.self_attn.k_proj").out)["dynamic"]

    def skipped(name):
        return any(re.match(rule.removeprefix("-:"), f"model.layers.{name}") for rule in rules)

    assert all(map(skipped, ["0.self_attn.q_proj", "0.self_attn.qkv_proj"]))
    assert not any(map(skipped, ["1.self_attn.q_proj", "1.self_attn.qkv_proj", "0.self_attn.o_proj"]))


def test_both_formats_hold_the_same_weights_in_another_dtype(llama, run, computed):
    out = run(llama, dtype="float16").out
    assert json.loads((out / "config.json").read_text())["dtype"] == "float16"
    decoded = decompress(out)
    assert {tensor.dtype for tensor in decoded.values()} == {torch.float16}
    assert all(torch.equal(decoded[f"{name}.weight"], weight.half()) for name, weight in computed.items())


def test_a_new_format_is_one_new_file(llama, tmp_path):
    package = shutil.copytree(Path(bitpress.__file__).parent, tmp_path / "bitpress")
    (package / "formats/layouts/our_own.py").write_text("from .awq import Awq\nclass Own(Awq): pass\n")
    command = [sys.executable, "-m", "bitpress", "quantize", llama, "out", "--format", "our-own", "--method", "rtn"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    assert quantization_config(tmp_path / "out")["quant_method"] == "our-own"

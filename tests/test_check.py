"""`check` finds each planted fault, and names it."""

import json
import math
import shutil

import pytest
import torch
import transformers
from tiny import edit_tensors, save_model
from typer.testing import CliRunner

import bitpress
from bitpress.checkpoint.location import locate
from bitpress.cli import app
from bitpress.formats.reader import QuantizedCheckpoint

LAYER = "model.layers.1"
UP, KEY, DOWN = f"{LAYER}.mlp.up_proj", f"{LAYER}.self_attn.k_proj", f"{LAYER}.mlp.down_proj"
GPTQ = {"format": "gptq", "method": "rtn"}


def faults(checkpoint, **options):
    return [f"{one.name}: {one.problem}" for one in bitpress.check(checkpoint, log_level="error", **options).faults]


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def weights_of(config):
    return config["config_groups"]["group_0"]["weights"]


def in_floating_point(tensors):
    for part in ("packed", "scale", "shape"):
        del tensors[f"{KEY}.weight_{part}"]
    tensors[f"{KEY}.weight"] = torch.zeros(64, 128)


@pytest.mark.parametrize(
    ("options", "plant", "found"),
    [
        ({}, lambda t: t.pop(f"{UP}.weight_scale"), f"{UP}.weight_scale: is missing"),
        ({}, lambda t: t.pop(f"{UP}.weight_packed"), f"{UP}.weight_packed: is missing"),
        ({"scheme": "w8a8"}, lambda t: t.pop(f"{UP}.weight_scale"), f"{UP}.weight_scale: is missing"),
        ({"asymmetric": True}, lambda t: t.pop(f"{UP}.weight_zero_point"), f"{UP}.weight_zero_point: is missing"),
        ({}, lambda t: t.pop("model.norm.weight"), "model.norm.weight: is missing"),
        ({}, lambda t: t.update({f"{LAYER}.extra.weight": torch.ones(3)}), f"{LAYER}.extra.weight: is stray"),
        ({}, lambda t: t.update({f"{UP}.weight_zero_point": torch.ones(3)}), f"{UP}: has weight_zero_point"),
        ({}, lambda t: t[f"{UP}.weight_scale"][3].fill_(math.nan), f"{UP}.weight_scale: holds NaN"),
        ({}, lambda t: t["model.norm.weight"][3].fill_(math.inf), "model.norm.weight: holds NaN"),
        ({}, lambda t: t[f"{UP}.weight_scale"][3].zero_(), f"{UP}.weight_scale: holds a scale of zero"),
        ({"scheme": "fp8"}, lambda t: t[f"{UP}.weight_scale"][3].neg_(), f"{UP}.weight_scale: holds a negative"),
        (
            {"group_size": 32},
            lambda t: t[f"{UP}.weight_scale"][3, 1].mul_(100),
            f"{UP}.weight_scale: holds a scale over",
        ),
        ({}, lambda t: t[f"{UP}.weight_scale"].mul_(100), f"{UP}.weight_scale: makes weights over"),
        ({}, in_floating_point, f"{KEY}: is in floating point, but engines fuse"),
        ({}, in_floating_point, f"{KEY}: is in floating point, but the config"),
        ({"scheme": "nvfp4"}, lambda t: t[f"{KEY}.weight_global_scale"].mul_(2), "another scale for the whole tensor"),
        ({"scheme": "fp8", "activations": "static"}, lambda t: t[f"{UP}.input_scale"].mul_(2), "another static"),
        ({"scheme": "w8a8", "format": "mlu"}, lambda t: t[f"{UP}.smooth"][0].mul_(2), "another smoothing vector"),
        ({"kv_cache": "fp8"}, lambda t: t[f"{LAYER}.self_attn.k_scale"].zero_(), "k_scale: is no positive number"),
        (GPTQ, lambda t: t[f"{UP}.qzeros"].add_(0x11111111), f"{UP}.qzeros: decodes to 9"),
        (
            GPTQ | {"asymmetric": True},
            lambda t: t[f"{UP}.qzeros"].add_(0x11111111),
            f"{UP}.qzeros: leaves the weights -1",
        ),
        (GPTQ, lambda t: t[f"{DOWN}.g_idx"].copy_(torch.arange(256) % 2), f"{DOWN}.g_idx: scatters"),
    ],
)
def test_a_fault_in_the_tensors(llama, run, options, plant, found):
    out = run(llama, **options).out
    edit_tensors(out, plant)
    assert any(found in fault for fault in faults(out))


@pytest.mark.parametrize(
    ("options", "plant", "found"),
    [
        ({}, lambda c: weights_of(c).update(group_size=64), f"{UP}.weight_scale: is [256, 1], but the config implies"),
        ({}, lambda c: weights_of(c).update(num_bits=8), UP),
        ({}, lambda c: c["ignore"].append(UP), f"{UP}: is quantized, but the config says"),
        ({}, lambda c: c["ignore"].remove("lm_head"), "lm_head: is in floating point"),
        ({}, lambda c: c.pop("config_groups"), "quantization_config: is malformed"),
        (GPTQ, lambda c: c.update(bits=8), f"{UP}: has bits 4, but the config says 8"),
        (GPTQ, lambda c: c.update(group_size=64), f"{UP}: has group_size 128, but the config says 64"),
        (GPTQ, lambda c: c.update(checkpoint_format="gptq_v2"), "the other GPTQ convention"),
        (
            {"format": "awq", "skip": "*down_proj"},
            lambda c: c["modules_to_not_convert"].clear(),
            f"{DOWN}: is in float",
        ),
    ],
)
def test_a_fault_in_the_config(llama, run, options, plant, found):
    out = run(llama, **options).out
    edit_config(out, plant)
    assert any(found in fault for fault in faults(out))


@pytest.mark.parametrize("method", ["gptq", "awq"])
@pytest.mark.parametrize(
    ("plant", "found"),
    [
        (
            lambda t: t[f"{DOWN}.weight_packed"].copy_(t["model.layers.0.mlp.down_proj.weight_packed"]),
            f"{DOWN}: is far",
        ),
        (lambda t: t[f"{KEY}.weight_scale"][5].mul_(100), f"{KEY}: is far"),
        (lambda t: t[f"{LAYER}.post_attention_layernorm.weight"].mul_(3), f"{LAYER}: gives outputs"),
        (lambda t: t["lm_head.weight"].mul_(2), "lm_head.weight: is not quantized, yet far"),
    ],
)
def test_a_fault_that_only_the_source_shows(llama, run, method, plant, found):
    out = run(llama, method=method).out
    edit_tensors(out, plant)
    assert faults(out) == []
    assert faults(out, source=llama)[0].startswith(found)


def test_a_row_that_gptq_has_moved_far_is_no_fault(llama, run):
    out = run(llama, method="rtn").out
    edit_tensors(out, lambda t: t[f"{DOWN}.weight_packed"][5].fill_(0x0F0F0F0F))  # every weight at an end of its grid
    assert faults(out, source=llama) == []


def test_lost_files(own_llama, run):
    (own_llama / "chat_template.jinja").write_text("{{ messages }}")
    (own_llama / "LICENSE").write_text("Be kind.")
    out = run(own_llama, method="rtn").out
    lost = ["tokenizer.json", "chat_template.jinja", "generation_config.json"]
    for name in [*lost, "LICENSE"]:
        (out / name).unlink()
    assert [fault.partition(":")[0] for fault in faults(out)] == lost
    (out / "bitpress.json").unlink()
    audit = bitpress.check(out, source=own_llama, log_level="error")
    assert ([fault.name for fault in audit.faults], audit.notes) == (lost, ["It lacks LICENSE."])
    (out / "model.safetensors").write_bytes(b"cut")
    assert "cut short" in faults(out)[-1]


def test_the_engine_and_the_exit_code(llama, run):
    def command(*words):
        return CliRunner().invoke(app, ["check", str(out), *words])

    out = run(llama, method="rtn").out
    assert (command("--engine", "vllm").exit_code, command("--tp", "2").exit_code) == (0, 2)
    split = command("--engine", "vllm", "--tp", "2", "--json")
    assert (split.exit_code, json.loads(split.stdout)["passed"]) == (1, False)
    assert "o_proj split 2 ways" in split.stdout


def test_groups_that_act_order_scatters_are_decoded(llama, run):
    def reverse(tensors):
        """The inputs of down in the opposite order."""
        words = tensors[f"{DOWN}.qweight"].T.contiguous().view(torch.uint8).flip(1)
        tensors[f"{DOWN}.qweight"] = (words << 4 | words >> 4).view(torch.int32).T.contiguous()
        tensors[f"{DOWN}.g_idx"] = tensors[f"{DOWN}.g_idx"].flip(0)

    out = run(llama, **GPTQ).out
    before = QuantizedCheckpoint(locate(out, None)).linear(DOWN)[1].dequantize()
    edit_tensors(out, reverse)
    edit_config(out, lambda config: config.update(desc_act=True))
    assert torch.equal(QuantizedCheckpoint(locate(out, None)).linear(DOWN)[1].dequantize(), before.flip(1))
    assert (faults(out, engine="sglang"), len(faults(out, engine="vllm"))) == ([], 1)


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("nf4", False), ("fp4", False)])
def test_bitsandbytes_own_checkpoints_pass(llama, tmp_path, kind, nested):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, quantization_config=config, device_map="cpu")
    model.save_pretrained(tmp_path)
    for path in llama.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    assert faults(tmp_path, source=llama) == []


def test_a_lost_prediction_head_is_found(tmp_path, run):
    source = save_model(tmp_path / "source")
    edit_tensors(source, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(4, 4)}))
    out = run(source, method="rtn").out
    assert faults(out) == faults(out, source=source) == []
    edit_tensors(out, lambda tensors: tensors.pop("mtp.fc.weight"))
    assert faults(out, source=source) == ["mtp.fc.weight: is missing, though the source has it."]

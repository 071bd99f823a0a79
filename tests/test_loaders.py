"""What is said to load, loads. tests/loader_checks.py does the same for every family, and for the serving engines."""

import json

import pytest
import torch
import transformers
from families import CASES, save_family
from loader_checks import Family, with_transformers
from tiny import logits, quantization_config, read_tensors, relative_error, sampled, save_model, token_rows

import bitpress
from bitpress import BitpressError, OptionError
from bitpress.planning import engines

FAMILIES = (
    "llama gpt_neox gpt2 falcon phi3 mixtral qwen2_moe qwen3_moe granitemoe glm4_moe deepseek_v3 gpt_oss llama4_text "
    "qwen2_5_vl qwen3_vl_moe"
).split()


@pytest.mark.parametrize("kind", sampled(FAMILIES, ["gpt2", "qwen3_moe"]))
def test_transformers_is_right_or_says_what_to_do(kind, tmp_path):
    family, read = Family(kind, tmp_path), {}
    for case in CASES:
        if found := with_transformers(family, case):
            reader, plan = found
            read.setdefault(reader, set()).update(engines.features(plan.format.name, plan.contents))
    for reader in ("transformers", "transformers with aqlm"):
        recorded = engines.CHECKED[reader]
        claimed = {*recorded["tried"]} - {*recorded["untried"].get(family.name, recorded["tried"])}
        assert read.get(reader, set()) == claimed


def test_a_class_that_nobody_tried_is_not_checked(tmp_path, run):
    source = save_model(tmp_path / "source", "starcoder2", num_hidden_layers=1)
    result = run(source, method="rtn", engine="vllm")
    assert result.engines["vLLM"] == result.engines["transformers"] == "not checked"
    assert any("vLLM is not checked" in note for note in result.notes)
    assert "vLLM is not checked" in (result.out / "README.md").read_text()
    forecast = bitpress.plan(source, method="rtn", engine="vllm", log_level="error")
    assert (forecast.loads, forecast.engines["vLLM"].loads) == (None, None)


@pytest.mark.parametrize("scheme", ["w4a16", "nf4"])
def test_transformers_is_not_certified_for_experts_that_it_drops(scheme, tmp_path, run):
    source = save_model(tmp_path / "source", "granitemoe", num_hidden_layers=1)
    with pytest.raises(BitpressError, match=r"transformers does not load .*random values.*bitpress\.load"):
        run(source, scheme=scheme, method="rtn", engine="transformers")
    out = run(source, scheme=scheme, method="rtn").out
    with pytest.raises(ValueError, match=r"Use bitpress\.load"):
        transformers.AutoModelForCausalLM.from_pretrained(out)


def test_converting_sets_and_lifts_the_guard(moe, run, tmp_path):
    def is_guarded(folder):
        return "transformers_weights" in json.loads((folder / "config.json").read_text())

    out = run(moe, method="rtn").out
    gptq = bitpress.convert(out, tmp_path / "gptq", format="gptq", log_level="error").out
    back = bitpress.convert(gptq, tmp_path / "back", format="compressed-tensors", log_level="error")
    assert [is_guarded(folder) for folder in (out, gptq, back.out)] == [False, True, False]
    assert back.engines["transformers"] is None


@pytest.mark.parametrize(
    ("kind", "options", "left"),
    [
        ("gpt_oss", {}, "experts"),
        ("llama4_text", {"format": "gptq"}, "self_attn"),
        ("llama4_text", {"asymmetric": True}, "self_attn"),
    ],
)
def test_what_vllm_would_misread_stays_in_floating_point(kind, options, left, tmp_path, run):
    result = run(save_family(kind, tmp_path / "source"), method="rtn", **options)
    assert result.engines["vLLM"] is None
    assert all(left in name for name in result.left["as the engine needs"])
    assert any("stay in floating point" in note for note in result.notes)
    if kind == "gpt_oss":
        assert r"re:model\.layers\.0\.mlp\.experts\." in quantization_config(result.out)["ignore"]


def test_an_engine_does_not_change_the_options(llama, run):
    result = run(llama, scheme="nvfp4", activations="none", method="rtn", engine="vllm")
    assert quantization_config(result.out)["config_groups"]["group_0"]["input_activations"] is None


@pytest.mark.parametrize(
    ("kind", "quantized", "plain"),
    [
        ("mixtral", ["experts.0.w1", "q_proj"], ["block_sparse_moe.gate"]),
        ("qwen3_moe", ["mlp.gate", "q_proj"], ["experts.0.gate_proj"]),
        ("deepseek_v3", ["experts.0.gate_proj", "q_b_proj"], ["q_a_proj", "kv_b_proj", "mlp.gate"]),
        ("qwen2_5_vl", ["blocks.0.attn.qkv", "merger.mlp.2"], ["patch_embed.proj"]),
        ("llava", ["encoder.layers.0.mlp.fc1", "multi_modal_projector.linear_1"], ["position_embedding"]),
    ],
)
def test_mlu_quantizes_what_its_engine_builds_quantized(kind, quantized, plain, tmp_path, run):
    source = save_family(kind, tmp_path / "source")
    result = run(source, scheme="w8a8", format="mlu")
    names = list(read_tensors(result.out))
    assert all(
        any(name.endswith(f"{one}.{part}") for name in names) for one in quantized for part in ("qweight", "smooth")
    )
    assert all(any(name.endswith(f"{one}.weight") for name in names) for one in plain)
    assert result.engines == {"vllm-mlu": "not checked"}
    assert result.verdict.kl < 0.01
    assert bitpress.check(result.out, source=source, log_level="error").faults == []
    ours = bitpress.load(result.out, device="cpu", log_level="error")
    theirs = type(ours).from_pretrained(source)
    assert all(relative_error(x, theirs.get_parameter(name)) < 0.05 for name, x in ours.named_parameters())
    assert torch.isfinite(logits(ours)).all()


def test_a_tower_can_have_no_static_scales(tmp_path, run):
    with pytest.raises(OptionError, match="--activations dynamic"):
        run(
            save_family("llava", tmp_path / "source"),
            scheme="w8a8",
            format="mlu",
            activations="static",
            data=token_rows(),
        )

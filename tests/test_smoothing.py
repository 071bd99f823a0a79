"""Smoothing must lower the error of rounding, and change nothing else."""

import pytest
import torch
import transformers
from architecture_checks import check_smoothing
from safetensors.torch import save_file
from tiny import load_quantized, logits, make_model, read_tensors, relative_error, save_model, token_rows, weight_bytes

from bitpress import OptionError
from bitpress.model.tracing.folds import divide_norm, holds
from bitpress.transforms import smoothing

CAUSAL = transformers.AutoModelForCausalLM
ALL = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj"


def smoothed(dump, layer=0):
    names = (name for name in read_tensors(dump) if name.endswith(".factor") and f".{layer}." in name)
    return {name.split(".")[-2] for name in names if int(next(filter(str.isdigit, name.split(".")))) == layer}


@pytest.mark.parametrize(
    ("kind", "changes", "wanted"),
    [
        ("llama", {}, ALL),
        ("qwen2", {}, ALL),  # biases
        ("gemma3_text", {}, ALL),  # 1 + w
        ("qwen2_moe", {}, ALL),
        ("glm4_moe", {"first_k_dense_replace": 0}, ALL),  # a router that works in float32
        ("phi3", {}, "qkv_proj o_proj gate_up_proj down_proj"),
        ("gpt2", {}, "c_attn c_proj c_fc"),
        ("gpt_neox", {}, "query_key_value dense dense_h_to_4h"),
        ("opt", {}, "q_proj k_proj v_proj out_proj fc1 fc2"),  # through a ReLU
        ("deepseek_v3", {}, "q_a_proj q_b_proj kv_a_proj_with_mqa kv_b_proj o_proj gate_proj up_proj down_proj"),
        ("qwen3", {}, ALL),  # norms on queries and keys
        ("olmo2", {}, "o_proj down_proj"),  # its norms come after
        ("olmoe", {"clip_qkv": 8.0}, ALL.replace("o_proj", "")),  # a clamp that calibration would never reach
        ("opt", {"do_layer_norm_before": False}, "out_proj fc2"),  # its norms feed the residual too
    ],
)
def test_what_can_absorb_a_factor_is_found(kind, changes, wanted, tmp_path, run):
    source = save_model(tmp_path / "source", kind, num_hidden_layers=1, **changes)
    result = run(source, scheme="w8a8", method="smoothquant", dump=tmp_path / "dump")
    assert smoothed(tmp_path / "dump") == set(wanted.split())
    factors = [factor for name, factor in read_tensors(tmp_path / "dump").items() if name.endswith(".factor")]
    assert all(len(factor.unique()) > 16 for factor in factors)
    assert not any("changed the layer" in note for note in result.notes)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "awq"},
        {"per_expert_smoothing": True},
        {"skip": ["*v_proj", "*shared_experts.gate_proj"]},
        {"skip": "*.mlp.experts*"},
        {"method": "awq+gptq", "effort": "best"},
    ],
    ids=str,
)
def test_smoothing_keeps_the_function_under_other_options(options, tmp_path):
    source = save_model(tmp_path / "source", "glm4_moe", dtype=torch.float32, num_hidden_layers=2, attention_bias=True)
    check_smoothing(source, tmp_path, CAUSAL, **options)


def test_experts_in_several_shares_keep_one_factor(tmp_path, squeeze):
    squeeze(statistics=2**20)
    source = save_model(tmp_path / "source", "qwen2_moe", dtype=torch.float32, num_hidden_layers=1)
    check_smoothing(source, tmp_path, CAUSAL)


@pytest.fixture(scope="module")
def with_outliers(tmp_path_factory):
    model, folder = make_model(num_hidden_layers=2), tmp_path_factory.mktemp("models") / "outliers"
    for name, parameter in model.named_parameters():
        if name.endswith(("layernorm.weight", "up_proj.weight")):
            parameter.data[::37] *= 12
    model.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"scheme": "w4a16", "group_size": 32}, "awq"),
        ({"scheme": "w3a16", "effort": "best"}, "awq+gptq"),
        ({"scheme": "w8a8"}, "smoothquant"),
        ({"scheme": "w8a8", "activations": "static"}, "smoothquant+gptq"),
    ],
)
def test_smoothing_lowers_the_error(with_outliers, run, options, method):
    wanted = logits(CAUSAL.from_pretrained(with_outliers))
    outputs = (run(with_outliers, method=one, data=token_rows(16), **options).out for one in ("rtn", method))
    plain, better = (relative_error(logits(CAUSAL.from_pretrained(out)), wanted) for out in outputs)
    assert better < 0.75 * plain


def test_alpha_gives_the_papers_factor(llama, run, tmp_path):
    run(llama, scheme="w8a8", format="mlu", alpha=0.8, dump=tmp_path / "dump")
    found, name = read_tensors(tmp_path / "dump"), "model.layers.1.mlp.down_proj"
    ratio = found[f"{name}.factor"] / (found[f"{name}.input_peaks"] ** 0.8 / found[f"{name}.weight_peaks"] ** 0.2)
    assert ratio.max() / ratio.min() < 1.01


def test_a_norm_reports_what_it_divides_by_once_rounded():
    weight, divisors = torch.tensor([0.3, -1, 0.1, 0.5]).bfloat16(), torch.tensor([70, 3, 1e4, 0.3])
    stored, really = divide_norm(weight, 1, divisors, torch.bfloat16)
    torch.testing.assert_close((1 + stored.float()) * really, 1 + weight.float())
    assert abs(really[0] / 70 - 1) > 0.03


def test_a_fold_that_fails_its_check_is_left_out_aloud(llama, run, monkeypatch):
    plain = run(llama, scheme="w8a8", method="rtn")
    powers_of_two_only = lambda probe, factors: (  # noqa: E731
        holds(probe, factors) and not any(x.log2().frac().any() for x in factors.values())
    )
    monkeypatch.setattr(smoothing, "holds", powers_of_two_only)
    result = run(llama, scheme="w8a8", method="smoothquant", alpha=0.5)
    assert sum("input_layernorm" in note and "left out" in note for note in result.notes) == 2
    assert weight_bytes(result.out) == weight_bytes(plain.out)


def test_dead_channels_and_one_token_give_finite_weights(own_llama, run):
    weights = read_tensors(own_llama)
    weights["model.layers.0.input_layernorm.weight"][5] = 0
    weights["model.layers.0.mlp.up_proj.weight"][:64] = 0
    save_file(weights, own_llama / "model.safetensors")
    wanted = logits(CAUSAL.from_pretrained(own_llama))
    for method in ("awq", "smoothquant+gptq"):
        out = run(own_llama, scheme="w8a16", method=method, data=[[7]]).out
        assert relative_error(logits(load_quantized(out)), wanted) < 0.1


def test_the_dump_has_the_token_ids_and_stays_out_of_the_output(llama, run, tmp_path):
    out = run(llama, data=[[5, 6, 7]], dump=tmp_path / "dump").out
    assert (tmp_path / "dump" / "token_ids.jsonl").read_text() == '{"input_ids": [5, 6, 7]}\n'
    assert not any("dump" in path.read_text(errors="ignore") for path in out.glob("*.[jtm]*"))
    with pytest.raises(OptionError, match="not empty"):
        run(llama, dump=tmp_path / "dump")
    with pytest.raises(OptionError, match="inside OUT"):
        run(llama, tmp_path / "new", dump=tmp_path / "new" / "dump")

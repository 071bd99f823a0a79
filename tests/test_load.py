"""`bitpress.load`, and adapters on what it gives."""

import json
import sys

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from readers import FIRST_PAIRS, PAIRS, label, read_back
from safetensors.torch import load_file
from tiny import edit_tensors, logits, read_tensors, relative_error, sampled, save_model, token_rows
from typer.testing import CliRunner

import bitpress
from bitpress import BitpressError, OptionError
from bitpress.cli import app

CAUSAL = transformers.AutoModelForCausalLM
SMOOTHED = [{"method": "awq", "per_expert_smoothing": True}, {"scheme": "w8a8"}]


def load(folder, **options):
    return bitpress.load(folder, device="cpu", log_level="error", **options)


def source_with(source, weights, folder):
    """The source in transformers, with some tensors replaced."""
    CAUSAL.from_pretrained(source).save_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors.update({name: x.contiguous() for name, x in weights.items()}))
    return CAUSAL.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("options", sampled([one for one in PAIRS if "method" not in one], FIRST_PAIRS), ids=label)
def test_every_pair_has_the_weights_that_an_outside_reader_finds(options, llama, glm, run, computed, tmp_path):
    aqlm = options["format"] == "aqlm"
    source = llama if aqlm else glm
    result = run(
        source, **options, **{"effort": "fast"} if aqlm else {"method": "rtn"}, data=token_rows(), no_eval=True
    )
    if options["format"] == "mlu":  # which keeps GLM's experts in floating point
        assert not any(".experts." in name for name in computed)
    decoded = read_back(result.out, options["format"], computed)
    weights = {f"{name}.weight": weight.float() * factor for name, (weight, factor) in decoded.items()}
    wanted, found = source_with(source, weights, tmp_path / "wanted"), load(result.out, dtype="float32")
    if options["scheme"] == "nf4":
        assert relative_error(logits(found), logits(wanted)) < 0.02
    else:
        torch.testing.assert_close(found.state_dict(), wanted.state_dict(), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("kind", sampled(["granitemoe", "llama4_text", "gpt_oss", "gpt2"], ["gpt_oss", "gpt2"]))
@pytest.mark.parametrize(
    "options", [{"scheme": "w4a16"}, {"scheme": "w8a8"}, {"scheme": "nf4", "method": "gptq"}], ids=label
)
def test_it_gives_what_the_verdict_saw(kind, options, tmp_path, run):
    source = save_model(tmp_path / "source", kind, dtype=torch.float32, num_hidden_layers=2)
    rows, out = token_rows(2, 64, seed=3), run(source, dtype="float32", **options).out
    (verdict,) = bitpress.evaluate(source, out, data=rows, dtype="float32", log_level="error").checkpoints.values()
    with torch.no_grad():
        p, q = (m(rows).logits[:, :-1].log_softmax(-1) for m in (CAUSAL.from_pretrained(source), load(out)))
    assert (p.exp() * (p - q)).sum(-1).mean().item() == pytest.approx(verdict.kl, rel=0.05, abs=2e-6)


def test_it_generates_with_a_rounded_cache_and_its_own_settings(own_llama, run):
    (own_llama / "generation_config.json").write_text(json.dumps({"max_new_tokens": 6, "min_new_tokens": 6}))
    model = load(run(own_llama, scheme="fp8", kv_cache="fp8").out, dtype="float32")
    prompt = token_rows(1, 9)
    cached = model.generate(prompt)
    assert cached.shape == (1, 15)
    assert torch.equal(cached, model.generate(prompt, use_cache=False))


@pytest.mark.parametrize("name", ["model.norm.weight", "model.layers.1.mlp.experts.3.up_proj.weight_scale"])
def test_nothing_is_left_at_random_values(name, moe, run):
    out = run(moe, method="rtn").out
    edit_tensors(out, lambda tensors: tensors.pop(name))
    with pytest.raises(BitpressError, match=f"lacks .*{name.rpartition('.')[0]}"):
        load(out)


@pytest.mark.parametrize("kind", ["granitemoe", "gpt_oss"])
def test_qlora_on_experts_in_four_bits(kind, tmp_path, run):
    source = save_model(tmp_path / "source", kind, num_hidden_layers=2)
    model = load(run(source, scheme="nf4").out)
    assert model.get_memory_footprint() < 0.4 * sum(x.nbytes for x in read_tensors(source).values())

    config = LoraConfig(target_modules=["q_proj", "v_proj"], target_parameters=["experts.down_proj"])
    model, rows, losses = get_peft_model(prepare_model_for_kbit_training(model), config).train(), token_rows(2, 24), []
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 1e-2)
    for _ in range(4):
        (loss := model(rows, labels=rows).loss).backward()
        assert all(x.grad is not None for x in model.parameters() if x.requires_grad)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.1
    assert model.to(torch.bfloat16).get_memory_footprint() < 0.5 * sum(x.nbytes for x in read_tensors(source).values())
    assert model.eval().generate(rows, max_new_tokens=2, min_new_tokens=2).shape == (2, 26)


def test_nf4_is_saved_as_its_adapter_alone(moe, run, tmp_path):
    model = load(run(moe, scheme="nf4").out)
    with pytest.raises(BitpressError, match="Save the adapter"):
        model.save_pretrained(tmp_path / "whole")
    get_peft_model(model, LoraConfig(target_modules=["q_proj"])).save_pretrained(tmp_path / "adapter")
    assert len(read_tensors(tmp_path / "adapter")) == 4


def test_nf4_says_what_to_install(llama, run, monkeypatch):
    monkeypatch.delitem(sys.modules, "bitpress.loading.nf4", raising=False)
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    with pytest.raises(BitpressError, match="pip install bitsandbytes"):
        load(run(llama, scheme="nf4").out)


def save_adapter(source, folder, **settings):
    torch.manual_seed(0)
    config = LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | settings)
    get_peft_model(CAUSAL.from_pretrained(source), config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "options", [{"scheme": f"w{bits}a16"} for bits in (3, 4)] + [{"scheme": "nvfp4", "activations": "none"}]
)
def test_with_16_bit_activations_no_channel_is_rescaled(options, llama, run, tmp_path):
    result, before = run(llama, **options), read_tensors(llama)
    assert result.method == "gptq"
    assert all(torch.equal(x, before[name]) for name, x in read_tensors(result.out).items() if name in before)
    adapter = save_adapter(llama, tmp_path / "adapter")
    assert bitpress.convert(adapter, tmp_path / "same", for_=result.out, log_level="error").rescaled == 0


def test_an_option_about_smoothing_asks_for_it(llama, run):
    assert run(llama, alpha=0.5).method == "awq+gptq"


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"lora_bias": True}),
        ("phi3", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        (
            "qwen3_moe",
            {"target_modules": ["v_proj"], "target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]},
        ),
        ("granitemoe", {"target_modules": ["o_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
@pytest.mark.parametrize("options", sampled(SMOOTHED, SMOOTHED[:1]), ids=label)
def test_a_rewritten_adapter_computes_the_same_on_the_smoothed_model(kind, settings, options, tmp_path, run):
    source = save_model(tmp_path / "source", kind, dtype=torch.float32, num_hidden_layers=2)
    adapter, dump = save_adapter(source, tmp_path / "adapter", **settings), tmp_path / "dump"
    out = run(source, dump=dump, dtype="float32", data=token_rows(8), **options).out
    done = CliRunner().invoke(app, ["convert", str(adapter), str(tmp_path / "fitted"), "--for", str(out)])
    assert done.exit_code == 0, done.output

    def smoothed():
        model = load(out)  # for its norms and its shape; the dump has the weights before rounding
        plain = (
            type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict()).requires_grad_(False)
        )
        for name, x in (item for file in dump.glob("smoothed-*") for item in load_file(file).items()):
            _place(plain, name, x)
        return plain

    wanted = logits(PeftModel.from_pretrained(CAUSAL.from_pretrained(source), adapter))
    assert relative_error(logits(PeftModel.from_pretrained(smoothed(), tmp_path / "fitted")), wanted) < 1e-4
    assert relative_error(logits(PeftModel.from_pretrained(smoothed(), adapter)), wanted) > 1e-2


def _place(model, name, values):
    stem, expert, rest = name.partition(".experts.")
    if expert:
        number, part = int(rest.split(".")[0]), rest.split(".")[1]
        experts = model.get_submodule(f"{stem}.experts")
        halves = dict(zip(("gate_proj", "up_proj"), experts.gate_up_proj[number].chunk(2), strict=True))
        halves.get(part, experts.down_proj[number]).copy_(values)
    elif "router.layer" not in name:  # Granite's, which `load` has renamed and filled
        model.get_parameter(name).copy_(values.T if model.config.model_type == "gpt2" and values.dim() == 2 else values)


def test_the_factors_outlast_a_conversion(llama, run, tmp_path):
    adapter, out = save_adapter(llama, tmp_path / "adapter"), run(llama, method="awq+gptq").out
    other = bitpress.convert(out, tmp_path / "gptq", format="gptq", log_level="error").out
    one, two = (bitpress.convert(adapter, x.with_suffix(".fitted"), for_=x, log_level="error") for x in (out, other))
    assert one.rescaled > 0
    torch.testing.assert_close(read_tensors(one.out), read_tensors(two.out))
    with pytest.raises(BitpressError, match="already fitted"):
        bitpress.convert(one.out, tmp_path / "twice", for_=out)


def test_an_adapter_that_cannot_be_fitted_is_refused(llama, moe, run, tmp_path):
    out, fitted = run(llama, scheme="w8a8").out, tmp_path / "fitted"
    cases = {
        "lora_magnitude_vector is no plain LoRA": save_adapter(llama, tmp_path / "dora", use_dora=True),
        "layernorm.weight is no plain LoRA": save_adapter(
            llama, tmp_path / "norm", modules_to_save=["input_layernorm"]
        ),
        "which the checkpoint lacks": save_adapter(
            moe, tmp_path / "other", target_modules=[], target_parameters=["down_proj"]
        ),
        "has no adapter_config.json": llama,
    }
    for message, adapter in cases.items():
        with pytest.raises(BitpressError, match=message):
            bitpress.convert(adapter, fitted, for_=out, log_level="error")
    with pytest.raises(OptionError, match="either --format"):
        bitpress.convert(out, fitted)
    (out / "bitpress_smoothing.json").unlink()
    with pytest.raises(BitpressError, match="no record of how it was smoothed"):
        bitpress.convert(tmp_path / "dora", fitted, for_=out, log_level="error")
    assert not fitted.exists()

import json

import pytest
import torch
import transformers
from readers import read_back
from safetensors.torch import save_file
from tiny import load_quantized, logits, quantization_config, read_tensors, sampled, save_model, weight_bytes
from typer.testing import CliRunner

import bitpress
from bitpress import BitpressError
from bitpress.cli import app

CT = "compressed-tensors"


@pytest.fixture
def convert(tmp_path):
    return lambda folder, format: (
        bitpress.convert(folder, tmp_path / f"{folder.name}-{format}", format=format, log_level="error").out
    )


@pytest.mark.parametrize("kind", sampled(["llama", "glm"], ["glm"]))
@pytest.mark.parametrize(
    ("options", "formats"),
    [
        ({"skip": "*.0.self_attn.o_proj"}, ["gptq", "awq"]),
        ({"asymmetric": True}, ["awq", "gptq"]),
        ({"scheme": "w3a16", "signed_scales": True}, ["gptq"]),
        ({"group_size": -1}, ["mlu", "gptq"]),
        ({"scheme": "w8a8"}, ["mlu"]),
        ({"scheme": "fp8", "activations": "static", "kv_cache": "fp8"}, ["modelopt"]),
        ({"scheme": "nvfp4"}, ["modelopt"]),
        ({"scheme": "w4a8", "activations": "static"}, ["modelopt"]),
    ],
    ids=str,
)
def test_a_round_trip_loses_nothing(kind, options, formats, request, run, convert, computed):
    first = folder = run(request.getfixturevalue(kind), **options).out
    for format in [*formats, CT]:
        folder = convert(folder, format)
        for name, (weight, _) in read_back(folder, format, computed).items():
            assert torch.equal(weight, computed[name].to(weight.dtype))
    before, after = read_tensors(first), read_tensors(folder)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[name].float(), after[name].float()) for name in before)
    old, new = quantization_config(first), quantization_config(folder)
    assert set(old.pop("ignore")) == set(new.pop("ignore"))
    assert old == new


def test_w4afp8_becomes_a_mixed_checkpoint_and_back(glm, run, convert):
    first = run(glm, scheme="w4a8", format="w4afp8").out
    assert weight_bytes(convert(convert(first, CT), "w4afp8")) == weight_bytes(first)


def test_towers_stay_exempt_in_transformers_spelling(tmp_path, run, convert):
    auto = transformers.AutoModelForImageTextToText
    source = save_model(tmp_path / "source", "llava", auto=auto, image_token_index=500)
    direct, converted = run(source).out, convert(run(source, format="gptq").out, CT)
    assert torch.equal(logits(load_quantized(converted, auto)), logits(load_quantized(direct, auto)))


def test_a_checkpoint_of_the_compressed_tensors_library(llama, tmp_path, convert):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model, folder = transformers.AutoModelForCausalLM.from_pretrained(llama), tmp_path / "theirs"
    apply_quantization_config(model, QuantizationConfig(config_groups={"W4A16_ASYM": ["Linear"]}, ignore=["lm_head"]))
    linears = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    for module in linears.values():
        low, high = module.weight.detach().unflatten(1, (-1, 128)).aminmax(dim=2)
        module.weight_scale.data, module.weight_zero_point.data = calculate_qparams(
            low, high, module.quantization_scheme.weights
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    wanted = read_back(folder, CT, linears)
    for name, (weight, _) in read_back(convert(folder, "awq"), "awq", linears).items():
        assert torch.equal(weight.bfloat16(), wanted[name][0])


def changed(folder, part, change):
    tensors = read_tensors(folder)
    name = f"model.layers.1.mlp.down_proj.{part}"
    save_file(tensors | {name: change(tensors.get(name))}, folder / "model.safetensors")
    return folder


def test_float16_scales_keep_their_bits_in_a_bfloat16_model(llama, run, convert):
    folder = changed(run(llama, format="gptq").out, "scales", lambda scales: scales * 1.003)
    name = "model.layers.1.mlp.down_proj"
    wanted = read_tensors(folder)[f"{name}.scales"].T.float()
    assert torch.equal(read_tensors(convert(folder, CT))[f"{name}.weight_scale"].float(), wanted)


@pytest.mark.parametrize(
    ("options", "change", "format", "message"),
    [
        ({"scheme": "w8a16"}, None, "awq", "cannot hold w8a16.*fits --format compressed-tensors or gptq"),
        ({"scheme": "nf4"}, None, CT, "cannot hold nf4"),
        ({"scheme": "aqlm-2x4"}, None, CT, "cannot hold aqlm-2x4"),
        ({}, None, CT, "already in"),
        ({}, None, "mlu", "with groups"),
        ({"group_size": -1, "signed_scales": True}, None, "mlu", "negative scales"),
        ({"scheme": "w8a8", "format": "mlu"}, None, CT, "cannot hold the input scales"),
        ({"format": "gptq"}, ("g_idx", lambda groups: groups.flip(0)), CT, "act-order"),
        ({"format": "awq"}, ("qzeros", torch.zeros_like), "gptq", "cannot hold the zero points"),
        ({}, ("weight_scale", lambda scales: scales * 1e-5), "gptq", "cannot hold the scales"),
        ({}, ("weight_g_idx", lambda _: torch.arange(256) % 2), "gptq", "scattered by act-order"),
        ({}, ("weight_offset", lambda _: torch.zeros(256)), "gptq", "has weight_offset"),
        ({}, ("weight_shape", lambda shape: shape[:1]), "gptq", "does not follow"),
    ],
)
def test_what_would_be_lossy_is_refused_and_leaves_nothing(
    llama, run, convert, tmp_path, options, change, format, message
):
    folder = run(llama, **options).out
    with pytest.raises(BitpressError, match=message):
        convert(changed(folder, *change) if change else folder, format)
    assert list(tmp_path.iterdir()) == [folder]


def test_the_command(llama, run, tmp_path):
    def command(*words):
        return CliRunner().invoke(app, ["convert", *map(str, words)])

    source = run(llama).out
    done = command(source, tmp_path / "awq", "--format", "AWQ", "--json")
    assert json.loads(done.stdout)["linears"] == 14
    assert (tmp_path / "awq" / "tokenizer.json").read_bytes() == (llama / "tokenizer.json").read_bytes()
    assert "--overwrite" in command(source, tmp_path / "awq", "--format", "gptq").stderr
    assert "bitpress quantize" in command(llama, tmp_path / "new", "--format", "awq").stderr

"""Checkpoints as they come: sharded, pickled, tied, already in 8 or 4 bits, or damaged."""

import json
import shutil

import pytest
import torch
from architecture_checks import check_output
from safetensors.torch import load_file, save_file
from tiny import decompress, load_quantized, make_model, quantization_config, read_tensors, save_model, weight_bytes

from bitpress import BitpressError

UP = "model.layers.1.mlp.up_proj.weight"


def rewrite(folder, changes=(), without=(), **config):
    tensors = load_file(folder / "model.safetensors") | dict(changes)
    save_file({k: v.contiguous().clone() for k, v in tensors.items() if k not in without}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def reshard(folder, belongs_in_second):
    tensors, index = load_file(folder / "model.safetensors"), {}
    (folder / "model.safetensors").unlink()
    for second, shard in enumerate(["a.safetensors", "b.safetensors"]):
        held = {name: tensor for name, tensor in tensors.items() if belongs_in_second(name) == second}
        save_file(held, folder / shard)
        index |= dict.fromkeys(held, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_checkpoints(llama, own_llama, run, zipped):
    torch.save(read_tensors(llama), own_llama / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (own_llama / "model.safetensors").unlink()
    out = run(own_llama).out
    assert weight_bytes(out) == weight_bytes(run(llama).out)
    assert not (out / "pytorch_model.bin").exists()


def test_a_pickle_never_runs_code(own_llama, run, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"weight": Payload()}, own_llama / "pytorch_model.bin")
    (own_llama / "model.safetensors").unlink()
    with pytest.raises(BitpressError, match="unsafe to unpickle"):
        run(own_llama)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("stored", ["embedding", "head", "both"])
def test_tied_embeddings_are_written_once(tmp_path, run, stored):
    source, name = save_model(tmp_path / "source", tie_word_embeddings=True), "model.embed_tokens.weight"
    embedding = read_tensors(source)[name]
    rewrite(source, {} if stored == "embedding" else {"lm_head.weight": embedding}, [name] * (stored == "head"))
    out = run(source).out
    assert "lm_head.weight" not in read_tensors(out)
    assert torch.equal(load_quantized(out).lm_head.weight, embedding)


def test_tensors_that_the_model_ignores_are_kept_and_declared(own_llama, run):
    extra = {"mtp.fc.weight": torch.randn(128, 256), "model.layers.2.mlp.up_proj.weight": torch.randn(256, 128)}
    result = run(reshard(rewrite(own_llama, extra), lambda name: name in extra), scheme="w8a16")
    check_output(own_llama, result.out)
    modules = {name.removesuffix(".weight") for name in extra}
    assert set(result.left["not used by the model class"]) == modules <= set(quantization_config(result.out)["ignore"])


@pytest.mark.parametrize("kind", ["block", "tensor", "channel", "exponents"])
def test_fp8_gives_the_same_as_its_decoded_weights(tmp_path, run, kind):
    source = save_model(tmp_path / "fp8", intermediate_size=320, num_hidden_layers=1)
    plain, encoded, decoded = shutil.copytree(source, tmp_path / "plain"), {}, {}
    for name, weight in ((k, v) for k, v in read_tensors(source).items() if "proj" in k):
        rows, columns = weight.shape
        height, width = {"tensor": (rows, columns), "channel": (1, columns)}.get(kind, (128, 128))
        exponents = torch.randint(115, 120, (-(-rows // height), -(-columns // width)), dtype=torch.uint8)
        scales = 2.0 ** (exponents.float() - 127) * (1 if kind == "exponents" else 1.37)
        spread = torch.kron(scales, torch.ones(height, width))[:rows, :columns]
        encoded[name] = (weight / spread).to(torch.float8_e4m3fn)
        decoded[name] = (encoded[name].float() * spread).bfloat16()
        suffix = "_scale" if kind in ("tensor", "channel") else "_scale_inv"
        encoded[name + suffix] = {"tensor": scales.squeeze(), "exponents": exponents}.get(kind, scales)
        encoded[name.replace("weight", "input_scale")] = torch.tensor(1.0)
    config = {"quant_method": "fp8", "weight_block_size": None if suffix == "_scale" else [128, 128]}
    reshard(rewrite(source, encoded, quantization_config=config), lambda name: "scale" in name)
    out = run(source, skip="*o_proj").out
    assert weight_bytes(out) == weight_bytes(run(rewrite(plain, decoded), skip="*o_proj").out)
    assert quantization_config(out)["quant_method"] == "compressed-tensors"


def test_mxfp4_gives_the_same_as_transformers_decoding(tmp_path, run):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = save_model(tmp_path / "mxfp4", "gpt_oss", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    plain, encoded, decoded = shutil.copytree(source, tmp_path / "plain"), {}, {}
    for name, weight in ((k, v) for k, v in read_tensors(source).items() if v.dim() == 3):
        experts, inputs, outputs = weight.shape
        blocks = torch.randint(0, 256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(117, 121, blocks.shape[:3], dtype=torch.uint8)
        encoded |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        decoded[name] = convert_moe_packed_tensors(blocks, scales).cpu()
    rewrite(source, encoded, without=decoded, quantization_config={"quant_method": "mxfp4"})
    rewrite(plain, decoded)
    assert weight_bytes(run(source, only="*").out) == weight_bytes(run(plain, only="*").out)
    torch.testing.assert_close(read_tensors(run(source).out), read_tensors(run(plain).out), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors"])
def test_other_quantized_sources_are_refused_by_name(own_llama, run, method):
    codes = {"model.layers.0.mlp.up_proj.qweight": torch.zeros(8, 8, dtype=torch.int32)}
    with pytest.raises(BitpressError, match=f"already quantized with {method}"):
        run(rewrite(own_llama, codes, quantization_config={"quant_method": method, "format": "pack-quantized"}))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (reshard(folder, UP.__eq__) / "b.safetensors").unlink(), "b.safetensors is missing"),
        (
            lambda folder: (path := folder / "model.safetensors").write_bytes(path.read_bytes()[:-9]),
            "model.safetensors is cut",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: rewrite(folder, without=[UP]), f"lacks {UP}"),
        (lambda folder: rewrite(folder, {UP: torch.zeros(8, 128)}), f"{UP} has the shape"),
        (lambda folder: rewrite(folder, {UP: torch.full((256, 128), torch.nan)}), f"{UP} in .* holds NaN"),
        (lambda folder: rewrite(folder, {"lm_head.weight": torch.full((512, 128), torch.inf)}), "lm_head.weight in"),
        (
            lambda folder: rewrite(folder, {UP: torch.zeros(256, 128).to(torch.float8_e4m3fn)}),
            "its scale .* is missing",
        ),
        (shutil.rmtree, "neither a folder nor a hub id"),
    ],
)
def test_a_damaged_source_is_named_and_leaves_no_model(own_llama, run, tmp_path, damage, message):
    damage(own_llama)
    with pytest.raises(BitpressError, match=message):
        run(own_llama, tmp_path / "new" / "out")
    kept = [path.name for path in (tmp_path / "new" / "out").glob("*")]  # the layer before a NaN, to carry on from
    assert kept == [".bitpress"] if "NaN" in message else not (tmp_path / "new").exists()


def test_dead_channels_zero_groups_and_one_short_row(tmp_path, run):
    model = make_model()
    with torch.no_grad():
        model.model.layers[0].input_layernorm.weight[:40] = 0
        model.model.layers[1].mlp.up_proj.weight[:, :128] = 0
    model.save_pretrained(tmp_path / "source")
    result = run(tmp_path / "source", data=[[5, 5, 5, 5]], asymmetric=True)
    assert all(tensor.isfinite().all() for tensor in decompress(result.out).values())
    assert len(result.starved) == result.linears


def test_float16_overflow_is_avoided_or_named(tmp_path, run):
    model = make_model(dtype=torch.float16)
    with torch.no_grad():
        model.model.layers[2].post_attention_layernorm.weight *= 5000
    model.save_pretrained(tmp_path / "source")
    assert all(tensor.isfinite().all() for tensor in decompress(run(tmp_path / "source").out).values())
    with pytest.raises(BitpressError, match=r"layers\.2\.mlp\.down_proj is not finite.*--dtype bfloat16"):
        run(tmp_path / "source", dtype="float16")


def test_a_weight_too_large_for_the_chosen_dtype_is_never_written(own_llama, run):
    rewrite(own_llama, {"lm_head.weight": torch.full((512, 128), 1e5).bfloat16()})
    with pytest.raises(BitpressError, match=r"lm_head\.weight overflows in torch\.float16"):
        run(own_llama, dtype="float16")

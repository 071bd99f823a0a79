"""Every scheme in every format that holds it, and what each format refuses."""

import json
import shutil

import pytest
import torch
import transformers
from readers import PAIRS, label, parts_of, read_back
from safetensors.torch import save_file
from tiny import (
    logits,
    make_tokenizer,
    quantization_config,
    read_tensors,
    relative_error,
    sampled,
    save_model,
    token_rows,
    weight_bytes,
)

from bitpress import BitpressError, OptionError
from bitpress.config.options import family
from bitpress.formats import FORMATS
from bitpress.model.lazy import LazyModel

CAUSAL = transformers.AutoModelForCausalLM
ROWS = token_rows().index_fill(1, torch.tensor(0), 1)  # with a BOS, so that no one-token rows are added


def test_the_pairs_are_all_there_are():
    """GGUF and MLX have tests of their own."""
    held = {(name, scheme) for name, format in FORMATS.items() for scheme in format.holds if not format.quantizes_ends}
    assert {(options["format"], family(options["scheme"])) for options in PAIRS} == held


@pytest.mark.parametrize("kind", sampled(["llama", "glm"], ["glm"]))  # which has a dense layer too
@pytest.mark.parametrize("options", PAIRS, ids=label)
def test_an_outside_reader_gets_the_numbers_that_were_computed(kind, options, request, run, computed):
    source = request.getfixturevalue(kind)
    if (kind, options["format"]) in (("llama", "w4afp8"), ("glm", "aqlm")):
        with pytest.raises(OptionError, match=r"cannot hold.* experts"):
            run(source, **options)
        return
    result, weights = run(source, only="*", **options), read_tensors(source)
    assert len(computed) == result.linears == (14 if kind == "llama" else 26)
    for name, (weight, factor) in read_back(result.out, result.format, computed).items():
        if (result.format, options.get("activations")) != ("mlu", "static"):  # whose scales include the input's
            assert torch.equal(weight, computed[name].to(weight.dtype)), name
        if torch.is_tensor(factor):
            assert relative_error(weight * factor, weights[f"{name}.weight"]) < (0.2 if "4" in result.scheme else 0.03)

    if "transformers" in result.engines and result.engines["transformers"] is None:
        model, report = CAUSAL.from_pretrained(result.out, output_loading_info=True)
        assert not report["missing_keys"]
        assert all(".experts." in name and name.endswith("input_scale") for name in report["unexpected_keys"])
        tolerance = {"w2a16": 0.9, "w3a16": 0.5, "w8a16": 0.06, "w8a8": 0.1, "fp8": 0.15}.get(result.scheme, 0.4)
        assert relative_error(logits(model), logits(CAUSAL.from_pretrained(source))) < tolerance


@pytest.mark.parametrize("kind", ["llama", "glm"])
@pytest.mark.parametrize(
    ("options", "shared"),
    [
        ({"scheme": "fp8", "activations": "static"}, ["weight_scale", "input_scale"]),
        ({"scheme": "fp8", "weight_scales": "tensor", "method": "rtn"}, ["weight_scale"]),
        ({"scheme": "nvfp4", "method": "awq+gptq"}, ["weight_global_scale", "input_global_scale"]),
        (
            {"scheme": "w4a8", "format": "modelopt", "method": "awq"},
            ["weight_scale_2", "input_scale", "pre_quant_scale"],
        ),
        ({"scheme": "w8a8", "format": "mlu", "per_expert_smoothing": True}, ["smooth"]),
    ],
    ids=str,
)
def test_fused_siblings_agree(kind, options, shared, request, run, tmp_path):
    source = shutil.copytree(request.getfixturevalue(kind), tmp_path / "source")
    weights = {name: x * 10 if "up_proj" in name or "k_proj" in name else x for name, x in read_tensors(source).items()}
    save_file(weights, source / "model.safetensors")
    tensors = read_tensors(run(source, **options).out)
    pairs = [
        (name, name.replace(first, other))
        for name in tensors
        for first, other in [("q_proj", "k_proj"), ("q_proj", "v_proj"), ("gate_proj", "up_proj")]
        if first in name and name.endswith(tuple(shared))
    ]
    assert len(pairs) >= 6 * len(shared)
    assert all(torch.equal(tensors[one], tensors[other]) for one, other in pairs)


@pytest.mark.parametrize(("scheme", "reach"), [("fp8", 448), ("w8a8", 127.5), ("nvfp4", 6 * 448)])
def test_static_scales_cover_the_smoothed_inputs(llama, run, tmp_path, scheme, reach):
    out = run(llama, scheme=scheme, activations="static", method="smoothquant", data=ROWS, dump=tmp_path / "dump").out
    model, tensors, amax = CAUSAL.from_pretrained(llama), read_tensors(out), {}
    model.load_state_dict(read_tensors(tmp_path / "dump"), strict=False)
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(lambda _, args, name=name: amax.update({name: args[0].abs().max().item()}))
    model(ROWS)
    assert len(amax) == 14
    for name, peak in amax.items():
        scale = 1 / tensors[f"{name}.input_global_scale"] if scheme == "nvfp4" else tensors[f"{name}.input_scale"]
        assert 0.97 < scale.item() * reach / peak < (2.06 if scheme == "nvfp4" else 1.03), name


def test_experts_that_saw_no_token_get_the_scales_of_the_others(tmp_path, run):
    source = save_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=1, num_local_experts=64)
    options = {"scheme": "w4a8", "format": "modelopt", "method": "awq+gptq", "per_expert_smoothing": True}
    result = run(source, data=token_rows(1, 8), **options)
    assert sum(not tokens for tokens in result.starved.values()) >= 3 * 48
    tensors = {name: x for name, x in read_tensors(result.out).items() if "experts" in name and "scale" in name}
    assert len(tensors) == 64 * 3 * 4
    assert all(((x > 0) & x.isfinite()).all() for x in tensors.values())
    assert len({x.item() for name, x in tensors.items() if name.endswith("down_proj.input_scale")}) == 1


@pytest.mark.parametrize("options", [{"method": "rtn"}, {"method": "smoothquant"}, {"format": "modelopt"}], ids=str)
def test_cache_scales_cover_the_keys_and_values(llama, run, tmp_path, options):
    settings = {"scheme": "fp8", "kv_cache": "fp8", "skip": "*layers.1.*", "data": ROWS} | options
    out = run(llama, dump=tmp_path / "dump", **settings).out
    model, tensors = CAUSAL.from_pretrained(llama), read_tensors(out)
    model.load_state_dict(read_tensors(tmp_path / "dump"), strict=False)
    for index, layer in enumerate(model(ROWS, use_cache=True).past_key_values.layers):
        for kind, cached in (("k", layer.keys), ("v", layer.values)):
            place = f"{kind}_proj." if "format" in options else ""
            share = tensors[f"model.layers.{index}.self_attn.{place}{kind}_scale"].item() * 448 / cached.abs().max()
            assert 0.97 < share < (2 if options.get("method") == "smoothquant" else 1.03)
    assert quantization_config(out)["kv_cache_scheme"]["type"] == "float"
    if "format" not in options:
        _, report = CAUSAL.from_pretrained(out, output_loading_info=True)
        assert not report["missing_keys"] | report["unexpected_keys"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "mlu", "skip": "*.0.*"}, "mlu cannot hold linears that are left.*fits --format compressed-tensors"),
        ({"format": "mlu", "group_size": 64}, "with groups; use --weight-scales channel"),
        ({"format": "mlu", "asymmetric": True}, "leave out --asymmetric"),
        ({"format": "awq", "scheme": "w8a16"}, "holds w4a16, not w8a16.*compressed-tensors or mlx or gptq or mlu"),
        ({"format": "compressed-tensors", "scheme": "nf4"}, "--format bitsandbytes"),
        ({"format": "modelopt", "scheme": "fp8", "activations": "dynamic"}, "use --activations static"),
        ({"format": "w4afp8", "scheme": "w4a8", "group_size": 64}, "groups of 128"),
        ({"format": "w4afp8", "scheme": "w4a8", "skip": "*.0.*"}, "no list of them"),
        ({"format": "gptq", "kv_cache": "fp8"}, "KV cache.*compressed-tensors"),
        ({"format": "gptq", "scale_dtype": "float32"}, "stores its scales in float16"),
        ({"scheme": "w8a8", "group_size": 64}, "use --weight-scales channel.*--format mlu"),
        ({"scheme": "w4a8", "signed_scales": True}, "only for integer weights with 16-bit activations"),
        ({"scheme": "nvfp4", "group_size": 64}, "always has groups of 16"),
        ({"scheme": "mxfp4", "activations": "static"}, "takes dynamic or none"),
        ({"activations": "dynamic"}, "w4a16 has no --activations"),
        ({"group_size": 64, "weight_scales": "tensor"}, "contradicts"),
        ({"alpha": 1.5}, "from 0 to 1"),
        ({"mlu_qzeros": True}, "is for --format mlu"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_work(glm, run, monkeypatch, options, message):
    monkeypatch.delattr(LazyModel, "load")
    with pytest.raises(OptionError, match=message):
        run(glm, **options)


def test_a_linear_that_text_never_reaches_gets_no_guessed_scale(tmp_path, run):
    auto, text = transformers.AutoModelForImageTextToText, {"cross_attention_layers": [1]}
    source = save_model(tmp_path / "source", "mllama", auto=auto, text_config=text)
    with pytest.raises(BitpressError, match=r"No text reaches .*layers\.1\..*--skip"):
        run(source, scheme="fp8", activations="static")
    run(source, scheme="fp8", activations="static", skip="*language_model*.layers.1.*")


@pytest.mark.parametrize(
    ("options", "engine", "reason"),
    [
        ({"scheme": "nf4"}, "transformers", "experts in the bitsandbytes format"),
        ({"scheme": "nvfp4"}, "transformers", "nvfp4 experts"),
        ({"scheme": "w8a8"}, "TensorRT-LLM", "takes for FP8"),
        ({"scheme": "w4a8", "group_size": 64}, "vLLM", "groups of 128"),
    ],
)
def test_the_run_and_the_card_name_the_engines_that_fail(glm, run, options, engine, reason):
    result = run(glm, **options)
    assert reason in result.engines[engine]
    warned = any(note.startswith(f"{engine} does not load") and reason in note for note in result.notes)
    assert warned == (options["scheme"] != "nvfp4")  # only of the format's usual engine, and of one that misreads it
    assert f"- {engine} does **not** load {result.engines[engine]}." in (result.out / "README.md").read_text()


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss", "llama4_text", "granitemoe", "qwen3_moe", "sarvam_moe"])
def test_without_data_no_block_is_loaded_and_the_weights_are_the_same(kind, tmp_path, run, monkeypatch):
    source = save_model(tmp_path / "source", kind, num_hidden_layers=2)
    options = {"scheme": "fp8", "weight_scales": "tensor", "method": "rtn"}
    by_block = read_tensors(run(source, activations="static", **options).out)
    monkeypatch.delattr(LazyModel, "load")
    streamed = read_tensors(run(source, **options).out)
    assert streamed.keys() == {name for name in by_block if not name.endswith("input_scale")}
    assert all(torch.equal(x.float(), by_block[name].float()) for name, x in streamed.items())


def test_nf4_has_no_more_error_than_bitsandbytes_own_and_trains(llama, run, computed):
    from bitsandbytes.functional import create_dynamic_map, dequantize_4bit, quantize_4bit
    from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training

    result, weights = run(llama, scheme="nf4", data=None), read_tensors(llama)
    assert (result.data, result.method) == (None, "rtn")
    for name, ours in computed.items():
        weight = weights[f"{name}.weight"].float()
        theirs = dequantize_4bit(*quantize_4bit(weight, quant_type="nf4", compress_statistics=True))
        assert relative_error(ours, weight) <= relative_error(theirs, weight)
    assert torch.equal(read_tensors(result.out)[f"{name}.weight.nested_quant_map"], create_dynamic_map())

    model = prepare_model_for_kbit_training(CAUSAL.from_pretrained(result.out), use_gradient_checkpointing=False)
    model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")).train()
    optimizer, rows, losses = torch.optim.AdamW(model.parameters(), 1e-2), token_rows(2, 32), []
    for _ in range(2):
        losses.append(model(rows, labels=rows).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]


@pytest.mark.parametrize("extra", sampled([{}, {"effort": "best"}], [{}]), ids=str)
def test_several_schemes_give_the_bytes_of_separate_runs(glm, run, tmp_path, extra):
    schemes = ["w4a16", "w8a8", "nf4", "nvfp4"]
    results = run(glm, tmp_path / "all", scheme=schemes, group_size=64, **extra)
    assert [result.out for result in results] == [tmp_path / "all" / scheme for scheme in schemes]
    for scheme, together in zip(schemes, results, strict=True):
        alone = run(glm, scheme=scheme, group_size=64 if scheme == "w4a16" else None, **extra)
        assert weight_bytes(together.out) == weight_bytes(alone.out), scheme
    again = run(glm, tmp_path / "all", scheme=["w8a8", "fp8"], **extra)
    assert [result.reused for result in again] == [True, False]


def test_mlu_has_its_side_files_and_one_smoothing_vector_for_all_experts(glm, run):
    out = run(glm, scheme="w8a8", format="mlu", method="smoothquant", alpha=0.5, mlu_qzeros=True, only="*").out
    config, tensors = json.loads((out / "quantize_config.json").read_text()), read_tensors(out)
    assert config == quantization_config(out)
    assert (config["quant_method"], config["input_quant_method"], config["smooth_value"]) == (
        "smoothquant",
        "per_token",
        0.5,
    )
    name = "model.layers.1.mlp.experts.0.down_proj"
    parts, info = parts_of(tensors, name), json.loads((out / "smooth_info.json").read_text())
    assert parts.keys() == {"qweight", "per_channel_scale", "smooth", "qzeros"}
    assert (len(info), info[f"{name}.weight"][0]) == (27, parts["per_channel_scale"].max())
    assert torch.equal(parts["smooth"], tensors[name.replace(".0.", ".3.") + ".smooth"])
    own = read_tensors(run(glm, scheme="w8a8", format="mlu", per_expert_smoothing=True, only="*").out)
    assert not torch.equal(own[f"{name}.smooth"], own[name.replace(".0.", ".3.") + ".smooth"])


def test_the_glm_job(tmp_path, run):
    source = save_model(tmp_path / "source", "glm4_moe", num_hidden_layers=5, moe_intermediate_size=128)
    make_tokenizer("{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}").save_pretrained(source)
    rows = [{"prompt": f"Why is {n} times {n} equal to {n * n}? " * 3} for n in range(12)]
    rows += [{"messages": [{"role": "user", "content": f"Count to {n}. " + "Slowly, please. " * n}]} for n in range(12)]
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    options = {"scheme": "w4a8", "method": "awq", "format": "modelopt", "skip": "*layers.[0-2].*"}
    result = run(source, data=tmp_path / "log.jsonl", **options)

    assert (result.data.rows, result.engines["TensorRT-LLM"]) == (24, "not checked")
    details = json.loads((result.out / "hf_quant_config.json").read_text())["quantization"]
    excluded, weights, tensors = details.pop("exclude_modules"), read_tensors(source), read_tensors(result.out)
    wanted = {"quant_algo": "W4A8_AWQ", "group_size": 128, "has_zero_point": False, "pre_quant_scale": True}
    assert details == wanted | {"kv_cache_quant_algo": None}
    assert {"lm_head", "model.layers.2.mlp.experts", "model.layers.0.self_attn.qkv_proj"} <= set(excluded)
    quantized = [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]
    assert (len(quantized), {name.split(".")[2] for name in quantized}) == (2 * (4 + 9 * 3), {"3", "4"})
    for name, (weight, factor) in read_back(result.out, "modelopt", quantized).items():
        assert factor.dtype == torch.bfloat16
        assert relative_error(weight * factor, weights.pop(f"{name}.weight")) < 0.25
    assert all(torch.equal(tensors[name], weight) for name, weight in weights.items())
    assert {name.removesuffix(".weight") for name in weights if name.endswith("_proj.weight")} <= set(excluded)

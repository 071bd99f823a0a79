"""`--target-size` and `--target-bits`: the measurement, the choice, and what is kept of both."""

import itertools
import json
import re
import tomllib

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from local_models import gguf_in, save_family
from properties import quick
from test_architectures import CAUSAL, DECODED, IMAGE_TEXT, LOADED, WITH_IMAGES
from tiny import edit_tensors, logits, relative_error, sampled, save_model, token_rows, weight_bytes

import bitpress
from bitpress import BitpressError, OptionError
from bitpress.formats.gguf.header import read_header
from bitpress.model.gradients import Backward
from bitpress.pipeline import sensitivity
from bitpress.planning.sizing import Sizing
from bitpress.planning.sizing.allocation import allocate, total

QUIET = {"log_level": "error", "device": "cpu"}


def types_of(result):
    return tomllib.loads((result.out / "recipe.toml").read_text())["types"]


@pytest.fixture
def harms(monkeypatch):
    """Fills with what was measured."""
    found, choose = {}, Sizing.choose
    monkeypatch.setattr(Sizing, "choose", lambda self, measured: found.update(measured) or choose(self, measured))
    return found


@quick
@given(st.lists(st.tuples(st.integers(1, 9), st.floats(0, 1)), min_size=1, max_size=5), st.floats(0, 1.2))
def test_the_choice_fits_and_is_within_one_step_of_the_best(units, share):
    sizes = {str(n): {str(bits): count * bits for bits in (2, 3, 4, 8)} for n, (count, _) in enumerate(units)}
    harm = {str(n): {bits: weight / 4 ** int(bits) for bits in sizes[str(n)]} for n, (_, weight) in enumerate(units)}
    room = sum(count for count, _ in units) * (2 + 6 * share)
    found = allocate(sizes, harm, room)
    every = [dict(zip(sizes, types, strict=True)) for types in itertools.product(*sizes.values())]
    smaller = (types for types in every if total(sizes, types) <= room - 4 * max(count for count, _ in units))
    assert total(sizes, found) <= room
    assert all(total(harm, found) <= total(harm, types) + 1e-12 for types in smaller)


@pytest.mark.parametrize("kind", sampled(["llama", "qwen3_moe", "gemma2", "gpt2", "granite"], ["qwen3_moe", "gemma2"]))
def test_streamed_gradients_are_those_of_the_whole_model(kind, run, tmp_path, monkeypatch):
    """With the first token for every label, so that both sides have one loss."""
    source, rows, found = (
        save_model(tmp_path / "m", kind, dtype=torch.float32, num_hidden_layers=2),
        token_rows(2, 20),
        [],
    )
    at_embeddings = Backward.at_embeddings
    monkeypatch.setattr(Backward, "at_embeddings", lambda self: found.append(at_embeddings(self)) or found[-1])
    monkeypatch.setattr(torch, "rand", lambda *shape, generator: torch.zeros(shape))
    run(source, format="mlx", target_bits=5, data=rows, no_eval=True, dtype="float32")

    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    weight = model.get_input_embeddings().weight
    model.get_output_embeddings().weight = torch.nn.Parameter(model.get_output_embeddings().weight.detach())
    (-model(rows).logits[:, :-1].log_softmax(-1)[..., 0].sum()).backward()
    assert relative_error(torch.zeros_like(weight).index_add_(0, *found[0]), weight.grad) < 1e-3


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_the_predicted_kl_is_near_the_measured_one(kind, run, tmp_path):
    source = save_model(tmp_path / "source", kind, dtype=torch.float32, num_hidden_layers=2)
    result = run(source, format="mlx", target_bits=5, data=token_rows(24, 96), samples=16)
    predicted = json.loads((result.out / "bitpress_report.json").read_text())["target"]["predicted_kl"]
    assert 0.4 < predicted / result.verdict.kl < 1.6


@pytest.mark.parametrize("kind", sampled([*LOADED, *DECODED, "mllama"], ["gpt_oss", "llama4_text", "mllama"]))
def test_every_unit_that_text_reaches_is_measured(kind, run, tmp_path, harms):
    auto = WITH_IMAGES if kind in IMAGE_TEXT else CAUSAL
    source = save_model(tmp_path / "source", kind, auto=auto, **IMAGE_TEXT.get(kind, {}))
    types = types_of(run(source, format="mlx", target_bits=5, only="*", no_eval=True, data=token_rows(2, 40)))
    assert all("layers.1." in name and kind == "mllama" for name in types.keys() - harms.keys())
    assert all(own["w2a16"] > own["w4a16"] > own["w8a16"] > 0 for own in harms.values())


def test_bits_go_where_they_matter_and_beat_one_type_of_that_size(own_llama, run):
    def change(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"] *= 8
        tensors["model.layers.0.mlp.down_proj.weight"] /= 50

    edit_tensors(own_llama, change)
    uniform = run(own_llama, data=token_rows(16), dtype="float32")
    sized = run(own_llama, data=token_rows(16), dtype="float32", target_bits=uniform.bits_per_weight, only="*layers*")
    types = types_of(sized)
    assert [types[f"model.layers.{n}.mlp.down_proj"] for n in (0, 1)] == ["w3a16", "w5a16"]
    assert sized.size_bytes <= uniform.size_bytes + 100
    assert sized.verdict.kl < 0.9 * uniform.verdict.kl
    assert sized.engines["vLLM"] is None
    loaded = transformers.AutoModelForCausalLM.from_pretrained(sized.out)
    assert relative_error(logits(loaded), logits(bitpress.load(sized.out, **QUIET))) < 0.02


@pytest.mark.parametrize(("family", "format"), [("llama", "gguf"), ("granitemoe", "gguf"), ("mixtral", "mlx")])
def test_the_files_fill_the_target_and_the_recipe_repeats_them(family, format, run, tmp_path):
    source = save_family(tmp_path / "source", family)
    size = int(1.05 * bitpress.plan(source, format=format, data=token_rows(), **QUIET).size_bytes)
    result = run(source, format=format, target_size=f"{size}B", no_eval=True)
    assert 0.98 * size <= sum(map(len, weight_bytes(result.out).values())) <= size
    assert len(set(types_of(result).values())) > 1
    assert weight_bytes(run(source, recipe=result.out / "recipe.toml", no_eval=True).out) == weight_bytes(result.out)
    assert bitpress.check(result.out, source=source, log_level="error").faults == []
    page = (result.out / "bitpress_report.html").read_text()
    assert "<polyline" in page
    assert all(name in page for name in types_of(result))


def test_an_edited_recipe_gives_its_types_and_a_target_chooses_the_rest(run, tmp_path):
    source, recipe = save_family(tmp_path / "source", "llama"), tmp_path / "recipe.toml"
    recipe.write_text('format = "gguf"\n[types]\n"model.layers.0.mlp.up_proj" = "q8_0"\n"model.embed_tokens" = "Q2_K"')
    for options in ({"method": "rtn"}, {"target_bits": 3.5}):
        path = gguf_in(run(source, recipe=recipe, no_eval=True, **options).out)
        tensors = read_header(path).tensors
        assert (tensors["blk.0.ffn_up.weight"].type, tensors["token_embd.weight"].type) == ("Q8_0", "Q2_K")
        assert re.fullmatch(r"source-\d\.\d\dbpw\.gguf", path.name)


def test_several_targets_share_one_measurement_and_a_finished_run_needs_none(llama, run, monkeypatch):
    passes, stages = [], sensitivity._Pass.stages
    monkeypatch.setattr(sensitivity._Pass, "stages", lambda self: passes.append(1) or stages(self))
    small, large = run(llama, target_bits=[3.5, "5"])
    assert (small.out.name, large.out.name, len(passes)) == ("3.5bit", "5bit", 1)
    assert small.bits_per_weight <= 3.5 < 4.5 < large.bits_per_weight <= 5
    assert large.verdict.kl < small.verdict.kl
    assert run(llama, small.out, target_bits=3.5).reused
    with pytest.raises(BitpressError, match=r"--target-bits was 3\.5"):
        run(llama, small.out, target_bits=4)
    assert len(passes) == 1
    assert not (small.out / ".bitpress").exists()


@pytest.mark.parametrize("phase", ["Measuring", "Quantizing"])
def test_an_interrupted_run_keeps_what_it_has_measured(phase, run, tmp_path, monkeypatch):
    source, priced, price = save_model(tmp_path / "source"), [], sensitivity._Pass._priced
    monkeypatch.setattr(sensitivity._Pass, "_priced", lambda self, x, *more: priced.append(x) or price(self, x, *more))
    options = {"format": "mlx", "target_bits": 4, "no_eval": True}
    whole, every = run(source, **options), list(priced)

    def stop(event):
        if event["phase"].startswith(phase) and event["layer"] == 3:
            raise KeyboardInterrupt

    priced.clear()
    with pytest.raises(KeyboardInterrupt):
        run(source, tmp_path / "stopped", progress=stop, **options)
    assert priced
    assert weight_bytes(run(source, tmp_path / "stopped", **options).out) == weight_bytes(whole.out)
    assert priced == every


def test_the_types_are_those_that_the_engine_loads(llama, moe, run):
    assert set(types_of(run(llama, engine="sglang", target_bits=5.5, no_eval=True)).values()) == {"w4a16", "w8a16"}
    result = run(moe, engine="vllm", target_bits=3.8, no_eval=True)
    assert result.engines["vLLM"] is None
    kinds = {name.rpartition(".")[2] for name in types_of(result)}
    assert kinds == {"qkv_proj", "o_proj", "experts", "embed_tokens", "lm_head"}
    assert "model.embed_tokens" not in types_of(run(llama, engine="transformers", target_bits=5, no_eval=True))


def test_what_text_never_reaches_is_not_taken_to_be_harmless(own_llama, run, harms):
    edit_tensors(own_llama, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].zero_())
    types = types_of(run(own_llama, target_bits=4.2, no_eval=True))
    assert "model.layers.0.mlp.gate_up_proj" not in harms
    assert types["model.layers.0.mlp.gate_up_proj"] != "w2a16"


def test_a_linear_with_faint_gradients_stays_near_the_others(own_llama, run):
    edit_tensors(own_llama, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].div_(1000))
    assert types_of(run(own_llama, target_bits=6, no_eval=True))["model.layers.0.mlp.down_proj"] in ("w4a16", "w5a16")


def test_the_least_size_that_a_refusal_names_can_be_reached(llama, run, tmp_path):
    with pytest.raises(OptionError, match="cannot be reached") as refusal:
        run(llama, tmp_path / "out", target_size="1KB")
    assert not (tmp_path / "out").exists()
    least = int(re.search(r"--target-size (\d+)B", str(refusal.value))[1])
    result = run(llama, target_size=least, no_eval=True)
    types = types_of(result)
    assert (types.pop("model.embed_tokens"), types.pop("lm_head"), {*types.values()}) == ("w4a16", "w3a16", {"w2a16"})
    assert sum(map(len, weight_bytes(result.out).values())) <= least


def test_fit_leaves_room_for_the_cache(tmp_path):
    sizes = {"hidden_size": 5120, "intermediate_size": 27648, "num_hidden_layers": 64, "num_attention_heads": 40}
    config = transformers.LlamaConfig(
        **sizes, num_key_value_heads=8, architectures=["LlamaForCausalLM"], dtype="bfloat16"
    )
    config.save_pretrained(tmp_path)
    forecast = bitpress.plan(tmp_path, format="mlx", target_size="fit", gpu="RTX4090", context=16384, **QUIET)
    room = 0.9 * 24 * 2**30 - 2 * 64 * 8 * 128 * 2 * 16384 - 1.5e9
    assert 0.98 * room < forecast.size_bytes <= room
    assert any("4.29 GB for the cache of 16,384 tokens" in note for note in forecast.notes)


@pytest.mark.parametrize(
    ("options", "recipe", "message"),
    [
        ({"target_size": "big"}, "", "--target-size is 'big'"),
        ({"target_bits": "3,5"}, "", "--target-bits is '3,5'"),
        ({"target_bits": []}, "", "--target-bits is empty"),
        ({"target_bits": 1}, "", r"The least is --target-bits 2\.\d\d"),
        ({"target_size": "fit", "gpu": "sm90"}, "", "needs a --gpu whose memory is known"),
        ({"target_size": "fit", "gpu": "T4", "context": 10**9}, "", "leaves nothing"),
        ({"target_bits": 4, "scheme": "fp8"}, "", "Leave out --scheme"),
        ({"target_bits": 4, "format": "gptq"}, "", "Leave out --scheme and --format"),
        ({"target_bits": 4, "scheme": ["w4a16", "w8a16"]}, "", "one --scheme at most"),
        ({"target_bits": 4, "method": "rtn"}, "", "measured on data"),
        ({"target_bits": 4}, "[[layers]]\nmatch = '*'", r"under \[types\]"),
        ({}, "[types]\n'model.layers.9.mlp.down_proj' = 'w8a16'", "no such matrices"),
        ({}, "[types]\n'model.layers.0.mlp.down_proj' = 'Q4_K'", "Use w2a16, w3a16"),
        ({}, "[types]\nmodel.layers.0.mlp.down_proj = 'w8a16'", "quote both sides"),
    ],
    ids=str,
)
def test_a_mistake_is_named_with_its_remedy(options, recipe, message, llama, run, tmp_path):
    (path := tmp_path / "recipe.toml").write_text(recipe)
    with pytest.raises(OptionError, match=message):
        run(llama, recipe=path, **options)

"""GGUF files, as the gguf package and bitpress's own commands read them. test_local_engines.py runs llama.cpp."""

import json
import os
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from local_models import FAMILIES, gguf_in, load_source, save_family
from properties import correlated, quick, statistics
from tiny import edit_tensors, logits, read_tensors, relative_error, sampled, token_rows, weight_bytes

import bitpress
from bitpress import BitpressError, OptionError
from bitpress.checkpoint.location import locate
from bitpress.checkpoint.source import Source
from bitpress.formats.gguf.blocks import pack
from bitpress.formats.gguf.header import read_header
from bitpress.formats.gguf.mixes import Mix
from bitpress.grids import GGML_TYPES
from bitpress.methods.gptq import factorize, gptq
from bitpress.methods.rtn import outer_scales_of, rtn, searched
from bitpress.planning.planner import Planner
from bitpress.planning.recipe import resolve
from bitpress.runtime.devices import CPU
from bitpress.runtime.progress import Progress

QUIET = {"log_level": "error"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("models") / "my model", "llama")


@pytest.fixture(scope="module")
def made(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("outputs") / "out"
    return bitpress.quantize(source, out, engine="llama.cpp", data=token_rows(), device="cpu", **QUIET)


def types_in(folder):
    return {name: entry.type for name, entry in read_header(gguf_in(folder)).tensors.items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", GGML_TYPES)
@settings(quick, max_examples=8)
@given(seed=st.integers(0, 99), size=st.sampled_from([1e-9, 1e-3, 1, 3e4]), method=st.sampled_from(["rtn", "gptq"]))
def test_gguf_decodes_every_type_to_the_solvers_numbers(kind, seed, size, method):
    torch.manual_seed(seed)
    grid, weight = GGML_TYPES[kind], torch.randn(1, 6, 512) * torch.randn(6, 512).exp() * size / 8
    weight[0, 0], weight[0, 1], weight[0, 2], weight[0, 3, :48] = 0, weight[0, 1].abs(), -size, 0
    outer = outer_scales_of(weight, grid)
    if method == "rtn":
        solved = rtn(weight, grid, outer)[0]
    else:
        solved = gptq(weight, factorize(statistics(correlated(64, 512)), grid), grid, outer)[0]
    decoded = gguf.dequantize(pack(solved).numpy(), gguf.GGMLQuantizationType[kind])
    assert torch.equal(torch.from_numpy(decoded), solved.dequantize())
    assert np.isfinite(decoded).all()


@pytest.mark.parametrize("kind", GGML_TYPES)
def test_each_type_is_as_exact_as_its_bits_allow_and_the_solver_does_better(kind):
    torch.manual_seed(0)
    grid, weight, inputs = GGML_TYPES[kind], torch.randn(32, 256), correlated(2048)
    nearest = searched(weight, grid).dequantize()
    assert relative_error(nearest, weight) < 1.6 * 2**-grid.bits
    solved = gptq(weight[None], factorize(statistics(inputs), grid), grid, outer_scales_of(weight[None], grid))
    errors = [relative_error(inputs @ one.T, inputs @ weight.T) for one in (solved[0].dequantize(), nearest)]
    assert errors[0] < 0.75 * errors[1]


@pytest.mark.parametrize("family", sampled(list(FAMILIES), ["llama", "gemma3", "phi3", "granitemoe", "deepseek_v3"]))
def test_every_family_comes_back_from_the_file_alone(family, run, tmp_path):
    source = save_family(tmp_path / "source", family)
    model = bitpress.load(run(source, scheme="Q8_0", method="rtn").out, dtype="float32", **QUIET)
    misses = (logits(model) - (wanted := logits(load_source(source)))).norm(dim=-1) / wanted.norm(dim=-1)
    assert misses.median() < 0.03  # a few tokens choose other experts


def test_the_output_is_a_file_a_card_and_a_modelfile(made, source):
    names = {path.name for path in made.out.iterdir()}
    assert {"my-model-Q4_K_M.gguf", "Modelfile", "README.md"} <= names
    assert not names & {"config.json", "tokenizer.json", "model.safetensors"}
    assert (made.out / "Modelfile").read_text() == "FROM ./my-model-Q4_K_M.gguf\n"
    assert "llama-server -m ./my-model-Q4_K_M.gguf" in (made.out / "README.md").read_text()
    reader = gguf.GGUFReader(gguf_in(made.out))
    assert made.size_bytes == sum(int(tensor.n_bytes) for tensor in reader.tensors)
    assert reader.fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_K_M
    types = types_in(made.out)
    assert (types["token_embd.weight"], types["blk.0.attn_q.weight"], types["output_norm.weight"]) == (
        "Q6_K",
        "Q4_K",
        "F32",
    )
    forecast = bitpress.plan(source, format="gguf", data=token_rows(), trial=True, **QUIET)
    assert (forecast.size_bytes, list(forecast.engines)) == (made.size_bytes, ["llama.cpp", "Ollama"])


def test_the_verdict_is_that_of_the_file(made, source):
    wanted, found = (logits(x).log_softmax(-1) for x in (load_source(source), bitpress.load(made.out, **QUIET)))
    by_hand = (wanted.exp() * (wanted - found)).sum(-1).mean().item()
    (verdict,) = bitpress.evaluate(source, made.out, data=token_rows(2, 40, seed=1), **QUIET).checkpoints.values()
    assert verdict.kl == pytest.approx(by_hand, rel=0.1)
    assert made.verdict.kl == pytest.approx(by_hand, rel=0.5)  # on other rows
    assert bitpress.check(gguf_in(made.out), source=source, engine="llama.cpp", **QUIET).faults == []


def test_a_ladder_and_a_split_file_hold_what_single_runs_do(made, source, run):
    low, same = run(source, scheme=["q2_k", "q4_k_m"], max_shard_size="300KB")
    assert low.verdict.kl > 3 * same.verdict.kl
    assert len(parts := list(same.out.glob("*-of-*.gguf"))) > 2
    assert all(part.stat().st_size <= 300_000 for part in parts)
    assert (same.out / "Modelfile").read_text().count("FROM") == len(parts)
    assert torch.equal(*(logits(bitpress.load(result.out, **QUIET)) for result in (made, same)))


@pytest.mark.parametrize("phase", ["Quantizing", "Quantizing the embeddings and the head", "Comparing"])
def test_a_stopped_run_resumes_to_the_same_bytes(phase, made, source, run, tmp_path):
    def stop(event):
        if event["phase"] == phase and (phase != "Quantizing" or event["layer"] == 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(source, out := tmp_path / "out", engine="llama.cpp", progress=stop)
    assert not list(out.glob("*.gguf"))
    resumed = run(source, out, engine="llama.cpp")
    assert resumed.resumed_layers == (1 if phase == "Quantizing" else 2)
    assert (weight_bytes(out), resumed.verdict) == (weight_bytes(made.out), made.verdict)


@pytest.mark.exhaustive
def test_two_ranks_write_one_file_and_its_recipe_repeats_the_run(made, source, run):
    shared = run(source, recipe=made.out / "recipe.toml", workers=2)
    assert types_in(shared.out) == types_in(made.out)
    assert shared.verdict.kl == pytest.approx(made.verdict.kl, rel=0.2)


def test_odd_widths_fall_back_and_a_recipe_or_skip_overrules_the_label(run, tmp_path):
    source = save_family(tmp_path / "source", "mistral", hidden_size=96, intermediate_size=80)
    (recipe := tmp_path / "recipe.toml").write_text("[[layers]]\nmatch = ['*.1.mlp.up*', '*embed*']\nscheme = 'q8_0'")
    result = run(source, scheme="q4_k_s", recipe=recipe, skip=["lm_head", "*.0.self_attn.o_proj"], effort="best")
    wanted = {"token_embd": "Q8_0", "output": "BF16", "blk.0.attn_output": "BF16", "blk.1.attn_output": "Q4_K"}
    wanted |= {"blk.0.ffn_up": "Q5_0", "blk.1.ffn_up": "Q8_0", "blk.0.attn_v": "Q5_1", "blk.0.ffn_down": "BF16"}
    assert {name: types_in(result.out)[f"{name}.weight"] for name in wanted} == wanted
    assert result.verdict.kl < 0.01


@pytest.mark.parametrize("format", ["gguf", "mlx"])
@pytest.mark.parametrize("keeps_both", [False, True])
def test_a_tied_matrix_is_written_once_as_the_embeddings(format, keeps_both, source, run, tmp_path):
    def as_head(tensors):
        tensors["lm_head.weight"] = (tensors.get if keeps_both else tensors.pop)("model.embed_tokens.weight").clone()

    edit_tensors(own := shutil.copytree(source, tmp_path / "source"), as_head)
    out = run(own, format=format, method="rtn").out
    assert not {"output.weight", "lm_head.weight"} & (types_in(out) if format == "gguf" else read_tensors(out)).keys()
    assert relative_error(logits(bitpress.load(out, **QUIET)), logits(load_source(source))) < 0.4


def test_a_label_favours_the_first_and_last_layers():
    mix = Mix(32, 0, 4, [f"blk.{n}.attn_v.weight" for n in range(32)])
    for role in ("attn_v", "ffn_down"):
        favoured = [n for n in range(32) if mix.type_of(f"blk.{n}.{role}.weight", 4096, "q4_k_m") == "Q6_K"]
        assert favoured == [0, 1, 2, 3, *range(6, 28, 3), 28, 29, 30, 31]


@pytest.mark.parametrize("family", ["granitemoe", "llama"])
def test_a_template_teaches_the_layout(family, run, tmp_path):
    source = save_family(tmp_path / "source", family)
    by_row = run(source, scheme="q4_0", method="rtn")
    template = _in_16_bits(source, tmp_path / "template.gguf")
    by_template = run(source, gguf_template=template, scheme="q4_0", method="rtn")
    tensors = (
        {x.name: x.data.tobytes() for x in gguf.GGUFReader(gguf_in(one.out)).tensors} for one in (by_row, by_template)
    )
    assert next(tensors) == next(tensors)
    assert str(tmp_path) not in (by_template.out / "bitpress.json").read_text()

    edit_tensors(source, lambda tensors: tensors["model.layers.1.self_attn.o_proj.weight"][3].mul_(2))
    with pytest.raises(BitpressError, match=r"layers\.1\.self_attn\.o_proj are not in the template"):
        run(source, gguf_template=template)
    with pytest.raises(BitpressError, match="no 16-bit model"):
        run(source, gguf_template=gguf_in(by_row.out))


def _in_16_bits(source, path):
    """What llama.cpp's converter would write, from our own arrangement."""
    options, (recipe,) = resolve({"format": "gguf", "method": "rtn"})
    blueprint = Planner(Source(locate(source, None)), options, [recipe], CPU).plan(recipe, Progress()).blueprint
    floats = dict.fromkeys(blueprint.types, "BF16")
    container = replace(blueprint, types=floats).container(path.parent, blueprint.source.specs, False)
    container.create()
    container.write(read_tensors(source))
    return container.paths[0].rename(path)


def _other_splitting(folder):
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = r"\p{N}{1,2}"
    (folder / "tokenizer.json").write_text(json.dumps(spec))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", model_type="helium"), "a helium model.*--gguf-template"),
        (lambda folder: edit_json(folder / "config.json", hidden_act="gelu"), "hidden_act silu, and this one has gelu"),
        (_other_splitting, "splits text as this one does.*--gguf-template"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "neither tokenizer.json nor tokenizer.model"),
    ],
)
def test_what_is_not_known_is_refused_before_any_work(damage, message, source, run, tmp_path):
    damage(own := shutil.copytree(source, tmp_path / "source"))
    with pytest.raises(BitpressError, match=message):
        run(own, tmp_path / "out", format="gguf")
    assert not (tmp_path / "out").exists()


def test_options_that_do_not_suit_are_refused(source, run):
    with pytest.raises(BitpressError, match="What works: --scheme q4_k_m"):
        run(source, engine="llama.cpp", scheme="w4a16")
    with pytest.raises(OptionError, match="KV cache"):
        run(source, format="gguf", kv_cache="fp8")
    with pytest.raises(OptionError, match="always has groups of 32"):
        run(source, scheme="q4_0", group_size=128)


def _scale_up(reader, times):
    (tensor,) = (x for x in reader.tensors if x.name == "blk.1.ffn_up.weight")
    tensor.data.view(np.float16)[:, :2] *= times


def _set(reader, key, value):
    reader.fields[key].parts[-1][0] = value


@pytest.mark.parametrize(
    ("damage", "name"),
    [
        (lambda reader: _scale_up(reader, np.nan), "blk.1.ffn_up.weight"),
        (lambda reader: _scale_up(reader, 100), "model.layers.1.mlp.up_proj"),
        (lambda reader: _set(reader, "llama.rope.freq_base", 5.0), "llama.rope.freq_base"),
        (lambda reader: _set(reader, "tokenizer.ggml.eos_token_id", 9999), "tokenizer.ggml.eos_token_id"),
        (lambda reader: reader.tensors[-1].field.parts[1].fill(ord("x")), "blk.1.ffn_up.weight"),
    ],
)
def test_check_names_the_damage(damage, name, made, source, tmp_path):
    damage(gguf.GGUFReader(file := shutil.copy(gguf_in(made.out), tmp_path), "r+"))
    faults = [fault.name for fault in bitpress.check(file, source=source, **QUIET).faults]
    assert any(fault.startswith(name) for fault in faults)
    if name == "llama.rope.freq_base":
        with pytest.raises(BitpressError, match=r"freq_base is 5\.0"):
            bitpress.evaluate(source, file, **QUIET)


@quick
@given(place=st.integers(0, 2000), byte=st.integers(0, 255), cut=st.booleans())
def test_a_damaged_header_gives_an_error_or_a_header(made, tmp_path_factory, place, byte, cut):
    data = bytearray(gguf_in(made.out).read_bytes())
    data[place] = byte
    (file := tmp_path_factory.getbasetemp() / "damaged.gguf").write_bytes(data)
    if cut:
        os.truncate(file, place)
    try:
        assert read_header(file).metadata
        assert not cut
    except BitpressError as error:
        assert "damaged.gguf" in str(error)

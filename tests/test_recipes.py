import json

import pytest
import torch
import transformers
from tiny import decompress, quantization_config, read_tensors, save_model, token_rows, weight_bytes
from typer.testing import CliRunner

import bitpress
from bitpress import OptionError
from bitpress.cli import app

MIXED = """
scheme = "w4a16"
group-size = 32
method = "awq+gptq"

[[layers]]
match = "*layers.0.mlp.down_proj"
scheme = "w8a16"
weight_scales = "channel"

[[layers]]
match = ["*.k_proj", "*layers.0.*.down_proj"]
scheme = "fp8"
method = "rtn"
"""


@pytest.fixture
def recipe(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_text(text, encoding)
        return tmp_path / "mine.toml"

    return write


@pytest.mark.parametrize("kind", ["llama", "glm"])
def test_layers_get_their_own_schemes(kind, request, run, recipe, computed):
    result = run(request.getfixturevalue(kind), recipe=recipe(MIXED))
    tensors, decoded = read_tensors(result.out), decompress(result.out)
    assert quantization_config(result.out)["format"] == "mixed-precision"
    assert tensors["model.layers.0.mlp.down_proj.weight_packed"].shape == (128, 256 // 4)
    assert tensors["model.layers.1.self_attn.v_proj.weight"].dtype == torch.float8_e4m3fn
    assert tensors["model.layers.1.self_attn.o_proj.weight_scale"].shape == (128, 4)
    assert any("also takes" in note and "q_proj" in note for note in result.notes)
    assert all(torch.equal(decoded[f"{name}.weight"], weight.bfloat16()) for name, weight in computed.items())
    if result.engines["transformers"] is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(result.out)
        model(token_rows())  # which unpacks it
        loaded = model.state_dict()
        assert all(torch.equal(loaded[name], weight) for name, weight in decoded.items() if "experts." not in name)
        if kind == "glm":
            wanted = decoded["model.layers.1.mlp.experts.2.down_proj.weight"]
            assert torch.equal(loaded["model.layers.1.mlp.experts.down_proj"][2], wanted)


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": MIXED},
        {"scheme": "w4a8", "format": "w4afp8"},
        {"scheme": "w8a8", "format": "mlu", "alpha": 0.7},
        {"scheme": "nf4"},
    ],
    ids=["mixed", "w4afp8", "mlu", "nf4"],
)
def test_the_saved_recipe_repeats_the_run(glm, run, recipe, tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in token_rows(9).tolist()))
    options = options | {"recipe": recipe(MIXED)} if "recipe" in options else options
    first = run(glm, data=tmp_path / "rows.jsonl", samples=3, seed=4, **options)
    again = bitpress.quantize(glm, tmp_path / "again", recipe=first.out / "recipe.toml", device="cpu")
    assert weight_bytes(again.out) == weight_bytes(first.out)
    assert (again.out / "recipe.toml").read_text() == (first.out / "recipe.toml").read_text()
    assert str(tmp_path) not in (first.out / "recipe.toml").read_text()


def test_flags_outrank_the_recipe_even_with_a_default_value(llama, recipe, tmp_path):
    path = recipe('scheme = "w8a16"\r\nmethod = "rtn"\r\ngroup_size = 32\r\n', "utf-8-sig")
    words = ["quantize", llama, tmp_path / "out", "--recipe", path, "--scheme", "w4a16", "--weight-scales", "channel"]
    result = json.loads(CliRunner().invoke(app, [*map(str, words), "--json"]).stdout)
    assert (result["scheme"], result["method"], result["group_size"]) == ("w4a16", "rtn", -1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scheme = w4a16", "cannot be read as TOML.*line 1"),
        ("trust_remote_code = true", "no place for trust_remote_code"),
        ("samples = 'many'", "--samples is 'many'"),
        ("[layers]\nmatch = '*'", r"under \[\[layers\]\]"),
        ("[[layers]]\nscheme = 'fp8'", "needs a glob"),
        ("[[layers]]\nmatch = '*'\nsamples = 3", "no place for samples"),
        ("[[layers]]\nmatch = 'down_proj'", "matches no linear"),
        ("[[layers]]\nmatch = '*o_proj'\nscheme = 'nf4'", "cannot hold nf4"),
        ("format = 'gptq'\n[[layers]]\nmatch = '*o_proj'\nscheme = 'w8a16'", "several schemes.*compressed-tensors"),
        ("x = " + "[" * 5000, "cannot be read as TOML"),
    ],
    ids=range(10),
)
def test_bad_recipes_are_named(llama, run, recipe, text, message):
    with pytest.raises(OptionError, match=message):
        run(llama, recipe=recipe(text))


def test_a_saved_recipe_leaves_the_same_odd_shapes_and_never_takes_a_name_for_text(tmp_path, run):
    source = save_model(tmp_path / "source", "qwen3_next", num_hidden_layers=1)
    first = run(source)
    assert "odd shape" in first.left
    assert weight_bytes(run(source, recipe=first.out / "recipe.toml").out) == weight_bytes(first.out)
    with pytest.raises(OptionError, match="rows passed in Python: no such file"):
        bitpress.quantize(source, tmp_path / "again", recipe=first.out / "recipe.toml")

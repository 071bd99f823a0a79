"""`plan`, and the engines' rules."""

import json
import shlex
import shutil
import string
import tomllib
from pathlib import Path

import pytest
import transformers
from tiny import quantization_config, save_model, token_rows
from typer.testing import CliRunner

import bitpress
from bitpress import BitpressError, OptionError
from bitpress.checkpoint.source import Stored
from bitpress.cli import app
from bitpress.formats import FORMATS
from bitpress.planning import engines


def plan(model, **options):
    return bitpress.plan(model, **{"device": "cpu", "log_level": "error"} | options)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The config of five layers of GLM-4.6, and nothing else."""
    sizes = {"hidden_size": 5120, "intermediate_size": 12288, "moe_intermediate_size": 1536, "vocab_size": 151552}
    heads = {"num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": 128}
    layers = {"num_hidden_layers": 5, "first_k_dense_replace": 3, "n_routed_experts": 160, "num_experts_per_tok": 8}
    transformers.Glm4MoeConfig(**sizes, **heads, **layers).save_pretrained(folder := tmp_path_factory.mktemp("glm"))
    return folder


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral", "gpt_oss", "gpt2", "granitemoe"])
def test_a_config_is_enough_to_know_what_a_run_makes(kind, tmp_path, run, monkeypatch):
    source, bare = save_model(tmp_path / "source", kind, num_hidden_layers=2), tmp_path / "bare"
    shutil.copytree(source, bare, ignore=shutil.ignore_patterns("*.safetensors"))
    result = run(source, method="rtn")
    monkeypatch.delattr(Stored, "read")
    for forecast in (plan(source, method="rtn"), plan(bare, method="rtn")):
        assert (forecast.size_bytes, forecast.left, forecast.linears) == (
            result.size_bytes,
            result.left,
            result.linears,
        )
        assert forecast.engines["transformers"].reason == result.engines["transformers"]


def test_costs_follow_the_job(large):
    few, many, free = plan(large, samples=8), plan(large, samples=512), plan(large, method="rtn")
    assert (few.tokens, many.tokens, free.tokens) == (8 * 2048, 512 * 2048, 0)
    assert free.seconds < few.seconds < many.seconds / 5
    assert free.memory_bytes < few.memory_bytes
    projection = plan(large, gpu="H100", samples=512).projection
    assert 0 < projection["seconds"] < many.seconds / 20
    assert 8e9 < projection["gpu_memory_bytes"] < 80e9


def test_w4a8_splits_by_expert_but_not_by_tensor(large):
    def command(words):
        done = CliRunner().invoke(app, ["plan", str(large), *shlex.split(f"{job} {words} --json --max-memory 1GB")])
        return done.exit_code, json.loads(done.stdout)

    job = "--scheme w4a8 --engine tensorrt-llm --gpu H200"
    code, forecast = command("--tp 8")
    fit = forecast["engines"]["TensorRT-LLM"]
    assert (code, forecast["format"], fit["tp_sizes"], fit["remedies"][0]) == (1, "modelopt", [1, 2, 4], "--ep 8")
    assert "experts.0.down_proj split 8 ways, which leaves 192" in fit["reason"]
    for remedy in fit["remedies"][:2]:
        code, forecast = command(remedy if "--tp" in remedy else f"--tp 8 {remedy}")
        assert (code, forecast["loads"], len(forecast["obstacles"])) == (0, None, 1)  # its loader was not run


@pytest.mark.parametrize(
    ("options", "reason", "remedy"),
    [
        ({"engine": "vllm", "tp": 8, "group_size": 128}, "not a multiple of 128", "--group-size 64"),
        ({"engine": "vllm", "format": "gptq", "asymmetric": True}, "symmetric", "--format compressed-tensors"),
        ({"engine": "vllm", "scheme": "w4a8", "gpu": "NVIDIA A100"}, "Hopper", "--scheme w4a16"),
        ({"engine": "vllm", "tp": 5}, "96 attention heads", "--tp 4"),
        ({"engine": "sglang", "scheme": "w3a16"}, "fewer than 4 bits", "--scheme w4a16"),
        ({"engine": "vllm", "gpu": "T4", "tp": 1, "only": "*layers.0.*"}, "more than it has", "--tp 2"),
        (
            {"engine": "transformers", "scheme": "nf4"},
            "bitsandbytes format",
            "--scheme w4a16 --format compressed-tensors",
        ),
    ],
    ids=str,
)
def test_a_refusal_comes_with_the_nearest_options_that_work(large, options, reason, remedy):
    forecast = plan(large, **options)
    (fit,) = (fit for name, fit in forecast.engines.items() if name.lower() == options["engine"])
    assert forecast.loads is False
    assert reason in fit.reason
    assert remedy in fit.remedies
    assert not any(set(one.split()) < set(other.split()) for one in fit.remedies for other in fit.remedies)


def test_quantize_picks_what_suits_the_engine_or_stops_first(llama, run, tmp_path):
    result = run(llama, engine="vllm", tp=2)
    assert (result.group_size, result.engines["vLLM"]) == (64, None)
    again = run(llama, recipe=result.out / "recipe.toml", data=token_rows())
    assert quantization_config(again.out) == quantization_config(result.out)
    assert run(llama, engine="tensorrt-llm", scheme="w4a8").format == "modelopt"
    assert run(llama, engine="vllm-mlu", scheme="w8a8").format == "mlu"
    with pytest.raises(BitpressError, match=r"vLLM does not load .*o_proj.* What works: --group-size 64"):
        run(llama, tmp_path / "refused", engine="vllm", tp=2, group_size=128)
    assert not (tmp_path / "refused").exists()
    with pytest.raises(OptionError, match="choose one of V100"):
        plan(llama, gpu="toaster")


@pytest.mark.parametrize("options", [{}, {"effort": "best"}, {"scheme": "nf4"}, {"scheme": ["fp8", "w4a16"]}], ids=str)
def test_a_trial_does_the_first_layer_of_each_kind(tmp_path, computed, options):
    source = save_model(tmp_path / "source", "glm4_moe", first_k_dense_replace=2)
    forecast = plan(source, trial=True, data=token_rows(), **options)
    forecast = forecast[0] if isinstance(forecast, list) else forecast
    assert {name.split(".")[2] for name in computed} == {"0", "2"}
    assert list(forecast.trial) == [0, 2]
    assert all(layer["seconds"] > 0 and 0 < layer["error"] < 0.2 for layer in forecast.trial.values())
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_every_rule_is_well_formed(glm, run, monkeypatch):
    data, facts, seen = tomllib.loads(Path(engines.__file__).with_name("rules.toml").read_text()), engines._facts, []
    monkeypatch.setattr(engines, "_facts", lambda *args: seen.extend(facts(*args)) or list(facts(*args)))
    run(glm, method="rtn")
    assert {engines._engine_of(one) for format in FORMATS.values() for one in format.readers} == data["versions"].keys()
    for rule in data["rule"]:
        named = {name for _, name, _, _ in string.Formatter().parse(rule["refuses"]) if name}
        assert {*rule.get("when", {}), *rule.get("needs", {}), *named} <= {"format", *seen[0][1]}
        assert rule["read_from"].keys() <= data["versions"].keys()
        assert rule.keys() <= {"read_from", "when", "needs", "refuses", "leave", "misreads"}

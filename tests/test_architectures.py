import json

import pytest
import torch
import transformers
from architecture_checks import check_output, check_ragged, check_smoothing, check_streaming
from safetensors.torch import save_file
from tiny import (
    decompress,
    load_quantized,
    logits,
    quantization_config,
    read_tensors,
    relative_error,
    sampled,
    save_model,
    token_rows,
    weight_bytes,
)

from bitpress import BitpressError
from bitpress.kernels import cpu, reference
from bitpress.kernels.int8 import Int8Linear
from bitpress.kernels.int8_avx2 import ByteLinear
from bitpress.kernels.int16 import Int16Linear
from bitpress.model import offload as offload
from bitpress.planning import schedule

CAUSAL, WITH_IMAGES = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText
# transformers' own loader reads these back quantized. For the others the check is tensor by tensor.
LOADED = (
    "llama qwen2 qwen3 mistral phi3 gemma2 gemma3_text gemma3n_text gemma4_text olmo2 cohere2 gpt_neox opt bloom "
    "starcoder2 lfm2 bamba falcon_h1 qwen3_5_text glm4_moe deepseek_v3 qwen3_moe qwen2_moe qwen3_5_moe_text "
    "qwen3_next mixtral olmoe jamba nemotron_h"
).split()
DECODED = "gpt2 falcon gpt_oss llama4_text granitemoe sarvam_moe mamba2".split()
IMAGE_TEXT = {
    "gemma3": {},
    "llava": {"image_token_index": 500},
    "smolvlm": {},
    "idefics3": {},
    "qwen3_5_moe": {},
    "mllama": {"text_config": {"cross_attention_layers": [1]}},
}


# Blocks that are built, stored or called in different ways.
DISTINCT = "llama phi3 gemma3n_text bloom bamba deepseek_v3 gpt2 gpt_oss llama4_text granitemoe mllama".split()


@pytest.mark.parametrize("kind", sampled([*LOADED, *DECODED, *IMAGE_TEXT], DISTINCT))
def test_architecture(kind, tmp_path, run):
    auto, source = WITH_IMAGES if kind in IMAGE_TEXT else CAUSAL, tmp_path / "source"
    save_model(source, kind, dtype=torch.float32, auto=auto, **IMAGE_TEXT.get(kind, {}))
    check_streaming(source, auto)
    assert check_ragged(source)
    assert check_smoothing(source, tmp_path, auto)

    result = run(source, scheme="w8a16", dtype="float32", only="*")
    check_output(source, result.out)
    check_output(
        source, run(source, scheme="w8a16", dtype="float32", effort="best", no_eval=True, only="*").out, tolerance=0.06
    )
    assert kind == "mllama" or all(tokens or "experts" in name for name, tokens in result.starved.items())
    if kind in IMAGE_TEXT:
        assert "vision or audio" in result.left
    assert result.engines["transformers"] in (None, "not checked") or kind in DECODED
    if kind not in DECODED:
        save_file(decompress(result.out), source / "model.safetensors")
        torch.testing.assert_close(logits(load_quantized(result.out, auto)), logits(auto.from_pretrained(source)))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2_moe", "gpt_oss", "llama4_text", "sarvam_moe"])
@pytest.mark.parametrize("dtype", sampled([torch.bfloat16, torch.float16], [torch.float16]))
def test_best_effort_on_ragged_rows(kind, dtype, tmp_path, run):
    source = save_model(tmp_path / "source", kind, dtype=dtype)
    rows = [row[:length] for row, length in zip(token_rows(), (96, 70, 70, 3), strict=True)]
    out = run(source, scheme="w8a16", effort="best", data=rows, only="*").out
    check_output(source, out, tolerance=0.08)  # aimed off the source's weights


@pytest.mark.parametrize("kind", sampled(["llama", "granite", "gemma2", "olmo2", "gpt_neox"], ["gemma2"]))
def test_more_effort_gives_less_error(kind, tmp_path, run):
    """The residual stream is plain, has a multiplier, has norms after or only after, or has parallel branches."""
    changes = {"residual_multiplier": 0.1} if kind == "granite" else {}
    source = save_model(tmp_path / "source", kind, initializer_range=0.08, **changes)
    rows, unseen = token_rows(144, 128), token_rows(16, 128, seed=1)
    wanted = CAUSAL.from_pretrained(source)(unseen).logits
    outputs = [
        run(source, method="rtn"),
        *(run(source, data=rows, samples=len(rows), method="gptq", effort=e) for e in ("balanced", "best")),
    ]
    nearest, balanced, best = (relative_error(load_quantized(one.out)(unseen).logits, wanted) for one in outputs)
    assert best < 0.995 * balanced
    assert balanced < nearest


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_experts_see_their_routed_tokens_only(kind, tmp_path, run):
    source = save_model(tmp_path / "source", kind, num_hidden_layers=1, num_local_experts=64)
    result = run(source, scheme="w8a16", data=token_rows(1, 7), only="*")
    check_output(source, result.out)
    for projection in ("gate_proj", "down_proj"):
        seen = [tokens for name, tokens in result.starved.items() if ".experts." in name and name.endswith(projection)]
        assert (len(seen), sum(seen)) == (64, 7 * 2)


def test_statistics_too_large_for_memory_are_gathered_in_several_runs(moe, run, squeeze):
    whole = run(moe).out
    squeeze(statistics=2**18)
    assert weight_bytes(run(moe).out) == weight_bytes(whole)


@pytest.mark.parametrize("kind", sampled(["llama", "gpt2", "olmo2", "zamba2", "gemma3n_text"], ["gpt2", "zamba2"]))
@pytest.mark.parametrize("options", [{}, {"scheme": "w3a16", "effort": "best"}], ids=str)
def test_activations_too_large_for_memory_wait_on_disk(kind, options, tmp_path, run, monkeypatch, squeeze):
    source, rows = save_model(tmp_path / "source", kind), [row[: 40 + n] for n, row in enumerate(token_rows(4))]
    whole = run(source, data=rows, only="*", **options).out
    squeeze(on_device=0)
    sizes, restore = [], offload.Offloaded.restore
    monkeypatch.setattr(offload.Offloaded, "restore", lambda self: (sizes.extend(map(len, self._saved)), restore(self)))
    assert weight_bytes(run(source, data=rows, only="*", **options).out) == weight_bytes(whole)
    assert 0 in sizes


@pytest.mark.parametrize("dtype", sampled([torch.bfloat16, torch.float32], [torch.float32]))
@pytest.mark.parametrize("kind", sampled(["qwen2", "gpt2"], ["gpt2"]))
def test_integer_products_leave_the_statistics_nearly_as_they_are(kind, dtype, tmp_path, run, monkeypatch):
    source, sizes = save_model(tmp_path / "source", kind, hidden_size=256, head_dim=64, dtype=dtype), []
    for place, integers in enumerate([None, Int8Linear, ByteLinear, Int16Linear]):
        monkeypatch.setattr(schedule, "fastest_integers", lambda *_, integers=integers, **__: integers)
        run(source, dump=tmp_path / str(place))
        sizes.append(torch.cat([x for name, x in read_tensors(tmp_path / str(place)).items() if "input_peaks" in name]))
    exact, *rough, fine = sizes
    assert all(0 < relative_error(fine, exact) < relative_error(one, exact) < 0.02 for one in rough)


def test_a_device_without_kernels_of_its_own_does_as_well(moe, run, monkeypatch):
    wanted = logits(CAUSAL.from_pretrained(moe))
    compiled = relative_error(logits(load_quantized(run(moe).out)), wanted)
    for kernel in ("add_moments", "cholesky", "extremes", "encode", "best_candidate", "sweep", "pack"):
        monkeypatch.setattr(cpu, kernel, getattr(reference, kernel))
    assert relative_error(logits(load_quantized(run(moe).out)), wanted) == pytest.approx(compiled, rel=0.15)


def test_routers_and_the_head_are_left_and_declared(tmp_path, run):
    result = run(save_model(tmp_path / "source", "qwen2_moe", num_hidden_layers=1))
    before, after = read_tensors(tmp_path / "source"), read_tensors(result.out)
    assert all(torch.equal(before[name], x) for name, x in after.items() if name in before and x.dim() > 1)
    routers = ["model.layers.0.mlp.gate", "model.layers.0.mlp.shared_expert_gate"]
    assert result.left == {"embedding": ["model.embed_tokens"], "router": routers, "output head": ["lm_head"]}
    assert quantization_config(result.out)["ignore"] == [*routers, "lm_head"]


def test_a_model_that_would_stay_mostly_unquantized_is_refused(tmp_path, run):
    source = save_model(tmp_path / "source", "jetmoe")
    with pytest.raises(BitpressError, match=r"Most of this model.*input_linear.*--only"):
        run(source)
    assert run(source, only="*").quantized_share < 0.5


@pytest.mark.parametrize(("kind", "message"), [("t5", "encoder-decoder"), ("no_such_kind", "no_such_kind")])
def test_other_kinds_of_model_are_refused(own_llama, run, kind, message):
    (own_llama / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(BitpressError, match=message):
        run(own_llama)


REMOTE_CODE = """
import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


class OwnConfig(PreTrainedConfig):
    model_type = "own"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(64, 4)
        self.experts = nn.ModuleList(nn.ModuleDict({"up_proj": nn.Linear(64, 64)}) for _ in range(4))

    def forward(self, hidden):
        choice = self.gate(hidden)[..., :3].argmax(-1)
        for index in choice.unique():
            hidden[choice == index] += self.experts[index].up_proj(hidden[choice == index])
        return hidden


class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(512, 64)
        self.layers = nn.ModuleList([Block(), Block()])
        self.post_init()

    def forward(self, input_ids, **_):
        hidden = self.embed_tokens(input_ids)
        for layer in list(self.layers) * self.config.rounds:
            hidden = layer(hidden)
        return hidden
"""


@pytest.fixture
def remote(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))

    def make(rounds):
        folder = tmp_path / f"remote{rounds}"
        folder.mkdir()
        (folder / "own.py").write_text(REMOTE_CODE)
        classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
        (folder / "config.json").write_text(json.dumps({"model_type": "own", "rounds": rounds, "auto_map": classes}))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
        CAUSAL.from_config(config, trust_remote_code=True).save_pretrained(folder)
        return folder

    return make


def test_remote_code_runs_only_on_request(remote, run):
    source = remote(rounds=1)
    with pytest.raises(BitpressError, match="--trust-remote-code"):
        run(source)
    result = run(source, scheme="w8a16", trust_remote_code=True)
    check_output(source, result.out)
    assert result.starved["layers.1.experts.3.up_proj"] == 0
    assert (result.out / "own.py").read_text() == REMOTE_CODE


def test_a_model_that_loops_over_its_layers_is_refused(remote, run):
    with pytest.raises(BitpressError, match="returns to layer 0"):
        run(remote(rounds=2), trust_remote_code=True)

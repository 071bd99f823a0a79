"""Checkpoints as trainers leave them: other heads, adapters, wrappers' names and stale files."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import (
    edit_tensors,
    make_model,
    make_tokenizer,
    read_tensors,
    relative_error,
    save_model,
    token_rows,
    weight_bytes,
)

import bitpress
from bitpress import BitpressError, QualityError

SCORES, BARE = transformers.AutoModelForSequenceClassification, transformers.AutoModel
QUIET = {"log_level": "error"}


def edit_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))


def outputs(model):
    with torch.no_grad():
        return model(input_ids=token_rows(1, 40, seed=1))[0].float()


@pytest.mark.parametrize(
    ("kind", "auto", "changes", "head"),
    [
        ("llama", SCORES, {"num_labels": 1, "pad_token_id": None}, "reward"),
        ("qwen3_moe", SCORES, {"num_labels": 3}, "classifier"),
        ("llama", transformers.AutoModelForTokenClassification, {}, "classifier"),
        ("mistral", BARE, {}, "embedding"),
        ("qwen3", BARE, {"tie_word_embeddings": True}, "embedding"),
        ("bert", BARE, {}, "embedding"),
        ("xlm-roberta", SCORES, {"num_labels": 1}, "reward"),
    ],
)
def test_any_head_is_kept_and_measured(kind, auto, changes, head, tmp_path, run):
    source = save_model(tmp_path / "source", kind, auto=auto, num_hidden_layers=2, **changes)
    result = run(source, scheme="w8a16", data=token_rows(40, 300), samples=4)
    assert (result.verdict.head, result.verdict.perplexity, result.auto_class) == (head, None, auto.__name__)
    assert result.verdict.output_error < 0.5
    wanted, (stock, report) = auto.from_pretrained(source), auto.from_pretrained(result.out, output_loading_info=True)
    assert not report["missing_keys"]
    for model in (stock, bitpress.load(result.out, device="cpu", **QUIET)):
        assert type(model) is type(wanted)
        assert relative_error(outputs(model), outputs(wanted)) < 0.1
    assert bitpress.check(result.out, source=source, **QUIET).faults == []
    assert bitpress.evaluate(source, result.out, data=token_rows(8), **QUIET).checkpoints[str(result.out)].passed


def test_a_ruined_reward_model_fails(tmp_path, run):
    source = save_model(tmp_path / "source", auto=SCORES, num_labels=1, num_hidden_layers=2)
    out = run(source, method="rtn").out
    edit_tensors(out, lambda tensors: tensors["score.weight"].neg_())
    (verdict,) = bitpress.evaluate(source, out, data=token_rows(), **QUIET).checkpoints.values()
    assert (verdict.kl < verdict.max_kl, verdict.passed, verdict.top1_agreement < 0.2) == (True, False, True)
    with pytest.raises(QualityError):
        run(source, max_kl=0)


@pytest.mark.parametrize(("auto", "changes"), [(SCORES, {"num_labels": 1}), (BARE, {})])
def test_the_head_is_told_from_the_tensors_if_the_config_is_stale(auto, changes, tmp_path, run):
    source = save_model(tmp_path / "source", auto=auto, num_hidden_layers=1, **changes)
    clean = run(source).out
    edit_config(source, architectures=["LlamaForCausalLM"])
    out = run(source).out
    assert weight_bytes(out) == weight_bytes(clean)
    assert type(bitpress.load(out, device="cpu", **QUIET)) is type(auto.from_pretrained(source))


def test_a_sentence_transformers_folder_comes_out_whole(tmp_path, run):
    from sentence_transformers import SentenceTransformer, models

    bare = save_model(tmp_path / "bare", "qwen3", auto=BARE, num_hidden_layers=2)
    tokenizer = make_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(bare)
    parts = [models.Transformer(str(bare)), models.Pooling(128, "mean"), models.Dense(128, 32), models.Normalize()]
    SentenceTransformer(modules=parts, device="cpu").save(str(source := tmp_path / "source"), create_model_card=False)
    out = run(source, scheme="w8a16").out
    found, wanted = (
        SentenceTransformer(str(x), device="cpu").encode(["a text"], convert_to_tensor=True) for x in (out, source)
    )
    assert relative_error(found, wanted) < 0.05
    (out / "2_Dense" / "model.safetensors").unlink()
    assert [fault.name for fault in bitpress.check(out, **QUIET).faults] == ["2_Dense/model.safetensors"]


def trained(folder, model, config, **saving):
    """Saves an adapter with random values, and returns the folder of the model that PEFT merges from the files."""
    adapted = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
            parameter += 0.02 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, **saving)
    return folder


def merged_by_peft(model, adapter, folder):
    peft.PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(folder)
    return folder


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | settings)


ADAPTERS = {
    "plain": ("llama", lora()),
    "patterns": ("llama", lora(use_rslora=True, rank_pattern={"q_proj": 8}, alpha_pattern={"up_proj": 3})),
    "dora": ("llama", lora(use_dora=True)),
    "biases": ("qwen2", lora(bias="all", target_modules=["q_proj", "o_proj"])),
    "ends": ("llama", lora(target_modules=["embed_tokens", "lm_head", "v_proj"], modules_to_save=["norm"])),
    "whole head": ("llama", lora(modules_to_save=["embed_tokens", "lm_head"])),
    "tokens": ("llama", lora(trainable_token_indices=[3, 5])),
    "transposed": ("gpt2", lora(target_modules=["c_attn", "c_fc"], fan_in_fan_out=True)),
    "experts": (
        "qwen3_moe",
        lora(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"]),
    ),
    "ia3": ("llama", peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])),
    "lokr": ("llama", peft.LoKrConfig(r=4, target_modules=["q_proj"])),
}


@pytest.mark.parametrize(("kind", "config"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_gives_the_bytes_of_what_peft_merges(kind, config, tmp_path, run):
    base = save_model(tmp_path / "base", kind, num_hidden_layers=2)
    load = transformers.AutoModelForCausalLM.from_pretrained
    adapter = trained(tmp_path / "adapter", load(base), config)
    result = run(adapter)
    assert weight_bytes(result.out) == weight_bytes(run(merged_by_peft(load(base), adapter, tmp_path / "merged")).out)
    assert not list(result.out.glob("adapter*"))
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in result.out.iterdir())


def test_an_adapter_may_bring_a_head_tokens_and_a_template(tmp_path, run):
    base = save_model(tmp_path / "base", num_hidden_layers=1, tie_word_embeddings=True)
    make_tokenizer().save_pretrained(base)
    reward = trained(tmp_path / "reward", SCORES.from_pretrained(base, num_labels=1), lora(task_type="SEQ_CLS"))
    merged = merged_by_peft(SCORES.from_pretrained(base, num_labels=1), reward, tmp_path / "merged")
    result = run(reward)
    assert weight_bytes(result.out) == weight_bytes(run(merged, tokenizer=base).out)
    assert (result.verdict.head, SCORES.from_pretrained(result.out).config.num_labels) == ("reward", 1)

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(520, mean_resizing=False)
    chat = trained(tmp_path / "chat", model, lora(modules_to_save=["embed_tokens", "lm_head"]))
    make_tokenizer("{{ messages }}").save_pretrained(chat)
    out = run(chat, scheme="w8a16", generate=2).out
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    assert relative_error(outputs(transformers.AutoModelForCausalLM.from_pretrained(out)), outputs(model)) < 0.03
    assert bitpress.check(out, source=chat, **QUIET).faults == []
    assert bitpress.plan(chat, method="rtn", scheme="w8a16", **QUIET).size_bytes == sum(
        x.nbytes for x in read_tensors(out).values()
    )


def test_where_an_adapters_base_is(llama, own_llama, tmp_path, run):
    adapter = trained(tmp_path / "adapter", transformers.AutoModelForCausalLM.from_pretrained(llama), lora())
    wanted = weight_bytes(run(adapter, method="rtn").out)
    assert wanted != weight_bytes(run(llama, method="rtn").out)
    edit_config(adapter, "adapter_config.json", base_model_name_or_path="/on/another/machine")
    with pytest.raises(BitpressError, match="name it with --base"):
        run(adapter, method="rtn")
    assert weight_bytes(run(adapter, method="rtn", base=llama).out) == wanted
    with pytest.raises(BitpressError, match="overlaps the source"):
        run(adapter, own_llama / "out", method="rtn", base=own_llama)
    with pytest.raises(BitpressError, match="--base is for an adapter"):
        run(llama, method="rtn", base=llama)
    with pytest.raises(BitpressError, match=r"does not fit its base.*--base"):
        run(adapter, method="rtn", base=save_model(tmp_path / "other", num_hidden_layers=1))

    for path in adapter.glob("adapter_*"):
        shutil.copy(path, own_llama)
    assert weight_bytes(run(own_llama, method="rtn").out) == wanted
    for changes in ({"init_lora_weights": "pissa"}, {"alora_invocation_tokens": [1]}):
        edit_config(own_llama, "adapter_config.json", **changes)
        with pytest.raises(BitpressError, match=r"changes the base|cannot be merged"):
            run(own_llama, method="rtn")


def rename(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        save_file({change(name): x for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})

    return edit


def with_stale_index(folder):
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    names = [*load_file(folder / "part.safetensors"), "lm_head.weight"]
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": dict.fromkeys(names, "part.safetensors")})
    )


LEFTOVERS = {
    "compiled": rename("_orig_mod.{}".format),
    "peft": rename(lambda name: "base_model.model." + name.replace("_proj.", "_proj.base_layer.")),
    "ddp": rename("module._orig_mod.{}".format),
    "lightning": rename("model.{}".format),
    "fsdp": rename(lambda name: name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp.")),
    "qlora": lambda folder: edit_config(
        folder, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True}
    ),
    "index": with_stale_index,
}


@pytest.mark.parametrize("edit", LEFTOVERS.values(), ids=LEFTOVERS)
def test_leftovers_give_the_bytes_of_the_clean_checkpoint(edit, tmp_path, run):
    source = save_model(tmp_path / "source", num_hidden_layers=1, tie_word_embeddings=True)
    clean = run(source, generate=2).out
    edit(source)
    out = run(source, generate=2).out
    assert weight_bytes(out) == weight_bytes(clean)
    assert (out / "config.json").read_text() == (clean / "config.json").read_text()


def as_eagle(folder):
    def change(tensors):
        del tensors["lm_head.weight"], tensors["model.norm.weight"]
        tensors["fc.weight"] = torch.ones(128, 256)

    edit_tensors(save_model(folder, num_hidden_layers=1), change)


def only(*names):
    def make(folder):
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text("{}")

    return make


OTHER_KINDS = {
    "draft model": as_eagle,
    "encoder-decoder": lambda folder: save_model(folder, "whisper", auto=transformers.AutoModelForSpeechSeq2Seq),
    "masked language model": lambda folder: save_model(folder, "xlm-roberta", auto=transformers.AutoModelForMaskedLM),
    "images or sound": lambda folder: save_model(folder, "vit", auto=BARE),
    "ZeRO-3": lambda folder: edit_tensors(save_model(folder), lambda x: x.update({"lm_head.weight": torch.ones(0)})),
    "only part of the model": lambda folder: edit_tensors(save_model(folder), lambda x: x.pop("lm_head.weight")),
    "without their scaling": lambda folder: edit_tensors(
        save_model(folder), lambda x: x.update({"a.lora_A.default.weight": torch.ones(1)})
    ),
    "GGUF": only("model.gguf", "config.json"),
    "Mistral's": only("params.json", "consolidated.safetensors"),
    "merge-weights": only("pytorch_model_fsdp_0/__0_0.distcp"),
    "zero_to_fp32": only("global_step9/x.pt", "config.json"),
    "folders: checkpoint-5": only("checkpoint-5/adapter_config.json"),
}


@pytest.mark.parametrize("what", OTHER_KINDS)
def test_what_is_not_quantized_is_refused_as_what_it_is(what, tmp_path, run):
    OTHER_KINDS[what](tmp_path / "source")
    with pytest.raises(BitpressError, match=what) as refusal:
        run(tmp_path / "source", method="rtn")
    assert "shard is missing" not in str(refusal.value)


def test_mistrals_own_tokenizer(tmp_path, draw):
    import mistral_common
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    whole = json.loads((Path(mistral_common.__file__).parent / "data" / "tekken_240718.json").read_text("utf-8"))
    whole["vocab"], whole["config"]["default_vocab_size"] = whole["vocab"][:1000], 2000
    (folder := tmp_path / "mistral").mkdir()
    (tekken := folder / "tekken.json").write_text(json.dumps(whole))
    make_model("mistral", num_hidden_layers=1).config.save_pretrained(folder)
    theirs, chat = MistralTokenizer.from_file(tekken), [{"role": "user", "content": "Why is it so?"}]
    wanted = [
        theirs.instruct_tokenizer.tokenizer.encode("It is so.", bos=True, eos=False),
        theirs.encode_chat_completion(ChatCompletionRequest(messages=chat)).tokens,
    ]
    for _ in ("alone", "beside tokenizer.json"):
        found = [draw([row], tokenizer=folder, vocabulary=2000).ids[0] for row in ("It is so.", {"messages": chat})]
        assert found == wanted
        converted = convert_tekken_tokenizer(str(tekken))
        converted.add_bos_token = True
        converted.save_pretrained(folder)

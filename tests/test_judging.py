"""`eval` and `check` judge a folder as an engine would load it: with its own config and its own tokenizer."""

import json
import re

import pytest
import torch
from tiny import edit_tensors, make_model, make_tokenizer, save_model, token_rows
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import bitpress
from bitpress import BitpressError

TEMPLATE = "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}{% endfor %}"


@pytest.fixture
def pair(tmp_path, run):
    source = save_model(tmp_path / "source", num_hidden_layers=2, initializer_range=0.1)
    make_tokenizer(TEMPLATE).save_pretrained(source)
    return source, run(source, scheme="w8a16", method="rtn").out


def faults(checkpoint, **options):
    return " ".join(
        f"{one.name} {one.problem}" for one in bitpress.check(checkpoint, log_level="error", **options).faults
    )


def divergence(source, out):
    return bitpress.evaluate(source, out, data=token_rows(), log_level="error").checkpoints[str(out)].kl


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_a_wrong_rotary_base_shows(pair):
    source, out = pair
    sound = divergence(source, out)
    edit_config(out, use_cache=False, pad_token_id=2, an_unknown_key=1)
    assert not faults(out, source=source)
    edit_config(out, rope_parameters={"rope_type": "default", "rope_theta": 10.0})
    assert divergence(source, out) > 100 * sound
    assert "config.json has rope_parameters" in faults(out, source=source)


@pytest.mark.parametrize("depth", [1, 3])
def test_a_wrong_depth_shows(pair, depth):
    source, out = pair
    edit_config(out, num_hidden_layers=depth)
    with pytest.raises(BitpressError, match=r"config\.json of out0"):
        divergence(source, out)
    assert f"num_hidden_layers {depth}" in faults(out, source=source)


def cut_short(folder):
    (folder / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes()[:1000])


def another_tokenizer(folder):
    words = ["the", "of", "and", *sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE).save_pretrained(folder)


def tiny_scales(folder):
    edit_tensors(folder, lambda tensors: [x.mul_(0.01) for name, x in tensors.items() if name.endswith("scale")])


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (cut_short, "tokenizer does not load"),
        (another_tokenizer, "tokenizer (gives other token ids|has no special token)"),
        (lambda folder: (folder / "chat_template.jinja").write_text(""), "chat template"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% for %}"), "chat template"),
        (tiny_scales, "scales make the weights over 40 times smaller"),
    ],
)
def test_damage_is_named_with_the_source_and_without(pair, damage, named):
    source, out = pair
    assert not faults(out) + faults(out, source=source)
    damage(out)
    assert re.search(named, faults(out))
    assert re.search(named, faults(out, source=source))
    if "tokenizer" in named:
        with pytest.raises(BitpressError, match="The tokenizer of out0"):
            divergence(source, out)


@pytest.mark.parametrize(
    "options",
    [{}, {"method": "rtn"}, {"method": "awq+gptq"}, {"scheme": "mxfp4", "method": "rtn"}, {"scheme": "nvfp4"}],
    ids=str,
)
def test_sound_outputs_of_a_model_with_outlier_channels_pass(options, tmp_path, run):
    model = make_model(num_hidden_layers=2, dtype=torch.float16).requires_grad_(False)
    for layer in model.model.layers:
        layer.input_layernorm.weight[:3] *= 300
        layer.post_attention_layernorm.weight[5:8] *= 300
    model.save_pretrained(source := tmp_path / "source")
    out = run(source, no_eval=True, **options).out
    assert not faults(out, source=source)
    edit_tensors(out, lambda tensors: tensors["model.layers.1.post_attention_layernorm.weight"].mul_(4))
    assert "model.layers.1 gives outputs" in faults(out, source=source)

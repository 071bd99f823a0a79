"""Tiny models and tokenizers of every family that GGUF and MLX are written for, wide enough for K-quants."""

import io
import json
from functools import cache

import sentencepiece
import torch
import transformers
from tiny import TEMPLATE, make_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from bitpress.calibration.sources import reserve
from bitpress.formats.gguf.vocabulary import PRE_TOKENIZERS

SIZE = 512
PATTERNS = {name: patterns for patterns, name in PRE_TOKENIZERS.items()}
TEXT = (
    "def f(x):\n\treturn x**2 + 1234567  # it's DONE\n\n    3.14159, 2024-01-09 \U0001f600\U0001f44d\U0001f3fd "
    "Grüße, Привет мир, 你好世界，こんにちは 안녕 مرحبا नमस्ते camelCaseWord/path\r\n"  # noqa: RUF001
)
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1 + n / 9 for n in range(32)]}
_GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
_GEMMA = {"query_pre_attn_scalar": 64, "layer_types": None}
_TWO_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
_FOUR = {"num_local_experts": 4}
_LATENT = {"head_dim": 16, "qk_nope_head_dim": 32, "n_routed_experts": 4, "n_group": 2}

# transformers' model_type, the pre-tokenizer (None for SentencePiece), and what differs from the usual tiny config.
FAMILIES = {
    "llama": ("llama", "smollm", {"rope_parameters": _LLAMA3, "tie_word_embeddings": True}),
    "mistral": ("mistral", None, {"sliding_window": None}),
    "mixtral": ("mixtral", None, {"sliding_window": None, **_FOUR}),
    "qwen2": ("qwen2", "qwen2", {"rope_parameters": _YARN}),
    "qwen2_moe": ("qwen2_moe", "qwen2", {"num_experts": 4}),
    "qwen3": ("qwen3", "qwen2", {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", "qwen2", {"num_experts": 4, "norm_topk_prob": True}),
    "gemma2": ("gemma2", None, _GEMMA),
    "gemma3": ("gemma3_text", None, _GEMMA | {"num_hidden_layers": 6, "rope_parameters": _TWO_ROPES}),
    "phi3": (
        "phi3",
        None,
        {
            "rope_parameters": _LONG | {"long_factor": _LONG["short_factor"]},
            "original_max_position_embeddings": 128,
            "sliding_window": None,
        },
    ),
    "granite": ("granite", "smollm", _GRANITE),
    "granitemoe": ("granitemoe", "smollm", _GRANITE | _FOUR),
    "granitemoeshared": ("granitemoeshared", "smollm", _GRANITE | _FOUR | {"shared_intermediate_size": 64}),
    "granite4": (
        "granitemoehybrid",
        "dbrx",
        _GRANITE
        | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope", "shared_intermediate_size": 256}
        | {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 8},
    ),
    "glm4_moe": ("glm4_moe", "dbrx", {"n_routed_experts": 4, "use_qk_norm": True, "routed_scaling_factor": 2.5}),
    "deepseek_v3": (
        "deepseek_v3",
        "deepseek-v3",
        _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
}


def save_family(folder, family, **changes):
    """Its weights are large enough for attention, and so for the order of its rows, to matter."""
    kind, pre, own = FAMILIES.get(family, (family, "gpt-2", {}))
    sizes = {"hidden_size": 256, "num_hidden_layers": 2, "initializer_range": 0.05, "eos_token_id": 2}
    sizes |= {"head_dim": 64} if hasattr(transformers.CONFIG_MAPPING[kind](), "head_dim") else {}
    model = make_model(kind, **json.loads(json.dumps(sizes | own | changes)))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.05)
    model.save_pretrained(folder)
    save_tokenizer(folder, pre, space_in_front="gemma" not in kind)
    return folder


def save_tokenizer(folder, pre, space_in_front=True):
    folder.mkdir(exist_ok=True)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE, "add_bos_token": pre is None}
    if pre is None:
        (folder / "tokenizer.model").write_bytes(_sentencepiece(space_in_front))
    else:
        (folder / "tokenizer.json").write_text(_byte_level(pre), "utf-8")
    settings["tokenizer_class"] = "PreTrainedTokenizerFast" if pre else "LlamaTokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _lines():
    return [*reserve().splitlines()[:20], *[TEXT] * 30]


@cache
def _byte_level(pre):
    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[pre]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = to_bytes, decoders.ByteLevel()
    # Trained with no splitting, so that it has merges which only the right pattern keeps from being used.
    special = ["<pad>", "<s>", "</s>", "[gMASK]", "<|user|>", "<|observation|>", "<|endoftext|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=SIZE - 8, special_tokens=special, initial_alphabet=to_bytes.alphabet(), show_progress=False
    )
    trainer.max_token_length = 5
    tokenizer.train_from_iterator(_lines(), trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    return tokenizer.to_str()


@cache
def _sentencepiece(space_in_front):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_lines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=SIZE - 8,
        byte_fallback=True,
        character_coverage=0.98,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=space_in_front,
        minloglevel=2,
    )
    return model.getvalue()


def load_source(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def gguf_in(folder):
    return min(folder.glob("*.gguf"))

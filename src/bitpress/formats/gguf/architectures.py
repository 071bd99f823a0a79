"""The architectures that bitpress writes without a template, and how llama.cpp names their hyperparameters."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...errors import BitpressError

USE_TEMPLATE = "Make a 16-bit file with llama.cpp's convert_hf_to_gguf.py, and pass it as --gguf-template."


class Unknown(BitpressError):
    """A model, or a part of one, whose place in a GGUF file bitpress does not know."""

    def __init__(self, what: str) -> None:
        super().__init__(f"bitpress does not know how llama.cpp stores {what}. {USE_TEMPLATE}")


class Row(NamedTuple):
    name: str
    """llama.cpp's."""
    keys: Mapping[str, str] = {}
    """Its keys beyond the `COMMON` ones, each with the attribute of transformers' config that holds the value."""
    fixed: Mapping[str, Any] = {"hidden_act": "silu"}
    """What llama.cpp takes for granted, so that the config has to agree."""
    ropes: tuple[str, ...] = ("default", "dynamic", "linear", "yarn")
    pairs_rotary: bool = False
    """Whether the two halves of each head of the queries and keys are interleaved."""
    norm_shift: float = 0
    period: int = 0
    """Every so many layers one has full attention, and the others a window."""
    largest_depth: int = 0
    """The depth of the model that scales its queries by the hidden size over the heads, and not by their width."""
    predicts_further: bool = False
    """Whether the file holds the layers that predict further tokens."""
    tokens: Mapping[str, str] = {}
    """Special tokens that the tokenizer's files do not name."""


COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
}
_LLAMA = {"vocab_size": "vocab_size"}
_ROUTED = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_ROUTED = _ROUTED | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}
_GROUPED = _QWEN_ROUTED | {
    "expert_count": "n_routed_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_shared_count": "n_shared_experts",
    "leading_dense_block_count": "first_k_dense_replace",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
}
_LATENT = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length_mla": "v_head_dim",
    "rope.dimension_count": "qk_rope_head_dim",
}
_GRANITE = _LLAMA | {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_SHARED = {"expert_shared_feed_forward_length": "shared_intermediate_size"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_GEMMA = _WINDOW | {
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}

_SILU = {"hidden_act": "silu"}
_GELU = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "use_bidirectional_attention": False}
_QWEN = _SILU | {"use_sliding_window": False, "attention_bias": False}
_ALL_SPARSE = _QWEN | {"decoder_sparse_step": 1, "mlp_only_layers": []}
_LLAMA_ROW = Row("llama", _LLAMA, ropes=("default", "dynamic", "linear", "yarn", "llama3"), pairs_rotary=True)
_GRANITE_ROW = _LLAMA_ROW._replace(name="granite", keys=_GRANITE)
_GRANITE_MOE_ROW = _LLAMA_ROW._replace(name="granitemoe", keys=_GRANITE | _ROUTED | _SHARED)
_GLM_TOKENS = {"bos": "[gMASK]", "eot": "<|user|>", "eom": "<|observation|>", "unk": "<|endoftext|>"}

# By transformers' model_type.
ARCHITECTURES = {
    "llama": _LLAMA_ROW,
    "mistral": _LLAMA_ROW,
    "mixtral": _LLAMA_ROW._replace(keys=_LLAMA | _ROUTED),
    "qwen2": Row("qwen2", fixed=_QWEN),
    "qwen2_moe": Row(
        "qwen2moe",
        _QWEN_ROUTED | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
        _ALL_SPARSE | {"norm_topk_prob": False},
    ),
    "qwen3": Row("qwen3", fixed=_QWEN),
    "qwen3_moe": Row("qwen3moe", _QWEN_ROUTED, _ALL_SPARSE | {"norm_topk_prob": True}),
    "gemma2": Row("gemma2", _GEMMA, _GELU, norm_shift=1, period=2, largest_depth=46),
    "gemma3_text": Row(
        "gemma3", _GEMMA, _GELU | {"attn_logit_softcapping": None}, norm_shift=1, period=6, largest_depth=62
    ),
    "phi3": Row("phi3", _WINDOW, ropes=("default", "longrope")),
    "granite": _GRANITE_ROW,
    "granitemoe": _GRANITE_MOE_ROW,
    "granitemoeshared": _GRANITE_MOE_ROW,
    "granitemoehybrid": _GRANITE_MOE_ROW._replace(fixed=_SILU | {"position_embedding_type": "rope"}),
    "glm4_moe": Row("glm4moe", _GROUPED, predicts_further=True, tokens=_GLM_TOKENS),
    "deepseek_v3": Row("deepseek2", _LLAMA | _GROUPED | _LATENT, _SILU | {"rope_interleave": True}),
}


def row_for(config: Any) -> Row:
    """`config` is that of the text model. One that llama.cpp would compute otherwise is refused."""
    if (row := ARCHITECTURES.get(config.model_type)) is None:
        raise Unknown(f"a {config.model_type} model")
    if not type(config).__module__.startswith("transformers."):
        raise Unknown(f"a {config.model_type} model that runs code of its own")
    kinds = getattr(config, "layer_types", None) or []
    if any("attention" not in kind or "linear" in kind for kind in kinds):
        raise Unknown(f"the state-space layers of {config.model_type}")
    if row.name == "granitemoe" and not config.num_local_experts:
        row = _GRANITE_ROW._replace(
            keys=_GRANITE | {"feed_forward_length": "shared_intermediate_size"}, fixed=row.fixed
        )
    for name, value in assumed(row, config).items():
        if (found := getattr(config, name, value)) != value and (found or value):
            raise BitpressError(
                f"llama.cpp computes {row.name} models with {name} {value}, and this one has {found}. "
                "Use another --format."
            )
    return row


def assumed(row: Row, config: Any) -> dict[str, Any]:
    """The settings that no key holds."""
    if not row.period:
        return dict(row.fixed)
    depth, hidden = config.num_hidden_layers, config.hidden_size
    return {
        **row.fixed,
        "layer_types": ["sliding_attention" if (n + 1) % row.period else "full_attention" for n in range(depth)],
        "query_pre_attn_scalar": hidden // config.num_attention_heads
        if depth == row.largest_depth
        else config.head_dim,
    }

"""From transformers' config to llama.cpp's keys, and back."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from gguf import ExpertGatingFuncType
from torch import Tensor

from .architectures import ARCHITECTURES, COMMON, Row, Unknown, assumed

Values = dict[str, Any]
"""By their keys, without the architecture's name in front. The type in Python is the type in the file."""

_FLOATS = ("epsilon", "scale", "softcapping", "factor", "freq_base", "_swa", "_fast", "_slow", "multiplier")
_SCALING = {
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_DIVISORS, _LONG, _SHORT = "rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"


def hyperparameters(row: Row, config: Any, further: int) -> tuple[Values, dict[str, Tensor]]:
    """The keys, and the tensors that describe rotary scaling. `further` layers predict further tokens."""
    values = {key: getattr(config, name, None) for key, name in {**COMMON, **row.keys}.items()}
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    rotated = int(head * rope.get("partial_rotary_factor", 1))
    if row.pairs_rotary or rotated != head or row.name == "phi3":
        values["rope.dimension_count"] = rotated
    if "n_routed_experts" in row.keys.values():
        values["expert_gating_func"] = int(ExpertGatingFuncType.SIGMOID)
    if row.name == "deepseek2":  # attention runs on the latent vector, as on one wide head
        values["attention.head_count_kv"] = 1
        values["attention.key_length"] = config.kv_lora_rank + config.qk_rope_head_dim
        values["attention.value_length"] = config.kv_lora_rank
        values["attention.key_length_mla"] = config.qk_nope_head_dim + config.qk_rope_head_dim
    if row.name == "phi3":
        values["attention.sliding_window"] = config.sliding_window or 0
        values["rope.scaling.original_context_length"] = config.original_max_position_embeddings
    if row.predicts_further:
        values |= {"block_count": config.num_hidden_layers + further, "nextn_predict_layers": further}
    values["rope.freq_base_swa"] = config.rope_parameters.get("sliding_attention", {}).get("rope_theta")
    scaling, tensors = _rope(row, rope, rotated, config.max_position_embeddings)
    given = {key: value for key, value in (values | scaling).items() if value is not None}
    return {key: float(value) if key.endswith(_FLOATS) else value for key, value in given.items()}, tensors


def _rope(row: Row, rope: Mapping[str, Any], rotated: int, context: int) -> tuple[Values, dict[str, Tensor]]:
    kind, values = rope["rope_type"], {"rope.freq_base": rope["rope_theta"]}
    same_throughout = kind == "longrope" and rope["long_factor"] == rope["short_factor"]
    if "llama3" in row.ropes and same_throughout and rope.get("attention_factor") == 1:
        return values, {_DIVISORS: torch.tensor(rope["long_factor"]).float()}
    if kind not in row.ropes:
        raise Unknown(f"the {kind} rotary scaling of a {row.name} model")
    trained = rope.get("original_max_position_embeddings") or context
    if kind in ("linear", "yarn"):
        values |= {f"rope.scaling.{key}": rope.get(name) for key, name in _SCALING.items()}
        values["rope.scaling.type"] = kind
        values["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"] / 10 if rope.get("mscale_all_dim") else None
    elif kind == "llama3":
        # Waves that turn often within the trained context keep their frequency, and the slowest are stretched in full.
        turns = trained / (2 * math.pi) * rope["rope_theta"] ** -(torch.arange(0, rotated, 2).double() / rotated)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return values, {_DIVISORS: (1 / (kept + (1 - kept) / rope["factor"])).float()}
    elif kind == "longrope":
        stretch = max(rope.get("factor") or context / trained, 1)
        gain = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(trained))
        tensors = {_LONG: rope["long_factor"], _SHORT: rope["short_factor"]}
        return values | {"rope.scaling.attn_factor": gain}, {k: torch.tensor(x).float() for k, x in tensors.items()}
    return values, {}


def config_from(
    name: str, values: Values, shapes: Mapping[str, tuple[int, ...]], read: Callable[[str], Tensor]
) -> dict[str, Any] | None:
    """The config.json of a model that computes what llama.cpp does with this file, if there is a row for one."""
    kind = next((kind for kind, row in ARCHITECTURES.items() if row.name == name), None)
    if kind is None:
        return None
    if name == "llama" and values.get("expert_count"):
        kind = "mixtral"
    if name == "granitemoe" and values.get("expert_shared_feed_forward_length"):
        kind = "granitemoeshared"
    row = ARCHITECTURES[kind]
    config = {attribute: values[key] for key, attribute in {**COMMON, **row.keys}.items() if key in values}
    config["num_hidden_layers"] -= values.get("nextn_predict_layers", 0)
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    config |= {"vocab_size": shapes["token_embd.weight"][0], "tie_word_embeddings": "output.weight" not in shapes}
    config |= {"attention_bias": "blk.0.attn_q.bias" in shapes, "mlp_bias": "blk.0.ffn_up.bias" in shapes}
    config |= {"use_qk_norm": "blk.0.attn_q_norm.weight" in shapes, "pad_token_id": None}
    config |= {attribute: None for attribute in ("sliding_window", "q_lora_rank") if not config.get(attribute)}
    if name in ("deepseek2", "glm4moe"):
        if values.get("expert_gating_func") != ExpertGatingFuncType.SIGMOID:
            return None
        config = {"n_group": 1, "topk_group": 1, "norm_topk_prob": False, "routed_scaling_factor": 1.0} | config
    if name == "deepseek2":
        config["num_key_value_heads"], config["head_dim"] = config["num_attention_heads"], config["qk_rope_head_dim"]
        config["qk_nope_head_dim"] = values["attention.key_length_mla"] - config["qk_rope_head_dim"]

    rope = _rope_from(values, {key: read(key).tolist() for key in (_DIVISORS, _LONG, _SHORT) if key in shapes})
    rope["partial_rotary_factor"] = values.get("rope.dimension_count", config["head_dim"]) / config["head_dim"]
    config["original_max_position_embeddings"] = rope.get("original_max_position_embeddings")
    if name == "gemma3":
        local = {"rope_type": "default", "rope_theta": values.get("rope.freq_base_swa", 10000.0)}
        rope = {"full_attention": rope, "sliding_attention": local}
    return config | assumed(row, SimpleNamespace(**config)) | {"model_type": kind, "rope_parameters": rope}


def _rope_from(values: Values, factors: Mapping[str, list[float]]) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": values.get("rope.freq_base", 10000.0)}
    trained = {
        "original_max_position_embeddings": values.get("rope.scaling.original_context_length", values["context_length"])
    }
    if factors:  # longrope takes any divisors, so Llama 3's too
        long, short = (factors.get(key) or factors[_DIVISORS] for key in (_LONG, _SHORT))
        gain = {"attention_factor": values.get("rope.scaling.attn_factor", 1.0), "factor": 1.0}
        return rope | trained | gain | {"rope_type": "longrope", "long_factor": long, "short_factor": short}
    if values.get("rope.scaling.type") in ("linear", "yarn"):
        rope |= {
            name: values[f"rope.scaling.{key}"] for key, name in _SCALING.items() if f"rope.scaling.{key}" in values
        }
        rope["rope_type"] = values["rope.scaling.type"]
        if multiplier := values.get("rope.scaling.yarn_log_multiplier"):
            rope["mscale"] = rope["mscale_all_dim"] = 10 * multiplier
    return rope

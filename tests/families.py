"""The models and the options that the engines' loaders are tried on."""

import torch
import transformers
from readers import PAIRS
from tiny import edit_tensors, make_model

CAUSAL, WITH_IMAGES = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText

DENSE = "llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 granite granitemoehybrid glm4 gpt_neox gpt2 falcon".split()
EXPERTS = (
    "mixtral qwen2_moe qwen3_moe qwen3_next qwen3_5_moe_text granitemoe glm4_moe deepseek_v3 olmoe gpt_oss llama4_text"
).split()
VISION = "gemma3 llava qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 qwen3_5_moe llama4 idefics3".split()
FAMILIES = [*DENSE, *EXPERTS, *VISION]

# The narrowest that every kernel takes: vLLM's W4A8 experts want multiples of 256.
_WIDTHS = {
    256: "hidden_size n_embd moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size",
    128: "q_lora_rank kv_lora_rank linear_key_head_dim linear_value_head_dim",
    64: "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim",
    4: "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer",
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_TEXT = {
    "granitemoehybrid": {
        "layer_types": ["attention"] * 2,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "mamba_d_head": 128,
    },
    "llama4_text": {"num_experts_per_tok": 1, "attention_chunk_size": 128},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl_moe_text": {"rope_parameters": _MROPE, "norm_topk_prob": True, "moe_intermediate_size": 512},
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "qwen3_next": _HYBRID,
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "falcon": {"ffn_hidden_size": 1024},
    "gpt2": {"activation_function": "gelu"},
    "glm4_moe": {"head_dim": 64},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "olmoe": {"num_key_value_heads": 4},
}
_TOWER = {"out_hidden_size": 256, "deepstack_visual_indexes": [0], "fullatt_block_indexes": [1], "depth": 2}
_TOWER |= {
    "hidden_act": "gelu",
    "vision_output_dim": 256,
    "projector_input_dim": 256,
    "projector_output_dim": 256,
    "num_hidden_layers": 2,
}

SECOND_LAYER = "*[r.][sh].1.*"  # `layers.1.` or `.h.1.`, but not `experts.1.`
MIXED = f"""
[[layers]]
match = "{SECOND_LAYER}"
scheme = "w8a16"
"""
CASES = [
    *(options for options in PAIRS if options["format"] != "mlu" and "method" not in options),
    {"scheme": "w4a16", "format": "compressed-tensors", "asymmetric": True},
    {"scheme": "w4a16", "format": "compressed-tensors", "weight_scales": "channel"},
    {"scheme": "w8a16", "format": "compressed-tensors", "weight_scales": "channel"},
    {"scheme": "w4a16", "format": "compressed-tensors", "recipe": MIXED},
    *({"scheme": "w4a16", "format": "compressed-tensors", "also": part} for part in ("embeddings", "head", "towers")),
    {"scheme": "w4a16", "format": "compressed-tensors", "also": "head,towers", "recipe": MIXED},
    *({"scheme": "fp8", "format": format, "kv_cache": "fp8"} for format in ("compressed-tensors", "modelopt")),
    *(
        {"scheme": scheme, "format": format, "skip": glob}
        for scheme, format in [
            *(("w4a16", format) for format in ("compressed-tensors", "gptq", "awq")),
            ("nf4", "bitsandbytes"),
            ("fp8", "modelopt"),
        ]
        for glob in (SECOND_LAYER, "*.experts.*")
    ),
]


def auto_class(kind):
    return WITH_IMAGES if kind in VISION else CAUSAL


def save_family(kind, folder):
    config = make_model(kind, auto=auto_class(kind)).config
    text = config.get_text_config()
    values = text.to_dict()
    changes = {name: size for size, names in _WIDTHS.items() for name in names.split() if name in values}
    changes |= {name: value[:2] for name, value in values.items() if isinstance(value, list) and len(value) == 4}
    changes |= _TEXT.get(text.model_type, {})
    if text is not config:
        tower = config.vision_config.to_dict()
        changes = {"text_config": changes, "vision_config": tower | {k: v for k, v in _TOWER.items() if k in tower}}
    model = make_model(kind, auto=auto_class(kind), **changes)
    with torch.no_grad():  # so that the layers, and not the embedding alone, decide the logits
        for name, parameter in model.get_decoder().named_parameters():
            if parameter.dim() > 1 and not name.endswith("bias"):
                parameter.normal_(0, 0.03)
    model.save_pretrained(folder)
    return as_published(folder)


def as_published(folder):
    """transformers 5 saves a few tensors otherwise than the hub has them, and than engines read them."""
    transposes = transformers.AutoConfig.from_pretrained(folder).model_type == "qwen3_vl_moe"

    def change(tensors):
        for name in list(tensors):
            if name.startswith("vision_tower.") and "vision_model" not in name:
                tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)
            elif transposes and ".experts." in name:
                tensors[name] = tensors[name].mT.contiguous()

    edit_tensors(folder, change)
    return folder

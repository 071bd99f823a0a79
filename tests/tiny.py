"""Tiny random models of any architecture, and outside readers to check quantized ones with."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 512
LAYERS = 4

# Configs spell the same few sizes in many ways. Each gets those that it has.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    256: "intermediate_size ffn_dim n_inner ffn_hidden_size d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size max_position_embeddings n_positions max_seq_len",
    128: "hidden_size n_embd d_model embed_dim emb_dim word_embed_proj_dim embedding_size embedding_dim lru_width "
    "out_hidden_size attention_hidden_size",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "q_lora_rank kv_lora_rank moe_shared_expert_intermediate_size mamba_d_head mamba_head_dim",
    32: "head_dim v_head_dim kv_channels d_head linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input "
    "image_size index_head_dim global_head_dim swa_head_dim",
    16: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size "
    "chunk_size",
    8: "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window attention_chunk_size patch_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth num_attention_heads "
    "n_head n_heads num_heads attention_heads decoder_attention_heads encoder_attention_heads linear_num_value_heads "
    "mamba_n_heads mamba_num_heads index_n_heads",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads",
    1: "first_k_dense_replace n_group topk_group n_groups mamba_n_groups bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}{{ c.function.arguments.a }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_FILLED = ("head_dim", "num_key_value_heads", "num_experts", "n_routed_experts", "num_experts_per_tok")
_SPECIAL = {
    "mamba2": {"head_dim": 64},
    "falcon_h1": {"mamba_d_ssm": 256},
    "dots1": {"n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "zamba2": {"attention_hidden_size": 256, "attention_head_dim": 64, "hybrid_layer_ids": [1, 3]},
    "zamba": {"attention_hidden_size": 256, "attention_head_dim": 64},
    "deepseek_v4": {"o_groups": 2, "o_lora_rank": 64},
    "zaya": {"num_experts_per_tok": 1},
    "reformer": {"is_decoder": True},
    "xmod": {"default_language": "en_XX"},
}


def _shrunk(config):
    values, full = {}, config.to_dict()
    depth = getattr(config, "num_hidden_layers", None)
    for name, value in full.items():
        part = getattr(config, name, None) if name in config.sub_configs else None
        if isinstance(part, transformers.PreTrainedConfig):
            values[name] = {"model_type": part.model_type, **_shrunk(part)}
        elif name in _SMALL and (type(value) is int or (value is None and name in _FILLED)):
            values[name] = _SMALL[name]
        elif isinstance(value, list) and len(value) == depth and depth > LAYERS:
            kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]
            values[name] = [_SMALL[name]] * LAYERS if name in _SMALL else (kinds * LAYERS)[:LAYERS]
    if full.get("kv_lora_rank"):  # latent attention has no grouped heads, and its `head_dim` is the rotary part
        values |= {name: size for name, size in (("num_key_value_heads", 4), ("head_dim", 16)) if name in full}
    values.pop("qk_head_dim", None)
    return values


def sampled(cases, always):
    """All the cases, of which only those in `always` run without `--exhaustive`."""
    assert all(case in cases for case in always)
    return [pytest.param(case, marks=[] if case in always else pytest.mark.exhaustive) for case in cases]


def make_model(kind="llama", dtype=torch.bfloat16, auto=transformers.AutoModelForCausalLM, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    config_class = transformers.CONFIG_MAPPING[kind]
    values = _shrunk(config_class()) | _SPECIAL.get(kind, {})
    if isinstance(changes.get("text_config"), dict):
        changes["text_config"] = values["text_config"] | changes["text_config"]
    if depth := changes.get("num_hidden_layers"):
        values |= {name: value[:depth] for name, value in values.items() if isinstance(value, list)}
    config = config_class(**values | changes)
    with torch.device("meta"):
        if sum(parameter.numel() for parameter in auto.from_config(config).parameters()) > 300e6:
            raise ValueError(f"{kind} did not shrink")
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        # Norms of ones, and biases and routers of zeros, would hide faults.
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or name.endswith("bias") or not parameter.any():
                parameter += 0.05 * torch.randn_like(parameter)
    return model


def save_model(folder, kind="llama", **changes):
    make_model(kind, **changes).save_pretrained(folder)
    return folder


def make_tokenizer(template=None, adds_bos=True):
    """Byte-level, so that it takes any text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    vocabulary = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def token_rows(count=4, length=96, seed=0):
    return torch.randint(3, 250, (count, length), generator=torch.Generator().manual_seed(seed))


def read_tensors(folder):
    return {name: value for path in sorted(folder.glob("*.safetensors")) for name, value in load_file(path).items()}


def weight_bytes(folder):
    return {path.name: path.read_bytes() for path in [*folder.glob("*.safetensors"), *folder.glob("*.gguf")]}


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def decompress(folder):
    """Every tensor of an output, with the quantized ones decoded by the compressed-tensors library."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils import match_name

    tensors = read_tensors(folder)
    schemes = [QuantizationScheme(**group) for group in quantization_config(folder)["config_groups"].values()]
    for module in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
        (scheme,) = (one for one in schemes if any(t == "Linear" or match_name(module, t) for t in one.targets))
        names = ["weight", *(f"weight_{part}" for part in ("packed", "scale", "global_scale", "shape", "zero_point"))]
        parts = {name: tensors.pop(f"{module}.{name}") for name in names if f"{module}.{name}" in tensors}
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        tensors[f"{module}.weight"] = compressor.decompress(parts, scheme)["weight"]
    return tensors


def load_quantized(folder, auto=transformers.AutoModelForCausalLM):
    unpacked = transformers.CompressedTensorsConfig(dequantize=True)
    model, report = auto.from_pretrained(folder, quantization_config=unpacked, output_loading_info=True)
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


@torch.no_grad()
def logits(model, rows=2):
    return model(input_ids=token_rows(rows, 40, seed=1), use_cache=False).logits.float()


def relative_error(found, wanted):
    return ((found.float() - wanted.float()).norm() / wanted.float().norm()).item()


def edit_tensors(folder, change):
    """Rewrites a checkpoint of one file, which then has no index."""
    change(tensors := {name: tensor.clone() for name, tensor in read_tensors(folder).items()})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "model.safetensors.index.json").unlink(missing_ok=True)


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path

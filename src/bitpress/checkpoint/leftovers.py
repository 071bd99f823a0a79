"""What trainers and other tools leave in a folder: wrappers in the tensors' names, and files that are no checkpoint."""

import re
from collections.abc import Collection
from pathlib import Path

from ..errors import BitpressError, listing

# Of torch.compile, FSDP, activation checkpointing and PEFT, at any depth; then of DDP, PEFT and TRL, at the front.
_WRAPPERS = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module|base_layer)\."
)
_PREFIXES = re.compile(r"^(module\.|base_model\.model\.|pretrained_model\.)+")
_UNMERGED = re.compile(r"\.(lora_(embedding_)?[AB]\.default|modules_to_save\.default)\b")

_FSDP = "a sharded checkpoint of FSDP. Join it with `accelerate merge-weights`"
# By a file that gives it away: what the folder is, and what to do.
_OTHER_KINDS = {
    "model_index.json": "a diffusers pipeline, which bitpress does not quantize. Its text encoder's folder may do",
    "*.gguf": "a model in GGUF. Give the Hugging Face checkpoint that it was made from",
    "params.json": "in Mistral's or Meta's own format. Give the Hugging Face version of the model",
    "*.distcp": _FSDP,
    "*/*.distcp": _FSDP,
    "model_world_size_*.pt": "a sharded checkpoint of verl. Join it with `python -m verl.model_merger`",
    "global_step*": "a checkpoint of DeepSpeed. Join it with its zero_to_fp32.py",
    "*.onnx": "a model in ONNX. Give the Hugging Face checkpoint that it was made from",
    "tf_model.h5": "a model for TensorFlow. Give one for PyTorch",
    "flax_model.msgpack": "a model for Flax. Give one for PyTorch",
    "adapters.safetensors": "an adapter of MLX. Merge it with `mlx_lm.fuse`",
}


def unwrapped(names: Collection[str], model: str) -> dict[str, str]:
    """Each name as the model's own class has it."""
    if unmerged := [name for name in names if _UNMERGED.search(name)]:
        raise BitpressError(
            f"{model} holds an adapter's tensors among its own ({listing(unmerged, 2)}), without their scaling. "
            "Save the adapter with PEFT's save_pretrained, and give that folder."
        )
    plain = {name: _PREFIXES.sub("", _WRAPPERS.sub("", name)) for name in names}
    # Lightning and others keep the model in an attribute of that name.
    if all(x.startswith("model.") for x in plain.values()) and "model.model.embed_tokens.weight" in plain.values():
        plain = {stored: name.removeprefix("model.") for stored, name in plain.items()}
    if len(set(plain.values())) < len(plain):
        raise BitpressError(f"{model} holds some tensors twice, with and without a trainer's prefix. Remove one set.")
    return plain


def other_kind(folder: Path) -> str | None:
    """What a folder is that has no checkpoint for transformers, worded to follow the folder's name."""
    for pattern, kind in _OTHER_KINDS.items():
        if any(folder.glob(pattern)):
            return f"is {kind}."
    inner = sorted(x.parent.name for x in folder.glob("*/*config.json") if x.stem in ("config", "adapter_config"))
    return f"holds no model itself. Give one of its folders: {listing(dict.fromkeys(inner), 4)}." if inner else None

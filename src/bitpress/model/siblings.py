"""Linears that serving engines fuse into one matrix, and that must therefore be quantized alike or not at all."""

import re

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3", "c_fc_0", "c_fc_1"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_INTO = {part: whole for whole, parts in _FUSED.items() for part in parts}
_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(.+)")


def matrix_name(name: str) -> str:
    """The engine's matrix that holds this linear's rows, beside those of its siblings."""
    parent, dot, last = name.rpartition(".")
    return parent + dot + _FUSED_INTO.get(last, last)


def fused_name(name: str) -> str:
    """The engine's module that holds this linear. All routed experts of a layer are one."""
    found = _EXPERT.fullmatch(name)
    return found[1] if found else matrix_name(name)


def kind_of(name: str) -> str:
    """A name for the engine's matrix that holds this linear, which is the same in every layer and expert."""
    return re.sub(r"\.\d+\.", ".", matrix_name(name))


def is_expert(name: str) -> bool:
    return fused_name(name).endswith("experts")


def expert_number(name: str) -> int | None:
    found = _EXPERT.fullmatch(name)
    return int(found[2]) if found else None


def in_any_expert(name: str) -> str:
    """The name with `*` in place of the expert's number."""
    found = _EXPERT.fullmatch(name)
    return f"{found[1]}.*.{found[3]}" if found else name

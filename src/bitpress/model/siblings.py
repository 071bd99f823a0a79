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
_EXPERT = re.compile(r"(.*\bexperts)\.\d+\..+")


def fused_name(name: str) -> str:
    """The engine's module that holds this linear. All routed experts of a layer are one."""
    if found := _EXPERT.fullmatch(name):
        return found[1]
    parent, dot, last = name.rpartition(".")
    return parent + dot + _FUSED_INTO.get(last, last)

"""The type of each tensor under a label such as Q4_K_M. These are llama.cpp's choices, so the sizes are its too."""

from collections.abc import Collection
from typing import NamedTuple

from ...config.scheme_table import GGUF_LABELS
from ...grids import GGML_TYPES

# For widths that are no multiple of 256.
_NARROW = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "IQ4_XS": "IQ4_NL", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_VALUE_WEIGHTS = tuple(f".{role}.weight" for role in _VALUES)


class Mix(NamedTuple):
    """What the choices depend on."""

    depth: int
    experts: int
    queries_per_key: int
    tensors: Collection[str]

    def type_of(self, tensor: str, width: int, label: str) -> str | None:
        """None where no block divides the width."""
        wanted = self._wanted(tensor, label) or GGUF_LABELS[label]
        wanted = _NARROW.get(wanted, wanted) if width % GGML_TYPES[wanted].block else wanted
        return None if width % GGML_TYPES[wanted].block else wanted

    def _wanted(self, tensor: str, label: str) -> str | None:
        if tensor == ("output.weight" if "output.weight" in self.tensors else "token_embd.weight"):
            return None if label == "q8_0" else "Q6_K"
        if not tensor.startswith("blk."):
            return None
        _, layer, role, *_ = tensor.split(".")
        if self.experts == 8 and role in (*_VALUES, "attn_k"):
            return "Q8_0"
        if role in _VALUES:
            return self._for_values(label, tensor)
        if role.startswith("ffn_down"):
            return self._for_down(label, int(layer))
        if role == "attn_output" and self.experts == 8:
            return None if label in ("q4_0", "q6_k", "q8_0") else "Q5_K"
        return {"q2_k": "Q3_K", "q3_k_m": "Q4_K"}.get(label) if role == "attn_output" else None

    def _for_values(self, label: str, tensor: str) -> str | None:
        layers = sorted(int(name.split(".")[1]) for name in self.tensors if name.endswith(_VALUE_WEIGHTS))
        place, shared = layers.index(int(tensor.split(".")[1])), self.queries_per_key >= 4
        wanted = {
            "q2_k": "Q4_K" if shared else "Q3_K",
            "q3_k_m": "Q5_K" if place < 2 else "Q4_K",
            "q4_k_s": "Q5_K" if place < 4 else "Q4_K",
            "q4_k_m": "Q6_K" if _is_favoured(place, len(layers)) else "Q4_K",
            "q5_k_m": "Q6_K" if _is_favoured(place, len(layers)) else None,
            **dict.fromkeys(("iq4_nl", "iq4_xs"), "Q5_K" if shared else None),
        }.get(label)
        of_70b = self.depth == 80 and self.queries_per_key > 1
        return "Q5_K" if of_70b and wanted in ("Q3_K", "Q4_K") else wanted

    def _for_down(self, label: str, layer: int) -> str | None:
        early, favoured = layer < self.depth // 8, _is_favoured(layer, self.depth)
        return {
            "q2_k": "Q3_K",
            "q3_k_m": "Q5_K" if layer < self.depth // 16 else "Q4_K",
            "q4_0": "Q4_1" if early else None,
            "q4_k_s": "Q5_K" if early else None,
            **dict.fromkeys(("q4_k_m", "q5_k_m"), "Q6_K" if favoured else None),
        }.get(label)


def _is_favoured(place: int, count: int) -> bool:
    """The first and last eighth, and every third in between."""
    return not count // 8 <= place < 7 * count // 8 or (place - count // 8) % 3 == 2

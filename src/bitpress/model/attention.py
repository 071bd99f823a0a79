"""Causal attention from matrix products. On a CPU, torch's fused kernel takes up to three times as long."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from ..runtime.devices import fast_float

QUERIES = 64  # per step: the scores stay in cache, and little is computed above the diagonal
LONGEST = 4096  # each step has a shape of its own, and oneDNN keeps the code and the scratch memory of every shape
LONGEST_IN_FLOAT32 = 1024  # beyond that the fused kernel is the faster, by up to a third


def attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, in_bf16: bool = False, **kwargs: Any) -> Tensor:
    """A stand-in for `scaled_dot_product_attention`, which it calls for all but the plain causal case."""
    plain = not args and kwargs.get("is_causal") and kwargs.get("attn_mask") is None and not kwargs.get("dropout_p")
    dtype = torch.bfloat16 if in_bf16 else value.dtype
    suited = value.is_cpu and (in_bf16 or dtype == fast_float(value.device)) and query.dim() == 4
    suited &= not any(x.requires_grad for x in (query, key, value))  # a gradient would keep all the scores
    longest = LONGEST_IN_FLOAT32 if dtype == torch.float32 else LONGEST
    suited = suited and QUERIES < query.shape[2] == key.shape[2] <= longest and key.shape[1] == value.shape[1]
    if not (plain and suited):
        return scaled_dot_product_attention(query, key, value, *args, **kwargs)

    batch, heads, length, width = query.shape
    queries = _whole_steps(query * (kwargs.get("scale") or width**-0.5), dtype)
    # Softmax ignores a shift of all keys, and without their mean the scores are small enough for 16 bits.
    keys = _whole_steps(key - key.mean(2, keepdim=True), dtype).flatten(0, 1).contiguous()
    values = _whole_steps(value, dtype).flatten(0, 1).contiguous()
    future = values.new_full((QUERIES, QUERIES), -torch.inf).triu(1)
    output = value.new_empty(batch, keys.shape[1], heads, value.shape[3]).transpose(1, 2)  # as callers want it next
    for start in range(0, length, QUERIES):
        stop = start + QUERIES
        scores = queries[:, :, start:stop].reshape(len(keys), -1, width) @ keys[:, :stop].mT  # heads share their keys
        scores.view(-1, QUERIES, stop)[:, :, start:] += future
        output[:, :, start:stop] = (scores.softmax(-1) @ values[:, :stop]).view(batch, heads, QUERIES, -1)
    return output[:, :, :length]


def _whole_steps(states: Tensor, dtype: torch.dtype) -> Tensor:
    """Padded at the end, where no real token looks, so that rows of any length reuse the same compiled products."""
    missing = -states.shape[2] % QUERIES
    return pad(states.to(dtype), (0, 0, 0, missing)) if missing else states.to(dtype)

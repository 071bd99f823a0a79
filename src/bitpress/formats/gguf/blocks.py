"""The bytes of a block in each of llama.cpp's types. The `gguf` package decodes them."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ...grids import GGML_TYPES, Grid, Quantized

TYPE_OF: dict[Grid, str] = {grid: name for name, grid in GGML_TYPES.items()}


def pack(weight: Quantized) -> Tensor:
    """`[out, bytes]`."""
    grid, outputs = GGML_TYPES[TYPE_OF[weight.grid]], len(weight.codes)
    codes = weight.codes.contiguous().view(-1, grid.block)
    numbers = [x.reshape(len(codes), -1) for x in (weight.scales, weight.offsets) if x is not None]
    if weight.outer_scales is not None:
        units = weight.outer_scales[:, :: grid.block // grid.group_size].flatten(0, 1).split(1, 1)
        integers = [(x / unit).round_().short() for x, unit in zip(numbers, units, strict=True)]
        fields = _FIELDS[TYPE_OF[grid]](codes, *map(_half, units), *integers)
    else:
        fields = _FIELDS[TYPE_OF[grid]](codes, *map(_half, numbers))
    return torch.cat(fields, 1).view(outputs, -1)


def unpack(blocks: Tensor, type_name: str) -> Tensor:
    """The values, in float32, of any type that llama.cpp has."""
    import gguf

    kind = gguf.GGMLQuantizationType[type_name]
    return torch.from_numpy(gguf.dequantize(blocks.cpu().numpy(), kind)).to(blocks.device)


def row_bytes(width: int, grid: Grid) -> int:
    block = GGML_TYPES[TYPE_OF[grid]].block
    return width // block * _block_bytes(grid, block)


@cache
def _block_bytes(grid: Grid, block: int) -> int:
    return pack(grid.blank(1, block)).numel()


def _half(values: Tensor) -> Tensor:
    return values.half().flatten().view(torch.uint8).view(len(values), -1)


def _bits(values: Tensor, width: int, stride: int, first: int = 0) -> Tensor:
    """`width` bits of each value, from bit `first`. A byte has those of values `stride` apart, lowest first."""
    runs = ((values >> first if first else values) & (2**width - 1)).byte().unflatten(1, (-1, 8 // width, stride))
    packed = runs[:, :, 0].clone()
    for place in range(1, 8 // width):
        packed.add_(runs[:, :, place], alpha=1 << place * width)
    return packed.flatten(1)


def _twelve_bytes(scales: Tensor, depths: Tensor) -> Tensor:
    """Sixteen 6-bit numbers. The first four of each kind lie whole, under the top bits of the last four."""
    firsts = [x[:, :4] | x[:, 4:] >> 4 << 6 for x in (scales, depths)]
    return torch.cat([*firsts, scales[:, 4:] & 15 | (depths[:, 4:] & 15) << 4], 1).byte()


# Codes q, floats d and m, and a K-quant's integer scales s and offsets o, whose units d and m are.
_FIELDS: dict[str, Callable[..., list[Tensor]]] = {
    "Q4_0": lambda q, d: [d, _bits(q, 4, 16)],
    "Q4_1": lambda q, d, m: [d, m, _bits(q, 4, 16)],
    "Q5_0": lambda q, d: [d, _bits(q, 1, 1, first=4), _bits(q, 4, 16)],
    "Q5_1": lambda q, d, m: [d, m, _bits(q, 1, 1, first=4), _bits(q, 4, 16)],
    "Q8_0": lambda q, d: [d, q - 127],
    "IQ4_NL": lambda q, d: [d, _bits(q, 4, 16)],
    "IQ4_XS": lambda q, d, s: [d, _bits(s + 32, 2, 1, first=4), _bits(s + 32, 4, 1), _bits(q, 4, 16)],
    "Q2_K": lambda q, d, m, s, o: [(s | -o << 4).byte(), _bits(q, 2, 32), d, m],
    "Q3_K": lambda q, d, s: [
        *(_bits(q, 1, 32, first=2), _bits(q, 2, 32)),
        *(_bits(s + 32, 4, 8), _bits(s + 32, 2, 4, first=4), d),
    ],
    "Q4_K": lambda q, d, m, s, o: [d, m, _twelve_bytes(s, -o), _bits(q, 4, 32)],
    "Q5_K": lambda q, d, m, s, o: [d, m, _twelve_bytes(s, -o), _bits(q, 1, 32, first=4), _bits(q, 4, 32)],
    "Q6_K": lambda q, d, s: [_bits(q, 4, 64), _bits(q, 2, 32, first=4), s.byte(), d],
}

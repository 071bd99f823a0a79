"""Readers of each format that share no code with bitpress: its own library, or the arithmetic of its engine's loader.

Each gives the matrix that a linear's stored tensors stand for, and what the engine multiplies its input by first.
"""

import numpy as np
import torch
from tiny import decompress, quantization_config, read_tensors

_WEIGHTS_ONLY = [{"scheme": f"w{bits}a16"} for bits in (2, 3, 4, 8)]
_BY_FORMAT = {
    "compressed-tensors": [
        *_WEIGHTS_ONLY,
        *({"scheme": f"w{bits}a16"} for bits in (5, 6)),
        *({"scheme": scheme} for scheme in ("w8a8", "w4a8", "fp8", "fp8-block", "nvfp4", "mxfp4")),
        *({"scheme": scheme, "activations": "static"} for scheme in ("w8a8", "w4a8", "fp8")),
        *({"scheme": scheme, "activations": "none"} for scheme in ("fp8", "nvfp4", "mxfp4")),
        {"scheme": "w8a8", "activations": "static", "weight_scales": "tensor"},
    ],
    "gptq": _WEIGHTS_ONLY,
    "awq": [{"scheme": "w4a16"}, {"scheme": "w4a16", "asymmetric": True}],
    "bitsandbytes": [{"scheme": "nf4"}, {"scheme": "nf4", "method": "awq+gptq"}],
    "modelopt": [{"scheme": "w4a8"}, {"scheme": "fp8"}, {"scheme": "nvfp4"}],
    "w4afp8": [{"scheme": "w4a8"}],
    "aqlm": [{"scheme": "aqlm-2x8"}, {"scheme": "aqlm-1x10"}, {"scheme": "aqlm-3x6", "group_size": 16}],
    "mlu": [
        *({"scheme": scheme} for scheme in ("w8a8", "w8a16", "w4a16")),
        *({"scheme": "w8a8", "activations": "static"}, {"scheme": "w8a8", "group_size": 64, "mlu_qzeros": True}),
        {"scheme": "w8a8", "weight_scales": "tensor", "scale_dtype": "bfloat16"},
    ],
}
PAIRS = [options | {"format": format} for format, choices in _BY_FORMAT.items() for options in choices]
FIRST_PAIRS = [choices[0] | {"format": format} for format, choices in _BY_FORMAT.items()]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def label(options):
    return " ".join("mixed" if name == "recipe" else str(value) for name, value in options.items())


def read_back(folder, format, names):
    if format == "compressed-tensors":
        decoded = decompress(folder)
        return {name: (decoded[f"{name}.weight"], 1) for name in names}
    tensors, config = read_tensors(folder), quantization_config(folder)
    return {name: _READERS[format](parts_of(tensors, name), config) for name in names}


def parts_of(tensors, name):
    return {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}


def fields(words, bits):
    """The fields of each column of int32 words, by way of single bits."""
    stream = np.unpackbits(words.T.contiguous().numpy().view(np.uint8), axis=1, bitorder="little")
    return torch.from_numpy(stream.reshape(len(stream), -1, bits) @ 2 ** np.arange(bits)).T


def _signed_nibbles(packed, dim):
    packed = packed.view(torch.int8)
    return torch.stack([packed << 4 >> 4, packed >> 4], dim + 1).flatten(dim, dim + 1)


def _spread(scales, width):
    scales = scales.float().reshape(len(scales), -1)
    return scales.repeat_interleave(width // scales.shape[1], 1)


def _gptq(parts, config):
    zeros, groups = fields(parts["qzeros"].T, config["bits"]).T + 1, parts["g_idx"]
    return ((fields(parts["qweight"], config["bits"]) - zeros[groups]) * parts["scales"][groups].float()).T, 1


def _awq(parts, config):
    shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
    codes, zeros = ((parts[key][..., None] >> shifts & 15).flatten(1).T for key in ("qweight", "qzeros"))
    width = codes.shape[1]
    return (codes - _spread(zeros, width)) * _spread(parts["scales"].T, width), 1


def _bitsandbytes(parts, config):
    from bitsandbytes.functional import QuantState, dequantize_4bit

    packed = parts.pop("weight")
    return dequantize_4bit(packed, QuantState.from_dict(parts, packed.device)), 1


def _modelopt(parts, config):
    packed, scales = parts["weight"], parts["weight_scale"]
    assert parts["input_scale"].shape == ()
    if config["quant_algo"] == "FP8":
        assert scales.shape == ()
        return packed.float() * scales, 1
    if config["quant_algo"] == "NVFP4":
        values = E2M1[_signed_nibbles(packed, 1).long() & 15]
        return values * _spread(scales, values.shape[1]) * parts["weight_scale_2"], 1
    weight = _signed_nibbles(packed, 0) * scales.repeat_interleave(config["group_size"], 1)
    assert (weight / parts["weight_scale_2"]).abs().max() <= 448.001
    return weight, parts["pre_quant_scale"]


def _w4afp8(parts, config):
    stored, scales = parts["weight"], parts["weight_scale_inv"]
    if stored.dtype == torch.int8:
        assert parts["input_scale"].bfloat16() == parts["input_scale"] > 0
        return _signed_nibbles(stored, 1) * scales.bfloat16().float().repeat_interleave(128, 1), 1
    return stored.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(stored)], 1


def _mlu(parts, config):
    codes = parts["qweight"] if config["bits"] == 8 else _signed_nibbles(parts["qweight"], 1)
    if config["quant_mode"] == "WeightOnly":
        assert parts["scales"].shape == codes.shape[:1]
        return codes * parts["scales"][:, None], 1
    factor = parts["smooth" if config["input_quant_method"] == "per_token" else "scale_to_int"]
    assert parts["per_channel_scale"].dim() == (1 if config["group_size"] == 1 else 2)
    return codes * _spread(parts["per_channel_scale"], codes.shape[1]), factor


def _aqlm(parts, config):
    from aqlm.utils import _dequantize_weight, unpack_int_data

    codes = unpack_int_data(parts["codes"], config["nbits_per_codebook"])
    return _dequantize_weight(codes, parts["codebooks"].float(), parts["scales"].float()), 1


_READERS = {
    "aqlm": _aqlm,
    "gptq": _gptq,
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "modelopt": _modelopt,
    "w4afp8": _w4afp8,
    "mlu": _mlu,
}


def read_parts(parts, inputs, config):
    """One matrix as an engine holds it. Its scales for a whole tensor come repeated for each row."""
    method = config["quant_method"]
    if method in ("gptq", "awq"):
        groups = torch.arange(len(parts["qweight"]) * 32 // config["bits"])
        groups //= len(groups) // len(parts["scales"])
        if config.get("sym"):  # engines do not keep the zero points then
            middle = 2 ** (config["bits"] - 1)
            return ((fields(parts["qweight"], config["bits"]) - middle) * parts["scales"][groups].float()).T
        return _READERS[method](parts | {"g_idx": groups}, config)[0]
    if method == "bitsandbytes":
        return _bitsandbytes(parts, config)[0]
    codes = parts.get("weight_packed", parts.get("weight"))
    scales = parts.get("weight_scale", parts.get("weight_scale_inv"))
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    scales = scales * parts.get("weight_scale_2", 1) / parts.get("weight_global_scale", 1)
    if codes.dtype == torch.int32:
        bits = codes.shape[1] * 32 // inputs
        values = fields(codes.T, bits).T
        zeros = parts.get("weight_zero_point")
        values = values - (2 ** (bits - 1) if zeros is None else _spread(fields(zeros, bits), values.shape[1]))
    elif codes.dtype == torch.uint8:
        values = E2M1[_signed_nibbles(codes, 1).long() & 15]
    else:
        values = _signed_nibbles(codes, 1) if codes.shape[1] < inputs else codes.float()
    if len(scales) < len(values):
        scales = scales.repeat_interleave(128, 0)[: len(values)]
    return values * _spread(scales, values.shape[1])

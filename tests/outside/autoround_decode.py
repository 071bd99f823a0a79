"""Run with auto-round's interpreter: `autoround_decode.py FOLDER...` saves what its GPTQ layer multiplies by."""

import json
import sys
from pathlib import Path

import torch
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from safetensors.torch import load_file, save_file

for folder in map(Path, sys.argv[1:]):
    config, tensors = json.loads((folder / "quantize_config.json").read_text()), load_file(folder / "model.safetensors")
    decoded = {}
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        inputs, outputs = len(tensors[f"{name}.g_idx"]), tensors[f"{name}.scales"].shape[1]
        layer = QuantLinear(config["bits"], config["group_size"], inputs, outputs, bias=False)
        for part in ("qweight", "qzeros", "scales"):
            getattr(layer, part).copy_(tensors[f"{name}.{part}"])
        decoded[name] = layer.float()(torch.eye(inputs)).T.contiguous()
    save_file(decoded, folder.with_suffix(".decoded"))

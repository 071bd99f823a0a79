"""Run with AutoAWQ's interpreter: `autoawq_decode.py FOLDER...` saves what its unpacker makes of each linear."""

import json
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

from safetensors.torch import load_file, save_file

# The package as a whole does not import under transformers 5.
dequantize = runpy.run_path(Path(find_spec("awq").origin).parent / "utils" / "packing_utils.py")["dequantize_gemm"]

for folder in map(Path, sys.argv[1:]):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    tensors, decoded = load_file(folder / "model.safetensors"), {}
    for name in [key.removesuffix(".qweight") for key in tensors if key.endswith(".qweight")]:
        codes, zeros, scales = (tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        decoded[name] = dequantize(codes, zeros, scales.float(), 4, config["group_size"]).T.contiguous()
    save_file(decoded, folder.with_suffix(".decoded"))

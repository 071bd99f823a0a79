"""Run with ModelOpt's interpreter: `modelopt_export.py SOURCE OURS THEIRS`.

Writes ModelOpt's own export of SOURCE, with the algorithm of OURS, to THEIRS. `THEIRS.repacked` gets what
ModelOpt's packer makes of the weights in `OURS.computed` with our scales.
"""

import json
import sys
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.export.quant_utils import to_quantized_weight
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

source, ours, theirs = map(Path, sys.argv[1:])
details = json.loads((ours / "hf_quant_config.json").read_text())["quantization"]
algorithm = details["quant_algo"]
recipe = {"W4A8_AWQ": mtq.W4A8_AWQ_BETA_CFG, "FP8": mtq.FP8_DEFAULT_CFG, "NVFP4": mtq.NVFP4_DEFAULT_CFG}[algorithm]
torch.manual_seed(0)
rows = torch.randint(3, 250, (4, 96))
with torch.no_grad():
    model = mtq.quantize(AutoModelForCausalLM.from_pretrained(source), recipe, lambda model: model(rows))
    export_hf_checkpoint(model, export_dir=theirs)

stored, repacked = load_file(ours / "model.safetensors"), {}
for name, weight in load_file(ours.with_suffix(".computed")).items():
    scales, unit = stored[f"{name}.weight_scale"], stored.get(f"{name}.weight_scale_2")
    repacked[name] = to_quantized_weight(weight, scales, algorithm.lower(), unit, details.get("group_size"))
save_file(repacked, theirs.with_suffix(".repacked"))

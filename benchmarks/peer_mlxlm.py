"""mlx-lm's GPTQ on given rows, with the embeddings at 4 bits too: MODEL OUT ROWS.jsonl COUNT."""

import json
import sys
from pathlib import Path

import mlx.core as mx
from mlx_lm.quant.gptq import gptq_quantize
from mlx_lm.utils import load, save

source, out, rows, count = sys.argv[1:]
ids = mx.array([json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()[: int(count)]])
model, tokenizer, config = load(source, return_config=True)
model.set_dtype(mx.float32)  # a CPU multiplies 16-bit floats far more slowly
model, config["quantization"] = gptq_quantize(model, ids, 4, 64, 4, 64)
model.set_dtype(mx.bfloat16)
save(out, source, model, tokenizer, config)

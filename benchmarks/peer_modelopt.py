"""ModelOpt's W4A8 AWQ on given token ids. Runs in the peer's own environment.

No loader reads its export on a CPU, so the model is judged in memory, and the time up to then is saved with the scores.
"""

import argparse
import copy
import json
import time
from pathlib import Path

import judge
import modelopt.torch.quantization as mtq
import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="JSONL rows of input_ids")
    parser.add_argument("--group-size", type=int, required=True)
    parser.add_argument("--judge-on", type=Path, nargs="+", default=[])
    parser.add_argument("--windows", type=int, default=12)
    args = parser.parse_args()

    rows = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    even = len(set(map(len, rows))) == 1  # it would take padding for data
    recipe = copy.deepcopy(mtq.W4A8_AWQ_BETA_CFG)
    (weights,) = (rule for rule in recipe["quant_cfg"] if rule["quantizer_name"] == "*weight_quantizer")
    weights["cfg"][0]["block_sizes"][-1] = args.group_size

    def calibrate(model: torch.nn.Module) -> None:
        for batch in torch.tensor(rows).split(4) if even else (torch.tensor([row]) for row in rows):
            model(batch, use_cache=False)

    dtype = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"  # else ten times slower
    with torch.no_grad():
        model = mtq.quantize(AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype), recipe, calibrate)
    report = {"seconds": time.time() - psutil.Process().create_time(), "scores": []}
    for text in args.judge_on:
        source, tokenizer = judge.load(args.model), AutoTokenizer.from_pretrained(args.model)
        windows = judge.windows_of(tokenizer, text, args.windows, judge.LENGTH)
        wanted = [judge.log_chances(source, window) for window in windows]
        report["scores"].append(judge.divergence(model, windows, wanted))
    args.out.mkdir()
    (args.out / "in_memory.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main()

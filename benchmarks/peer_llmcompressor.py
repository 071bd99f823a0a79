"""llm-compressor on given token ids, with its defaults. Runs in the peer's own environment."""

import argparse
import json
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform import AWQModifier, SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def recipe(method: str, group_size: int) -> list[object]:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group_size}
    w4a16 = {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    if method == "gptq":
        return [GPTQModifier(**w4a16)]
    if method == "awq":
        return [AWQModifier(), QuantizationModifier(**w4a16)]
    w8a8 = QuantizationModifier(targets="Linear", scheme="W8A8", ignore=["lm_head"])
    return [SmoothQuantModifier(smoothing_strength=0.5), w8a8]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--data", type=Path, required=True, help="JSONL rows of input_ids")
    parser.add_argument("--group-size", type=int, help="of 4-bit weights")
    parser.add_argument("--method", choices=["gptq", "awq", "smoothquant"], default="gptq")
    parser.add_argument("--float32", action="store_true", help="which is slower, and more accurate")
    args = parser.parse_args()
    if not torch.accelerator.is_available():
        torch.Tensor.pin_memory = lambda tensor: tensor  # its AWQ pins memory, which needs a GPU

    rows = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    dataset = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    has_halves = torch.accelerator.is_available() or torch.cpu._is_avx512_bf16_supported()  # else ten times slower
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype="bfloat16" if has_halves and not args.float32 else "float32"
    )
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=dataset,
        recipe=recipe(args.method, args.group_size),
        num_calibration_samples=len(rows),
        max_seq_length=max(map(len, rows)),
        batch_size=4,
    )
    model.save_pretrained(args.out, save_compressed=True)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()

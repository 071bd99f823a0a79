"""llm-compressor's GPTQ on given token ids. Runs in the peer's own environment."""

import argparse
import json
from pathlib import Path

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--data", type=Path, required=True, help="JSONL rows of input_ids")
    parser.add_argument("--group-size", type=int, required=True)
    args = parser.parse_args()

    rows = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    dataset = Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows]})
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": args.group_size}
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="bfloat16")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    oneshot(
        model=model,
        processor=tokenizer,
        dataset=dataset,
        recipe=GPTQModifier(config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]),
        num_calibration_samples=len(rows),
        max_seq_length=max(map(len, rows)),
        batch_size=4,
    )
    model.save_pretrained(args.out, save_compressed=True)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()

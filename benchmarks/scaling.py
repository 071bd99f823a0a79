"""How time and memory grow with the job, on generated models and data."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from measure import BITPRESS, measure, random_model, random_rows

SMALL = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 512}
WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "vocab_size": 32000}


def report(label: str, source: Path, data: Path, *flags: object) -> None:
    with tempfile.TemporaryDirectory() as out:
        print(f"{label}: {measure(*BITPRESS, source, out, '--data', data, '--device', 'cpu', *flags)}", flush=True)


def depth(work: Path) -> None:
    rows = random_rows(work / "rows.jsonl", [512] * 16, 512)
    for layers in (4, 32):
        report(f"{layers} layers", random_model(work / str(layers), "llama", num_hidden_layers=layers, **WIDE), rows)


def experts(work: Path) -> None:
    rows = random_rows(work / "rows.jsonl", [512] * 16, 512)
    for layers, count in ((2, 64), (2, 256), (2, 1024), (13, 128), (130, 128)):
        sizes = {"num_hidden_layers": layers, "num_experts": count, "moe_intermediate_size": 128}
        source = random_model(work / f"{layers}-{count}", "qwen3_moe", num_experts_per_tok=2, **sizes, **SMALL)
        report(f"{layers} layers of {count} experts ({layers * (3 * count + 4):,} linears)", source, rows)


def rows(work: Path) -> None:
    source = random_model(work / "model", "llama", num_hidden_layers=8, **WIDE)
    for count in (13, 128):
        report(f"{count} rows of 256 tokens", source, random_rows(work / "rows.jsonl", [256] * count, 512))


def log(work: Path) -> None:
    """The model is next to nothing, so what is added to the first line is the cost of sampling."""
    source = random_model(
        work / "model", "llama", num_hidden_layers=1, intermediate_size=128, **{**SMALL, "vocab_size": 49152}
    )
    turns = [{"role": "user", "content": "What changed? " * 20}, {"role": "assistant", "content": "Not much. " * 70}]
    line = json.dumps({"id": "r-1", "model": "m", "messages": turns}) + "\n"
    for megabytes in (1, 100, 1000):
        with (work / "log.jsonl").open("w") as file:
            file.writelines(line for _ in range(megabytes * 10**6 // len(line)))
        report(f"{megabytes} MB log", source, work / "log.jsonl", "--tokenizer", "HuggingFaceTB/SmolLM2-135M-Instruct")


def start(work: Path) -> None:
    print(f"--help: {measure(sys.executable, '-m', 'bitpress', '--help').seconds:.2f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (start, depth, experts, rows, log)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))

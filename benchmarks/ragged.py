"""The same tokens in even rows and in rows of random lengths, on generated models. The two take turns."""

import argparse
import json
import random
import statistics
import tempfile
from itertools import islice
from pathlib import Path

from measure import BITPRESS, measure, ragged, random_model, write_rows

SIZES = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64, "vocab_size": 8192}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 256}
MODELS = {
    "dense": ("llama", SIZES | {"intermediate_size": 2816, "num_hidden_layers": 2}),
    "128 experts": ("qwen3_moe", SIZES | EXPERTS | {"hidden_size": 512, "num_hidden_layers": 2}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to quantize.")
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--seq-len", type=int, default=256, help="the mean length")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--repeats", type=int, default=3)
    args, flags = parser.parse_known_args()
    even = [args.seq_len] * args.samples
    tokens = random.Random(0).choices(range(SIZES["vocab_size"]), k=sum(even))

    print("| Model | Even, seconds | Ragged | Ratio | Ratio without start-up |\n|" + "---|" * 5)
    for name in args.models:
        kind, sizes = MODELS[name]
        with tempfile.TemporaryDirectory() as folder:
            work = Path(folder)
            command = [*BITPRESS, random_model(work / "source", kind, **sizes), work / "out", "--overwrite", *flags]

            def timed(lengths: list[int], work: Path = work, command: list[object] = command) -> tuple[float, float]:
                stream = iter(tokens)
                rows = write_rows(work / "rows.jsonl", [list(islice(stream, length)) for length in lengths])
                whole = measure(*command, "--data", rows, "--samples", len(lengths)).seconds
                return whole, sum(json.loads((work / "out/bitpress_report.json").read_text())["seconds"].values())

            timed(even[:2])  # compiles the kernels
            runs = [(*timed(even), *timed(ragged(even))) for _ in range(args.repeats)]
        a, a_alone, b, b_alone = map(statistics.median, zip(*runs, strict=True))
        print(f"| {name} | {a:.1f} | {b:.1f} | {b / a:.2f} | {b_alone / a_alone:.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""AutoRound on given token ids, with its defaults and a batch size of 4. Runs in the peer's own environment."""

import argparse
import json
from pathlib import Path

import torch
from auto_round import AutoRound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out")
    parser.add_argument("--data", type=Path, required=True, help="JSONL rows of input_ids, all of one length")
    parser.add_argument("--group-size", type=int, required=True)
    parser.add_argument("--bits", type=int, default=4)
    parser.add_argument("--iterations", type=int, default=200)
    args = parser.parse_args()

    rows = torch.tensor([json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()])
    AutoRound(
        args.model,
        bits=args.bits,
        group_size=args.group_size,
        iters=args.iterations,
        dataset=list(rows.split(1)),
        nsamples=len(rows),
        seqlen=rows.shape[1],
        batch_size=4,
        amp=torch.accelerator.is_available() or torch.cpu._is_avx512_bf16_supported(),  # else ten times slower
    ).quantize_and_save(args.out, format="auto_gptq")
    (nested,) = {config.parent for config in Path(args.out).rglob("config.json")}  # it names a folder of its own
    for file in list(nested.iterdir()):
        file.rename(Path(args.out, file.name))


if __name__ == "__main__":
    main()

"""One rank against several, each on one thread: the time, and the KL on other text."""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from measure import BITPRESS, COMMAND, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to quantize.")
    parser.add_argument("model")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--test", required=True, help="text to measure the KL on, in 64 rows of 256 tokens")
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        outs = {workers: str(Path(folder, str(workers))) for workers in (1, args.workers)}
        os.environ["OMP_NUM_THREADS"] = "1"
        costs = [measure(*BITPRESS, args.model, out, *flags, "--workers", workers) for workers, out in outs.items()]
        del os.environ["OMP_NUM_THREADS"]
        rows = ["--data", args.test, "--samples", "64", "--seq-len", "256", "--json", "--log-level", "error"]
        found = json.loads(subprocess.check_output([*COMMAND, "eval", args.model, *outs.values(), *rows]))
    for (workers, out), cost in zip(outs.items(), costs, strict=True):
        speed = costs[0].seconds / cost.seconds
        print(f"{workers} ranks: {cost} in the largest, {speed:.2f}x, KL {found['checkpoints'][out]['kl']:.4f}")


if __name__ == "__main__":
    main()

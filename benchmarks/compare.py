"""bitpress beside llm-compressor's GPTQ: the same token ids, whole process against whole process, one at a time."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import BITPRESS, measure, write_rows
from transformers import AutoTokenizer

import bitpress

PEER = Path(__file__).with_name("peer_llmcompressor.py")
API = "import bitpress, sys; bitpress.quantize(*sys.argv[1:3], data=sys.argv[3], group_size=int(sys.argv[4]))"
JOBS = ("balanced", "fast", "best", "built-in", "python")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", type=Path, required=True, help="running text to calibrate on")
    parser.add_argument("--peer-python", required=True, help="an interpreter that has llmcompressor")
    parser.add_argument("--judge", help="a script: `judge SOURCE OUT` ends by printing {text: {'kl': number}}")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        rows = write_rows(work / "rows.jsonl", windows(args.model, args.text, args.samples, args.seq_len))
        # Untimed: downloads the model and compiles the kernels.
        bitpress.quantize(args.model, work / "warm", data=rows, samples=1, only="*.0.*", log_level="error")

        def command(job: str) -> list[object]:
            given = [args.model, work / job, "--group-size", args.group_size]
            if job == "llm-compressor":
                return [args.peer_python, PEER, *given, "--data", rows]
            if job == "python":
                return [sys.executable, "-c", API, args.model, work / job, rows, args.group_size]
            if job == "built-in":
                return [*BITPRESS, *given]
            return [*BITPRESS, *given, "--data", rows, "--samples", args.samples, "--effort", job]

        print("| Job | Seconds | Speed-up | Peak MB | KL by text | Mean KL | Of the peer's |\n|" + "---|" * 7)
        peer = None
        for job in ("llm-compressor", *args.jobs):
            cost = measure(*command(job))
            scores = judge(args.judge, args.model, work / job) if args.judge else [float("nan")]
            mean = statistics.mean(scores)
            peer = peer or (cost.seconds, mean)
            print(
                f"| {job} | {cost.seconds:.1f} | {peer[0] / cost.seconds:.1f}x | {cost.megabytes:,.0f} | "
                f"{', '.join(f'{score:.3f}' for score in scores)} | {mean:.3f} | {mean / peer[1]:.2f} |",
                flush=True,
            )


def windows(model: str, text: Path, count: int, length: int) -> list[list[int]]:
    """Evenly spaced through the text."""
    ids = AutoTokenizer.from_pretrained(model)(text.read_text(encoding="utf-8"), verbose=False).input_ids
    step = len(ids) // count
    if step < length:
        sys.exit(f"{text} has {len(ids):,} tokens, too few for {count} rows of {length}")
    return [ids[start : start + length] for start in range(0, step * count, step)]


def judge(script: str, source: str, out: Path) -> list[float]:
    done = subprocess.run([sys.executable, script, source, out], capture_output=True, text=True)
    if done.returncode:
        print(f"the judge could not score {out.name}: {done.stderr.splitlines()[-1]}", file=sys.stderr)
        return [float("nan")]
    return [scores["kl"] for scores in json.loads(done.stdout.splitlines()[-1]).values()]


if __name__ == "__main__":
    main()

"""bitpress beside a peer: the same token ids, whole process against whole process, one at a time."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from floor import disk_rate, floor, start_up
from measure import BITPRESS, flags, in_python, measure, ragged, write_rows
from transformers import AutoTokenizer

import bitpress
from bitpress.checkpoint.location import locate

GPTQ = {"method": "gptq"}
# For each contest: the peer's script with its arguments, and our jobs with their options.
CONTESTS = {
    "gptq": (
        ["peer_llmcompressor.py"],
        {
            "default": {},
            "python": {},
            "awq+gptq": {"method": "awq+gptq"},
            "fast": {"effort": "fast"},
            "best": {"effort": "best"},
            "built-in": {"data": None, "samples": None},
        },
    ),
    "awq": (["peer_llmcompressor.py", "--method", "awq"], {name: {"method": name} for name in ("awq", "awq+gptq")}),
    "w4a8": (
        ["peer_modelopt.py"],
        {"default": {"scheme": "w4a8"}, "python": {"scheme": "w4a8"}, "gptq": {"scheme": "w4a8", **GPTQ}},
    ),
    "w8a8": (
        ["peer_llmcompressor.py", "--method", "smoothquant"],
        {
            "smoothquant": {"scheme": "w8a8", "method": "smoothquant", "group_size": None},
            "default": {"scheme": "w8a8", "group_size": None},
        },
    ),
    **{
        f"autoround-{bits}": (
            ["peer_autoround.py", "--bits", bits],
            {"best": {"scheme": f"w{bits}a16", "effort": "best", "signed_scales": True}},
        )
        for bits in (3, 4)
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--contest", choices=CONTESTS, default="gptq")
    parser.add_argument("--text", type=Path, required=True, help="running text to calibrate on")
    parser.add_argument("--peer-python", required=True, help="an interpreter with llmcompressor; for w4a8, modelopt")
    parser.add_argument("--judge-on", type=Path, nargs="+", default=[], help="texts that judge.py measures the KL on")
    parser.add_argument("--windows", type=int, default=12, help="of each of those")
    parser.add_argument("--group-size", type=int, default=64)
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--ragged", action="store_true", help="as many tokens, in rows of random lengths")
    parser.add_argument("--jobs", nargs="+", help="default: all of the contest's")
    parser.add_argument("--peer-float32", action="store_true", help="run llm-compressor in float32")
    args = parser.parse_args()
    (script, *peer_words), jobs = CONTESTS[args.contest]
    peer_words += ["--float32"] * args.peer_float32
    if args.contest == "w4a8" and args.judge_on:
        peer_words += ["--windows", args.windows, "--judge-on", *args.judge_on]

    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        rows = write_rows(work / "rows.jsonl", windows(args.model, args.text, args.samples, args.seq_len, args.ragged))
        shared = {"data": str(rows), "samples": args.samples, "group_size": args.group_size}

        def options_of(job: str) -> dict[str, object]:
            return {key: value for key, value in (shared | jobs[job]).items() if value is not None}

        def command(job: str) -> list[object]:
            if job == "peer":
                given = [args.model, work / job, "--data", rows, "--group-size", args.group_size]
                return [args.peer_python, Path(__file__).with_name(script), *given, *peer_words]
            options = options_of(job)
            # Untimed: downloads the model and compiles the kernels.
            brief = {"samples": 1, "only": "*.0.*", "overwrite": True, "no_eval": True, "log_level": "error"}
            bitpress.quantize(args.model, work / "warm", **options | brief)
            if job == "python":
                return in_python("quantize", args.model, work / job, no_eval=True, **options)
            return [*BITPRESS, args.model, work / job, *flags(options)]

        print("| Job | Seconds | Speed-up | Peak MB | KL by text | Mean KL | Of the peer's | Of the floor |")
        print("|" + "---|" * 8)
        peer = None
        for job, words in {job: command(job) for job in ("peer", *(args.jobs or jobs))}.items():
            seconds, megabytes = measure(*words)
            disk = disk_rate(locate(args.model, None).folder)
            least = None if job == "peer" else start_up() + sum(floor(args.model, disk, **options_of(job)).values())
            if job == "peer" and script == "peer_autoround.py":  # the same numbers, in a layout that the judge loads
                bitpress.convert((work / job).rename(work / "gptq"), work / job, format="compressed-tensors")
            if (report := work / job / "in_memory.json").exists():
                found = json.loads(report.read_text())
                seconds, scores = found["seconds"], found["scores"]
            else:
                scores = judge(args.model, work / job, args.judge_on, args.windows)
            mean = statistics.mean(scores or [math.nan])
            peer = peer or (seconds, mean)
            print(
                f"| {job} | {seconds:.1f} | {peer[0] / seconds:.1f}x | {megabytes:,.0f} | "
                f"{', '.join(f'{score:.4f}' for score in scores)} | {mean:.4f} | {mean / peer[1]:.2f} | "
                f"{f'{seconds / least:.2f}' if least else ''} |",
                flush=True,
            )


def windows(model: str, text: Path, count: int, length: int, uneven: bool = False) -> list[list[int]]:
    """Evenly spaced through the text."""
    ids = AutoTokenizer.from_pretrained(model)(text.read_text(encoding="utf-8"), verbose=False).input_ids
    step = len(ids) // count
    if step < length:
        sys.exit(f"{text} has {len(ids):,} tokens, too few for {count} rows of {length}")
    lengths = ragged([length] * count) if uneven else [length] * count
    return [ids[place * step : place * step + own] for place, own in enumerate(lengths)]


def judge(source: str, out: Path, texts: list[Path], count: int) -> list[float]:
    if not texts:
        return []
    words = [sys.executable, Path(__file__).with_name("judge.py"), source, out, "--windows", count, "--text", *texts]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if done.returncode:
        print(f"the judge could not score {out.name}: {done.stderr.splitlines()[-1]}", file=sys.stderr)
        return []
    return list(json.loads(done.stdout.splitlines()[-1])[str(out)].values())


if __name__ == "__main__":
    main()

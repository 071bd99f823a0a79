"""bitpress beside its peers: the same token ids, whole process against whole process, one at a time.

Peers take hours, so outputs and figures stay in --work, and only what is missing there is run.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from measure import BITPRESS, Cost, flags, in_python, measure, ragged, write_rows
from transformers import AutoTokenizer

import bitpress

HERE = Path(__file__).parent
SAMPLES, LENGTH = 64, 512
SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M", "ibm-granite/granite-3.1-1b-a400m-instruct"
PYTHIA = "EleutherAI/pythia-{}m"


class Peer(NamedTuple):
    name: str
    python: str
    """Which of the --python interpreters runs it."""
    words: list[object]


class Contest(NamedTuple):
    model: str
    group_size: int | None
    peer: Peer | None
    jobs: dict[str, dict[str, object]]
    """Ours, with their options. Without a peer, the first is the yardstick. One named `python` goes through the API."""
    windows: int = 6
    """Of each text that judges."""


def llm_compressor(method: str) -> Peer:
    words = [HERE / "peer_llmcompressor.py", "--float32", "--method", method]
    return Peer(f"llm-compressor-{method}", "llmcompressor", words)


def auto_round(model: str, bits: int) -> Contest:
    peer = Peer(f"autoround-{bits}", "autoround", [HERE / "peer_autoround.py", "--bits", bits])
    best = {"scheme": f"w{bits}a16", "effort": "best", "signed_scales": True}
    return Contest(model, 64, peer, {f"best-{bits}": best}, 12)


def first_release(scheme: str) -> Contest:
    peer = Peer(f"0.1.0-{scheme}", "released", [*BITPRESS[1:], "--scheme", scheme, "--samples", SAMPLES])
    jobs = {scheme: {"scheme": scheme}, f"{scheme}-best": {"scheme": scheme, "effort": "best"}}
    return Contest(SMOL, None, peer, jobs, 4)


GPTQ, DEFAULT = llm_compressor("gptq"), {"default": {}}
SMOOTHQUANT = {"smoothquant": {"scheme": "w8a8", "method": "smoothquant"}}
CONTESTS = {
    "gptq-smol": Contest(SMOL, 64, GPTQ, DEFAULT),
    "gptq-31m": Contest(PYTHIA.format(31), 64, GPTQ, DEFAULT | {"python": {}}),
    "gptq-70m": Contest(PYTHIA.format(70), 64, GPTQ, DEFAULT),
    "gptq-160m": Contest(PYTHIA.format(160), 128, GPTQ, DEFAULT),
    "gptq-granite": Contest(GRANITE, 128, GPTQ, DEFAULT, 12),
    **{f"autoround-smol-{bits}": auto_round(SMOL, bits) for bits in (4, 3)},
    **{f"autoround-70m-{bits}": auto_round(PYTHIA.format(70), bits) for bits in (4, 3)},
    **{scheme: first_release(scheme) for scheme in ("nvfp4", "mxfp4")},
    "aqlm": Contest(SMOL, None, None, {f"aqlm-{x}": {"scheme": "aqlm-2x8", "effort": x} for x in ("fast", "best")}),
    "awq": Contest(SMOL, 64, llm_compressor("awq"), {"awq": {"method": "awq"}}),
    "w8a8": Contest(SMOL, None, llm_compressor("smoothquant"), SMOOTHQUANT),
    "w4a8": Contest(SMOL, 64, Peer("modelopt", "modelopt", [HERE / "peer_modelopt.py"]), {"w4a8": {"scheme": "w4a8"}}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="running text to calibrate on")
    parser.add_argument("--judge-on", type=Path, nargs="+", default=[], help="texts that judge.py measures the KL on")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument(
        "--python",
        nargs="+",
        default=[],
        metavar="PEER=PATH",
        help="interpreters with llmcompressor, autoround, modelopt, or the released bitpress; other peers are not run",
    )
    parser.add_argument("--only", default="", help=f"a regular expression for some of: {', '.join(CONTESTS)}")
    parser.add_argument("--ragged", action="store_true", help="as many tokens, in rows of random lengths")
    args = parser.parse_args()

    print("| Model | Job | Seconds | Speed-up | Peak MB | KL by text | Mean KL | Of the first row's |")
    print("|" + "---|" * 8)
    for contest in (contest for name, contest in CONTESTS.items() if re.search(args.only, name)):
        work = args.work / (contest.model.partition("/")[2] + "-ragged" * args.ragged)
        costs = run(contest, work, args)
        scores = judge(contest, [work / job for job, cost in costs.items() if cost], args.judge_on)
        (first, yardstick), *_ = costs.items()
        for job, cost in costs.items():
            own, theirs = scores.get(job), scores.get(first)
            cells = [work.name, job, *["not run"] * (not cost)]
            if cost:
                cells += [f"{cost.seconds:.0f}", f"{yardstick.seconds / cost.seconds:.1f}x" if yardstick else ""]
                cells += [f"{cost.megabytes:,.0f}"]
            if own:
                cells += [", ".join(f"{x:.4f}" for x in own), f"{statistics.mean(own):.4f}"]
                cells += [f"{sum(own) / sum(theirs):.2f}" if theirs else ""]
            print("|", " | ".join(cells), "|", flush=True)


def run(contest: Contest, work: Path, args: argparse.Namespace) -> dict[str, Cost | None]:
    """What each job costs, the peer's first."""
    model, peer, pythons = contest.model, contest.peer, dict(word.split("=", 1) for word in args.python)
    work.mkdir(parents=True, exist_ok=True)
    if not (rows := work / "rows.jsonl").exists():
        write_rows(rows, windows(model, args.text, SAMPLES, LENGTH, args.ragged))
    shared = {"data": str(rows)} | ({"group_size": contest.group_size} if contest.group_size else {})

    def run_peer(out: Path) -> Cost | None:
        if peer.python not in pythons:
            return None
        judging = ["--windows", contest.windows, "--judge-on", *args.judge_on]
        judging *= peer.python == "modelopt" and bool(args.judge_on)
        cost = measure(pythons[peer.python], *peer.words, model, out, *flags(shared), *judging)
        if peer.python == "autoround":  # the same numbers, in a layout that the judge loads
            bitpress.convert(out.rename(packed := out.with_name(f"{out.name}-gptq")), out, format="compressed-tensors")
            shutil.rmtree(packed)
        if (report := out / "in_memory.json").exists():  # ModelOpt exports nothing without a GPU
            found = json.loads(report.read_text())
            _kept(out, "kl").write_text(json.dumps({str(contest.windows): found["scores"]}))
            return cost._replace(seconds=found["seconds"])
        return cost

    def run_ours(out: Path) -> Cost:
        options = shared | {"samples": SAMPLES} | contest.jobs[out.name]
        # Untimed: downloads the model and compiles the kernels.
        brief = {"samples": 1, "only": "*.0.*", "overwrite": True, "no_eval": True, "log_level": "error"}
        bitpress.quantize(model, warm := out.with_name(f"{out.name}-warm"), **options | brief)
        shutil.rmtree(warm)
        through_api = in_python("quantize", model, out, no_eval=True, **options)
        return measure(*(through_api if out.name == "python" else [*BITPRESS, model, out, *flags(options)]))

    costs = {}
    for job in [*([peer.name] if peer else []), *contest.jobs]:
        if not (kept := _kept(work / job, "cost")).exists():
            shutil.rmtree(work / job, ignore_errors=True)  # or it would carry on, and seem fast
            if cost := (run_ours if job in contest.jobs else run_peer)(work / job):
                kept.write_text(json.dumps(cost))
        costs[job] = Cost(*json.loads(kept.read_text())) if kept.exists() else None
    return costs


def judge(contest: Contest, outs: list[Path], texts: list[Path]) -> dict[str, list[float]]:
    """The KL on each text, by job."""
    known = {out: json.loads(path.read_text()) if (path := _kept(out, "kl")).exists() else {} for out in outs}
    count = str(contest.windows)
    if texts and (new := [out for out in outs if count not in known[out]]):
        words = [sys.executable, HERE / "judge.py", contest.model, *new, "--windows", count, "--text", *texts]
        printed = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, text=True, check=True).stdout
        for out, scores in zip(new, json.loads(printed.splitlines()[-1]).values(), strict=True):
            known[out][count] = list(scores.values())
            _kept(out, "kl").write_text(json.dumps(known[out]))
    return {out.name: scores[count] for out, scores in known.items() if count in scores}


def _kept(out: Path, figure: str) -> Path:
    return out.with_name(f"{out.name}.{figure}.json")


def windows(model: str, text: Path, count: int, length: int, uneven: bool = False) -> list[list[int]]:
    """Evenly spaced through the text."""
    ids = AutoTokenizer.from_pretrained(model)(text.read_text(encoding="utf-8"), verbose=False).input_ids
    step = len(ids) // count
    if step < length:
        sys.exit(f"{text} has {len(ids):,} tokens, too few for {count} rows of {length}")
    lengths = ragged([length] * count) if uneven else [length] * count
    return [ids[place * step : place * step + own] for place, own in enumerate(lengths)]


if __name__ == "__main__":
    main()

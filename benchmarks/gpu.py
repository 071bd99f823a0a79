"""Runs the GPU tests, then times whole runs on generated models of real shapes. Needs no network and no install.

Each case takes a few minutes, and up to 45 GB of disk.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(1, str(ROOT / "src"))

import torch  # noqa: E402
from floor import copy_seconds, floor  # noqa: E402
from measure import BITPRESS, events, flags, measure, ragged, random_model, random_rows  # noqa: E402


class Case(NamedTuple):
    kind: str
    sizes: dict[str, int | None]
    rows: list[int]
    jobs: list[tuple[dict[str, object], str]]
    """Each with the time that it should keep to. The first is run on ragged rows too."""


def sizes(hidden: int, inner: int, layers: int, heads: int, kv_heads: int, vocabulary: int, **more: int | None) -> dict:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
    own = dict(zip(names, (hidden, inner, layers, heads, kv_heads, vocabulary), strict=True))
    return own | {"head_dim": 128, "max_position_embeddings": 8192, **more}


EXPERTS = {"n_routed_experts": 160, "num_experts_per_tok": 8, "moe_intermediate_size": 1536, "first_k_dense_replace": 0}
GPTQ, NO_DATA = {"method": "gptq"}, [({"scheme": name, "method": "rtn"}, "1.5x a copy") for name in ("nf4", "fp8")]
CASES = {
    "llama-3-8b": Case("llama", sizes(4096, 14336, 32, 32, 8, 128256), [2048] * 128, [(GPTQ, "20 s"), *NO_DATA]),
    "llama-65b": Case(
        "llama",
        sizes(8192, 22016, 3, 64, 64, 32000),
        [2048] * 128,
        [(GPTQ | {"max_gpu_memory": "24GB"}, "6 s a layer")],
    ),
    "glm-4.6": Case(
        "glm4_moe",
        sizes(5120, 12288, 3, 96, 8, 151552, **EXPERTS),
        [512] * 640,
        [({"scheme": "w4a8", "method": "awq"}, "5 s a layer")],
    ),
    "mistral-7b": Case(
        "mistral",
        sizes(4096, 14336, 3, 32, 8, 32000, sliding_window=None),
        [4096] * 1024,
        [({"scheme": "aqlm-1x16", "max_gpu_memory": "24GB"}, "30 s a layer")],
    ),
    "small": Case("llama", sizes(256, 512, 3, 2, 2, 512), [128] * 8, [(GPTQ, "none"), NO_DATA[0]]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES)[:-1])
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument(
        "--peer-python", help="an interpreter with llmcompressor; without one, a textbook GPTQ is timed"
    )
    args = parser.parse_args()
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. `--device cpu --cases small` tries the script itself.")

    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    if not args.no_tests:  # among them, that the GPU's result has the CPU's error
        for tests in (["-m", "gpu", "tests/test_kernels.py"], ["tests/test_gpu.py"]):
            subprocess.run([sys.executable, "-m", "pytest", "-q", "-o", "addopts=", *tests], cwd=ROOT, check=True)
    print(torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device)
    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            run_case(name, CASES[name], Path(folder), args.device, args.peer_python)


def run_case(name: str, case: Case, work: Path, device: str, peer: str | None) -> None:
    source = random_model(work / "source", case.kind, device, **case.sizes)
    out, log, vocabulary = work / "out", work / "log", case.sizes["vocab_size"]
    rows = random_rows(work / "even.jsonl", case.rows, vocabulary)
    uneven = random_rows(work / "ragged.jsonl", ragged(case.rows), vocabulary)
    copying = copy_seconds(source)
    disk = sum(path.stat().st_size for path in source.glob("*.safetensors")) / copying
    print(f"{name}: a copy takes {copying:.1f} s")
    for own, limit, data in [(*job, rows) for job in case.jobs] + [(*case.jobs[0], uneven)]:
        calibration = {"data": data, "samples": len(case.rows), "seq_len": 2 * case.rows[0]}
        options = own | {"device": device} | ({} if own.get("method") == "rtn" else calibration)
        least = floor(source, disk, **options)
        torch.cuda.empty_cache()
        command = [*BITPRESS, source, out, *flags(options), "--progress", "json"]
        measure(*command, "--only", "*layers.0.*", "--samples", 4)  # compiles the kernels
        shutil.rmtree(out)
        cost = measure(*command, log=log)
        report = json.loads((out / "bitpress_report.json").read_text())
        shutil.rmtree(out)

        second = next(event["seconds"] for event in events(log) if event["layer"] == 2)
        end = next(event["seconds"] for event in events(log) if event["phase"] == "Saving")
        each = (end - second) / (len(report["layers"]) - 1)
        print(f"  {own}, {data.stem} rows: {cost}; {each:.2f} s a further layer; limit {limit}")
        for phase, seconds in report["seconds"].items():
            print(f"    {phase}: {seconds:.1f} s" + (f", floor {least[phase]:.1f} s" if phase in least else ""))
        print(f"    floor in all: {sum(least.values()):.1f} s; memory: {report['memory']}", flush=True)

    if name in ("llama-3-8b", "small"):
        here = Path(__file__).parent
        if peer:
            cost = measure(peer, here / "peer_llmcompressor.py", source, out, "--data", rows, "--group-size", 128)
            print(f"  llm-compressor's GPTQ: {cost}")
        else:
            seconds = subprocess.check_output([sys.executable, here / "textbook_gptq.py", source, rows, "2", device])
            print(f"  A textbook GPTQ, which is no peer: {float(seconds):.1f} s a layer, without loading or saving")


if __name__ == "__main__":
    main()

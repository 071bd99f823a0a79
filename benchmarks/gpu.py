"""Runs the GPU tests, then times whole runs on generated models of real shapes. Needs no network and no install."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from measure import BITPRESS, measure, random_model, random_rows

ROOT = Path(__file__).resolve().parents[1]
_ATTENTION = {"num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 8192}
SHAPES = {
    "llama-3-8b": (
        "llama",
        {
            **_ATTENTION,
            "num_key_value_heads": 8,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "vocab_size": 128256,
            "num_hidden_layers": 32,
        },
    ),
    "qwen3-30b-a3b-4-layers": (
        "qwen3_moe",
        {
            **_ATTENTION,
            "num_key_value_heads": 4,
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "vocab_size": 151936,
            "num_hidden_layers": 4,
        },
    ),
    "mistral-7b-3-layers": (
        "mistral",
        {
            **_ATTENTION,
            "num_key_value_heads": 8,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "sliding_window": None,
            "num_hidden_layers": 3,
        },
    ),
    "small": (
        "llama",
        {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_hidden_layers": 2},
    ),
}
FIRST_LAYER = ["--only", "*layers.0.*"]
SCALAR = {
    "first layer, compiling kernels": FIRST_LAYER,
    "balanced": [],
    "gptq": ["--method", "gptq"],
    "fast": ["--effort", "fast"],
    "rtn": ["--method", "rtn"],
    "nf4": ["--scheme", "nf4"],
}
# Half the difference of the last two is what each further layer takes.
AQLM = {
    "1x16, compiling kernels": ["--scheme", "aqlm-1x16", *FIRST_LAYER, "--samples", "2"],
    "1x16, one layer": ["--scheme", "aqlm-1x16", *FIRST_LAYER],
    "1x16, three layers": ["--scheme", "aqlm-1x16"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES)[:3])
    parser.add_argument(
        "--samples", type=int, default=128, help="rows of 2,048 tokens; AQLM gets 8 times as many of 4,096"
    )
    args = parser.parse_args()
    if args.device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. `--device cpu --shapes small` tries the script itself.")

    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    tests = ["tests/test_kernels.py", "tests/test_gpu.py"]
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *tests], cwd=ROOT, check=True)
    print(torch.cuda.get_device_name(args.device) if args.device.startswith("cuda") else args.device)
    for name in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            work, (kind, sizes) = Path(folder), SHAPES[name]
            source = random_model(work / "source", kind, args.device, **sizes)
            torch.cuda.empty_cache()
            lengths, jobs = ([4096] * 8 * args.samples, AQLM) if kind == "mistral" else ([2048] * args.samples, SCALAR)
            rows = random_rows(work / "rows.jsonl", lengths, 32000)
            job = [*BITPRESS, source, work / "out", "--data", rows, "--samples", len(lengths), "--device", args.device]
            for label, flags in jobs.items():
                print(f"{name}, {label}: {measure(*job, *flags)} of host memory", flush=True)
                shutil.rmtree(work / "out")


if __name__ == "__main__":
    main()

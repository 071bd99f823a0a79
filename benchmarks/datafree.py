"""Runs that need no data, beside bitsandbytes and beside a copy of the files. The source is in the page cache."""

import argparse
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from bitsandbytes.functional import QuantState, dequantize_4bit
from huggingface_hub import snapshot_download
from measure import BITPRESS, measure
from safetensors.torch import load_file

ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    model = parser.parse_args().model
    source = Path(
        model if Path(model).is_dir() else snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])
    )

    with tempfile.TemporaryDirectory() as work:
        jobs = {
            "start-up": [sys.executable, "-c", "import bitpress.commands.quantize, os; os._exit(0)"],
            "copy": ["sh", "-c", 'cp -rL --reflink=never "$0" "$1" && sync -f "$1"', source],
            "bitsandbytes": [sys.executable, Path(__file__).with_name("peer_bitsandbytes.py"), source],
            **{
                scheme: [*BITPRESS, "--scheme", scheme, "--method", "rtn", source] for scheme in ("nf4", "fp8", "w8a16")
            },
        }
        print(f"| Job | Seconds, median of {ROUNDS} | Least | Most | Peak MB | NF4 error |\n|" + "---|" * 6)
        for job, command in jobs.items():
            costs, out = [], Path(work, job)
            for _ in range(ROUNDS):
                shutil.rmtree(out, ignore_errors=True)
                costs.append(measure(*command, out))
            least, median, most = (pick(cost.seconds for cost in costs) for pick in (min, statistics.median, max))
            error = f"{nf4_error(source, out):.6f}" if job in ("nf4", "bitsandbytes") else ""
            peak = max(cost.megabytes for cost in costs)
            print(f"| {job} | {median:.1f} | {least:.1f} | {most:.1f} | {peak:,.0f} | {error} |", flush=True)
            shutil.rmtree(out, ignore_errors=True)


def nf4_error(source: Path, out: Path) -> float:
    """Of all quantized weights together, relative to their norm, as bitsandbytes decodes them."""
    weights, stored = (
        {n: x for path in at.glob("*.safetensors") for n, x in load_file(path).items()} for at in (source, out)
    )
    missed = total = 0.0
    for name in (name.removesuffix(".absmax") for name in stored if name.endswith(".absmax")):
        parts = {key: tensor for key, tensor in stored.items() if key.startswith(f"{name}.")}
        weight, decoded = weights[name].float(), dequantize_4bit(stored[name], QuantState.from_dict(parts, "cpu"))
        missed += (decoded - weight).square().sum().item()
        total += weight.square().sum().item()
    return (missed / total) ** 0.5


if __name__ == "__main__":
    main()

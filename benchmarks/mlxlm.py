"""MLX folders from bitpress beside mlx-lm's own, at 4 bits in groups of 64, judged by `bitpress eval` on two texts."""

import argparse
import subprocess
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import BITPRESS, measure, write_rows
from transformers import AutoTokenizer

import bitpress

ROWS, LENGTH = 32, 512

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("work", type=Path, help="a folder for the outputs. Those that it holds are not made again")
parser.add_argument("--python", required=True, help="an interpreter that has mlx-lm")
parser.add_argument("--calibration", type=Path, required=True, help="a text, such as wiki.valid.raw")
parser.add_argument("--texts", type=Path, nargs="+", required=True, help="those to judge on")
parser.add_argument("--gptq-rows", type=int, default=0, help="also run mlx-lm's GPTQ, on so many of the rows")
arguments = parser.parse_args()

work, model = arguments.work, arguments.model if Path(arguments.model).is_dir() else snapshot_download(arguments.model)
work.mkdir(parents=True, exist_ok=True)
ids = AutoTokenizer.from_pretrained(model)(
    arguments.calibration.read_text()[: ROWS * LENGTH * 8], verbose=False
).input_ids
rows = write_rows(work / "rows.jsonl", [ids[start : start + LENGTH] for start in range(0, ROWS * LENGTH, LENGTH)])

peer = Path(__file__).with_name("peer_mlxlm.py")
jobs = {
    "bitpress": [*BITPRESS, model, work / "bitpress", "--engine", "mlx", "--data", rows],
    "convert": [arguments.python, "-m", "mlx_lm", "convert", "--hf-path", model, "-q", "--mlx-path", work / "convert"],
    **(
        {"gptq": [arguments.python, peer, model, work / "gptq", rows, arguments.gptq_rows]}
        if arguments.gptq_rows
        else {}
    ),
}
for name, command in jobs.items():
    if not (work / name).exists():
        print(name, measure(*command), flush=True)
    print(name, f"{sum(file.stat().st_size for file in (work / name).glob('*.safetensors')) / 1e6:.1f} MB")
for text in arguments.texts:
    found = bitpress.evaluate(
        model, *(work / name for name in jobs), data=text, seq_len=LENGTH, samples=6, log_level="error"
    )
    print(text.name, {Path(name).name: verdict.kl for name, verdict in found.checkpoints.items()}, flush=True)
question = ["--prompt", "What is the capital of France?", "--max-tokens", "40", "--temp", "0"]
subprocess.run([arguments.python, "-m", "mlx_lm", "generate", "--model", work / "bitpress", *question], check=True)

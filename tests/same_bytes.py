"""Runs small jobs of every kind with two commits, and compares what they write. For changes that should change nothing.

python tests/same_bytes.py OLD [NEW]

Without NEW, the working tree is compared. Reports are compared without their times and memory.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from tiny import jsonl, make_tokenizer, save_model, token_rows

ROOT = Path(__file__).parents[1]
JOBS = {
    "default": ("llama", {}),
    "rtn": ("llama", {"scheme": "nf4"}),
    "awq": ("llama", {"method": "awq", "format": "awq", "asymmetric": True}),
    "smoothquant": ("llama", {"scheme": "w8a8", "method": "smoothquant", "format": "mlu", "activations": "static"}),
    "several": ("llama", {"scheme": ["w4a8", "nvfp4", "mxfp4", "fp8-block", "nf4"]}),
    "cache": ("llama", {"scheme": "fp8", "format": "modelopt", "kv_cache": "fp8"}),
    "aqlm": ("llama", {"scheme": "aqlm-2x6", "effort": "fast"}),
    "best": ("llama", {"effort": "best", "method": "awq+gptq"}),
    "tuned": ("llama", {"effort": "best", "scheme": "w2a16", "max_kl": 9}),
    "experts": ("qwen3_moe", {"method": "awq+gptq", "format": "gptq"}),
    "best-experts": ("qwen3_moe", {"effort": "best"}),
    "ranks": ("qwen3_moe", {"workers": 2, "scheme": "w8a8", "activations": "static", "kv_cache": "fp8"}),
    "best-ranks": ("llama", {"workers": 2, "effort": "best", "scheme": "w2a16", "max_kl": 9}),
    "resumed": ("llama", {"method": "awq+gptq"}),
}


def stop_at_third_layer(event):
    if event["phase"] == "Quantizing" and event["layer"] == 3:
        raise KeyboardInterrupt


def run_jobs(inputs, out):
    import bitpress

    for name, (kind, own) in JOBS.items():
        options = own | {"data": inputs / "rows.jsonl", "samples": 40, "device": "cpu", "log_level": "error"}
        if name == "resumed":
            with suppress(KeyboardInterrupt):
                bitpress.quantize(inputs / kind, out / name, progress=stop_at_third_layer, **options)
        bitpress.quantize(inputs / kind, out / name, **options)
    bitpress.convert(out / "default", out / "converted", format="gptq", log_level="error")
    measured = bitpress.evaluate(inputs / "llama", out / "default", out / "cache", device="cpu", log_level="error")
    (out / "eval.txt").write_text(repr([measured.source_perplexity, *measured.checkpoints.values()]))


def contents(folder):
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for name in (name for name in files if name.endswith("bitpress_report.json")):
        files[name] = json.loads(files[name]) | {"seconds": None, "memory": None}
    # Its source is an output of this very script, and a folder is known by the times of its files.
    files["converted/bitpress.json"] = json.loads(files["converted/bitpress.json"]) | {"source": None}
    return {name: value for name, value in files.items() if not name.endswith("bitpress_report.html")}


def main(old, new=None):
    with tempfile.TemporaryDirectory() as name:
        work, written = Path(name), []
        for kind in {kind for kind, _ in JOBS.values()}:
            make_tokenizer().save_pretrained(save_model(work / kind, kind))
        rows = [row[: 60 + 20 * (place % 4)] for place, row in enumerate(token_rows(56, 128).tolist())]
        jsonl(work / "rows.jsonl", [{"input_ids": row} for row in rows])
        for place, commit in enumerate((old, new)):
            tree, out = work / f"tree{place}" if commit else ROOT, work / f"out{place}"
            if commit:
                tree.mkdir()
                archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
                subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
            environment = os.environ | {"PYTHONPATH": str(tree / "src")}
            subprocess.run([sys.executable, __file__, "--run", work, out], env=environment, check=True)
            written.append(contents(out))
    before, after = written
    changed = [name for name in sorted(before.keys() | after.keys()) if before.get(name) != after.get(name)]
    print(*changed, f"{len(changed)} of {len(before)} files differ, in {len(JOBS)} jobs", sep="\n")
    sys.exit(bool(changed))


if __name__ == "__main__":
    run_jobs(*map(Path, sys.argv[2:])) if sys.argv[1] == "--run" else main(*sys.argv[1:])

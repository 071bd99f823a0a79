"""GGUF files from bitpress beside those from convert + llama-imatrix + llama-quantize, judged by llama-perplexity.

Both sides get the same tokens. Files and figures stay in the work folder, so that the steps can be run one at a time.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import BITPRESS, measure, write_rows
from transformers import AutoTokenizer

from bitpress.config.scheme_table import GGUF_LABELS

LADDER = ["q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k"]
OTHERS = [label for label in GGUF_LABELS if label not in LADDER]
SIZED = ["q4_k_m", "q3_k_m", "q2_k"]
ROWS, LENGTH = 32, 512


def llama(program, *words):
    return [arguments.programs / f"llama-{program}", *words]


def quantize_theirs(label):
    return measure(
        *llama("quantize", "--imatrix", work / "imatrix.gguf", whole, file_of("theirs", label), label, threads)
    )


def quantize_ours(folder, labels=(), sizes=()):
    options = ["--scheme", ",".join(labels)] if labels else ["--format", "gguf"]
    options += [word for size in sizes for word in ("--target-size", f"{size}B")]
    options += ["--data", work / "rows.jsonl", "--overwrite"]
    options += ["--gguf-template", whole] * arguments.template
    return measure(*BITPRESS, model, work / folder, *options)


def file_of(side, label):
    return work / f"{label}.gguf" if side == "theirs" else next(work.glob(f"ours*/{label}/*.gguf"))


def theirs():
    text = ["-f", arguments.calibration, "-c", LENGTH, "--chunks", ROWS, "--no-ppl", "-t", threads]
    costs = {
        "convert": measure(
            arguments.converter_python, arguments.converter, model, "--outtype", "f16", "--outfile", whole
        ),
        "imatrix": measure(*llama("imatrix", "-m", whole, "-o", work / "imatrix.gguf", *text)),
        **{label: quantize_theirs(label) for label in LADDER},
    }
    shared = costs["convert"].seconds + costs["imatrix"].seconds
    six = shared + sum(costs[label].seconds for label in LADDER)
    print("llama.cpp:", "; ".join(f"{step} {cost}" for step, cost in costs.items()))
    print(f"llama.cpp: one label {shared + costs['q4_k_m'].seconds:.1f} s; a ladder of six {six:.1f} s")


def one():
    print(f"bitpress: one label {quantize_ours('one', ['q4_k_m'])}")


def ladder():
    print(f"bitpress: a ladder of six {quantize_ours('ours', LADDER)}")


def others():
    """The labels that are not timed."""
    quantize_ours("ours-others", OTHERS)
    for label in OTHERS:
        quantize_theirs(label)


def sized():
    """The types are chosen for the sizes of llama.cpp's files."""
    sizes = {label: file_of("theirs", label).stat().st_size for label in SIZED}
    print(f"bitpress: three sizes {quantize_ours('sized', sizes=sizes.values())}", flush=True)
    compare({label: next(work.glob(f"sized/{size}B/*.gguf")) for label, size in sizes.items()})


def one_size():
    print(f"bitpress: one size {quantize_ours('one-size', sizes=[file_of('theirs', 'q4_k_m').stat().st_size])}")


def divergence(file, text):
    base = work / f"{text.name}.{arguments.chunks}.logits"
    common = ["-f", text, "-c", LENGTH, "--chunks", arguments.chunks, "-t", threads, "--kl-divergence-base", base]
    if not base.exists():
        measure(*llama("perplexity", "-m", whole, *common))
    if not (note := work / "notes" / f"{file.name}.{file.stat().st_mtime_ns}.{base.stem}").exists():
        words = llama("perplexity", "-m", file, "--kl-divergence", *common)
        said = subprocess.run(list(map(str, words)), capture_output=True, text=True, errors="replace", check=True)
        note.write_text(re.search(r"Mean\s+KLD:\s+(\S+)", said.stdout + said.stderr)[1])
    return float(note.read_text())


def judge():
    compare({label: file_of("ours", label) for label in arguments.labels})


def compare(ours):
    chats = (json.loads(line)["messages"] for line in arguments.chat.read_text().splitlines())
    (chat := work / "chat.txt").write_text("\n\n".join(turn["content"] for turns in chats for turn in turns))
    (work / "notes").mkdir(exist_ok=True)
    print("| Label | Size, ours / theirs | KL on prose, ours / theirs | KL on chat, ours / theirs |\n|---|---|---|---|")
    for label, own_file in ours.items():
        files = [own_file, file_of("theirs", label)]
        pairs = ([divergence(file, text) for file in files] for text in (arguments.prose, chat))
        cells = " | ".join(f"{own:.4f} / {other:.4f} = {own / other:.2f}" for own, other in pairs)
        print(f"| `{label}` | {files[0].stat().st_size / files[1].stat().st_size:.4f} | {cells} |", flush=True)


STEPS = {step.__name__: step for step in (theirs, one, ladder, one_size, others, judge, sized)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("work", type=Path)
parser.add_argument("--programs", type=Path, required=True, help="the folder with llama.cpp's programs")
parser.add_argument("--converter", required=True, help="its convert_hf_to_gguf.py")
parser.add_argument("--converter-python", default=sys.executable)
parser.add_argument("--calibration", type=Path, required=True, help="a text, such as wiki.valid.raw")
parser.add_argument("--prose", type=Path, required=True, help="a text to judge on, such as wiki.test.raw")
parser.add_argument("--chat", type=Path, required=True, help="conversations to judge on, as JSONL")
parser.add_argument("--template", action="store_true", help="if bitpress needs the converter's file, as for GPT-2")
parser.add_argument("--chunks", type=int, default=6, help="windows of each text")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--labels", nargs="+", default=list(GGUF_LABELS), help="those to judge")
parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
arguments = parser.parse_args()

work, threads, whole = arguments.work, arguments.threads, arguments.work / "f16.gguf"
model = arguments.model if Path(arguments.model).is_dir() else snapshot_download(arguments.model)
work.mkdir(parents=True, exist_ok=True)
ids = AutoTokenizer.from_pretrained(model)(
    arguments.calibration.read_text()[: ROWS * LENGTH * 8], verbose=False
).input_ids
write_rows(work / "rows.jsonl", [ids[start : start + LENGTH] for start in range(0, ROWS * LENGTH, LENGTH)])
for name in arguments.steps:
    STEPS[name]()

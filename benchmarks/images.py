"""An image-text model with all its parts quantized, calibrated with images and without, and judged on other images.

The source describes each image, and those answers make the rows. Half of the images calibrate, and the rest judge.
"""

import argparse
import json
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForImageTextToText, AutoProcessor

import bitpress

QUESTION, ANSWER_TOKENS = "Describe this picture in detail.", 48


def asking(image: Path) -> list[dict]:
    return [{"role": "user", "content": [{"type": "image", "path": str(image)}, {"type": "text", "text": QUESTION}]}]


@torch.no_grad()
def describe(model, image: Path) -> str:
    settings = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(asking(image), **settings)
    tokens = model.generate(**inputs, max_new_tokens=ANSWER_TOKENS, do_sample=False)
    return processor.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("work", type=Path)
parser.add_argument("--images", type=Path, required=True, help="a folder of pictures")
parser.add_argument("--text", type=Path, required=True, help="running text, which both runs calibrate on")
parser.add_argument("--rows", type=int, default=24, help="of up to 256 tokens")
arguments = parser.parse_args()

work, model = arguments.work, arguments.model if Path(arguments.model).is_dir() else snapshot_download(arguments.model)
work.mkdir(parents=True, exist_ok=True)
processor, images = AutoProcessor.from_pretrained(model), sorted(arguments.images.resolve().iterdir())
if not (work / "judged.jsonl").exists():
    source = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    for name, own in (("shown", images[::2]), ("judged", images[1::2])):
        answers = ({"role": "assistant", "content": describe(source, image)} for image in own)
        rows = [{"messages": [*asking(image), answer]} for image, answer in zip(own, answers, strict=True)]
        (work / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

options = {"also": "embeddings,head,towers", "samples": arguments.rows, "seq_len": 256, "log_level": "warning"}
for name, data in (("text", [arguments.text]), ("images", [arguments.text, work / "shown.jsonl"])):
    result = bitpress.quantize(model, work / name, data=data, no_eval=True, **options)
    print(f"{name}: {result.quantized_share:.1%} quantized, {result.size_bytes / 1e6:.0f} MB, {result.seconds:.0f} s")
found = bitpress.evaluate(model, work / "text", work / "images", data=work / "judged.jsonl", log_level="warning")
print(f"KL on {found.tokens} tokens:", {Path(name).name: one.kl for name, one in found.checkpoints.items()})
quantized = bitpress.load(work / "images", dtype="float32", log_level="warning")
for image in images[1:6:2]:
    print(f"{image.name}: {describe(quantized, image)}")

"""AutoRound's AutoScheme chooses bits for each linear, which are saved as a bitpress recipe.

That lets one solver round both tools' choices. Runs in the peer's own environment.
"""

import argparse
import json
import re
import time
from pathlib import Path

from auto_round import AutoRound, AutoScheme
from auto_round.schemes import QuantizationScheme
from transformers import AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("recipe", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="JSONL rows of input_ids")
    parser.add_argument("--target-bits", type=float, required=True)
    parser.add_argument("--group-size", type=int, required=True)
    args = parser.parse_args()

    tokenizer, texts = AutoTokenizer.from_pretrained(args.model), args.recipe.with_suffix(".json")  # it takes no ids
    rows = [json.loads(line)["input_ids"] for line in args.data.read_text().splitlines()]
    texts.write_text(json.dumps(tokenizer.batch_decode(rows)))
    options = [QuantizationScheme(bits=bits, group_size=args.group_size) for bits in (2, 3, 4, 5, 6, 8)]
    began = time.perf_counter()
    scheme = AutoScheme(args.target_bits, options)
    peer = AutoRound(args.model, scheme=scheme, iters=0, dataset=str(texts), amp=False)
    peer.post_init()
    print(f"The search took {time.perf_counter() - began:.0f} s.")

    def fused(name: str) -> str:
        return re.sub("(gate|up)_proj", "gate_up_proj", re.sub(r"\.[qkv]_proj", ".qkv_proj", name))

    types = {fused(name): own["bits"] for name, own in peer.layer_config.items() if own["bits"] < 16}
    args.recipe.write_text("[types]\n" + "".join(f'"{name}" = "w{bits}a16"\n' for name, bits in types.items()))


if __name__ == "__main__":
    main()

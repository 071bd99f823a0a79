"""The KL divergence of checkpoints from their source, with none of bitpress's code.

transformers runs both. Weights are decoded by the format's own package, compressed-tensors or aqlm. The last line
printed is `{checkpoint: {text: KL}}`.
"""

import argparse
import json
import re
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

LENGTH = 1024
NOTHING = "re:(?!)"  # a target that matches no module
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj)\.weight")


def text_of(path: Path) -> str:
    """Conversations lose their roles. WikiText's lines are joined as GPTQ's authors join them."""
    with path.open(encoding="utf-8") as file:
        if path.suffix == ".jsonl":
            return "\n\n".join(turn["content"] for line in file for turn in json.loads(line)["messages"])
        return "\n\n".join(line if line.strip() else "" for line in file) if path.suffix == ".raw" else file.read()


def windows_of(tokenizer, path: Path, count: int, length: int) -> torch.Tensor:
    """Evenly spaced, from the first to the last."""
    every = torch.tensor(tokenizer(text_of(path), verbose=False).input_ids).unfold(0, length, length)
    return every[torch.linspace(0, len(every) - 1, min(count, len(every))).long()]


def from_compressed_tensors(tensors: dict, settings: dict) -> None:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils import match_name

    groups = [QuantizationScheme(**group) for group in settings["config_groups"].values()]
    for module in [name.removesuffix(".weight_packed") for name in tensors if name.endswith(".weight_packed")]:
        group = next((one for one in groups if any(match_name(module, target) for target in one.targets)), groups[0])
        names = (f"weight_{part}" for part in ("packed", "scale", "global_scale", "shape", "zero_point"))
        parts = {name: tensors.pop(f"{module}.{name}") for name in names if f"{module}.{name}" in tensors}
        parts["weight_scale"] = parts["weight_scale"].float() if group.weights.type == "int" else parts["weight_scale"]
        decoded = BaseCompressor.get_value_from_registry(group.format or settings["format"]).decompress(parts, group)
        tensors[f"{module}.weight"] = decoded["weight"]


def from_aqlm(tensors: dict, settings: dict) -> None:
    from aqlm.utils import _dequantize_weight, unpack_int_data

    for module in [name.removesuffix(".codes") for name in tensors if name.endswith(".codes")]:
        codes, books, scales = (tensors.pop(f"{module}.{part}") for part in ("codes", "codebooks", "scales"))
        codes = unpack_int_data(codes, settings["nbits_per_codebook"])
        tensors[f"{module}.weight"] = _dequantize_weight(codes, books.float(), scales.float())


def stack_experts(tensors: dict) -> None:
    stacks: dict[tuple[str, str], dict[int, torch.Tensor]] = {}
    for found in filter(None, map(_EXPERT.fullmatch, list(tensors))):
        stacks.setdefault((found[1], found[3]), {})[int(found[2])] = tensors.pop(found[0])
    for layer in {layer for layer, _ in stacks}:
        own = (stacks.pop((layer, f"{part}_proj")) for part in ("gate", "up", "down"))
        gate, up, down = (torch.stack([each[expert] for expert in range(len(each))]) for each in own)
        tensors |= {f"{layer}.gate_up_proj": torch.cat([gate, up], 1), f"{layer}.down_proj": down}


def load(folder: str) -> torch.nn.Module:
    """transformers rounds activations itself. Other checkpoints are decoded first, as it does not load them all."""
    config = transformers.AutoConfig.from_pretrained(folder)
    settings, options = getattr(config, "quantization_config", None), {"dtype": torch.float32}
    groups = (settings or {}).get("config_groups", {}).values()
    if not settings or any(group.get("input_activations") and group["targets"] != [NOTHING] for group in groups):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    else:
        tensors = {name: x for path in Path(folder).glob("*.safetensors") for name, x in load_file(path).items()}
        {"compressed-tensors": from_compressed_tensors, "aqlm": from_aqlm}[settings["quant_method"]](tensors, settings)
        stack_experts(tensors)
        for name in ("quantization_config", "transformers_weights"):
            vars(config).pop(name, None)
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        model, report = kind.from_pretrained(
            None, config=config, state_dict=tensors, output_loading_info=True, **options
        )
    if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        sys.exit(f"{folder} has missing or unexpected weights: {wrong[:5]}")
    return model


@torch.no_grad()
def log_chances(model: torch.nn.Module, window: torch.Tensor) -> torch.Tensor:
    return model(window[None], use_cache=False).logits[0, :-1].float().log_softmax(1)


def divergence(model: torch.nn.Module, windows: torch.Tensor, wanted: list[torch.Tensor]) -> float:
    each = (
        (p.exp() * (p - log_chances(model, window))).sum(1).mean() for window, p in zip(windows, wanted, strict=True)
    )
    return round(torch.stack(list(each)).mean().item(), 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("checkpoints", nargs="+")
    parser.add_argument("--text", type=Path, nargs="+", required=True, help="running text, or conversations as JSONL")
    parser.add_argument("--windows", type=int, default=12, help="of each text")
    parser.add_argument("--length", type=int, default=LENGTH)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    tokenizer, model = transformers.AutoTokenizer.from_pretrained(args.source), load(args.source)
    texts = {path.name: windows_of(tokenizer, path, args.windows, args.length) for path in args.text}
    wanted = {name: [log_chances(model, window) for window in windows] for name, windows in texts.items()}
    found = {}
    for folder in args.checkpoints:
        del model
        model = load(folder)
        found[folder] = {name: divergence(model, windows, wanted[name]) for name, windows in texts.items()}
        print(folder, found[folder], file=sys.stderr, flush=True)
    print(json.dumps(found))


if __name__ == "__main__":
    main()

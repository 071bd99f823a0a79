"""GPTQ as its paper describes it, for a Llama-like model: a baseline where no peer can be installed.

`python textbook_gptq.py MODEL ROWS.jsonl LAYERS DEVICE` prints the seconds that a layer takes. It saves nothing.
"""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

GROUP = 128  # also the block of lazy updates


def quantize(weight: torch.Tensor, gram: torch.Tensor) -> torch.Tensor:
    gram = gram + 0.01 * gram.diagonal().mean() * torch.eye(len(gram), device=gram.device)
    factor = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(gram)), upper=True)
    for start in range(0, len(gram), GROUP):
        stop = start + GROUP
        block, errors = weight[:, start:stop], torch.empty_like(weight[:, start:stop])
        scale = block.abs().amax(1) / 7.5
        for place, column in enumerate(range(start, start + block.shape[1])):
            rounded = (block[:, place] / scale).round().clamp(-8, 7) * scale
            errors[:, place] = (block[:, place] - rounded) / factor[column, column]
            block[:, place:] -= errors[:, place, None] * factor[column, column:stop]
        weight[:, stop:] -= errors @ factor[start:stop, stop:]
    return weight


@torch.no_grad()
def main(folder: str, rows: str, layers: str, device: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=int(layers)).model.to(device)
    ids = torch.tensor([json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()], device=device)
    states = list(model.embed_tokens(ids).split(4))
    rotary = model.rotary_emb(states[0], torch.arange(ids.shape[1], device=device)[None])
    began = time.perf_counter()
    for layer in model.layers:
        linears = [module for module in layer.modules() if isinstance(module, torch.nn.Linear)]
        grams = {one: torch.zeros(one.in_features, one.in_features, device=device) for one in linears}

        def gather(module: torch.nn.Module, inputs: tuple[torch.Tensor], grams: dict = grams) -> None:
            tokens = inputs[0].flatten(0, 1).float()
            grams[module].addmm_(tokens.T, tokens)

        hooks = [linear.register_forward_pre_hook(gather) for linear in linears]
        for batch in states:
            layer(batch, position_embeddings=rotary)
        for linear, hook in zip(linears, hooks, strict=True):
            hook.remove()
            linear.weight.copy_(quantize(linear.weight.float(), grams.pop(linear)))
        states = [layer(batch, position_embeddings=rotary) for batch in states]
    assert states[-1].isfinite().all()  # which also waits for the device
    print((time.perf_counter() - began) / int(layers))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""AQLM on single matrices, beside the reference (a checkout of Vahe1994/AQLM, with beam 1 and tolerance 0.01).

Errors are tr(E H Eᵀ) / tr(W H Wᵀ), with H from rows that neither side saw. Times leave out the summing of H.
"""

import argparse
import contextlib
import io
import sys
import time
from pathlib import Path

import torch
from compare import windows
from transformers import AutoModelForCausalLM

from bitpress import Options
from bitpress.config.schemes import make_scheme
from bitpress.methods.aqlm import Search, aqlm
from bitpress.methods.gptq import factorize
from bitpress.methods.observers import InputObserver, Needs, Sequences

ROWS, HELD_OUT, LENGTH = 64, 16, 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("linears", nargs="+", help="such as 10.mlp.up_proj")
    parser.add_argument("--text", type=Path, required=True, help="running text to calibrate on")
    parser.add_argument("--reference", help="the checkout")
    parser.add_argument("--scheme", default="aqlm-2x8")
    parser.add_argument("--steps", type=int, nargs=2, default=[100, 1000], help="its most k-means steps and epochs")
    args = parser.parse_args()
    grid = make_scheme(args.scheme).grid

    print("| Matrix | Job | Seconds | Speed-up | Error | Of the reference's |\n|" + "---|" * 6)
    for name, (weight, rows, unseen) in matrices(args.model, args.linears, args.text).items():
        ours(weight[:64], rows[:LENGTH], make_scheme("aqlm-2x4").grid, 0.5)  # compiles the kernels
        jobs = {"reference": reference(args.reference, weight, rows, grid, args.steps)} if args.reference else {}
        jobs |= {"fast": ours(weight, rows, grid, None), "balanced": ours(weight, rows, grid, Options().tolerance)}
        first = None
        for job, (seconds, found) in jobs.items():
            error = ((unseen @ (found - weight).T).norm() / (unseen @ weight.T).norm()).item() ** 2
            first = first or (seconds, error)
            shares = f"{first[0] / seconds:.0f}x | {error:.5f} | {error / first[1]:.3f}"
            print(f"| {name} | {job} | {seconds:.2f} | {shares} |", flush=True)


@torch.no_grad()
def matrices(name: str, linears: list[str], text: Path) -> dict[str, tuple[torch.Tensor, ...]]:
    """Each linear's weight, its calibration inputs and its held-out inputs."""
    depth = max(int(linear.split(".")[0]) for linear in linears) + 1
    model = AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=depth).base_model
    inputs = {model.layers.get_submodule(linear): [] for linear in linears}
    for module in inputs:
        module.register_forward_pre_hook(lambda module, args: inputs[module].append(args[0]))
    for batch in torch.tensor(windows(name, text, ROWS + HELD_OUT, LENGTH)).split(4):
        model(batch, use_cache=False)
    held = torch.arange(ROWS + HELD_OUT) % (ROWS // HELD_OUT + 1) == 2
    return {
        linear: (module.weight.float(), (x := torch.cat(seen))[~held].flatten(0, 1), x[held].flatten(0, 1).float())
        for linear, (module, seen) in zip(linears, inputs.items(), strict=True)
    }


@torch.no_grad()
def ours(weight: torch.Tensor, rows: torch.Tensor, grid: object, tolerance: float | None) -> tuple[float, torch.Tensor]:
    sums = InputObserver(rows.shape[1], rows.device, Needs())
    sums.add_moments(rows, Sequences.of([LENGTH] * (len(rows) // LENGTH), rows.device))
    inputs, began = sums.statistics(keep=False), time.perf_counter()
    solved = aqlm(weight, factorize(inputs, grid), grid, Search(Options().beam, tolerance), lambda share: None)
    return time.perf_counter() - began, solved.dequantize()


def reference(
    checkout: str, weight: torch.Tensor, rows: torch.Tensor, grid: object, steps: list[int]
) -> tuple[float, torch.Tensor]:
    sys.path.insert(0, checkout)
    from aq_engine import AQEngine

    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight.clone()
    engine = AQEngine(layer)
    engine.add_batch(rows)
    settings = argparse.Namespace(
        **{"devices": [rows.device], "out_group_size": 1, "in_group_size": grid.group_size, "scale_nbits": 0},
        **{"num_codebooks": grid.books, "nbits_per_codebook": grid.bits, "codebook_value_nbits": 16},
        **{"codebook_value_num_groups": 1, "init_max_iter": steps[0], "init_max_points_per_centroid": None, "lr": 1e-4},
        **{"max_epochs": steps[1], "steps_per_epoch": 100, "relative_mse_tolerance": 0.01, "beam_size": 1},
    )
    torch.manual_seed(0)
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        found = engine.quantize(args=settings, verbose=False)().detach()
    return time.perf_counter() - began, found


if __name__ == "__main__":
    main()

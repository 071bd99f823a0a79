"""Every method, scheme, format and command, against the floor and, given one, a peer. Nothing was tuned on its inputs.

The floor is start-up, plus the method's operations at this machine's measured rates, plus its bytes at the disk's.
"""

import argparse
import compileall
import random
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from floor import disk_rate, floor, start_up
from measure import BITPRESS, COMMAND, Cost, flags, in_python, measure, random_model, random_rows

import bitpress

BASE = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16, "num_hidden_layers": 4}
BASE |= {"num_key_value_heads": 4, "vocab_size": 32000, "max_position_embeddings": 2048}
EXPERTS = {"num_experts": 24, "num_experts_per_tok": 4, "moe_intermediate_size": 512}
USUAL = [512] * 48
INPUTS = {
    "base": ("qwen2", BASE, USUAL),
    "small": ("qwen2", BASE | {"num_hidden_layers": 2}, [256] * 8),
    "fused and transposed": ("gpt2", {"n_layer": 6}, USUAL),
    "experts": ("qwen3_moe", BASE | EXPERTS | {"head_dim": 64}, USUAL),
    "wide": ("qwen2", BASE | {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 1}, [512] * 32),
    "huge vocabulary": ("qwen2", BASE | {"vocab_size": 262144}, USUAL),
    "2,048-token rows": ("qwen2", BASE, [2048] * 12),
    "ragged rows": ("qwen2", BASE, random.Random(0).choices(range(16, 497), k=96)),
    "10x the data": ("qwen2", BASE, USUAL * 10),
}
ON_BASE = [
    *({"method": method} for method in ("gptq", "awq", "rtn")),
    *({"effort": effort} for effort in ("fast", "best")),
    {"scheme": "w8a8", "method": "smoothquant"},
    *({"scheme": scheme} for scheme in ("w3a16", "w8a16", "w8a8", "w4a8", "fp8", "fp8-block", "nvfp4", "mxfp4")),
    {"scheme": "nf4"},
    {"scheme": "aqlm-2x8", "effort": "fast"},
    *({"format": name} for name in ("gptq", "awq")),
    {"scheme": "w4a8", "format": "modelopt"},
    {"scheme": "w8a8", "format": "mlu"},
]
JOBS = {"base": ON_BASE, "experts": [{"scheme": "w4a8", "format": "w4afp8"}]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--jobs", nargs="*", help="besides the default, only those with these values; or `commands`")
    parser.add_argument("--peer-python", help="an interpreter with llmcompressor, to run its GPTQ on each input")
    args = parser.parse_args()
    warm_up()
    starting = start_up()
    print(
        f"Start-up: {starting:.1f} s\n\n| Input | Job | Seconds | Peak MB | Floor | Times the floor |\n|" + "---|" * 6
    )
    for name in args.inputs:
        with tempfile.TemporaryDirectory() as folder:
            for job, cost, least in rows(name, Path(folder), args.jobs, args.peer_python):
                against = (
                    "| |" if least is None else f"{starting + least:.1f} | {cost.seconds / (starting + least):.2f} |"
                )
                print(f"| {name} | {job} | {cost.seconds:.1f} | {cost.megabytes:,.0f} | {against}", flush=True)


def warm_up() -> None:
    """Compiles the bytecode, as pip does, and the kernels, as a first run does."""
    compileall.compile_dir(Path(bitpress.__file__).parent, quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        tiny = {"hidden_size": 512, "intermediate_size": 512, "num_hidden_layers": 1, "vocab_size": 512}
        source = random_model(Path(folder, "source"), "qwen2", **BASE | tiny)
        data = random_rows(Path(folder, "rows.jsonl"), [256] * 2, 512)
        for place, own in enumerate([{}, *ON_BASE]):
            bitpress.quantize(source, Path(folder, str(place)), data=data, max_kl=99, log_level="error", **own)


def rows(name: str, work: Path, only: list[str] | None, peer: str | None) -> Iterator[tuple[str, Cost, float | None]]:
    kind, sizes, lengths = INPUTS[name]
    source, out = random_model(work / "source", kind, **sizes), work / "out"
    data = {"data": str(random_rows(work / "rows.jsonl", lengths, 32000)), "samples": len(lengths)}
    disk = disk_rate(source)

    def fresh(*command: object) -> Cost:
        shutil.rmtree(out, ignore_errors=True)
        return measure(*command)

    jobs = [own for own in JOBS.get(name, []) if only is None or set(only) & set(own.values())]
    for own in [*jobs, {}]:  # the default last, as the commands read its output
        options = own | ({} if own.get("method") == "rtn" or own.get("scheme") == "nf4" else data)
        least = sum(floor(source, disk, **options).values())
        yield (
            f"`{' '.join(map(str, ['quantize', *flags(own)]))}`",
            fresh(*BITPRESS, source, out, *flags(options)),
            least,
        )
    if name in ("base", "small") and (only is None or "commands" in only):
        yield "`quantize` in Python", fresh(*in_python("quantize", source, out, no_eval=True, **data)), least
        yield (
            "`quantize` with its verdict",
            fresh(*COMMAND, "quantize", source, out, *flags(data), "--max-kl", 99),
            None,
        )
        for command, function, paths, options in [
            ("plan", "plan", [source], data),
            ("eval", "evaluate", [source, out], data | {"samples": 8, "max_kl": 99}),
            ("check", "check", [out], {"source": str(source)}),
            ("convert", "convert", [out, work / "converted"], {"format": "gptq", "overwrite": True}),
        ]:
            yield f"`{command}`", measure(*COMMAND, command, *paths, *flags(options)), None
            yield f"`{command}` in Python", measure(*in_python(function, *paths, **options)), None
    if peer and kind != "gpt2":  # in which it finds no linear
        script = Path(__file__).with_name("peer_llmcompressor.py")
        yield (
            "llm-compressor's GPTQ",
            fresh(peer, script, source, out, "--data", data["data"], "--group-size", 128),
            None,
        )


if __name__ == "__main__":
    main()

"""What the benchmarks share: timing a whole process, and making models of any shape."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

COMMAND = [sys.executable, "-m", "bitpress"]
BITPRESS = [*COMMAND, "quantize", "--no-eval"]  # peers measure nothing either


class Cost(NamedTuple):
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.megabytes:,.0f} MB"


def measure(*command: object, log: Path | None = None) -> Cost:
    """Wall time and peak resident memory of one process. What it prints goes to `log`.

    A child starts with its parent's peak, so the command is started by a small process in between.
    """
    done = subprocess.run([sys.executable, __file__, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    if log:
        log.write_text(done.stderr)
    return Cost(*json.loads(done.stdout))


def events(log: Path) -> list[dict]:
    """Of a run with `--progress json`."""
    return [json.loads(line) for line in log.read_text().splitlines() if line.startswith('{"event"')]


def flags(options: dict[str, object]) -> list[object]:
    words = (word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value))
    return [word for word in words if word is not True]


def in_python(function: str, *paths: object, **options: object) -> list[object]:
    """The command that calls a function of the API."""
    return [sys.executable, "-c", f"import bitpress; bitpress.{function}(*{list(map(str, paths))!r}, **{options!r})"]


def write_rows(path: Path, rows: list[list[int]]) -> Path:
    path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return path


def ragged(lengths: list[int]) -> list[int]:
    """As many rows and tokens as in these even rows, with lengths spread evenly from 16 to about twice theirs."""
    draw = random.Random(0)
    shifts = [draw.randint(0, length - 16) for length in lengths[1::2]]
    moves = [*shifts, *(-shift for shift in shifts), 0]
    draw.shuffle(found := [length + move for length, move in zip(lengths, moves, strict=False)])
    return found


def random_rows(path: Path, lengths: list[int], vocabulary: int) -> Path:
    import torch

    seeded = torch.Generator().manual_seed(0)
    return write_rows(path, [torch.randint(vocabulary, (length,), generator=seeded).tolist() for length in lengths])


def random_model(folder: Path, kind: str, device: str = "cpu", **sizes: int) -> Path:
    """Heavy-tailed weights and a few outlier channels, as trained models have."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        config = transformers.AutoConfig.for_model(kind, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter[::97] *= 8
            else:
                parameter *= (0.4 * torch.randn_like(parameter)).exp()
    model.save_pretrained(folder)
    return folder


if __name__ == "__main__":
    began = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
    print(json.dumps([time.perf_counter() - began, usage.ru_maxrss * 1024 / 1e6]))
    sys.exit(bool(status))

"""Kills runs at random moments and repeats them. As a script: `python tests/kill_checks.py [KILLS [JOB...]]`.

Each run is a fork of this process, which has done the imports and has never computed.
"""

import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

from local_models import save_family
from tiny import token_rows, weight_bytes

import bitpress

JOBS = {
    "gptq": {"method": "gptq"},
    "awq": {"method": "awq"},
    "aqlm": {"scheme": "aqlm-2x6", "effort": "fast"},
    "data-free": {"scheme": "nf4"},
    "gguf": {"format": "gguf"},
    "mlx": {"format": "mlx"},
    "target": {"format": "gguf", "target_bits": 4},
}
FORK = multiprocessing.get_context("fork")


def _quantize(source, out, options, started=None, resumed=None):
    def listen(event):
        if started and event["phase"].startswith(("Copying", "Measuring")):
            started.set()

    data = {} if options.get("scheme") == "nf4" else {"data": token_rows(4, 64)}
    result = bitpress.quantize(source, out, device="cpu", log_level="error", progress=listen, **data, **options)
    if resumed is not None:
        resumed.value = result.resumed_layers


def _run(function, *args, kill_after=None, **kwargs):
    """Returns the seconds from the first write to the end."""
    started = FORK.Event()
    process = FORK.Process(target=function, args=args, kwargs=kwargs | {"started": started})
    process.start()
    while process.is_alive() and not started.wait(0.01):
        pass
    began = time.monotonic()
    process.join(kill_after)
    process.kill()
    process.join()
    assert process.exitcode == 0 or kill_after is not None
    return time.monotonic() - began


def check(job, kills, work):
    """Returns how many layers each rerun found finished."""
    source, options, seeded = work / "source", JOBS[job] | {"max_shard_size": "300KB"}, random.Random(job)
    _run(lambda started: save_family(source, "llama", num_hidden_layers=24 if job == "data-free" else 8))
    seconds = min(_run(_quantize, source, work / f"whole{attempt}", options) for attempt in range(2))
    found = []
    for number in range(kills):
        out, resumed = work / str(number), FORK.Value("i")
        _run(_quantize, source, out, options, kill_after=seconds * (number + seeded.random()) / kills)
        assert not (out / "config.json").exists() or weight_bytes(out) == weight_bytes(work / "whole0")
        _run(_quantize, source, out, options, resumed=resumed)
        assert weight_bytes(out) == weight_bytes(work / "whole0")
        found.append(resumed.value)
    return found


if __name__ == "__main__":
    bitpress.quantize  # noqa: B018 (imports it, once for all the forks)
    for name in sys.argv[2:] or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            print(name, check(name, int(sys.argv[1]) if sys.argv[1:] else 20, Path(folder)), flush=True)

"""Starts worker processes, which import all that they need and then wait for their orders. It needs no torch itself."""

import os
import subprocess
import sys

_PROGRAM = "import gc; gc.disable(); import bitpress.commands.quantize; bitpress.distributed.joining.serve()"
_started: list[subprocess.Popen[bytes]] = []


def start_early(count: int) -> None:
    """For the command line, so that they do their imports while it does its own. They end with it if it fails."""
    _started.extend(_start() for _ in range(min(count, os.cpu_count() or 1)))


def take() -> subprocess.Popen[bytes]:
    return _started.pop() if _started else _start()


def _start() -> subprocess.Popen[bytes]:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRANSFORMERS_VERBOSITY": "error"}
    command = [sys.executable, "-P", "-c", _PROGRAM]
    # In a session of its own, so that Ctrl-C reaches the first rank alone, which then stops the others.
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )

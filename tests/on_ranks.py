"""Runs on every rank: each job of a JSON file in turn, so that the ranks start only once. Tells what the rank read."""

import json
import os
import sys
from pathlib import Path

import bitpress
from bitpress.checkpoint.source import Stored

read, names = Stored.read, []
Stored.read = lambda self, wanted, mapped=False: read(self, names.extend(wanted := list(wanted)) or wanted, mapped)
for job in json.loads(Path(sys.argv[1]).read_text()):
    names.clear()
    result = bitpress.quantize(**job, device="cpu", log_level="error")
    rank = os.environ.get("RANK") or os.environ["SLURM_PROCID"]
    Path(f"{job['out']}.{rank}").write_text(json.dumps({"read": names, "result": result.to_dict()}))

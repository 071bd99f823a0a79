"""`plan` against the run that it foresees, and the time left against the time that was left."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from measure import COMMAND, events, measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to plan and quantize.")
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    planned = subprocess.check_output([*COMMAND, "plan", args.model, *flags, "--json", "--log-level", "error"])
    forecast = json.loads(planned)
    with tempfile.TemporaryDirectory() as folder:
        out, log = Path(folder, "out"), Path(folder, "log")
        cost = measure(*COMMAND, "quantize", args.model, out, *flags, "--progress", "json", log=log)
        size = sum(path.stat().st_size for path in out.glob("*.safetensors"))
        said = events(log)
        report = json.loads((out / "bitpress_report.json").read_text())

    for name, foreseen, found in [
        ("MB written", forecast["size_bytes"] / 1e6, size / 1e6),
        ("MB of memory", forecast["memory_bytes"] / 1e6, cost.megabytes),
        ("seconds", forecast["seconds"], cost.seconds),
    ]:
        print(f"{name}: planned {foreseen:,.1f}, found {found:,.1f} ({foreseen / found - 1:+.1%})")
    end = next(event["seconds"] for event in said if event["phase"] == "Saving")
    told = [event for event in said if event["phase"] == "Quantizing" and event["done"] >= 0.1]
    errors = [(event["seconds_left"] / max(end - event["seconds"], 0.05) - 1, event["done"]) for event in told]
    for last in (0.9, 1):
        found = [error for error, done in errors if done <= last]
        print(f"time left, from 10% to {last:.0%} done: {min(found):+.0%} to {max(found):+.0%}")
    print(f"judging: {report['seconds'].get('judging', 0) / cost.seconds:.1%} of the time")


if __name__ == "__main__":
    main()

"""What a run says while it goes, and the memory that it keeps to."""

import json
import re
import subprocess
import sys
import time

import pytest
from tiny import token_rows, weight_bytes

import bitpress
from bitpress import BitpressError
from bitpress.planning.costs import memory
from bitpress.runtime import progress
from bitpress.runtime.progress import Pace, Progress


def test_a_callback_sees_every_phase_and_layer(llama, run):
    events = []
    run(llama, progress=events.append)
    phases = [event["phase"] for event in events if event["event"] == "phase"]
    assert (phases[0], phases[-2:]) == ("Reading the model", ["Quantizing", "Saving"])
    quantizing = [event for event in events if event["phase"] == "Quantizing"]
    assert {event["layer"] for event in quantizing} == {None, 1, 2}
    assert [event["done"] for event in quantizing] == sorted(event["done"] for event in quantizing)
    assert 0 < quantizing[-1]["done"] <= 1
    assert quantizing[-1]["seconds_left"] >= 0


def test_json_progress_leaves_nothing_else_on_stderr(llama, tmp_path):
    words = ["quantize", llama, tmp_path / "out", "--samples", "2", "--progress", "json", "--max-kl", "0", "--json"]
    done = subprocess.run([sys.executable, "-m", "bitpress", *words], capture_output=True, text=True)
    assert {json.loads(line)["event"] for line in done.stderr.splitlines()} >= {"phase", "progress", "note", "error"}
    assert (done.returncode, json.loads(done.stdout)["verdict"]["passed"]) == (3, False)


def test_a_quiet_run_shows_that_it_lives_and_a_stuck_one_where(monkeypatch, capsys):
    monkeypatch.setattr(progress, "HEARTBEAT", 0.02)
    monkeypatch.setattr(progress, "STALL", 0.1)
    events = []
    with Progress("info", events.append) as tracker:
        tracker.phase("Quantizing", 10)
        tracker.layer(2, 5, 4)
        tracker.step("solving")
        events.clear()
        while not {"progress", "stalled"} <= {event["event"] for event in events}:
            time.sleep(0.01)
    stalled = next(event for event in events if event["event"] == "stalled")
    assert "Quantizing, layer 3, solving" in stalled["message"]
    assert "test_a_quiet_run_shows" in stalled["stack"]
    assert "Nothing has advanced" in capsys.readouterr().err


def test_the_time_left_is_not_misled_by_a_slow_first_layer(monkeypatch):
    clock = iter([0, 9, 11, 13])
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    pace = Pace(30)
    for layer in (1, 2, 3):
        pace.lap(layer)
    outlook = pace.outlook()
    monkeypatch.undo()
    assert outlook == {"done": 0.1, "seconds_left": 54}


def test_a_cap_that_is_too_small_is_refused_with_one_that_works(llama, run, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "in_use", lambda: 500 * 2**20)
    with pytest.raises(BitpressError, match=r"needs --max-memory (\d+MB) or more") as refusal:
        run(llama, tmp_path / "out", max_memory="100MB")
    assert not (tmp_path / "out").exists()
    least = re.search(r"\d+MB", str(refusal.value))[0]
    assert run(llama, max_memory=least).verdict.passed
    forecast = bitpress.plan(llama, max_memory="100MB", data=token_rows(), device="cpu", log_level="error")
    assert forecast.obstacles == [str(refusal.value)]


def test_activations_that_do_not_fit_the_cap_wait_on_disk(llama, run, monkeypatch):
    monkeypatch.setattr(memory, "in_use", lambda: 0)
    monkeypatch.setattr(memory, "KERNELS", 0)
    rows = token_rows(400, 250)
    capped, free = (
        run(llama, data=rows, samples=400, method="gptq", **cap).out for cap in ({"max_memory": "150MB"}, {})
    )
    spilled = [
        json.loads((out / "bitpress_report.json").read_text())["memory"]["spilled_bytes"] for out in (capped, free)
    ]
    assert spilled[0] > spilled[1] == 0
    assert weight_bytes(capped) == weight_bytes(free)

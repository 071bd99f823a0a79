"""Several ranks, as processes on loopback, against one."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import quick
from tiny import read_tensors, sampled, save_model, token_rows, weight_bytes

import bitpress
from bitpress import BitpressError, OptionError
from bitpress.distributed import watchdog
from bitpress.distributed.rows import Task, share_rows

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and the loopback's name")

RAGGED = [row[: 20 + 5 * number].tolist() for number, row in enumerate(token_rows(15))]
JOBS = {
    "dense": ("llama", {}),
    "more ranks than rows": ("llama", {"data": RAGGED[-2:]}),
    "experts": ("qwen3_moe", {}),
    "experts and one row": ("qwen3_moe", {"data": RAGGED[-1:], "method": "gptq"}),
    "stacked experts with biases": ("gpt_oss", {"method": "awq"}),
    "shared experts and static scales": ("glm4_moe", {"scheme": "w4a8", "format": "modelopt", "method": "awq"}),
    "experts that cannot be divided": ("llama4_text", {"scheme": "w8a8", "per_expert_smoothing": True}),
    "frames and a cache": ("llama", {"scheme": "nvfp4", "kv_cache": "fp8"}),
    "best": ("qwen3_moe", {"effort": "best"}),
    "codebooks, distilled": ("llama", {"scheme": "aqlm-2x6", "effort": "best", "tolerance": 0.2}),
    "a target": ("qwen3_moe", {"format": "mlx", "target_bits": 8.5}),
    "no data": ("granitemoe", {"scheme": "nf4", "data": None}),
}
ALWAYS = ["experts", "experts and one row", "shared experts and static scales", "best", "a target", "no data"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def environment(**more):
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **more}


def finish(*processes):
    try:
        assert [process.wait(300) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory, pytestconfig):
    """Every job, on three ranks that are told of each other as Slurm would tell them."""
    work, jobs = tmp_path_factory.mktemp("ranks"), {}
    for name in JOBS if pytestconfig.getoption("exhaustive") else ALWAYS:
        kind, options = JOBS[name]
        source = work / kind if (work / kind).exists() else save_model(work / kind, kind, num_hidden_layers=2)
        jobs[name] = {"model": str(source), "out": str(work / name), "data": RAGGED} | options
    (work / "jobs.json").write_text(json.dumps(list(jobs.values())))
    command = [sys.executable, Path(__file__).with_name("on_ranks.py"), work / "jobs.json"]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "SLURM_STEP_NUM_TASKS": "3"}
    finish(*(subprocess.Popen(command, env=environment(**shared, SLURM_PROCID=str(rank))) for rank in range(3)))
    return jobs


def told(job, rank):
    return json.loads(Path(f"{job['out']}.{rank}").read_text())


@pytest.mark.parametrize("name", sampled(JOBS, ALWAYS))
def test_three_ranks_do_as_well_as_one(three_ranks, run, name):
    job = dict(three_ranks[name])
    results, source, out = [told(job, rank)["result"] for rank in range(3)], job.pop("model"), Path(job.pop("out"))
    alone = run(source, **job)
    assert results[0] == results[1] == results[2]
    assert bitpress.check(out, source=source, log_level="error").faults == []
    if job["data"] is None:
        assert weight_bytes(out) == weight_bytes(alone.out)
        return

    def errors(seed):
        found = bitpress.evaluate(
            source, out, alone.out, data=token_rows(16, seed=seed), device="cpu", log_level="error"
        )
        return torch.tensor([verdict.layer_errors for verdict in found.checkpoints.values()]).norm(dim=1)

    # At 8 bits, most of the error is that of the few tokens that go to another expert, so it takes more of them.
    together, single = sum(map(errors, range(3, 9) if job.get("scheme") == "w8a8" else [3])).tolist()
    assert together == pytest.approx(single, rel=0.05)
    assert results[0]["verdict"]["tokens"] == alone.verdict.tokens
    assert results[0]["verdict"]["kl"] == pytest.approx(alone.verdict.kl, rel=0.3)
    ours, theirs = (json.loads((one / "bitpress_report.json").read_text()) for one in (out, alone.out))
    assert ours["tensors"].keys() == theirs["tensors"].keys()
    assert [sum(layer["tokens_per_expert"]) for layer in ours["layers"]] == [
        sum(layer["tokens_per_expert"]) for layer in theirs["layers"]
    ]


def test_three_ranks_measure_a_target_as_one_does(three_ranks, run):
    job = dict(three_ranks["a target"])
    outs = Path(job.pop("out")), run(job.pop("model"), **job).out
    ours, theirs = (json.loads((out / "bitpress_report.json").read_text())["target"]["curve"] for out in outs)
    assert [kl for _, kl in ours] == pytest.approx([kl for _, kl in theirs], rel=0.25)


def test_a_rank_reads_only_its_own_experts(three_ranks):
    for rank, own in enumerate(["012", "345", "67"]):
        experts = {name.split(".")[5] for name in told(three_ranks["experts"], rank)["read"] if ".experts." in name}
        assert experts == set(own)


def test_static_scales_are_the_same_for_all_experts(three_ranks):
    tensors = read_tensors(Path(three_ranks["shared experts and static scales"]["out"]))
    for part in ("down_proj.input_scale", "up_proj.pre_quant_scale"):
        found = [
            tuple(x.flatten().tolist()) for name, x in tensors.items() if ".experts." in name and name.endswith(part)
        ]
        assert (len(found), len(set(found))) == (8, 1)


def test_torchrun_as_two_nodes(llama, tmp_path):
    port, job = (
        free_port(),
        ["-m", "bitpress", "quantize", llama, tmp_path / "out", "--samples", "5", "--device", "cpu"],
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    nodes = [
        subprocess.Popen(
            [*torchrun, f"--master-port={port}", f"--node-rank={node}", *job], env=environment(), stdout=-1
        )
        for node in range(2)
    ]
    finish(*nodes)
    assert [node.communicate()[0].count(b"Quality") for node in nodes] == [1, 0]


@pytest.mark.parametrize(
    ("stop", "named"), [(signal.SIGKILL, "was killed by signal 9"), (signal.SIGSTOP, "has died or frozen")]
)
def test_a_lost_worker_is_named_and_one_rank_carries_on(tmp_path, run, monkeypatch, computed, stop, named):
    source, listening = save_model(tmp_path / "source", "qwen3_moe", num_hidden_layers=6), []

    def listen(event):
        if event["phase"] == "Quantizing" and event["layer"] == 4 and not listening:
            (worker,) = (child for child in psutil.Process().children() if "serve()" in " ".join(child.cmdline()))
            sockets = worker.net_connections() + psutil.Process().net_connections()
            listening.extend(one.laddr.ip for one in sockets if one.status == psutil.CONN_LISTEN)
            worker.send_signal(stop)

    monkeypatch.setattr(watchdog, "SILENCE", 4)
    with pytest.raises(BitpressError, match=rf"Rank 1 \(on .*\) {named}"):
        run(source, tmp_path / "out", workers=2, progress=listen)
    assert set(listening) == {"127.0.0.1"}
    assert not torch.distributed.is_initialized()
    computed.clear()
    result = run(source, tmp_path / "out")
    assert result.resumed_layers >= 2  # the third may not have reached the worker's disk yet
    assert {int(name.split(".")[2]) for name in computed} == set(range(result.resumed_layers, 6))
    assert bitpress.check(result.out, source=source, log_level="error").faults == []


def test_two_workers_carry_on_from_one_rank(llama, run, tmp_path):
    def stop(event):
        if event["layer"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(llama, tmp_path / "out", progress=stop)
    result = run(llama, tmp_path / "out", workers=2)
    assert (result.resumed_layers, result.verdict.passed) == (1, True)


def test_a_rank_that_hangs_is_named_with_its_place(monkeypatch):
    monkeypatch.setattr(watchdog, "BEAT", 0.01)
    monkeypatch.setattr(watchdog, "HANG", 0.2)
    store = torch.distributed.HashStore()
    dogs = [watchdog.Watchdog(store, ["a", "b"], rank, {}) for rank in range(2)]
    dogs[1].progress.phase("Quantizing")
    with dogs[0].waiting():
        for dog in dogs:
            dog.start()
        assert all(dog._failed.wait(10) for dog in dogs)
    for dog in dogs:
        dog.finish(None)
        with pytest.raises(BitpressError, match=r"Rank 1 \(on b\) hangs.* at Quantizing"):
            dog.check()


def test_a_dump_needs_one_rank(llama, run, tmp_path):
    with pytest.raises(OptionError, match="--dump needs a single rank"):
        run(llama, workers=2, dump=tmp_path / "dump")


@quick
@given(
    st.lists(
        st.builds(Task, st.integers(8, 20000), st.lists(st.integers(1, 3000), min_size=1, max_size=3), st.booleans()),
        max_size=5,
    ),
    st.integers(1, 40),
)
def test_every_row_is_solved_once(tasks, ranks):
    shares = share_rows(tasks, ranks)
    assert len(shares) == ranks
    for number, task in enumerate(tasks):
        for place, outputs in enumerate(task.outputs):
            pieces = [share[number, place] for share in shares if (number, place) in share]
            assert [row for piece in pieces for row in range(piece.start, piece.stop)] == list(range(outputs))
            assert task.divisible or len(pieces) == 1

"""What one layer asks of a GPU, counted on the stand-in: launches, waits, and bytes copied.

The models are narrow and their rows short. Every size that cuts work into pieces shrinks with them, so that there are
as many batches, sweeps and strips as at full size, with the true number of experts.
"""

import random
import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pytest
import torch
from stand_in import GPU, MEMORY, standing_in
from tiny import read_tensors, save_model

from bitpress.evaluation.comparison import Comparison
from bitpress.kernels import reference
from bitpress.model.forward import Call
from bitpress.planning.costs import memory
from bitpress.planning.costs.rates import Rates
from bitpress.planning.costs.timing import Timing
from bitpress.runtime import devices
from bitpress.runtime.progress import Progress

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-in cannot share a process with a GPU")

SHORTER = 16
HEADS = {"head_dim": 64, "num_key_value_heads": 1, "max_position_embeddings": 256}
LLAMA_8B = HEADS | {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 4}
GLM = HEADS | {"n_routed_experts": 160, "num_experts_per_tok": 8, "first_k_dense_replace": 0, "num_attention_heads": 12}


@pytest.fixture(scope="module")
def llama_8b(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("models") / "llama", num_hidden_layers=2, **LLAMA_8B)


@pytest.fixture(scope="module")
def glm_4_6(tmp_path_factory):
    sizes = {"hidden_size": 384, "moe_intermediate_size": 128, "use_qk_norm": True, "attention_bias": True}
    return cache(
        lambda depth: save_model(tmp_path_factory.mktemp("glm"), "glm4_moe", num_hidden_layers=depth, **GLM, **sizes)
    )


def rows_of(count, length, ragged):
    """A tenth more than `count`, for the verdict."""
    draw = random.Random(0)
    lengths = [draw.randint(16, 2 * length - 16) if ragged else length for _ in range(count + count // 10)]
    return [draw.choices(range(3, 512), k=max(length // SHORTER, 2)) for length in lengths]


@contextmanager
def shrunk(narrower, sweep):
    def everywhere(function, replacement):
        for module in [x for name, x in sys.modules.items() if name.startswith("bitpress.")]:
            if getattr(module, function.__name__, None) is function:
                patch.setattr(module, function.__name__, replacement)

    def strips(width, whole=reference.strips):
        return (
            (slice(int(x.start / narrower), int(x.stop / narrower)) for x in both)
            for both in whole(int(width * narrower))
        )

    level, tokens, weights = memory._level, devices.batch_tokens(GPU), devices.weights_at_once(GPU)

    def small_level(*given):
        found = level(*given)
        room = {name: int(getattr(found, name) / narrower**2) for name in ("statistics", "solver")}
        return replace(found, **room)

    with pytest.MonkeyPatch.context() as patch:
        everywhere(devices.batch_tokens, lambda _: tokens // SHORTER)
        everywhere(devices.weights_at_once, lambda _: int(weights / narrower**2))
        everywhere(devices.sweep_inputs, lambda _: sweep)
        patch.setattr(memory, "_level", small_level)
        patch.setattr("bitpress.methods.observers.strips", strips)
        for name, by in {
            "methods.observers.LEAST_TOKENS": SHORTER,
            "methods.observers.SAMPLE_TOKENS": SHORTER,
            "methods.gptq.LEAST_STRIP": narrower,
            "pipeline.coupling.GRADIENT_TOKENS": SHORTER,
            "pipeline.writer.GPU_WRITE_BYTES": narrower**2,
            "calibration.held_out.LEAST_LENGTH": SHORTER,
        }.items():
            module, constant = f"bitpress.{name}".rsplit(".", 1)
            patch.setattr(sys.modules[module], constant, int(getattr(sys.modules[module], constant) / by))
        yield


@pytest.fixture
def one_layer(run, monkeypatch):
    """The counts of the last layer, with its verdict, and the calls that the cost model gives it."""

    def one_layer(source, narrower, sweep, **options):
        marks, timings, begin, score, call = [], [], Progress.layer, Comparison.score, Call.run
        monkeypatch.setattr(Progress, "layer", lambda *given: marks.append(counts.copy()) or begin(*given))
        monkeypatch.setattr(Comparison, "score", lambda *given: marks.append(counts.copy()) or score(*given))
        monkeypatch.setattr(Timing, "whole", lambda timing, whole=Timing.whole: timings.append(timing) or whole(timing))

        def counted(self, block, *, last):
            counts["runs"] += not last and self.padding.shape != (1, 16)
            return call(self, block, last=last)

        monkeypatch.setattr(Call, "run", counted)
        with standing_in() as counts, shrunk(narrower, sweep):
            run(source, device="cuda", max_gpu_memory=int(0.9 * MEMORY), max_kl=99, **options)
            only_calls = Timing(timings[0].work, Rates(*[1e30] * 5, calls=1, cpu=False), timings[0].budget)
            found = Counter({name: marks[-1][name] - marks[-2][name] for name in marks[-1]})
            found["priced"] = round(only_calls.total(only_calls.schedule.steps()[-1]))
        print(dict(found))
        return found

    return one_layer


def check_the_rest(counts, source):
    weights = sum(x.nbytes for name, x in read_tensors(source).items() if "layers.0." in name)
    assert counts["to_device"] < 1.5 * weights  # the source once, and the output for the verdict
    assert counts["to_host"] < 0.35 * weights
    assert counts["runs"] <= 2  # besides one for each batch: for the couplings, and for the layer's own error
    assert counts["priced"] == pytest.approx(counts["launches"], rel=0.35)


@pytest.mark.parametrize("ragged", [False, True])
def test_a_layer_of_llama_3_8b(llama_8b, one_layer, ragged):
    counts = one_layer(llama_8b, 16, 128, data=rows_of(128, 2048, ragged), samples=128, group_size=64)
    assert counts["launches"] <= 3000
    assert counts["syncs"] <= 10
    check_the_rest(counts, llama_8b)


@pytest.mark.parametrize(
    ("ragged", "depth", "options"),
    [
        pytest.param(False, 1, {}, marks=pytest.mark.exhaustive),
        pytest.param(True, 1, {}, marks=pytest.mark.exhaustive),
        pytest.param(False, 1, {"scheme": "w4a8", "method": "awq", "format": "modelopt"}, marks=pytest.mark.exhaustive),
        (True, 1, {"scheme": "w4a8", "method": "awq", "format": "modelopt"}),
        # Folds are searched on the first layer alone.
        pytest.param(True, 2, {"scheme": "w4a8", "method": "awq"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_layer_of_glm_4_6(glm_4_6, one_layer, ragged, depth, options):
    counts = one_layer(glm_4_6(depth), 40 / 3, 128, data=rows_of(640, 512, ragged), samples=640, **options)
    assert counts["launches"] <= 20_000
    assert counts["syncs"] <= 200
    check_the_rest(counts, glm_4_6(depth))

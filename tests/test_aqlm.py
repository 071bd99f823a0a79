"""Codebooks, and the distillation of the best effort."""

from dataclasses import replace
from itertools import pairwise

import numba
import pytest
import torch
import transformers
from properties import correlated, statistics
from tiny import (
    logits,
    quantization_config,
    read_tensors,
    relative_error,
    save_model,
    token_rows,
    weight_bytes,
)

import bitpress
from bitpress import OptionError
from bitpress.grids import CodebookGrid, IntGrid
from bitpress.methods import distillation
from bitpress.methods.aqlm import Search, aqlm
from bitpress.methods.gptq import factorize, gptq
from bitpress.pipeline import loop
from bitpress.pipeline.distillation import distil
from bitpress.pipeline.writer import OutputWriter

CAUSAL = transformers.AutoModelForCausalLM
GRID = CodebookGrid(8, 2, 8)


def fit(weight, rows, search, grid=GRID, report=lambda share: None):
    return aqlm(weight, factorize(statistics(rows), grid), grid, search, report).dequantize()


def test_more_search_gives_less_error_on_unseen_inputs_and_all_beat_gptq():
    torch.manual_seed(0)
    weight, rows, unseen, scalar = torch.randn(256, 256), correlated(8000), correlated(1000), IntGrid(64, 2)
    found = [gptq(weight[None], factorize(statistics(rows), scalar), scalar)[0].dequantize()]
    found += [fit(weight, rows, search) for search in (Search(1, None), Search(16, None), Search(16, 0.01))]
    errors = [(unseen @ (one - weight).T).square().sum() for one in found]
    assert all(after < 0.97 * before for before, after in pairwise(errors))


@pytest.mark.parametrize(
    "rows", [torch.zeros(0, 256), torch.ones(1, 256), torch.eye(256)[:9]], ids=["none", "one", "dead"]
)
def test_poor_statistics_and_zero_rows_give_sound_weights(rows):
    torch.manual_seed(0)
    weight = torch.randn(64, 256)
    weight[3] = 0
    found = fit(weight, rows, Search(4, 0.01))
    assert relative_error(found, weight) < 0.6
    assert found[3].abs().max() < 1e-5
    assert fit(torch.zeros(64, 256), rows, Search(4, 0.01)).abs().max() < 1e-5


@pytest.mark.parametrize("tolerance", [None, 0.01])
def test_progress_moves_inside_one_matrix(tolerance):
    shares = []
    fit(torch.randn(32, 1024), torch.randn(500, 1024), Search(4, tolerance), report=shares.append)
    assert len(set(shares)) >= 8
    assert shares == sorted(shares)
    assert 0 < shares[0] < shares[-1] <= 1


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tied"
    return save_model(folder, "qwen2", num_hidden_layers=2, initializer_range=0.06, tie_word_embeddings=True)


@pytest.mark.parametrize("scheme", ["aqlm-2x8", "aqlm-1x10"])
def test_transformers_runs_the_weights_that_were_computed(source, run, computed, scheme, request):
    result = run(source, scheme=scheme, skip="*.1.mlp.down_proj", effort="fast")
    model, report = CAUSAL.from_pretrained(result.out, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] | report["unexpected_keys"]
    plain = CAUSAL.from_pretrained(source, dtype=torch.float32)
    plain.load_state_dict({f"{name}.weight": weight for name, weight in computed.items()}, strict=False)
    threads = numba.get_num_threads()
    request.addfinalizer(lambda: numba.set_num_threads(threads))
    numba.set_num_threads(1)  # the threads of the aqlm package's CPU kernel overwrite each other's sums
    assert relative_error(logits(model), logits(plain)) < 1e-4
    assert {"lm_head", "lm_head.weight"} <= set(quantization_config(result.out)["linear_weights_not_to_quantize"])
    assert any("no fast CUDA kernel" in note for note in result.notes) == (scheme != "aqlm-2x8")

    stored = sum(
        x.nbytes for name, x in read_tensors(result.out).items() if name.endswith(("codes", "books", "scales"))
    )
    assert result.bits_per_weight == 8 * stored / sum(weight.numel() for weight in computed.values())
    assert any(f"{result.bits_per_weight:.2f} bits" in note for note in result.notes)
    assert weight_bytes(run(source, scheme=scheme, skip="*.1.mlp.down_proj", effort="fast").out) == weight_bytes(
        result.out
    )


def test_the_gradient_of_distillation_is_that_of_its_loss():
    torch.manual_seed(0)
    source, student = 3 * torch.randn(2, 5, 300)
    wanted = distillation.Prediction.of(source)
    top = student.requires_grad_().softmax(1).gather(1, wanted.ids)
    p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (wanted.chances, top))
    (plain := (p * (p / q).log()).sum()).backward()
    torch.testing.assert_close(wanted.divergence(student.detach()), (plain.detach(), student.grad))
    assert wanted.divergence(source)[0].abs() < 1e-4


def test_distillation_moves_codebooks_toward_their_target():
    torch.manual_seed(0)
    weight = GRID.blank(64, 256)
    weight = replace(weight, codes=torch.randint_like(weight.codes, 256), codebooks=torch.randn(2, 256, 8))
    wanted = replace(weight, codebooks=weight.codebooks + 0.02 * torch.randn(2, 256, 8)).dequantize()
    learning = distillation.Learning(weight, None)
    for step in range(40):
        matrix = learning.weight.dequantize()
        learning.add_gradient(matrix, matrix - wanted)
        learning.step(step, 40)
        learning = distillation.Learning(weight, learning.state)
    stored = replace(weight, **learning.stored())
    assert relative_error(stored.dequantize(), wanted) < 0.3 * relative_error(weight.dequantize(), wanted)


DISTILLING = {"scheme": "w2a16", "effort": "best", "data": token_rows(12, 96), "max_kl": 100, "device": "cpu"}


def test_the_streamed_gradient_is_that_of_the_whole_model(source, run, computed, monkeypatch):
    found, row = [], token_rows(1, 40)
    monkeypatch.setattr(distillation.Learning, "step", lambda self, *_: found.append(self.gradient))
    run(source, **DISTILLING | {"data": row.repeat(2, 1), "dtype": "float32"})
    model = CAUSAL.from_pretrained(source, dtype=torch.float32)
    wanted = distillation.Prediction.of(model(row).logits[0, :-1].detach())
    model.load_state_dict({f"{name}.weight": weight for name, weight in computed.items()}, strict=False)
    given = model(row).logits[0, :-1]
    given.backward(wanted.divergence(given.detach())[1])
    weights = (model.get_submodule(name).weight for name in computed)
    of_scales = torch.cat([(x.grad * x).view(-1, 128).sum(1) for x in weights]) * distillation.RATES["scales"]
    assert relative_error(torch.cat(found).sort().values, of_scales.sort().values) < 0.01


@pytest.fixture(scope="module")
def spoiled():
    """A random model has little to learn once it is solved, so its saved scales are shrunk first."""

    def spoil_and_distil(job, writer):
        writer.flush()
        weights = [(one, writer.saved.linear(one.name)[1]) for one in writer.plan.schemes]
        if not writer.journal.tuned.exists():
            writer.revise((one, replace(weight, scales=weight.scales * 0.75)) for one, weight in weights)
        distil(job, writer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "distil", spoil_and_distil)
        yield


@pytest.fixture(scope="module")
def distilled(source, spoiled, tmp_path_factory):
    return bitpress.quantize(source, tmp_path_factory.mktemp("distilled") / "out", **DISTILLING)


def test_distillation_lowers_the_kl_or_is_thrown_away(source, distilled, run, monkeypatch):
    def divergence(result):
        unseen, both = token_rows(16, 64, seed=1), (bitpress.load(result.out), CAUSAL.from_pretrained(source))
        found, wanted = (one.float()(unseen).logits.log_softmax(2) for one in both)
        return (wanted.exp() * (wanted - found)).sum(2).mean()

    monkeypatch.setattr(distillation, "WARM_UP", -3)  # the rate is then negative, and climbs the loss
    plain = run(source, **DISTILLING)
    assert divergence(distilled) < 0.99 * divergence(plain)
    assert distilled.verdict.kl < plain.verdict.kl
    assert [any("not distilled" in note for note in one.notes) for one in (distilled, plain)] == [False, True]


def test_a_run_that_stops_while_it_saves_what_it_learned_ends_with_the_same_bytes(
    source, distilled, tmp_path, monkeypatch
):
    put, rewritten = OutputWriter.put, []

    def put_nine(writer, linear, weight):
        rewritten.extend([linear] * writer.journal.tuned.exists())
        if len(rewritten) > 9:
            raise KeyboardInterrupt
        put(writer, linear, weight)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputWriter, "put", put_nine)
        bitpress.quantize(source, tmp_path / "stopped", **DISTILLING)
    assert weight_bytes(bitpress.quantize(source, tmp_path / "stopped", **DISTILLING).out) == weight_bytes(
        distilled.out
    )


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"scheme": "aqlm-1x16"}, "outweigh the matrix"),
        ("llama", {"scheme": "aqlm-1x17"}, "2 to 16 bits"),
        ("llama", {"scheme": "aqlm-KxB"}, "2 to 16 bits"),
        ("llama", {"scheme": "aqlm-2x8", "group_size": 64}, "8 or 16"),
        ("llama", {"scheme": "aqlm-2x8", "method": "gptq"}, "no other --method"),
        ("llama", {"scheme": "aqlm-2x8", "format": "gptq"}, "use --format aqlm"),
        ("llama", {"method": "aqlm"}, "is for --scheme aqlm"),
        ("llama", {"beam": 3}, "power of two"),
        ("gpt2", {"scheme": "aqlm-2x8"}, "transposes"),
        ("qwen3_moe", {"scheme": "aqlm-2x8"}, "experts.*random values"),
    ],
)
def test_what_cannot_work_is_refused(kind, options, message, tmp_path, run):
    with pytest.raises(OptionError, match=message):
        run(save_model(tmp_path / "source", kind, num_hidden_layers=1), **options)

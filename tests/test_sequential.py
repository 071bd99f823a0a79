"""Where the best effort makes up for a block's errors, as found by experiment."""

import pytest
import torch
from tiny import read_tensors, save_model, token_rows

from bitpress.pipeline import loop
from bitpress.pipeline.sequential import stream


@pytest.fixture
def corrected(monkeypatch):
    found, find = [], stream.find_corrected
    monkeypatch.setattr(stream, "find_corrected", lambda *given: found.append(find(*given)) or found[-1])
    return found


@pytest.mark.parametrize(
    ("kind", "changes", "options", "name", "gain"),
    [
        ("llama", {}, {}, "mlp.down_proj", 1),
        ("llama", {}, {"skip": "*down_proj"}, "self_attn.o_proj", 1),
        ("gpt2", {}, {}, "mlp.c_proj", 1),
        ("granite", {"residual_multiplier": 0.25}, {}, "mlp.down_proj", 4),
        ("qwen3_moe", {}, {}, "self_attn.o_proj", 1),
    ],
)
def test_the_corrected_linears_and_the_gains(kind, changes, options, name, gain, corrected, tmp_path, run):
    source = save_model(tmp_path / "source", kind, num_hidden_layers=1, dtype=torch.float32, **changes)
    run(source, effort="best", method="gptq", **options)
    ((first, residual, gains),) = corrected
    assert first.name.endswith("c_attn" if kind == "gpt2" else "q_proj")
    assert residual.name.endswith(name)
    torch.testing.assert_close(gains, torch.full_like(gains, gain), rtol=0.01, atol=0)


def test_linears_that_only_feed_others_are_not_residual(corrected, tmp_path, run):
    run(save_model(tmp_path / "source", num_hidden_layers=1), effort="best", only="*q_proj")
    ((first, residual, _),) = corrected
    assert first.name.endswith("q_proj")
    assert residual is None


@pytest.mark.parametrize(("kind", "names"), [("llama", "q_proj k_proj v_proj"), ("gpt_neox", "query_key_value")])
def test_the_first_linears_outputs_are_solved_with_their_couplings(kind, names, monkeypatch, tmp_path, run):
    found, measure = {}, loop.measure_couplings
    monkeypatch.setattr(loop, "measure_couplings", lambda *given: found.update(measure(*given)) or found)
    source = save_model(tmp_path / "source", kind, num_hidden_layers=1)
    coupled = read_tensors(run(source).out)
    assert {linear.name.rpartition(".")[2] for linear in found} == set(names.split())
    assert all((torch.linalg.eigvalsh(sums)[:, -1] > 0).all() for sums in found.values())

    monkeypatch.setattr(loop, "measure_couplings", lambda *given: {})
    plain = read_tensors(run(source).out)
    assert not any(torch.equal(*(x[f"{one.name}.weight_packed"] for x in (coupled, plain))) for one in found)


def test_every_token_counts_once_and_the_quantized_stream_reaches_every_layer(llama, monkeypatch, run):
    counts, correct = [], stream._correct

    def counting(shared, measured):
        correct(shared, measured)
        counts.append(
            (measured[0].tokens, shared.observer.statistics(keep=True).tokens.item(), shared.correct.of_input)
        )

    monkeypatch.setattr(stream, "_correct", counting)
    rows = [[1, *row[: length - 1]] for row, length in zip(token_rows(7), range(30, 100, 10), strict=True)]
    run(llama, effort="best", data=rows, no_eval=True)
    assert counts == 2 * [(sum(map(len, rows)), sum(map(len, rows)), of_input) for of_input in (True, False)]

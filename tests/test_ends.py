"""Where the best effort makes up for a block's errors, as found by experiment."""

import pytest
import torch
from tiny import read_tensors, save_model, token_rows

from bitpress.run import block
from bitpress.stats import Accumulator


@pytest.fixture
def ends(monkeypatch):
    found, find = [], block.find_ends
    monkeypatch.setattr(block, "find_ends", lambda *given: found.append(find(*given)) or found[-1])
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
def test_the_ends_and_the_gains(kind, changes, options, name, gain, ends, tmp_path, run):
    source = save_model(tmp_path / "source", kind, num_hidden_layers=1, dtype=torch.float32, **changes)
    run(source, effort="best", method="gptq", **options)
    ((inlet, outlet, gains),) = ends
    assert inlet.name.endswith("c_attn" if kind == "gpt2" else "q_proj")
    assert outlet.name.endswith(name)
    torch.testing.assert_close(gains, torch.full_like(gains, gain), rtol=0.01, atol=0)


def test_linears_that_only_feed_others_are_no_outlet(ends, tmp_path, run):
    run(save_model(tmp_path / "source", num_hidden_layers=1), effort="best", only="*q_proj")
    ((inlet, outlet, _),) = ends
    assert inlet.name.endswith("q_proj")
    assert outlet is None


@pytest.mark.parametrize(("kind", "names"), [("llama", "q_proj k_proj v_proj"), ("gpt_neox", "query_key_value")])
def test_the_inlets_outputs_are_solved_with_their_couplings(kind, names, monkeypatch, tmp_path, run):
    found, measure = {}, block.measure_couplings
    monkeypatch.setattr(block, "measure_couplings", lambda *given: (found.update(measure(*given)[0]) or found, None))
    source = save_model(tmp_path / "source", kind, num_hidden_layers=1)
    coupled = read_tensors(run(source).out)
    assert {linear.name.rpartition(".")[2] for linear in found} == set(names.split())
    assert all((torch.linalg.eigvalsh(sums)[:, -1] > 0).all() for sums in found.values())

    monkeypatch.setattr(block, "measure_couplings", lambda *given: ({}, None))
    plain = read_tensors(run(source).out)
    assert not any(torch.equal(*(x[f"{one.name}.weight_packed"] for x in (coupled, plain))) for one in found)


@pytest.mark.parametrize(("scheme", "twinned"), [("w4a16", [90, 60, 30]), ("w2a16", list(range(90, 20, -10)))])
def test_every_token_counts_once_at_the_ends_and_twins_reach_every_layer(scheme, twinned, llama, monkeypatch, run):
    counts, absorb = [], Accumulator.absorb

    def counting(own, other):
        absorb(own, other)
        counts.append((other.tokens, own.statistics(keep=True).tokens.item(), *other.misses))

    monkeypatch.setattr(Accumulator, "absorb", counting)
    rows = [[1, *row[: length - 1]] for row, length in zip(token_rows(7), range(30, 100, 10), strict=True)]
    run(llama, scheme=scheme, effort="best", data=rows, no_eval=True)
    assert counts == 2 * [(sum(twinned), sum(map(len, rows)), kind) for kind in ("drift", "pull")]

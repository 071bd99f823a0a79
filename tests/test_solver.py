import json
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import GRIDS, correlated, quick, statistics
from tiny import edit_tensors, token_rows

from bitpress.grids import CodebookGrid, IntGrid, Nvfp4Grid
from bitpress.kernels.groups import Groups
from bitpress.methods.aqlm import Search, aqlm
from bitpress.methods.coupled import coupled_gptq, couplings
from bitpress.methods.gptq import factorize, gptq
from bitpress.methods.observers import InputObserver, Needs, Sequences, Statistics
from bitpress.methods.rtn import outer_scales_of, rtn
from bitpress.pipeline.sequential.correction import STRENGTH, Correction

CPU = torch.device("cpu")
GRID = IntGrid(32, 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def solve(weight, inputs, grid=GRID):
    return gptq(weight, factorize(inputs, grid), grid, frames(weight, grid))


def frames(weight, grid):
    return torch.stack([outer_scales_of(matrix, grid) for matrix in weight]) if grid.has_outer_scales else None


def output_error(solved, weight, rows):
    return (rows @ (solved.dequantize() - weight)[0].T).square().sum()


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_gptq_beats_rounding_on_unseen_inputs(grid):
    weight, unseen = torch.randn(1, 48, 256), correlated(1000)
    solved = solve(weight, statistics(correlated(8000)), grid)
    nearest = rtn(weight, grid, frames(weight, grid))
    assert output_error(solved, weight, unseen) < 0.4 * output_error(nearest, weight, unseen)


def test_codes_are_those_of_the_papers_algorithm():
    """Given our order, damping and scales, the textbook update with the inverse of H chooses the same codes."""
    weight, grid = torch.randn(1, 16, 256), IntGrid(-1, 4)
    cholesky = factorize(statistics(correlated(8000)), grid)
    solved = gptq(weight, cholesky, grid)
    order, scale = cholesky.order[0].flip(0), solved.scales[0, :, 0].double()
    hessian = (cholesky.upper[0].T @ cholesky.upper[0]).double().flip(0, 1)
    inverse, remaining = torch.linalg.cholesky(hessian.inverse(), upper=True), weight[0][:, order].double()
    agreed = []
    for j, column in enumerate(order):
        ours = solved.codes[0, :, column].double() - 8
        agreed.append((remaining[:, j] / scale).round().clamp(-8, 7) == ours)
        remaining -= torch.outer((remaining[:, j] - ours * scale) / inverse[j, j], inverse[j])
    assert torch.cat(agreed).float().mean() > 0.99  # the rest are near ties, moved by 16-bit corrections


def test_a_batch_is_solved_as_its_members_are():
    weights, inputs = torch.randn(2, 16, 256), [correlated(3000), torch.randn(500, 256)]
    together = solve(weights, Statistics.join([statistics(rows) for rows in inputs]))
    for place, rows in enumerate(inputs):
        alone = solve(weights[place, None], statistics(rows))
        assert (together[place].codes == alone[0].codes).float().mean() > 0.97


@pytest.mark.parametrize(
    "rows",
    [torch.zeros(0, 256), torch.zeros(300, 256), torch.ones(1, 256), torch.full((5000, 256), 1e4), torch.eye(256)[:9]],
    ids=["no tokens", "all dead", "one token", "constant", "mostly dead"],
)
def test_poor_statistics_still_give_sound_weights(rows):
    weight = torch.randn(1, 16, 256)
    weight[0, 0, :32] = 0
    cholesky = factorize(statistics(rows, length=4), GRID)
    solved = gptq(weight, cholesky, GRID)
    assert not cholesky.failed.any()
    assert (solved.scales > 0).all()
    assert (solved.dequantize() - weight).norm() < 0.15 * weight.norm()


def test_a_matrix_with_no_factor_falls_back_to_its_diagonal():
    inputs, weight = statistics(correlated(3000)), torch.randn(1, 16, 256)
    inputs.hessian[0, 0, 1] = inputs.hessian[0, 1, 0] = 1e12
    cholesky = factorize(inputs, GRID)
    assert cholesky.failed.all()
    assert (gptq(weight, cholesky, GRID).dequantize() - weight).norm() < 0.15 * weight.norm()


def test_statistics_do_not_depend_on_batching_but_for_rounding():
    rows = correlated(4800).bfloat16()
    whole, parts = statistics(rows, 100), statistics(rows, 100, step=300)
    sizes = whole.hessian[0].diag().sqrt()
    assert ((whole.hessian - parts.hessian) / sizes / sizes[:, None]).abs().max() < 0.003  # in int8
    assert ((whole.total - parts.total) / sizes).abs().max() < 1e-4


@quick
@given(st.lists(st.lists(st.sampled_from([0, 1, 40, 900, 2500]), min_size=4, max_size=4), min_size=1, max_size=4))
def test_a_stack_is_observed_as_its_experts_are_alone(batches):
    needs = Needs(ranges=True)
    stack, alone = InputObserver(8, CPU, needs, 4), [InputObserver(8, CPU, needs) for _ in range(4)]
    tokens = [[torch.randn(size, 8).bfloat16().float() for size in sizes] for sizes in batches]
    for sizes, rows in zip(batches, tokens, strict=True):
        for groups in Groups(0, sizes).runs(2048):
            stack.add_ranges(together := torch.cat(rows[groups.members]), groups=groups)
            stack.add_moments(together, groups=groups)
            together.zero_()  # as a model may
    for member, observer in enumerate(alone):
        observer.add_ranges(rows := torch.cat([batch[member] for batch in tokens]))
        found = stack.statistics(slice(member, member + 1), keep=False)
        torch.testing.assert_close(found.hessian[0], rows.T @ rows, rtol=1e-4, atol=1e-2)
        torch.testing.assert_close(found.total[0], rows.sum(0), rtol=1e-4, atol=1e-2)
        assert found.tokens.tolist() == [len(rows)]
        assert torch.equal(stack.amax[member], observer.amax[0])
        assert torch.equal(stack.sample[member], observer.sample[0])


def test_the_sample_is_spread_over_all_tokens():
    observer = InputObserver(1, CPU, Needs(ranges=True))
    observer.add_ranges(torch.arange(100_000.0)[:, None] // 10_000)
    assert observer.sample.flatten().long().bincount().min() > 12


def test_first_tokens_count_for_more():
    rows, weight = torch.randn(4096, 256), torch.randn(1, 64, 256)
    rows[::512] = first = 0.1 * torch.randn(1, 256)
    plain, weighted = (output_error(solve(weight, statistics(rows, length)), weight, first) for length in (None, 512))
    assert weighted < 0.3 * plain


def test_early_tokens_count_for_more_and_rows_alike():
    observer, lengths = InputObserver(2, torch.device("cpu"), Needs()), [600, 200]
    rows = torch.cat([torch.eye(2).repeat_interleave(length // 2, 0) for length in lengths])
    sequences = Sequences.of(lengths, torch.device("cpu"))
    observer.add_moments(rows, sequences)
    early, late = observer.statistics(keep=False).hessian[0].diagonal()
    assert 1.4 < early / late < 1.9
    assert [own.square().mean().item() for own in sequences.gains.split(lengths)] == pytest.approx([1, 1], rel=1e-4)


def test_two_bit_errors_do_not_lean_one_way():
    weight, grid = torch.randn(1, 512, 256), IntGrid(64, 2)
    error = solve(weight, statistics(torch.randn(4096, 256)), grid).dequantize() - weight
    assert error.mean().abs() < 0.05 * error.std()


@pytest.mark.parametrize("grid", [GRID, Nvfp4Grid()], ids=str)
def test_coupled_outputs_keep_their_errors_out_of_the_costly_direction(grid):
    x, weight = correlated(4000), torch.randn(1, 128, 256)
    gradients = torch.randn(4000, 128) + 4 * torch.randn(4000, 2).repeat_interleave(64, 1) * torch.randn(128)
    cholesky, outer = factorize(statistics(x), grid), outer_scales_of(weight[0], grid)
    outer = outer if outer is None else outer[None]

    def loss(solved):
        return (gradients @ (solved[0].dequantize() - weight[0]) @ x[:512].T).square().mean().item()

    plain = gptq(weight, cholesky, grid, outer)
    assert loss(coupled_gptq(weight, couplings(gradients), cholesky, grid, outer)) < 0.4 * loss(plain)
    for useless in (0, torch.nan):
        found = coupled_gptq(weight, couplings(gradients * useless), cholesky, grid, outer)
        assert loss(found) == pytest.approx(loss(plain), rel=0.1)


@pytest.mark.parametrize("of_input", [True, False])
def test_a_correction_makes_up_for_an_input_that_is_off(of_input):
    source, weight = correlated(8000), torch.randn(1, 16, 256)
    off = 0.8 * source
    correction = Correction((source - off if of_input else (source - off) @ weight[0].T).T @ off, of_input)
    corrected = correction(weight, slice(None), factorize(statistics(off), GRID), None)
    before, after = ((off @ matrix[0].T - source @ weight[0].T).norm() for matrix in (weight, corrected))
    assert (1 - STRENGTH) * before < after < (1 - 0.8 * STRENGTH) * before  # damping holds it back a little


def test_sink_rows_reach_the_amax_but_cannot_drown_out_the_text():
    rows, sums = torch.randn(4096, 256), InputObserver(256, CPU, Needs(ranges=True))
    for part, sink_rows in [(rows, False), (1000 * torch.randn(64, 256), True)]:
        sums.add_ranges(part, sink_rows)
        sums.add_moments(part, sink_rows=sink_rows)
    assert sums.amax.min() > 1000 > sums.sample.max()
    torch.testing.assert_close(sums.abs_sum[0], rows.abs().sum(0), rtol=0.01, atol=0)
    assert 1.2 < sums.statistics(keep=False).hessian[0].trace() / rows.square().sum() < 1.3


def test_sink_rows_are_held_down_even_where_the_quantized_stream_gives_all_the_text():
    rows, (source, quantized) = torch.randn(4096, 256), (InputObserver(256, CPU, Needs()) for _ in range(2))
    source.add_ranges(rows)
    source.add_moments(1000 * torch.randn(64, 256), sink_rows=True)
    quantized.add_moments(rows)
    source.merge(quantized)
    assert source.statistics(keep=False).hessian[0].trace() < 1.5 * rows.square().sum()


@pytest.mark.parametrize("grid", [*GRIDS, CodebookGrid(8, 2, 4)], ids=str)
def test_a_massive_activation_does_not_wreck_the_other_columns(grid):
    """One channel is thousands of times the rest on a few tokens, on which the others are large too."""
    weight, rows = torch.randn(1, 48, 256), correlated(8000)
    massive = rows.clone()
    massive[::500] *= 10
    massive[::500, 7] = 3e5 * rows.std()

    def error(inputs, exact=weight):
        cholesky = factorize(Statistics((inputs.T @ inputs)[None], inputs.sum(0)[None], torch.tensor([8000.0])), grid)
        if isinstance(grid, CodebookGrid):
            return (aqlm(exact[0], cholesky, grid, Search(4, 0.02), lambda _: None).dequantize() - exact).norm()
        return (gptq(exact, cholesky, grid, frames(exact, grid)).dequantize() - exact).norm()

    assert error(massive) < 1.5 * error(rows)


def test_the_report_names_weights_that_moved_far(own_llama, run, monkeypatch):
    def make_a_sink(tensors):
        layer = {name.removeprefix("model.layers.0."): x for name, x in tensors.items()}
        tensors["model.embed_tokens.weight"][:, 0] = layer["self_attn.o_proj.weight"][0] = 0
        tensors["model.embed_tokens.weight"][1, 0] = 1
        for part in ("gate", "up"):
            layer[f"mlp.{part}_proj.weight"][0, 0] = 8

    def moved():
        result = run(
            own_llama, data=token_rows(32).index_fill(1, torch.tensor(0), 1), only="*.down_proj *.o_proj".split()
        )
        found = json.loads((result.out / "bitpress_report.json").read_text())["moved_far"]
        assert any("moved far" in note for note in result.notes) == bool(found)
        return list(found)

    edit_tensors(own_llama, make_a_sink)
    assert moved() == []
    monkeypatch.setattr("bitpress.methods.gptq.MOST_SPREAD", math.inf)
    assert moved() == ["model.layers.0.mlp.down_proj"]

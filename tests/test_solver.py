import json
import math

import pytest
import torch
from properties import GRIDS, correlated, statistics
from tiny import edit_tensors, token_rows

from bitpress.grids import CodebookGrid, IntGrid, Nvfp4Grid
from bitpress.methods.aqlm import Search, aqlm
from bitpress.methods.coupled import coupled_gptq, couplings
from bitpress.methods.gptq import AIM, aim_at_source, factorize, gptq
from bitpress.methods.rtn import frame_of, rtn
from bitpress.stats import Accumulator, Needs, Statistics

CPU = torch.device("cpu")
GRID = IntGrid(32, 4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def solve(weight, inputs, grid=GRID):
    return gptq(weight, factorize(inputs, grid), grid, frames(weight, grid))


def frames(weight, grid):
    return torch.stack([frame_of(matrix, grid) for matrix in weight]) if grid.framed else None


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
    metric = factorize(statistics(correlated(8000)), grid)
    solved = gptq(weight, metric, grid)
    order, scale = metric.order[0].flip(0), solved.scales[0, :, 0].double()
    hessian = (metric.upper[0].T @ metric.upper[0]).double().flip(0, 1)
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
    metric = factorize(statistics(rows, length=4), GRID)
    solved = gptq(weight, metric, GRID)
    assert not metric.failed.any()
    assert (solved.scales > 0).all()
    assert (solved.dequantize() - weight).norm() < 0.15 * weight.norm()


def test_a_matrix_with_no_factor_falls_back_to_its_diagonal():
    inputs, weight = statistics(correlated(3000)), torch.randn(1, 16, 256)
    inputs.gram[0, 0, 1] = inputs.gram[0, 1, 0] = 1e12
    metric = factorize(inputs, GRID)
    assert metric.failed.all()
    assert (gptq(weight, metric, GRID).dequantize() - weight).norm() < 0.15 * weight.norm()


def test_statistics_do_not_depend_on_batching():
    rows = correlated(4800).bfloat16()
    whole, parts = statistics(rows, 100), statistics(rows, 100, step=300)
    assert torch.equal(whole.gram, parts.gram)
    assert torch.equal(whole.total, parts.total)


def test_first_tokens_count_for_more():
    rows, weight = torch.randn(4096, 256), torch.randn(1, 64, 256)
    rows[::512] = first = 0.1 * torch.randn(1, 256)
    plain, weighted = (output_error(solve(weight, statistics(rows, length)), weight, first) for length in (None, 512))
    assert weighted < 0.3 * plain


def test_two_bit_errors_do_not_lean_one_way():
    weight, grid = torch.randn(1, 512, 256), IntGrid(64, 2)
    error = solve(weight, statistics(torch.randn(4096, 256)), grid).dequantize() - weight
    assert error.mean().abs() < 0.05 * error.std()


@pytest.mark.parametrize("grid", [GRID, Nvfp4Grid()], ids=str)
def test_coupled_outputs_keep_their_errors_out_of_the_costly_direction(grid):
    x, weight = correlated(4000), torch.randn(1, 128, 256)
    gradients = torch.randn(4000, 128) + 4 * torch.randn(4000, 2).repeat_interleave(64, 1) * torch.randn(128)
    metric, frame = factorize(statistics(x), grid), frame_of(weight[0], grid)
    frame = frame if frame is None else frame[None]

    def loss(solved):
        return (gradients @ (solved[0].dequantize() - weight[0]) @ x[:512].T).square().mean().item()

    plain = gptq(weight, metric, grid, frame)
    assert loss(coupled_gptq(weight, couplings(gradients), metric, grid, frame)) < 0.4 * loss(plain)
    for useless in (0, torch.nan):
        found = coupled_gptq(weight, couplings(gradients * useless), metric, grid, frame)
        assert loss(found) == pytest.approx(loss(plain), rel=0.1)


@pytest.mark.parametrize("kind", ["drift", "pull"])
def test_aiming_makes_up_for_a_drifted_input(kind):
    source, weight = correlated(8000), torch.randn(1, 16, 256)
    drifted, sums = 0.8 * source, Accumulator(256, CPU, Needs(ranges=True))
    sums.add_moments(drifted)
    sums.add_miss(kind, drifted, source - drifted if kind == "drift" else (source - drifted) @ weight[0].T)
    inputs = sums.statistics(keep=False)
    aimed = aim_at_source(weight, inputs, factorize(inputs, GRID))
    before, after = ((drifted @ matrix[0].T - source @ weight[0].T).norm() for matrix in (weight, aimed))
    assert (1 - AIM) * before < after < (1 - 0.8 * AIM) * before  # damping holds it back a little


def test_openings_reach_the_peaks_but_cannot_drown_out_the_text():
    rows, sums = torch.randn(4096, 256), Accumulator(256, CPU, Needs(ranges=True))
    for part, openings in [(rows, False), (1000 * torch.randn(64, 256), True)]:
        sums.add_ranges(part, openings)
        sums.add_moments(part, openings=openings)
    ranges = sums.ranges()
    assert ranges.peaks.min() > 1000 > ranges.sample.max()
    torch.testing.assert_close(ranges.sizes, rows.abs().sum(0), rtol=0.01, atol=0)
    assert 1.2 < sums.statistics(keep=False).gram[0].trace() / rows.square().sum() < 1.3


def test_openings_are_held_down_even_where_twins_give_all_the_text():
    rows, (source, twins) = torch.randn(4096, 256), (Accumulator(256, CPU, Needs()) for _ in range(2))
    source.add_ranges(rows)
    source.add_moments(1000 * torch.randn(64, 256), 1, openings=True)
    twins.add_moments(rows)
    source.absorb(twins)
    assert source.statistics(keep=False).gram[0].trace() < 1.5 * rows.square().sum()


@pytest.mark.parametrize("grid", [*GRIDS, CodebookGrid(8, 2, 4)], ids=str)
def test_a_massive_activation_does_not_wreck_the_other_columns(grid):
    """One channel is thousands of times the rest on a few tokens, on which the others are large too."""
    weight, rows = torch.randn(1, 48, 256), correlated(8000)
    massive = rows.clone()
    massive[::500] *= 10
    massive[::500, 7] = 3e5 * rows.std()

    def error(inputs, exact=weight):
        metric = factorize(Statistics((inputs.T @ inputs)[None], inputs.sum(0)[None], torch.tensor([8000.0])), grid)
        if isinstance(grid, CodebookGrid):
            return (aqlm(exact[0], metric, grid, Search(4, 0.02), lambda _: None).dequantize() - exact).norm()
        return (gptq(exact, metric, grid, frames(exact, grid)).dequantize() - exact).norm()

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

"""The plan and the schedule, which the loop follows and the cost model prices."""

from dataclasses import replace

import torch
from tiny import save_model, token_rows

from bitpress.calibration import Calibration
from bitpress.calibration.held_out import HeldOut
from bitpress.checkpoint.location import locate
from bitpress.checkpoint.source import Source
from bitpress.config.schemes import make_scheme
from bitpress.distributed.ranks import ONE_RANK, Ranks
from bitpress.model.batch import Batch
from bitpress.model.forward import paused
from bitpress.model.offload import ActivationOffload
from bitpress.planning.planner import Planner
from bitpress.planning.recipe import resolve
from bitpress.runtime.devices import CPU
from bitpress.runtime.progress import Progress


def planned(source, **given):
    options, recipes = resolve(given)
    planner = Planner(Source(locate(source, None)), options, recipes, CPU)
    return planner, [planner.plan(recipe, Progress()) for recipe in recipes]


def test_outputs_share_a_pass_where_they_can(llama):
    for effort, sizes in (("balanced", [1, 2]), ("best", [1, 1, 1])):
        planner, plans = planned(llama, scheme=["w4a16", "nf4", "fp8"], effort=effort)
        passes = planner.passes(plans, Calibration(held=HeldOut([[1, 2]], "")), ONE_RANK)
        assert [len(work.schedule.plans) for work in passes] == sizes
        assert [work.schedule.judged_models for work in passes] == [0, *(1 + size for size in sizes[1:])]


def test_finished_and_skipped_layers_are_run_only_where_a_later_one_needs_them(tmp_path):
    planner, plans = planned(save_model(tmp_path / "source"), skip="*layers.3.*")
    (work,) = planner.passes(plans, Calibration(), ONE_RANK)
    assert [step[1:] for step in work.schedule.steps({0})] == [
        (False, True, True),
        (True, True, True),
        (True, False, True),
    ]
    assert replace(work.schedule, judged_models=2).steps({0})[3][1:] == (False, False, False)


def test_the_cost_model_has_the_experts_that_a_rank_loads(moe):
    planner, plans = planned(moe)
    (work,) = planner.passes(plans, Calibration(), Ranks(size=3))
    held = sum(linear.count for linear in plans[0].blocks[0] if work.schedule.shard(0).holds(linear))
    assert sum(matrix.size * matrix.copies for matrix in work.layers[0].matrices) == held
    assert held < sum(linear.count for linear in plans[0].blocks[0])


def test_a_plan_with_other_schemes_has_their_layout(llama):
    (_, (four,)), (_, (eight,)) = planned(llama), planned(llama, scheme="w8a16")
    assert four.contents.size_bytes < eight.contents.size_bytes
    scheme = replace(make_scheme("w8a16"), scale_dtype=four.dtype)
    assert replace(four, schemes=dict.fromkeys(four.schemes, scheme)).layout == eight.layout


def test_a_batch_brings_its_other_inputs_to_the_blocks(llama):
    lazy, positions = planned(llama)[0].lazy, torch.tensor([[0, 1, 2, 0, 1, 2]])
    lazy.prepare_to_run(CPU)
    with paused(lazy, [Batch(token_rows(1, 6), {"position_ids": positions})], CPU, ActivationOffload()) as (batch,):
        assert torch.equal(batch.call.kwargs["position_ids"], positions)

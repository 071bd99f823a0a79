"""Rows of any length share a batch, and give the statistics that they would give alone."""

import pytest
import torch
import transformers
from architecture_checks import check_ragged
from hypothesis import given
from hypothesis import strategies as st
from properties import quick
from tiny import save_model, token_rows, weight_bytes

import bitpress
from bitpress.model.batch import PADDING_SHARE, Batching

ROWS = [row[:length].tolist() for row, length in zip(token_rows(7, 40), (40, 37, 30, 29, 9, 2, 1), strict=True)]


@quick
@given(st.lists(st.integers(1, 70), min_size=1, max_size=90), st.integers(1, 3000), st.booleans())
def test_batches_hold_every_row_once_with_little_padding(lengths, room, pads):
    rows = [[place] * length for place, length in enumerate(lengths)]
    found = Batching(pads, masks=True, edges=(1, 50))(rows, room)
    assert sorted(ids[:n].tolist() for one in found for ids, n in zip(one.ids, one.lengths, strict=True)) == rows
    for one in found:
        assert one.ids.numel() <= room or len(one.ids) == 1
        assert one.ids.numel() - sum(one.lengths) <= pads * PADDING_SHARE * room
        assert len({(n > 1, n > 50) for n in one.lengths}) == 1
        if one.padded_from:
            assert one.others["attention_mask"].sum(1).tolist() == one.lengths
            assert one.ids.shape[0] != one.ids.shape[1]


def test_a_rope_that_changes_with_the_length_keeps_short_rows_from_long_ones(tmp_path):
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "rope_type": "longrope", "rope_theta": 1e4}
    changes = {"rope_parameters": factors, "original_max_position_embeddings": 20, "initializer_range": 0.1}
    check_ragged(save_model(tmp_path / "source", "phi3", dtype=torch.float32, num_hidden_layers=1, **changes))


@pytest.mark.parametrize(("kind", "auto"), [("bert", "AutoModel"), ("modernbert", "AutoModelForTokenClassification")])
def test_a_model_that_attends_both_ways_is_told_of_the_padding(kind, auto, tmp_path):
    check_ragged(save_model(tmp_path / "source", kind, dtype=torch.float32, auto=getattr(transformers, auto)))


def test_padding_reaches_no_verdict_no_coupling_and_no_cache_scale(moe, run, monkeypatch):
    def everything():
        result = run(moe, data=ROWS, kv_cache="fp8", dtype="float32", effort="best", only="*attn*")
        verdict = bitpress.evaluate(moe, result.out, data=ROWS, log_level="error").checkpoints[str(result.out)]
        return weight_bytes(result.out), verdict

    plain, make = everything(), Batching._batch

    def with_other_padding(self, rows):
        one = make(self, rows)
        one.ids[torch.arange(one.ids.shape[1]) >= torch.tensor(one.lengths)[:, None]] = 499
        return one

    monkeypatch.setattr(Batching, "_batch", with_other_padding)
    assert everything() == plain

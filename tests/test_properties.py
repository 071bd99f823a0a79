"""Packers, grids and parsers, on inputs that hypothesis makes up."""

import csv
import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import quick

from bitpress.calibration import files
from bitpress.calibration.rows import BadRow, Chat, interpret
from bitpress.calibration.sampling import _passages
from bitpress.errors import listing
from bitpress.formats import FORMATS
from bitpress.grids import IntGrid
from bitpress.kernels import cpu, reference
from bitpress.methods.rtn import rtn
from bitpress.options import parse_size

bit_widths = st.sampled_from([2, 3, 4, 8])
grids = st.builds(
    lambda bits, size, kind: IntGrid(bits, size, *kind),
    bit_widths,
    st.sampled_from([-1, 32]),
    st.sampled_from([(True, False), (True, True), (False, False)]),
)
keys = st.sampled_from(
    "text prompt completion messages conversations input_ids attention_mask role content from value tools tool_calls "
    "function arguments body system".split()
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@quick
@given(bit_widths, st.lists(st.integers(0, 255), min_size=1, max_size=100))
def test_packing_is_one_little_endian_bit_stream(bits, values):
    codes = torch.tensor([value % 2**bits for value in values], dtype=torch.uint8)[:, None]
    stream = sum(code << (place * bits) for place, code in enumerate(codes[:, 0].tolist()))
    for pack in (reference.pack, cpu.pack):
        words = pack(codes, bits)
        assert int.from_bytes(words.numpy().tobytes(), "little") == stream
        assert torch.equal(reference.unpack(words, bits, len(codes)), codes)


@quick
@given(grids, st.integers(-12, 3), st.sampled_from([0, 5, -5]), st.sampled_from(list(FORMATS)))
def test_grids_cover_their_weights_and_survive_every_format(grid, exponent, offset, name):
    weight = (torch.randn(1, 32, 64, generator=torch.Generator().manual_seed(0)) + offset) * 2.0**exponent
    weight[0, 0] = 0
    solved = rtn(weight, grid)[0]
    steps = solved.scales.abs().repeat_interleave(grid.group_width(64), 1)
    assert ((solved.dequantize() - weight[0]).abs() <= (0.51 + grid.top * (2**-8 + 2**-25 / steps)) * steps).all()
    assert not solved.dequantize()[0].any()
    assert grid.signed_scales or (solved.scales > 0).all()

    format = FORMATS[name]
    for dtype in (torch.bfloat16, torch.float16):
        tensors = format.encode(solved, dtype)
        assert {key: (value.shape, value.dtype) for key, value in tensors.items()} == format.layout(32, 64, grid, dtype)
        assert torch.equal(format.decode(tensors, grid).dequantize(), solved.dequantize())


@quick
@given(st.dictionaries(keys, json_values, max_size=3) | json_values)
def test_any_json_is_a_row_or_a_bad_row(value):
    with suppress(BadRow):
        assert isinstance(interpret(value), str | Chat | list | None)


@quick
@given(
    st.lists(st.dictionaries(keys, json_values), min_size=1, max_size=6), st.sampled_from([None, 2]), st.integers(8, 40)
)
def test_an_array_is_read_in_pieces_as_it_is_whole(scratch, rows, indent, piece):
    path = scratch / "rows.json"
    path.write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_PIECE", piece)
        assert [value for _, value in files.json_rows(path, None)] == rows


@quick
@given(
    st.lists(st.text('ab,;\t"\n é', min_size=1).filter(str.strip), max_size=5), st.sampled_from(",;\t"), st.booleans()
)
def test_tables_read_back(scratch, texts, delimiter, with_ids):
    with (scratch / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([["id"] * with_ids + ["text"], *(["7"] * with_ids + [text] for text in texts)])
    assert [row["text"] for _, row in files.table_rows(scratch / "rows.csv", None)] == texts


@quick
@given(st.lists(st.text("ab ")), st.integers(1, 9))
def test_passages_lose_nothing(pieces, length):
    passages = list(_passages(pieces, length))
    assert "".join(passages) == "".join(pieces)
    assert all(length <= len(passage) < 2 * length for passage in passages[:-1])


@quick
@given(st.integers(1, 999), st.sampled_from([("", 1), ("B", 1), ("kb", 10**3), (" MB", 10**6), ("GiB", 2**30)]))
def test_sizes(number, unit):
    assert parse_size(f"{number}{unit[0]}") == number * unit[1]


def test_listing_merges_numbers():
    names = [f"layers.{layer}.up" for layer in (0, 1, 2, 5)] + ["head"]
    assert listing(names) == "layers.{0-2,5}.up, head"
    assert listing(names, 1) == "layers.{0-2,5}.up and 1 more"

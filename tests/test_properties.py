"""Packers, grids and parsers, on inputs that hypothesis makes up."""

import csv
import json
from contextlib import suppress
from dataclasses import replace

import pytest
import tomli_w
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import quick
from readers import PAIRS

from bitpress.calibration import files
from bitpress.calibration.rows import BadRow, Chat, interpret
from bitpress.calibration.sampling import _passages
from bitpress.config.options import parse_size
from bitpress.errors import OptionError, listing
from bitpress.formats import Contents
from bitpress.grids import Fp8ScaledIntGrid, IntGrid
from bitpress.grids.levels import E2M1, E4M3
from bitpress.grids.normal import NF4
from bitpress.kernels import cpu, reference
from bitpress.methods.rtn import outer_scales_of, rtn
from bitpress.planning.recipe import resolve, scale_dtype

bit_widths = st.sampled_from([2, 3, 4, 8])
grids = st.builds(
    lambda bits, size, kind: IntGrid(size, bits, *kind),
    bit_widths,
    st.sampled_from([-1, 32]),
    st.sampled_from([(True, False), (True, True), (False, False)]),
)
keys = st.sampled_from(
    "text prompt completion messages conversations input_ids attention_mask role content from value tools tool_calls "
    "function arguments body system".split()
)
recipe_keys = st.sampled_from(
    "scheme method format group_size Weight-Scales activations asymmetric alpha skip match".split()
)
recipe_values = st.sampled_from(
    ["fp8", "nf4", "w4a8", "awq", "static", "tensor", "", 64, -1, 0.5, True, [], ["*"], [1], {}]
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


def random_matrix(exponent, offset, shape):
    weight = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) + offset) * 2.0**exponent
    weight[0] = 0
    return weight


@quick
@given(grids, st.integers(-12, 3), st.sampled_from([0, 5, -5]))
def test_integer_grids_cover_their_weights(grid, exponent, offset):
    weight = random_matrix(exponent, offset, (32, 64))
    solved = rtn(weight[None], grid)[0]
    steps = solved.scales.abs().repeat_interleave(grid.group_width(64), 1)
    assert ((solved.dequantize() - weight).abs() <= (0.51 + grid.levels.top * (2**-8 + 2**-25 / steps)) * steps).all()
    assert not solved.dequantize()[0].any()
    assert grid.signed_scales or (solved.scales > 0).all()


@quick
@given(st.sampled_from([E4M3, E2M1, NF4]), st.lists(st.floats(-600, 600, width=32), min_size=1, max_size=50))
def test_rounding_finds_a_nearest_level(levels, values):
    values, every = torch.tensor([values]), levels.decode(torch.arange(2**levels.bits))
    every = every[every.abs() <= levels.largest]
    for kernels in (reference, cpu):
        found = levels.decode(kernels.encode(values, torch.ones(1, 1), torch.zeros(1, 1), levels))
        torch.testing.assert_close((found - values).abs(), (values[..., None] - every).abs().amin(2))


def test_fp8_codes_are_torchs():
    codes = torch.tensor([code for code in range(256) if code % 128 != 127], dtype=torch.uint8)
    assert torch.equal(E4M3.decode(codes), codes.view(torch.float8_e4m3fn).float())


@quick
@given(
    st.sampled_from([pair for pair in PAIRS if pair["format"] != "aqlm"]),
    st.integers(-10, 3),
    st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_every_scheme_survives_every_format_that_holds_it(options, exponent, dtype):
    _, (recipe,) = resolve(options)
    format, weight = recipe.format, random_matrix(exponent, 0, (160, 256))
    scheme = replace(recipe.main.scheme, scale_dtype=scale_dtype(format, "auto", dtype))
    outer = outer_scales_of(weight, scheme.grid)
    solved = rtn(weight[None], scheme.grid, None if outer is None else outer[None])[0]
    assert not solved.dequantize()[0].any()
    assert (solved.dequantize() - weight).norm() < 2.4 * 0.5 ** min(scheme.grid.levels.bits, 6) * weight.norm()

    factor = torch.ones(256) if format.has_input_factor(scheme) else None
    solved = replace(solved, input_scale=torch.ones(()) if scheme.static else None, input_factor=factor)
    parts = format.encode(solved, scheme, dtype)
    assert {key: (x.shape, x.dtype) for key, x in parts.items()} == format.layout((160, 256), scheme, dtype)
    config = format.config(Contents({"linear": scheme}, [], dtype))
    decoded = format.decode(parts, format.recognize(config, "linear", parts), config)
    assert torch.equal(decoded.dequantize(), solved.dequantize())


@quick
@given(st.integers(1, 3), st.integers(2, 16), st.data())
def test_every_aqlm_code_survives_its_signed_type(books, bits, data):
    _, (recipe,) = resolve({"scheme": f"aqlm-{books}x{bits}"})
    scheme, code = recipe.main.scheme, data.draw(st.integers(0, 2**bits - 1))
    weight = scheme.grid.blank(2, 16)
    weight.codes[0], weight.codes[1] = code, 2**bits - 1
    parts = recipe.format.encode(weight, scheme, torch.float16)
    assert parts["codes"].dtype == (torch.int8 if bits <= 8 else torch.int16)
    assert torch.equal(recipe.format.decode(parts, scheme, {}).codes, weight.codes)


@quick
@given(st.integers(-8, 3), st.integers(0, 12), st.booleans())
def test_w4a8_scales_are_left_as_they_are_by_vllms_rounding(exponent, spread, search):
    weight = random_matrix(exponent, 0, (8, 1024)) * torch.logspace(0, -spread, 8, 2).repeat_interleave(128)
    grid = Fp8ScaledIntGrid(128, 4)
    scales = rtn(
        weight[None], grid, outer_scales_of(weight, grid)[None], torch.ones(1, 1024) if search else None
    ).scales[0]
    unit = scales.amax(1, keepdim=True) / 448
    in_fp8 = ((scales / unit).to(torch.float8_e4m3fn).float() / 8).to(torch.float8_e4m3fn).float()
    torch.testing.assert_close(in_fp8 * 8 * unit, scales, rtol=2**-8, atol=2**-24)


@quick
@given(st.dictionaries(recipe_keys, recipe_values, max_size=4), st.dictionaries(recipe_keys, recipe_values, max_size=3))
def test_any_recipe_is_taken_or_refused_with_a_message(scratch, values, layer):
    (scratch / "recipe.toml").write_text(tomli_w.dumps(values | {"layers": [{"match": "*"} | layer]}))
    with suppress(OptionError):
        assert all(recipe.layers for recipe in resolve({"recipe": scratch / "recipe.toml"})[1])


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

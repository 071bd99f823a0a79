"""Each device's kernels against the torch reference."""

import os
import subprocess
import sys
from importlib import import_module

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import quick

from bitpress.grids import Fp8Grid, IntGrid
from bitpress.grids.codebooks import add_vectors
from bitpress.grids.levels import E2M1, E4M3, IntLevels
from bitpress.grids.normal import NF4
from bitpress.kernels import avx2, cpu, int8_avx2, int16, reference
from bitpress.kernels.int8 import Int8Linear
from bitpress.model.attention import attention
from bitpress.runtime.devices import using_threads

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
TARGETS = (
    [("cuda", "cpu")]
    if INTERPRETED
    else [("cpu", "cpu"), ("reference", "cpu"), pytest.param(("cuda", "cuda"), marks=pytest.mark.gpu)]
)
SHAPES = [(1, 32, 64), (2, 24, 70), (1, 128, 5)]
GRIDS = [IntGrid(-1, 4), IntGrid(-1, 2, signed_scales=True), IntGrid(-1, 3, symmetric=False), Fp8Grid(-1)]
LEVELS = [IntLevels(4), E4M3, E2M1, NF4]


@pytest.fixture(autouse=True)
def several_threads():
    with using_threads(2):
        yield


@pytest.fixture(params=TARGETS, ids="-on-".join)
def target(request):
    torch.manual_seed(0)
    return import_module(f"bitpress.kernels.{request.param[0]}"), request.param[1]


def on(device, *tensors):
    return [tensor.to(device) for tensor in tensors]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("grid", GRIDS)
def test_kernel_finds_the_best_candidate(target, shape, grid):
    kernels, device = target
    values, weights = torch.randn(shape), torch.rand(shape[:2])
    scales, zeros = (part[:, ::5] for part in grid.fit(*values.aminmax(dim=1, keepdim=True), None, search=True))
    found = kernels.best_candidate(*on(device, values, weights, scales, zeros), grid.levels)
    assert torch.equal(found.cpu(), reference.best_candidate(values, weights, scales, zeros, grid.levels))


@pytest.mark.parametrize(
    ("shape", "groups", "candidates"),
    [((1, 32, 64), 2, 3), ((2, 24, 20), 3, 2), ((1, 128, 5), 1, 4), ((1, 140, 3), 1, 1)],
)
@pytest.mark.parametrize("levels", LEVELS)
def test_kernel_sweeps(target, shape, groups, candidates, levels):
    kernels, device = target
    batch, inputs, outputs = shape
    weight, feed, tried = (
        torch.randn(shape),
        0.1 * torch.randn(batch, inputs, inputs),
        (batch, groups, candidates, outputs),
    )
    scales, zeros = (0.2 + torch.rand(tried)) * torch.randn(tried).sign(), torch.randint(8, 120, tried) / 8
    arguments = weight, weight + 0.1 * torch.randn(shape), feed, torch.rand(batch, inputs), scales, zeros
    codes, error, best = on("cpu", *kernels.sweep(*on(device, *arguments), levels))
    wanted_codes, wanted_error, wanted_best = reference.sweep(*arguments, levels)
    assert torch.equal(best, wanted_best)
    assert torch.equal(codes, wanted_codes)
    torch.testing.assert_close(error, wanted_error)


@pytest.mark.parametrize("width", [24, 150])
def test_kernel_sums_each_group_apart(target, width):
    kernels, device = target
    sizes = [70, 0, 1, 300]
    rows = torch.randn(sum(sizes), width).half()  # Triton's interpreter multiplies no bfloat16
    sums = on(device, torch.ones(4, width, width), *(torch.ones(4, width) for _ in range(3)))
    kernels.add_moments(*sums[:2], rows.to(device), sizes)
    kernels.add_ranges(*sums[2:], rows.to(device), sizes)
    for own, hessian, *found in zip(rows.float().split(sizes), *on("cpu", *sums), strict=True):
        torch.testing.assert_close(hessian.triu(), (1 + own.T @ own).triu(), rtol=0, atol=0.005 * len(own))
        wanted = 1 + own.sum(0), torch.cat([own.abs(), torch.ones(1, width)]).amax(0), 1 + own.abs().sum(0)
        torch.testing.assert_close(found, wanted, rtol=0.004, atol=0.001 * len(own))


@pytest.mark.skipif(INTERPRETED, reason="not a Triton kernel")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("transposed", [False, True])
def test_kernel_multiplies_each_group_by_its_own_and_adds_them_up(target, dtype, transposed):
    kernels, device = target
    owners, places = torch.tensor([0] * 9 + [2] + [3] * 30), torch.randint(20, (40,))
    rows, weights = torch.randn(40, 32).to(dtype), torch.randn(5, 32, 32).to(dtype)
    weights, found = weights.mT if transposed else weights, torch.zeros(20, 32, device=device)
    products = kernels.grouped_product(*on(device, rows, weights), [9, 0, 1, 30, 0])
    kernels.add_rows(found, places.to(device), products.float())
    wanted = torch.nn.functional.one_hot(places, 20).T.float() @ (rows[:, None].float() @ weights[owners].float())[:, 0]
    torch.testing.assert_close(found.cpu(), wanted, rtol=0.01, atol=0.1)


@pytest.mark.parametrize(("codes", "size", "parts"), [(256, 8, 1), (256, 16, 16), (8, 8, 8), (16384, 8, 2)])
def test_kernel_finds_the_nearest_vectors(target, codes, size, parts):
    kernels, device = target
    points, book = torch.randn(70, size), torch.randn(codes, size)
    found = kernels.nearest_vectors(*on(device, points, book), parts).cpu()
    distances = torch.cdist(points, book)
    assert torch.equal(found // (codes // parts), torch.arange(parts).expand(70, -1))
    torch.testing.assert_close(distances.gather(1, found), distances.view(70, parts, -1).amin(2), rtol=0, atol=0.01)
    sums = kernels.sum_by_code(*on(device, points, found.T), codes).cpu()
    torch.testing.assert_close(sums, torch.nn.functional.one_hot(found.T, codes).mT.float() @ points)


@pytest.mark.parametrize(
    ("books", "codes", "size", "beam"), [(2, 256, 8, 16), (2, 4, 16, 16), (2, 64, 8, 1), (3, 32, 8, 4)]
)
def test_kernel_searches_the_beam(target, books, codes, size, beam):
    kernels, device = target
    codebooks = torch.randn(books, codes, size)
    points = torch.cat([torch.randn(70, size), codebooks[:, :3].sum(0)])  # the last can be hit exactly
    found, left = (part.cpu() for part in kernels.beam_search(*on(device, points, codebooks), beam))
    torch.testing.assert_close(left, (points - add_vectors(found, codebooks)).square().sum(1), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(left, reference.beam_search(points, codebooks, beam)[1], rtol=0, atol=0.05)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("shape", [(64, 600), (45, 3)])
def test_kernel_packs(target, bits, shape):
    kernels, device = target
    codes = torch.randint(0, 2**bits, shape, dtype=torch.uint8)
    assert torch.equal(kernels.pack(codes.to(device), bits).cpu(), reference.pack(codes, bits))


@pytest.mark.skipif(INTERPRETED, reason="not a Triton kernel")
@pytest.mark.parametrize("tokens", [3, 1000])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("vnni", [True, False])
def test_kernel_sums_moments_despite_huge_tokens_and_channels(target, tokens, dtype, vnni, monkeypatch):
    kernels, device = target
    monkeypatch.setattr(cpu, "cpu_has_fast_int8", lambda: vnni)
    monkeypatch.setattr(cpu, "cpu_has_fast_int16", lambda: not vnni)
    rows = (torch.randn(tokens, 400) + 0.5) * torch.logspace(-2, 2, 400)
    rows[0, :7], rows[:, 9] = 30000, 0
    rows = rows.to(dtype)
    hessian, total = on(device, torch.zeros(400, 400), torch.zeros(400))
    kernels.add_moments(hessian[None], total[None], rows.to(device), [tokens])
    wanted = rows.double().T @ rows.double()
    size = wanted.diag().sqrt().clamp_min(1e-9)
    assert ((hessian.cpu() - wanted).triu() / size / size[:, None]).abs().max() < 0.005
    assert ((total.cpu() - rows.double().sum(0)) / size).abs().max() < 0.01
    crossed = kernels.cross(*on(device, rows[:, :99], rows)).cpu()
    assert ((crossed - wanted[:99]) / size / size[:99, None]).abs().max() < 0.01


@pytest.mark.skipif(INTERPRETED, reason="not a Triton kernel")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("levels", LEVELS)
def test_kernel_measures_and_encodes_rows(target, dtype, levels):
    kernels, device = target
    rows = torch.randn(300, 96).to(dtype)
    rows[0], rows[1] = rows[0].abs(), -rows[1].abs()
    torch.testing.assert_close(on("cpu", *kernels.extremes(rows.to(device), 24)), reference.extremes(rows, 24))
    scales, zeros = (1 + torch.rand(300, 4)) / levels.largest, torch.randint(1, 15, (300, 4)).float()
    codes = kernels.encode(*on(device, rows, scales, zeros), levels)
    assert torch.equal(codes.cpu(), reference.encode(rows, scales, zeros, levels))
    found = on(device, torch.ones(96), torch.ones(96))
    kernels.add_ranges(*(x[None] for x in found), rows.to(device), [300])
    wanted = rows.float().abs().amax(0), 1 + rows.float().abs().sum(0)
    torch.testing.assert_close(on("cpu", *found), wanted, rtol=0.004, atol=0)


@pytest.mark.skipif(INTERPRETED, reason="not a Triton kernel")
@pytest.mark.parametrize("width", [40, 200])
def test_kernel_factorizes_and_reports_failure(target, width):
    kernels, device = target
    rows = torch.randn(3, 2 * width, width)
    hessian = rows.mT @ rows
    hessian[1, 30, 30] = -1
    upper = hessian.clone().to(device)
    assert kernels.cholesky(upper).tolist() == [False, True, False]
    torch.testing.assert_close(upper.cpu()[::2], torch.linalg.cholesky(hessian[::2], upper=True), atol=1e-3, rtol=1e-3)


def test_triton_in_its_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_kernel_"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "46 passed" in done.stdout


@pytest.mark.parametrize("capability", [pytest.param(80, marks=pytest.mark.exhaustive), 90])
def test_triton_compiles(capability, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from bitpress.kernels import cuda, cuda_moments

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    jobs = [
        *(
            (cuda.best_candidate_kernel, ["*i64", *["*fp32"] * 5, "i32"], [kind, 128, 56, *cuda.SEARCH_TILE])
            for kind in (1, 4, 16)
        ),
        *(
            (cuda.sweep_kernel, ["*u8", "*fp32", "*i64", *["*fp32"] * 7, "i32"], [*sizes, cuda.SWEEP_OUTPUTS])
            for sizes in [(1, 1024, 8, 56, 128, 128), (4, 1024, 64, 12, 16, 16), (16, 576, 9, 12, 64, 64)]
        ),
        (cuda_moments.hessian_kernel, ["*fp32", "*bf16", "*i32", "i32"], [*cuda_moments.HESSIAN_TILE]),
        (cuda_moments.columns_kernel, ["*fp32", "*fp32", "*bf16", "*i32", "i32"], [True, *cuda_moments.COLUMNS_TILE]),
        *(
            (cuda.nearest_vectors_kernel, ["*i64", *["*fp32"] * 3, "i32"], [run, 8, *cuda.VECTOR_TILE])
            for run in (16, 4096)
        ),
        *((cuda.pack_kernel, ["*i32", "*u8", "i32", "i32"], [bits, cuda.PACK_COLUMNS]) for bits in (3, 4)),
    ]
    for kernel, types, constants in jobs:
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        source = triton.compiler.ASTSource(
            kernel, signature, dict(zip(kernel.arg_names[len(types) :], constants, strict=True))
        )
        assert triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm["cubin"]


@pytest.mark.parametrize("length", [65, 200])
@pytest.mark.parametrize(("in_bf16", "error"), [(True, 0.02), (False, 0.001)])
def test_attention_equals_torchs_even_with_a_large_offset_in_the_keys(length, in_bf16, error, monkeypatch):
    monkeypatch.setattr("bitpress.model.attention.fast_float", lambda _: torch.float32)
    torch.manual_seed(0)
    query, key, value = (
        torch.randn(2, 6, length, 32),
        torch.randn(2, 2, length, 32) + 300,
        torch.randn(2, 2, length, 16),
    )
    options = {"is_causal": True, "enable_gqa": True, "scale": 0.2}
    wanted = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
    assert 0 < (attention(query, key, value, in_bf16=in_bf16, **options) - wanted).norm() < error * wanted.norm()


def test_an_int8_product_is_close_despite_outliers_or_says_that_it_is_not():
    torch.manual_seed(0)
    weight, rows = torch.randn(200, 256).bfloat16(), torch.randn(301, 256).bfloat16()
    rows[:, 5] *= 30
    rows[7] *= 1000
    linear, wanted = Int8Linear(weight, rows), rows.float() @ weight.float().T
    assert linear.accurate
    assert ((linear(rows) - wanted).norm(dim=1) / wanted.norm(dim=1)).max() < 0.03
    rows[9, 0], rows[10] = torch.nan, 0
    assert not linear(rows)[9].isfinite().any()
    assert not linear(rows)[10].any()

    # An output that is the small difference of two large terms.
    rows, weight[:, 0], weight[:, 1] = torch.randn(301, 256).bfloat16(), 3000, -3000
    rows[:, 1] = rows[:, 0] + 0.01 * rows[:, 1]
    assert not Int8Linear(weight, rows).accurate


@quick
@given(st.tuples(*[st.integers(1, 150)] * 3), st.integers(-12, 12), st.booleans())
def test_an_int16_product_is_close_at_any_shape_and_size(shape, power, transposed):
    torch.manual_seed(0)
    tokens, inputs, outputs = shape
    rows = torch.randn(tokens, inputs) * 10.0**power
    weight = torch.randn(inputs, outputs).T if transposed else torch.randn(outputs, inputs)
    lengths = rows.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    assert ((int16.Int16Linear(weight, rows)(rows) - rows @ weight.T).abs() <= 2e-4 * lengths).all()


def test_an_int16_product_neither_overflows_nor_hides_a_nan():
    rows = torch.ones(5, 100_000)
    rows[1, 1:], rows[2], rows[3, 7], rows[4, 7] = 0, 0, torch.nan, torch.inf
    found = int16.Int16Linear(-rows[:2], rows)(rows)
    torch.testing.assert_close(found[:3], -rows[:3] @ rows[:2].T, rtol=0.005, atol=0)
    assert not found[3:].isfinite().any()


@quick
@given(st.tuples(*[st.integers(1, 200)] * 3), st.integers(-12, 12), st.sampled_from([1, 2, 3, 16, 200]))
def test_sums_of_bytes_never_overflow(shape, power, alive):
    """Few channels of equal size, times themselves, make the largest sums."""
    torch.manual_seed(0)
    tokens, inputs, outputs = shape
    rows = torch.randn(tokens + outputs, 1).sign() * (torch.rand(tokens + outputs, inputs) * inputs < alive)
    rows = (rows + (alive == 16) * torch.randn_like(rows)) * 10.0**power
    left, right = (int8_avx2.rows_of(x, torch.ones(inputs).numpy()) for x in (rows[:tokens], rows[:outputs]))
    found = avx2.products(left, int8_avx2.for_the_right(right))
    lengths = rows[:tokens].norm(dim=1, keepdim=True) * rows[:outputs].norm(dim=1)
    assert ((found - rows[:tokens] @ rows[:outputs].T).abs() <= 0.03 * lengths).all()

    hessian, wanted = torch.zeros(tokens + outputs, tokens + outputs), rows @ rows.T
    int8_avx2.add_hessian(hessian, rows.T, torch.ones(inputs, dtype=torch.bool).numpy())
    assert ((hessian - wanted).triu().abs() <= 0.03 * rows.norm(dim=1, keepdim=True) * rows.norm(dim=1)).all()


def test_a_product_in_bytes_hides_no_nan_and_falls_back_on_int16():
    weight, rows = torch.randn(200, 300), torch.randn(70, 300)
    linear, broken = int8_avx2.ByteLinear(weight, rows), rows[:3].clone()
    broken[1, 7], broken[2, 299] = torch.nan, torch.inf
    assert linear(broken).isfinite().any(1).tolist() == [True, False, False]

    weight -= weight.mean(1, keepdim=True)
    rows += 30  # which the weights cancel, so that the output is small beside the input's rounding
    wanted = rows @ weight.T
    assert (int8_avx2.ByteLinear(weight, rows)(rows) - wanted).norm() < 0.01 * wanted.norm()

"""What only a GPU, a Mac or Windows would meet, shown with stand-ins."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from tiny import edit_tensors, read_tensors, save_model, token_rows
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from bitpress import kernels
from bitpress.grids import Fp8Grid, Fp8ScaledIntGrid, Mxfp4Grid, Nf4Grid, Nvfp4Grid
from bitpress.grids.floating import to_e4m3
from bitpress.kernels import reference
from bitpress.methods import gptq, rtn
from bitpress.methods.distillation import Learning
from bitpress.methods.observers import Statistics
from bitpress.model import gradients
from bitpress.pipeline import coupling
from bitpress.runtime import devices

CUDA = torch.device("cuda", 0)


def test_distillation_does_not_depend_on_the_batch_size(own_llama, run, squeeze, monkeypatch):
    rates = set()
    monkeypatch.setattr(Learning, "step", lambda _, *place: rates.add(place))
    options = {"scheme": "w2a16", "effort": "best", "only": "*layers.0.*", "max_kl": 100}
    squeeze(batch_tokens=32768)
    run(own_llama, data=token_rows(7, 64), **options)
    assert rates == {(step, 6) for step in range(6)}
    assert any("takes two rows" in note for note in run(own_llama, data=token_rows(1, 64), **options).notes)


def test_generating_fetches_no_kernels(llama, run, monkeypatch):
    asked, load = [], transformers.AutoModelForCausalLM.from_pretrained
    spy = lambda *given, **options: asked.append(options.get("use_kernels")) or load(*given, **options)  # noqa: E731
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", spy)
    run(llama, generate=2)
    assert asked == [False]


def test_without_a_compiler_triton_gives_way_to_torch(monkeypatch):
    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    zeros = torch.zeros
    monkeypatch.setattr(torch, "zeros", lambda *shape, device, **options: zeros(*shape, **options))
    monkeypatch.setitem(sys.modules, "bitpress.kernels.cuda", SimpleNamespace(pack=fail))
    assert kernels.kernels_for.__wrapped__(torch.device("cuda", 99)) is reference


class LikeApple(TorchDispatchMode):
    """Apple's GPUs have no FP8 types and no frexp."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        assert "frexp" not in str(func)
        assert not any(x.dtype == torch.float8_e4m3fn for x in made)
        return result


@pytest.mark.parametrize(
    "grid", [Fp8Grid(128, height=128), Nvfp4Grid(), Mxfp4Grid(), Nf4Grid(), Fp8ScaledIntGrid(128, 4)]
)
def test_every_grid_is_solved_without_types_that_a_mac_lacks(grid, monkeypatch):
    for module in (gptq, rtn):
        monkeypatch.setattr(module, "kernels_for", lambda _: reference)
    double, cpu, on_host = torch.Tensor.double, torch.Tensor.cpu, []
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: on_host.append(cpu(x).clone()) or on_host[-1])
    monkeypatch.setattr(
        torch.Tensor, "double", lambda x: double(x) if any(x is y for y in on_host) else pytest.fail("float64")
    )
    weight, rows = torch.randn(128, 256), torch.randn(512, 256)
    with LikeApple():
        cholesky = gptq.factorize(Statistics((rows.T @ rows)[None], rows.sum(0)[None], torch.tensor([512.0])), grid)
        outer = rtn.outer_scales_of(weight, grid)
        solved = gptq.gptq(weight[None], cholesky, grid, None if outer is None else outer[None])[0].dequantize()
        assert all((x - weight).norm() < 0.2 * weight.norm() for x in (solved, rtn.rounded(weight, grid)))
    assert devices.for_packing(torch.device("mps")) == devices.CPU


def test_scales_are_rounded_as_fp8_itself_would():
    values = torch.arange(2**15 - 128, dtype=torch.int16).view(torch.bfloat16).float()
    assert torch.equal(to_e4m3(values), values.clamp_max(448).to(torch.float8_e4m3fn).float())


def test_a_lock_file_that_cannot_be_deleted_while_open_is_no_error(llama, run, monkeypatch):
    unlink = Path.unlink

    def as_on_windows(path, **options):
        if path.name == "lock":
            raise PermissionError(32, "The file is being used by another process")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", as_on_windows)
    assert (run(llama, method="rtn").out / "config.json").exists()


def test_float16_loses_no_fold(tmp_path, run):
    source = save_model(tmp_path / "source", dtype=torch.float16, num_hidden_layers=1)

    def enlarge(tensors):
        tensors["model.layers.0.post_attention_layernorm.weight"][:8] *= 400
        tensors["model.layers.0.mlp.gate_proj.weight"][:, :8] /= 400

    edit_tensors(source, enlarge)
    before = read_tensors(source)
    for dtype in ("float32", "float16"):
        after = read_tensors(run(source, scheme="w8a8", alpha=0.5, dtype=dtype, no_eval=True).out)
        norms = [name for name in before if "layernorm" in name]
        assert not any(torch.allclose(after[name].half(), before[name], rtol=0.01) for name in norms)


def test_a_failed_backward_pass_is_reported(llama, run, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no derivative")

    monkeypatch.setattr(torch.autograd, "grad", fail)
    notes = run(llama, scheme="w2a16", effort="best", max_kl=100).notes
    assert ["not distilled" in note for note in notes if "no derivative" in note] == [False, True]


def test_backward_passes_are_deterministic_on_a_gpu(llama, run, monkeypatch):
    modes = []
    for module in (coupling, gradients):
        monkeypatch.setattr(module, "deterministic", lambda _: devices.deterministic(CUDA))
    for name in ("grad", "backward"):
        real = getattr(torch.autograd, name)
        spy = lambda *a, real=real, **k: modes.append(torch.are_deterministic_algorithms_enabled()) or real(*a, **k)  # noqa: E731
        monkeypatch.setattr(torch.autograd, name, spy)
    run(llama, scheme="w2a16", effort="best", data=token_rows(2, 256), only="*layers.0.*", no_eval=True)
    assert len(modes) > 1
    assert all(modes)
    assert not torch.are_deterministic_algorithms_enabled()

"""A stand-in for a CUDA device, on which the GPU path runs without one.

Its tensors are CPU tensors whose storage is marked. A torch function mode makes them say that they are on `cuda:0`, and
a dispatch mode passes the mark on, raises where CUDA would refuse to mix devices, and counts what a GPU would be asked.
A Triton launch is counted and skipped, and the CPU's kernel gives the numbers.
"""

import sys
import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bitpress import Options
from bitpress.kernels import cpu, reference
from bitpress.model.experts import grouped_product
from bitpress.planning.costs import rates
from bitpress.planning.engines import Serving

GPU = torch.device("cuda", 0)
MEMORY = 80 * 10**9

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "set_", "lift_fresh", "_unsafe_view"}
_FREE |= {"unsqueeze_", "squeeze_", "t_", "transpose_", "detach_", "resize_", "unsafe_split"}
_WAIT = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "_linalg_check_errors"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_PRODUCTS = {"mm", "bmm", "addmm", "_grouped_mm"}
_ASKING = {"__get__", "dim", "size", "stride", "numel", "data_ptr", "is_contiguous", "is_floating_point"}
_SAYS = {Tensor.device.__get__: GPU, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False, Tensor.get_device: 0}

counts = Counter()
"""`launches`, `syncs` (the host waits for the device), and the bytes copied `to_device` and `to_host`."""


class _Call(threading.local):
    """The torch function that this thread is in."""

    asked = None  # whether its `device` argument is the GPU, if it has one
    given = False  # whether any of its tensors is there


_call = _Call()


def _has(tensor, mark):
    return getattr(tensor.untyped_storage(), mark, False)


def _marked(tensor, mark="on_gpu"):
    setattr(tensor.untyped_storage(), mark, True)
    return tensor


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


@contextmanager
def _unseen():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _count_copy(host, to_gpu, non_blocking):
    """Only a copy with pinned memory lets the host go on."""
    counts["to_device" if to_gpu else "to_host"] += host.nbytes
    counts["syncs"] += not (non_blocking and _has(host, "pinned"))


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
    here = _has(tensor, "on_gpu")
    there = _has(args[0], "on_gpu") if args and isinstance(args[0], Tensor) else device and _is_gpu(device)
    options = {"dtype": dtype, "memory_format": layout or torch.preserve_format}
    if tensor.is_meta or (device and device.type == "meta"):
        return tensor.to(*args, **kwargs)
    if there is None or there == here:
        return tensor.to(copy=copy, **options)
    with _unseen():
        copied = tensor.to(copy=True, **options)
    _marked(copied, "on_gpu" if there else "pinned" if non_blocking else "pageable")
    _count_copy(tensor if there else copied, there, non_blocking)
    return copied


class _Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in _SAYS:
            return _SAYS[func] if _has(args[0], "on_gpu") else func(*args)
        if func.__name__ in _ASKING:
            return func(*args, **kwargs)
        _call.given = any(_has(x, "on_gpu") for x in _tensors(args))
        try:
            return self._run(func, args, kwargs)
        finally:
            _call.asked, _call.given = None, False

    def _run(self, func, args, kwargs):
        if func in (Tensor.to, Tensor.type_as, Tensor.cpu, Tensor.cuda):
            return _to(*args, *{Tensor.cpu: ["cpu"], Tensor.cuda: [GPU]}.get(func, ()), **kwargs)
        if func is grouped_product:  # our own function, whose body has to see the device too
            with self:
                return torch.overrides.redispatch_function(func, (), args, kwargs)
        if func is Tensor.pin_memory:
            return args[0] if _has(args[0], "pinned") else _marked(args[0].clone(), "pinned")
        if func is Tensor.numpy and _call.given:
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        counts["syncs"] += func is Tensor.tolist and _call.given
        if (device := kwargs.get("device")) is not None:
            _call.asked = _is_gpu(device)
            kwargs["device"] = "cpu" if _call.asked else device
        pinned, result = kwargs.pop("pin_memory", False), func(*args, **kwargs)
        from_list = func in (torch.tensor, torch.as_tensor) and _call.asked
        if (from_list or (func is Tensor.new_tensor and _call.given)) and not _has(result, "on_gpu"):
            return _to(result, GPU)
        return _marked(result, "pinned") if pinned else result


class _Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled here, and guarding against that doubles the time

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.is_view:
            return func(*args, **kwargs or {})
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            given = _tensors([*args, *kwargs.values()])
            places = [_has(x, "on_gpu") for x in given]
            on_gpu = (any(places) if given else _call.given) if _call.asked is None else _call.asked
            if name == "copy_" and places[0] != places[1] and args[1].dim():
                _count_copy(args[places[0]], places[0], args[2:] == (True,))
            elif on_gpu and name not in _FREE:
                self._count(name, args, kwargs, [x for x, place in zip(given, places, strict=True) if not place])
            if on_gpu and name in _PRODUCTS and args[0].dtype.itemsize == 2:  # which many CPUs are slow at
                return _marked(func(*(x.float() if x.is_floating_point() else x for x in given)).to(args[0].dtype))
            result = func(*args, **kwargs)
            for output in _tensors([result]) if on_gpu and not func._schema.is_mutable else ():
                _marked(output)
            return result

    def _count(self, name, args, kwargs, on_host):
        indices = _tensors(args[1]) if name in _INDEXING else []
        strays = [x for x in on_host if x.dim() and not any(x is index for index in indices)]
        written = name.endswith("_") and any(x is args[0] for x in on_host)
        if (strays or written) and not name.endswith("_like") and not name.startswith("new_"):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got cuda:0 and cpu")
        counts["syncs"] += name in _WAIT or any(x.dtype == torch.bool or not _has(x, "on_gpu") for x in indices)
        counts["syncs"] += name == "repeat_interleave" and kwargs.get("output_size") is None
        if name in ("cat", "stack"):  # one launch takes 64 tensors, or a single one if any is not contiguous
            counts["launches"] += -(-len(args[0]) // (64 if all(x.is_contiguous() for x in args[0]) else 1))
        else:
            counts["launches"] += name != "_local_scalar_dense"


class _Kernel:
    def __getitem__(self, grid):
        def launch(*args):
            assert all(x.is_cuda for x in _tensors(args)), "a Triton kernel was given a CPU tensor"
            counts["launches"] += 1
            counts["triton"] += 1

        return launch


def _with_numbers_of(twin, launcher):
    def run(*args):
        before, outputs = counts["triton"], launcher(*args)
        if counts["triton"] > before:
            with _unseen():
                for output, numbers in zip(_tensors([outputs]), _tensors([twin(*args)]), strict=True):
                    output.copy_(numbers)
        return outputs

    return run


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


@contextmanager
def _modes():
    with _Functions(), _Operations():
        yield


@contextmanager
def standing_in():
    """Within this, and in the threads that start there, `cuda` is an H100."""
    from bitpress.kernels import cuda, cuda_moments

    def wait(*_):
        counts["syncs"] += 1

    def start(thread, start=threading.Thread.start):
        thread.run = _modes()(thread.run)
        start(thread)

    answers = {
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(total_memory=MEMORY),
        "get_device_name": "NVIDIA H100 80GB HBM3",
        "get_per_process_memory_fraction": 1.0,
        "set_per_process_memory_fraction": None,
        "reset_peak_memory_stats": None,
        "max_memory_reserved": 0,
        "device_of": nullcontext(),
        "current_stream": SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=wait)),
    }
    measure, sheet = rates.measure_rates, rates.data_sheet_rates(Serving.of(Options(gpu="h100")).gpu)
    with pytest.MonkeyPatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        patch.setattr(torch.accelerator, "synchronize", wait)
        patch.setattr(torch.accelerator, "set_device_index", id)
        patch.setattr(torch, "Generator", _Generator)
        patch.setattr(threading.Thread, "start", start)
        for module in (cuda, cuda_moments):
            for name in [name for name in vars(module) if name.endswith("_kernel")]:
                patch.setattr(module, name, _Kernel())
        for name in ("best_candidate", "sweep", "nearest_vectors", "pack", "add_moments", "add_ranges"):
            twin = getattr(reference if name.startswith("add") else cpu, name)  # NumPy would pin activations in place
            patch.setattr(cuda, name, _with_numbers_of(twin, getattr(cuda, name)))
        for name in ("commands.quantize", "pipeline.comparing"):
            __import__(name := f"bitpress.{name}")
            patch.setattr(sys.modules[name], "measure_rates", lambda x: sheet if _is_gpu(x) else measure(x))
        counts.clear()
        with _modes():
            yield counts

"""One output's tensors on their way to disk. A thread writes them while the next are computed."""

from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from .checkpoint.shards import ShardWriter
from .checkpoint.source import is_sound
from .devices import helper_thread
from .dump import Dump
from .errors import BitpressError
from .grids import Quantized
from .model.linears import Linear
from .model.siblings import matrix_name
from .options import parse_size
from .plan import Plan

WRITE_BYTES = 16 * 2**20  # of small tensors, handed to the thread together


class Target:
    def __init__(self, plan: Plan, folder: Path, dump: Dump | None, device: torch.device) -> None:
        self.plan, self.dump = plan, dump
        self.starved: dict[str, int] = {}
        self.summaries: dict[str, Any] = {}
        self._writer = ShardWriter(folder, plan.layout, parse_size(plan.options.max_shard_size))
        self._thread = helper_thread(device)
        self._writing: Future[None] | None = None
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes = 0
        self._siblings: dict[str, dict[Linear, dict[str, Tensor]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        with self._thread:
            if error is None:
                self.flush()
                self._writer.finish()

    def put(self, linear: Linear, weight: Quantized) -> None:
        plan, matrix = self.plan, matrix_name(linear.name)
        self.summaries[linear.name] = plan.format.summary(weight)
        siblings = self._siblings.setdefault(matrix, {})
        siblings[linear] = plan.format.encode(weight, plan.schemes[linear], plan.dtype)
        if len(siblings) == len(plan.siblings[matrix]):
            plan.format.reconcile(list(self._siblings.pop(matrix).values()))
            self.write({f"{one.name}.{part}": x for one, parts in siblings.items() for part, x in parts.items()})

    def copy(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` have the source's names."""
        self.write({self.plan.copies[name]: tensor for name, tensor in tensors.items()})

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._waiting[name] = tensor.to(self.plan.layout[name].dtype) if tensor.is_floating_point() else tensor
            self._waiting_bytes += self.plan.layout[name].nbytes
        if self._waiting_bytes >= WRITE_BYTES:
            self._hand_over()

    def flush(self) -> None:
        self._hand_over()
        self._hand_over()  # waits for the one before

    def _hand_over(self) -> None:
        if self._writing is not None:
            self._writing.result()
        self._writing = self._thread.submit(self._write, self._waiting)
        self._waiting, self._waiting_bytes = {}, 0

    def _write(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not is_sound(tensor):  # the source was sound when it was read
                raise BitpressError(f"{name} overflows in {tensor.dtype}. Use --dtype bfloat16 or float32.")
        self._writer.write(tensors)
        tensors.clear()

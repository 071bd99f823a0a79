"""One output's tensors on their way to disk. A thread writes them while the next are computed."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from ..checkpoint import Container
from ..checkpoint.journal import Journal
from ..checkpoint.source import is_sound
from ..distributed.ranks import Ranks
from ..errors import BitpressError
from ..formats.reader import QuantizedTensors
from ..grids import Quantized
from ..model.linears import Linear
from ..model.siblings import matrix_name
from ..planning.plan import Plan
from ..result import Verdict
from ..runtime.devices import for_packing, helper_thread, to_host
from .dump import Dump

WRITE_BYTES = 16 * 2**20  # small tensors are handed to the thread together, up to this size
GPU_WRITE_BYTES = 256 * 2**20  # each time, it waits for the GPU


@dataclass
class Record:
    """What was learned of one layer, or of all. It is kept in the journal. The keys are the names of linears."""

    tensors: int = 0
    tokens: dict[str, int] = field(default_factory=dict)
    """How many each expert got."""
    starved: dict[str, int] = field(default_factory=dict)
    errors: dict[str, Any] = field(default_factory=dict)
    weight_errors: dict[str, Any] = field(default_factory=dict)
    summaries: dict[str, Any] = field(default_factory=dict)
    rescaled: dict[str, Any] = field(default_factory=dict)
    vectors: dict[str, str] = field(default_factory=dict)
    """The vectors that `rescaled` names, as `checkpoint.rescaling` encodes them."""
    warnings: list[str] = field(default_factory=list)


class OutputWriter:
    def __init__(
        self, plan: Plan, container: Container, journal: Journal, device: torch.device, ranks: Ranks, dump: Dump | None
    ) -> None:
        self.plan, self.dump, self.record = plan, dump, Record()
        self._container, self.journal = container, journal
        self.pending = plan.stages - ranks.broadcast(journal.layers())
        """What no earlier run has finished."""
        self.resumed = len(plan.layers - self.pending)
        self.verdict: Verdict | None = None
        self._thread, self._syncing = helper_thread(device), ThreadPoolExecutor(1)
        self._writing: list[Future[None]] = []
        self._committing: list[Future[None]] = []
        self._waiting: dict[str, Tensor] = {}
        self._waiting_bytes, self._most_bytes = 0, GPU_WRITE_BYTES if device.type == "cuda" else WRITE_BYTES
        self._siblings: dict[str, dict[Linear, dict[str, Tensor]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        # The threads finish what they were given, so that an interrupted run keeps its last layer.
        with self._syncing, self._thread:
            if error is None:
                self.close()

    def close(self) -> None:
        """Wait until all is on disk and in the journal."""
        self.flush()
        _wait(self._committing)

    @cached_property
    def saved(self) -> QuantizedTensors:
        """What is on disk after a `flush`."""
        return _Saved(self.plan, self._container)

    def put_all(self, weights: Iterable[tuple[Linear, Quantized]], is_own: Callable[[Linear], bool]) -> None:
        """Other ranks write those that are not this one's own."""
        for linear, weight in weights:
            if is_own(linear):
                self.put(linear, weight)

    def put(self, linear: Linear, weight: Quantized) -> None:
        plan, matrix, weight = self.plan, matrix_name(linear.name), weight.to(for_packing(weight.codes.device))
        if (summary := plan.format.summary(weight)) is not None:
            self.record.summaries[linear.name] = summary
        siblings = self._siblings.setdefault(matrix, {})
        siblings[linear] = plan.format.encode(weight, plan.schemes[linear], plan.dtype)
        if len(siblings) == len(plan.siblings[matrix]):
            plan.format.reconcile(list(self._siblings.pop(matrix).values()))
            self.write({f"{one.name}.{part}": x for one, parts in siblings.items() for part, x in parts.items()})

    def revise(self, weights: Iterable[tuple[Linear, Quantized]]) -> None:
        """Replaces weights that are on disk, and that their layers' records have counted."""
        counted = self.record.tensors
        self._container.reopen()
        self.put_all(weights, lambda _: True)
        self.flush()
        self.record.tensors = counted

    def copy(self, tensors: Mapping[str, Tensor]) -> None:
        """`tensors` have the source's names."""
        self.write({self.plan.copies[name]: tensor for name, tensor in tensors.items()})
        if self.plan.blueprint and tensors:  # it may round them, and without OpenMP Numba takes one thread at a time
            self.flush()

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            self._waiting[name] = tensor.to(self.plan.layout[name].dtype) if tensor.is_floating_point() else tensor
            self._waiting_bytes += self.plan.layout[name].nbytes
        self.record.tensors += len(tensors)
        if self._waiting_bytes >= self._most_bytes:
            self._hand_over()

    def commit(self, layer: int, part: int = 0, parts: int = 1) -> None:
        """All of `layer` has been given, or all of this rank's `part`. Once that is on disk, it is never redone."""
        if self.dump:
            self.dump.save()
        record, self.record = self.record, Record()
        measured = [*record.errors.values(), *record.weight_errors.values()]
        figures = iter(torch.stack(measured).tolist() if measured else [])
        for errors in (record.errors, record.weight_errors):
            errors |= {name: round(next(figures), 6) for name in errors}
        self._hand_over()
        while self._committing and self._committing[0].done():
            self._committing.pop(0).result()
        written = self._writing[-1]

        def note_down() -> None:
            written.result()
            self._container.sync()
            self.journal.record(layer, vars(record), part, parts)

        self._committing.append(self._syncing.submit(note_down))

    def flush(self) -> None:
        if self._waiting:
            self._hand_over()
        _wait(self._writing)

    def whole_record(self) -> Record:
        """The records of all layers as one, once the last is on disk."""
        whole = Record()
        for values in self.journal.records():
            whole.tensors += values.pop("tensors")
            whole.warnings += values.pop("warnings")
            for key, by_name in values.items():
                getattr(whole, key).update(by_name)
        self._container.finish(whole.tensors)
        return whole

    def _hand_over(self) -> None:
        _wait(self._writing)
        self._writing.append(self._thread.submit(self._write, list(self._waiting), to_host(self._waiting.values())))
        self._waiting, self._waiting_bytes = {}, 0

    def _write(self, names: list[str], arriving: Callable[[], list[Tensor]]) -> None:
        tensors = dict(zip(names, values := arriving(), strict=True))
        for name, tensor in tensors.items():
            if not is_sound(tensor):  # the source was sound when it was read
                raise BitpressError(f"{name} overflows in {tensor.dtype}. Use --dtype bfloat16 or float32.")
        self._container.write(tensors)
        values.clear()


class _Saved(QuantizedTensors):
    def __init__(self, plan: Plan, container: Container) -> None:
        self.specs, self._container = plan.layout, container
        super().__init__(plan.format.config(plan.contents))

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        return self._container.read(names)


def _wait(futures: list[Future[None]]) -> None:
    while futures:
        futures.pop(0).result()

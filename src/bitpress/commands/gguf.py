"""`load`, `eval` and `check` for a GGUF file, which has no config.json to build its model from."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from ..audit import distance, gguf, whole
from ..audit.linears import summarize
from ..audit.rows import audit_rows
from ..audit.tokenizer import TOKENIZER
from ..checkpoint.source import Source
from ..config.options import Options
from ..errors import BitpressError
from ..evaluation.decoded import Decoded
from ..formats.gguf.architectures import Unknown
from ..formats.gguf.checkpoint import GgufCheckpoint, described_model
from ..formats.gguf.header import read_header
from ..formats.layouts.gguf import Gguf
from ..formats.reader import Unsupported
from ..loading import whole_model
from ..model.lazy import LazyModel, open_model
from ..planning.engines import Serving
from ..result import Audit, Finding
from ..runtime.devices import CPU
from ..runtime.progress import Progress


def load_gguf(path: Path, options: Options, progress: Progress) -> Any:
    header = read_header(path)
    with described_model(path.name, header, options) as lazy:
        stored = GgufCheckpoint(path.name, header, lazy)
        _refuse(path, list(gguf.against_model(stored)))
        model = whole_model(stored, Decoded.of(lazy, stored, CPU), False, progress)
    model.name_or_path = model.config.name_or_path = str(path)
    return model


def open_beside(path: Path, original: LazyModel, options: Options, device: torch.device, progress: Progress) -> Decoded:
    """It runs under the source's config, so its metadata has to say the same."""
    lazy, notes = open_model(original.source, options, device), list[str]()
    stored = GgufCheckpoint(path.name, read_header(path), lazy, options.gguf_template)
    _refuse(path, [*gguf.against_source(stored), *gguf.against_model(stored)])
    for fault in gguf.against_tokenizer(stored, lazy.source.location.folder, lazy.vocabulary, notes):
        if fault.name == TOKENIZER and options.tokenizer is None:  # it would not be given the same tokens
            _refuse(path, [fault])
        progress.warn(f"The {fault.name} of {path.name} {fault.problem}")
    for note in notes:
        progress.note(f"{path.name}: {note}")
    return Decoded.of(lazy, stored, device)


def _refuse(path: Path, faults: list[Finding]) -> None:
    if faults:
        raise BitpressError(f"In {path.name}, {faults[0].name} {faults[0].problem} `bitpress check` says more.")


def check_gguf(path: Path, source: Source | None, options: Options, progress: Progress) -> Audit:
    try:
        header = read_header(path)
    except BitpressError as error:
        return Audit(None, 0, [Finding(path.name, str(error))], [])
    notes: list[str] = []
    progress.phase("Checking the tensors")
    faults = [*gguf.by_itself(header), *gguf.bad_numbers(header, notes)]
    if (engine := Serving.of(options).engine) not in (None, *Gguf.readers):
        faults.append(Finding(str(engine), "does not load the gguf format."))
    if source is None:
        notes.append("Without --source, it was not compared with the model that it was made from.")
    with ExitStack() as stack:
        try:
            own = described_model(path.name, header, options)
            lazy = open_model(source, options, CPU) if source else stack.enter_context(own)
            stored = GgufCheckpoint(path.name, header, lazy, options.gguf_template)
        except (Unsupported, Unknown) as error:
            if source:
                raise
            notes.append(f"Missing and stray tensors were not looked for. {error}")
            return Audit(
                "gguf", sum(len(x.sides) > 1 and "Q" in x.type for x in header.tensors.values()), faults, notes
            )
        faults += [*gguf.against_model(stored), *(gguf.against_source(stored) if source else ())]
        if faults:
            notes += ["Its weights were not compared, which needs its metadata and every tensor to be in order."]
        else:
            faults += _weights(stored, lazy, source is not None, options, progress)
        if source:
            faults += gguf.against_tokenizer(stored, source.location.folder, lazy.vocabulary, notes)
    return Audit("gguf", len(stored.linears), faults, notes)


def _weights(
    stored: GgufCheckpoint, lazy: LazyModel, has_source: bool, options: Options, progress: Progress
) -> list[Finding]:
    seen = {name: summarize(*stored.linear(name), {}) for name in stored.linears}
    faults = list(whole.among_linears(stored, seen))
    if has_source:
        beside = Decoded.of(lazy, stored, CPU)
        faults += distance.far_from_source(stored, beside, seen, audit_rows(lazy, options, progress), progress)
    return faults

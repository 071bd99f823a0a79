"""`bitpress.check`: audits a quantized checkpoint from any tool, on the CPU."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ..audit import config, distance, files, linears, tokenizer, whole
from ..audit.linears import Summary
from ..audit.rows import audit_rows
from ..calibration.tokens import Encoder
from ..checkpoint.location import locate, locate_gguf
from ..checkpoint.source import Source
from ..config.options import CHECK_OPTIONS, Options, StrPath
from ..errors import BitpressError, OptionError, gist, listing
from ..evaluation.decoded import Decoded
from ..formats.reader import MALFORMED, QuantizedCheckpoint, Unsupported
from ..model.lazy import open_model
from ..model.merged import open_source
from ..planning import engines
from ..planning.plan import describe
from ..result import NOT_CHECKED, Audit, Finding
from ..runtime.devices import CPU
from ..runtime.progress import Progress
from . import only, running


def check(checkpoint: StrPath, *, source: StrPath | None = None, **options: Any) -> Audit:
    """Faults are returned, not raised. The keywords are the command's flags."""
    chosen = only(CHECK_OPTIONS, options)
    serving = engines.Serving.of(chosen)
    if serving.engine is None and (chosen.gpu or chosen.tp or chosen.ep):
        raise OptionError("--gpu, --tp and --ep are about an engine. Name it with --engine.")
    if source is None and chosen.base:
        raise OptionError("--base is for a --source that is an adapter. Name that too.")
    with running(chosen, "the hub's cache") as progress:
        progress.phase("Reading the checkpoint")
        path, original = locate_gguf(checkpoint, chosen.revision), None
        if chosen.gguf_template and not (path and source):
            raise OptionError("--gguf-template is for a checkpoint in GGUF, and needs its --source too.")
        if source is not None:
            original = open_source(locate(source, None), chosen.base, chosen.trust_remote_code, progress)
        if path:
            from .gguf import check_gguf

            return check_gguf(path, original, chosen, progress)
        location = locate(checkpoint, chosen.revision)
        origin = original.location if original else None
        faults = list(files.lost_files(location, origin))
        notes = []
        if lost := files.other_lost_files(location, origin):
            notes.append(f"It lacks {listing(lost)}.")
        try:
            stored = QuantizedCheckpoint(location)
        except Unsupported:
            raise
        except BitpressError as error:
            return Audit(None, 0, [*faults, Finding(location.name, str(error))], notes)
        stored.download()
        try:
            faults += _audit(stored, original, chosen, notes, progress)
        except MALFORMED as error:
            faults.append(Finding("quantization_config", f"is malformed ({type(error).__name__}: {gist(error)})."))
    return Audit(stored.format.name, len(stored.linears), list(dict.fromkeys(faults)), notes)


def _audit(
    stored: QuantizedCheckpoint, source: Source | None, options: Options, notes: list[str], progress: Progress
) -> list[Finding]:
    serving, model = engines.Serving.of(options), None
    try:
        model = Decoded.alone(stored, options)
    except BitpressError as error:
        if serving.engine or source:
            raise
        notes.append(f"Missing and stray tensors were not looked for. {error}")
    shapes = {name: linear.shape for block in model.blocks for linear, name in block.items()} if model else {}
    seen: dict[str, Summary] = {}
    faults = [*(whole.against_model(stored, model, source) if model else ())]
    faults += _each_linear(stored, shapes, seen, notes, progress)
    decodes = not faults and len(seen) == len(stored.linears)
    faults += [*whole.unquantized(stored), *whole.among_linears(stored, seen)]
    if any(one.signed for one in seen.values()):
        notes.append("It has negative scales, which a few kernels misread.")
    if model and serving.engine and (reason := _support(stored, model, seen, serving)):
        if reason == NOT_CHECKED:
            notes.append(
                f"{serving.engine} is not checked with this model class and scheme. Nothing is known against it."
            )
        else:
            faults.append(Finding(serving.engine, f"does not load {reason}."))

    original = None if source is None else open_model(source, options, CPU)
    if model:
        own = Encoder.of(model.lazy, options, progress)
        theirs = Encoder.of(original, options, progress) if original else None
        faults += tokenizer.faults(stored.location, own, model.lazy.model.config, theirs)
        faults += whole.against_embeddings(stored, model, seen) if decodes else ()
        faults += config.against_source(model.lazy.model.config, original.model.config) if original else ()
    if original is None:
        notes.append("Without --source, it was not compared with the model that it was made from.")
    elif not decodes or any(fault.name == "config.json" for fault in faults):
        notes.append("It was not compared with the source, which needs its config and every tensor to be in order.")
    else:
        beside = Decoded.of(original, stored, CPU)
        beside.require_all(stored.location.name)
        faults += distance.far_from_source(stored, beside, seen, audit_rows(original, options, progress), progress)
    return faults


def _each_linear(
    stored: QuantizedCheckpoint,
    shapes: Mapping[str, tuple[int, int]],
    seen: dict[str, Summary],
    notes: list[str],
    progress: Progress,
) -> Iterator[Finding]:
    progress.phase("Checking the linears", len(stored.linears))
    unchecked: dict[str, list[str]] = {}
    for name in stored.linears:
        progress.advance(1)
        parts = stored.read_linears([name])[name]
        try:
            scheme, weight = stored.decode(name, parts)
        except Unsupported as error:
            unchecked.setdefault(str(error).removeprefix(f"{name} has "), []).append(name)
            continue
        except BitpressError as error:
            lacking = error.__cause__.args[0] if isinstance(error.__cause__, KeyError) else None
            problem = "is missing." if lacking else str(error).removeprefix(f"{name} ")
            yield Finding(f"{name}.{lacking}" if lacking else name, problem)
            continue
        if misfits := list(linears.against_config(stored, name, scheme, weight, shapes.get(name, weight.shape))):
            yield from misfits
            continue
        yield from linears.bad_numbers(name, scheme, weight, parts)
        seen[name] = linears.summarize(scheme, weight, parts)
    if len(unchecked) and sum(map(len, unchecked.values())) == len(stored.linears):
        raise Unsupported(f"Nothing could be checked: {stored.location.name} has {next(iter(unchecked))}")
    notes += [f"{listing(names)} went unchecked, for {reason}" for reason, names in unchecked.items()]


def _support(
    stored: QuantizedCheckpoint, model: Decoded, seen: Mapping[str, Summary], serving: engines.Serving
) -> str | None:
    assert serving.engine is not None
    names = {linear: name for block in model.blocks for linear, name in block.items()}
    schemes = {linear: seen[name].scheme for linear, name in names.items() if name in seen}
    inside = describe(model.lazy, model.linears, schemes, [], model.lazy.dtype, bool(stored.kv_scales))
    outside = {name: part for name, part in model.outside.items() if name in seen}
    contents = replace(
        inside,
        schemes={**inside.schemes, **{name: seen[name].scheme for name in outside}},
        shapes={**inside.shapes, **{name: seen[name].shape for name in outside}},
        outside=outside,
        skipped=[name for name in names.values() if name not in stored.linears],
        size_bytes=sum(spec.nbytes for spec in stored.specs.values()),
        act_order=any(one.act_order for one in seen.values()),
    )
    return engines.support(serving.engine, stored.format.name, contents, serving)

"""`bitpress.evaluate`: any checkpoints against their source, side by side, one block at a time."""

import os
from dataclasses import replace
from typing import Any, Literal, cast

import torch

from ..audit import tokenizer
from ..audit.config import against_source
from ..calibration import prepare
from ..calibration.held_out import MOST_TOKENS, HeldOut, from_reserve, wikitext
from ..calibration.sources import find_sources, wikitext_test
from ..calibration.tokens import Encoder
from ..checkpoint.location import locate, locate_gguf
from ..config.options import EVAL_OPTIONS, Options, StrPath
from ..errors import BitpressError, OptionError
from ..evaluation.comparison import Comparison, Scores
from ..evaluation.decoded import Decoded
from ..formats.reader import QuantizedCheckpoint, is_quantized
from ..model.lazy import LazyModel, open_model
from ..model.merged import open_source
from ..pipeline.comparing import compare
from ..planning.costs.memory import Caps
from ..planning.schedule import Schedule
from ..result import Evaluation
from ..runtime import devices
from ..runtime.progress import Progress
from . import only, running

SAMPLES = 16


def evaluate(
    source: StrPath, *checkpoints: StrPath, protocol: Literal["wikitext"] | None = None, **options: Any
) -> Evaluation:
    """Measure `checkpoints` against `source`; with none, just its perplexity. The keywords are the command's flags."""
    chosen = only(EVAL_OPTIONS, {"samples": SAMPLES} | options)
    if protocol not in (None, "wikitext"):
        raise OptionError(f"--protocol is {protocol!r}; the only one is wikitext.")
    with running(chosen, "TMPDIR") as progress:
        device = devices.choose(chosen.device)
        if chosen.gguf_template and not any(locate_gguf(name, None) for name in checkpoints):
            raise OptionError("--gguf-template is for a checkpoint in GGUF. Leave it out.")
        progress.phase("Reading the models")
        original = open_source(locate(source, chosen.revision), chosen.base, chosen.trust_remote_code, progress)
        lazy = open_model(original, chosen, device)
        models = {os.fspath(name): _open(name, lazy, chosen, device, progress) for name in checkpoints}
        held = _rows(lazy, chosen, protocol, options.get("samples"), progress)
        schedule = Schedule(lazy, [], device, judged_models=1 + len(models))
        comparison = Comparison(schedule, list(models.values()), held, chosen.max_kl)
        try:
            perplexity, verdicts = cast(Scores, compare(comparison, Caps.of(chosen, device), progress))
        except torch.OutOfMemoryError as error:
            raise BitpressError(f"{device} ran out of memory. Lower --max-gpu-memory or --seq-len.") from error
    tokens = sum(len(batch.following[batch.predicted]) for batch in lazy.in_batches(held.rows, 1))
    return Evaluation(perplexity, tokens, held.name, dict(zip(models, verdicts, strict=True)))


def _open(name: StrPath, original: LazyModel, options: Options, device: torch.device, progress: Progress) -> Decoded:
    """Builds the checkpoint as an engine would: from its own config, and with its own embeddings and head."""
    if path := locate_gguf(name, None):
        from .gguf import open_beside

        return open_beside(path, original, options, device, progress)
    location = locate(name, None)
    quantized = QuantizedCheckpoint(location) if is_quantized(location) else None
    store = quantized or open_source(location, None, options.trust_remote_code, progress)
    try:
        lazy = open_model(original.source, options, device, config=store)
    except BitpressError as error:
        raise BitpressError(f"The config.json of {location.name} does not fit the source's weights. {error}") from error
    differences = list(against_source(lazy.model.config, original.model.config))
    if len(lazy.blocks) != len(original.blocks) or lazy.origins.keys() != original.origins.keys():
        said = " ".join(f"It {one.problem}" for one in differences[:3])
        raise BitpressError(f"The config.json of {location.name} describes another model than the source's. {said}")
    own, theirs = (
        Encoder(place, lazy.vocabulary, lazy.context, replace(options, tokenizer=None), Progress())
        for place in (location, original.source.location)
    )
    for fault in (*differences, *tokenizer.faults(location, own, lazy.model.config, theirs)):
        if fault.name == tokenizer.TOKENIZER and options.tokenizer is None:  # it would not be given the same tokens
            raise BitpressError(f"The {fault.name} of {location.name} {fault.problem}")
        progress.warn(f"The {fault.name} of {location.name} {fault.problem}")
    model = Decoded.of(lazy, store, device)
    model.require_all(location.name)
    return model


def _rows(lazy: LazyModel, options: Options, protocol: str | None, samples: int | None, progress: Progress) -> HeldOut:
    encoder = Encoder.of(lazy, options, progress)
    sources = [] if options.data is None else find_sources(options)
    if encoder.length < 2:
        raise OptionError("--seq-len must be at least 2, for there to be a token to predict.")
    if protocol:
        if len(sources) > 1:
            raise OptionError("--protocol wikitext takes one --data.")
        return wikitext(sources[0] if sources else wikitext_test(), encoder, options.data_field, samples)
    if not sources:
        return from_reserve(encoder, encoder.length, MOST_TOKENS)
    drawn = prepare(sources, lazy, options, progress, hold_out=False).rows
    if not (rows := [row.ids for row in drawn if len(row.ids) > 1]):
        raise BitpressError("Every row of --data has one token, which leaves nothing to predict. Give longer rows.")
    return HeldOut(rows, ", ".join(source.name for source in sources))

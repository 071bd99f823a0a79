"""Extends prompts with the source model's own answers, so that calibration sees what the model will write.

This is the one step that needs the whole model. transformers runs it, and offloads what does not fit.
"""

import tempfile
from typing import Any

import torch
import transformers

from ..config.options import Options
from ..errors import BitpressError, gist
from ..model.building import auto_class, from_state
from ..model.lazy import LazyModel, without_progress_bars
from ..runtime.devices import total_memory
from ..runtime.progress import Progress

PROMPTS_PER_BATCH = 16
WEIGHTS_SHARE = 0.6  # of each kind of memory; the rest is for the KV cache and everything else


def answer(
    prompts: list[list[int]], lazy: LazyModel, options: Options, device: torch.device, progress: Progress
) -> list[list[int]]:
    """Each prompt with `options.generate` more tokens."""
    needed = sum(spec.numel for spec in lazy.source.specs.values()) * lazy.dtype.itemsize
    room = {place: int(total_memory(place) * WEIGHTS_SHARE) for place in (device, torch.device("cpu"))}
    shares, rest = [], needed
    for place, size in [*room.items(), ("disk", needed)]:
        if held := min(rest, size):
            shares.append(f"{held / 1e9:.2f} GB on {place}")
            rest -= held
    progress.note(
        f"--generate loads the whole model: {', '.join(shares)}, and a KV cache for {PROMPTS_PER_BATCH} rows."
    )
    progress.phase("Generating answers", total=len(prompts))

    limits = {"cpu" if place.type == "cpu" else place.index or 0: size for place, size in room.items()}
    placement = {"device_map": "auto", "max_memory": limits} if needed > room[device] else {"device_map": {"": device}}
    extended = list(prompts)
    by_length = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    with (
        tempfile.TemporaryDirectory(prefix="bitpress-") as offload,
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        model = _load(lazy, options, offload_folder=offload, **placement)
        torch.manual_seed(options.seed)
        for start in range(0, len(prompts), PROMPTS_PER_BATCH):
            batch = by_length[start : start + PROMPTS_PER_BATCH]
            answers = _generate(model, [prompts[index] for index in batch], options, device)
            for index, tokens in zip(batch, answers, strict=True):
                extended[index] = prompts[index] + tokens
            progress.advance(len(batch))
    return extended


def _load(lazy: LazyModel, options: Options, **placement: Any) -> Any:
    source, trust = lazy.source, options.trust_remote_code
    try:
        with without_progress_bars():
            if not source.lies_as_read:
                return from_state(lazy.model, source, source.read(source.specs), trust, **placement)
            placement |= {"dtype": lazy.dtype, "trust_remote_code": trust, "use_kernels": False}  # as in `from_state`
            return auto_class(source, lazy.model.config).from_pretrained(source.location.folder, **placement)
    except Exception as error:  # the model's own code can fail in any way
        raise BitpressError(
            f"transformers cannot load the model for --generate ({gist(error)}). Leave that out."
        ) from error


def _generate(model: Any, prompts: list[list[int]], options: Options, device: torch.device) -> list[list[int]]:
    longest = max(map(len, prompts))
    # Padded with the row's own first token, so that the repetition penalty sees no token that the row lacks.
    ids = torch.tensor([row[:1] * (longest - len(row)) + row for row in prompts], device=device)
    mask = torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in prompts], device=device)
    sampling = {"temperature": float(options.temperature), "top_p": float(options.top_p), "top_k": options.top_k}
    ends = model.generation_config.eos_token_id
    model.generation_config = transformers.GenerationConfig(
        max_new_tokens=options.generate,
        min_new_tokens=options.generate if ends is not None else None,
        eos_token_id=ends,
        pad_token_id=0,
        repetition_penalty=float(options.repetition_penalty),
        do_sample=options.temperature > 0,
        **sampling if options.temperature > 0 else {},
    )
    return model.generate(input_ids=ids, attention_mask=mask)[:, longest:].tolist()

"""A GGUF file's tensors and metadata, by themselves and against what the model that it should hold needs."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from gguf import TokenType

from ..checkpoint.source import is_sound
from ..errors import BitpressError
from ..formats.containers.gguf import GgufFiles
from ..formats.gguf.checkpoint import GgufCheckpoint
from ..formats.gguf.header import Header
from ..formats.gguf.vocabulary import vocabulary
from ..result import Finding
from .tokenizer import TEMPLATE, TOKENIZER

# Converters have not always written these, and llama.cpp then works them out.
_IMPLIED = tuple("_length vocab_size dimension_count group_count group_used_count _func _predict_layers".split())
_DEFAULTS = {"rope.freq_base": 10000.0, "rope.freq_base_swa": 10000.0}
_DEFAULTS |= {"rope.scaling.yarn_beta_fast": 32.0, "rope.scaling.yarn_beta_slow": 1.0}
# Names under which llama.cpp splits text in the same way.
_ALIKE = [{"smollm", "refact", "starcoder"}, {"gpt-2", "olmo", "mpt"}, {"qwen2", "deepseek-r1-qwen"}]
_ALIKE += [{"dbrx", "llama-bpe", "smaug-bpe", "glm4", "chatglm-bpe"}, {"gpt-4o", "llama4"}]


def by_itself(header: Header) -> Iterator[Finding]:
    tokens = header.get("tokenizer.ggml.tokens", [])
    if (embedding := header.tensors.get("token_embd.weight")) and embedding.shape[0] != len(tokens):
        yield Finding(TOKENIZER, f"has {len(tokens):,} tokens, but there are {embedding.shape[0]:,} embeddings.")
    if header.get("tokenizer.ggml.model") == "gpt2" and header.get("tokenizer.ggml.pre", "default") == "default":
        yield Finding(TOKENIZER, "names no pre-tokenizer, so llama.cpp splits text otherwise than the model expects.")
    for key in (key for key in header.metadata if key.startswith("tokenizer.") and key.endswith("_token_id")):
        if header.get(key) not in range(len(tokens)):
            yield Finding(key, "is no token's id.")


def bad_numbers(header: Header, notes: list[str]) -> Iterator[Finding]:
    files, unread = GgufFiles(header), set[str]()
    for name, entry in header.tensors.items():
        try:
            if not all(map(is_sound, files.chunks(name))):
                yield Finding(name, "holds NaN or infinity.")
        except NotImplementedError:
            unread.add(entry.type)
    notes += [
        f"Its {kind} tensors went unchecked, as the gguf package does not decode them." for kind in sorted(unread)
    ]


def against_model(stored: GgufCheckpoint) -> Iterator[Finding]:
    """Tensors that are missing, stray or misshapen."""
    found, wanted = stored.header.tensors, stored.arrangement.tensors
    for name, entry in wanted.items():
        if name not in found:
            yield Finding(name, "is missing.")
        elif found[name].sides != entry.sides:
            yield Finding(name, f"is {list(found[name].shape)}, but the model needs {list(entry.shape)}.")
    further = tuple(f"blk.{n}." for n in range(*stored.header.further_layers()))
    for name in found:
        if name not in wanted and not name.startswith(("rope_", *further)):
            yield Finding(name, "is stray: the model has no place for it.")


def against_source(stored: GgufCheckpoint) -> Iterator[Finding]:
    """The metadata, and the tensors that stand for settings, against those that the source would get."""
    header, arrangement = stored.header, stored.arrangement
    if (name := header.get("general.architecture")) != arrangement.architecture:
        yield Finding("general.architecture", f"is {name}, but the source's is {arrangement.architecture}.")
        return
    found, wanted = _DEFAULTS | header.settings(), Header(arrangement.metadata, {}).settings()
    scaled = (key for key in found if key.startswith("rope.scaling.") and key.endswith(".factor"))
    for key in dict.fromkeys([*wanted, *scaled]):
        excused = key == "context_length" or (key not in found and key.endswith(_IMPLIED))
        if not (excused or _same(found.get(key), wanted.get(key))):
            yield Finding(f"{name}.{key}", f"is {found.get(key)}, but the source's is {wanted.get(key)}.")
    files = GgufFiles(header)
    for tensor, values in arrangement.constants.items():
        if tensor in header.tensors and header.tensors[tensor].type == "F32" == arrangement.tensors[tensor].type:
            own, theirs = files.whole(tensor).flatten(), values().flatten()
            if own.shape == theirs.shape and not torch.allclose(own, theirs, rtol=1e-4):
                yield Finding(tensor, "differs from the source's.")


def against_tokenizer(stored: GgufCheckpoint, folder: Path, size: int, notes: list[str]) -> Iterator[Finding]:
    """`folder` has the source's, unless the arrangement comes from a template."""
    own, row = stored.header, stored.arrangement.row
    try:
        wanted = Header(vocabulary(folder, size, row) if row else stored.arrangement.metadata, {})
    except BitpressError:
        notes.append("Its tokenizer was not compared with the source's, which is absent or of an unknown kind.")
        return

    def words(header: Header) -> Any:
        pairs = zip(header.get("tokenizer.ggml.tokens", ()), wanted.get("tokenizer.ggml.token_type", ()), strict=False)
        return [text for text, kind in pairs if kind == TokenType.NORMAL], header.get("tokenizer.ggml.merges")

    splits = {header.get("tokenizer.ggml.pre", "default") for header in (own, wanted)}
    if words(own) != words(wanted):
        yield Finding(TOKENIZER, "has other tokens or merges than the source's.")
    elif len(splits) > 1 and not any(splits <= names for names in _ALIKE):
        notes.append(f"Its pre-tokenizer and the one that bitpress would name differ: {' and '.join(sorted(splits))}.")
    if own.get("tokenizer.chat_template") != wanted.get("tokenizer.chat_template"):
        if own.get("tokenizer.chat_template"):
            notes.append("Its chat template is not the source's.")
        else:
            yield Finding(TEMPLATE, "is missing, though the source has one.")


def _same(found: Any, wanted: Any) -> bool:
    if isinstance(found, float) and isinstance(wanted, float):
        return math.isclose(found, wanted, rel_tol=1e-6)
    return found == wanted or not (found or wanted)

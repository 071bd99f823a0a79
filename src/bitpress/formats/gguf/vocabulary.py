"""A tokenizer's files as llama.cpp's keys. It has its own code for each way to split text, and wants its name."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from gguf import GGUFValueType, GGUFWriter, SpecialVocab, TokenType
from sentencepiece import sentencepiece_model_pb2

from ...checkpoint.location import read_json
from ...errors import BitpressError, gist
from .architectures import Row, Unknown
from .header import Metadata

Json = dict[str, Any]
Tokens = dict[int, tuple[str, float, TokenType]]
"""The text, the score and the kind of each id."""

_SHORT = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_THREE_DIGITS = _SHORT + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES

# By the patterns that split a text, one after another.
PRE_TOKENIZERS = {
    (_GPT2,): "gpt-2",
    (r"\p{N}", _GPT2): "smollm",
    (_THREE_DIGITS,): "dbrx",
    (_THREE_DIGITS.replace("{1,3}", ""),): "qwen2",
    (_SHORT + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*" + _SPACES,): "qwen35",
    ("|".join(_CASED) + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "tekken",
    ("|".join(f"{one}{_SHORT}?" for one in _CASED) + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,): "gpt-4o",
    (
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
        r"| ?[\p{P}\p{S}]+[\r\n]*" + _SPACES,
    ): "deepseek-v3",
}
_SPACE = "\u2581"
_ADDED_SCORE, _UNUSED_SCORE = -1000.0, -10000.0


def vocabulary(folder: Path, size: int, row: Row) -> Metadata:
    """`size` is the number of embeddings. Ids that have no token get an unused one."""
    settings, spec = (
        read_json(path) if (path := folder / name).exists() else {}
        for name in ("tokenizer_config.json", "tokenizer.json")
    )
    writer = GGUFWriter(None, row.name)
    try:
        tokens, pre = _tokens(folder, spec, settings, writer)
        tokens |= _added(spec, settings, folder)
        logging.getLogger("gguf.vocab").setLevel(logging.ERROR)
        special = SpecialVocab(folder, load_merges=pre != "default", n_vocab=size)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise BitpressError(f"The tokenizer's files in {folder} are damaged ({gist(error)}). Restore them.") from error
    if any(kind == TokenType.NORMAL for n, (*_, kind) in tokens.items() if n >= size):
        raise BitpressError(f"The tokenizer in {folder} has more tokens than the model's {size:,}. Is it another's?")
    every = (tokens.get(n) or (f"[PAD{n}]", _UNUSED_SCORE, TokenType.UNUSED) for n in range(size))
    texts, scores, kinds = map(list, zip(*every, strict=True))

    writer.add_tokenizer_model("llama" if pre == "default" else "gpt2")
    writer.add_tokenizer_pre("glm4" if row.name == "glm4moe" and pre in ("dbrx", "llama-bpe") else pre)
    writer.add_key_value("tokenizer.ggml.tokens", texts, GGUFValueType.ARRAY, GGUFValueType.STRING)
    writer.add_key_value("tokenizer.ggml.token_type", kinds, GGUFValueType.ARRAY, GGUFValueType.INT32)
    if pre == "default":
        writer.add_key_value("tokenizer.ggml.scores", scores, GGUFValueType.ARRAY, GGUFValueType.FLOAT32)
    else:  # or llama.cpp would go by the pre-tokenizer's name
        special.add_special_token.setdefault("bos", False)
    for kind, text in row.tokens.items():
        if text in texts:
            special.special_token_ids.setdefault(kind, texts.index(text))
    special.add_to_gguf(writer, quiet=True)
    if names := writer.kv_data[0].get("tokenizer.chat_templates"):
        names.value.sort()  # they come from a set
    return writer.kv_data[0]


def _tokens(folder: Path, spec: Json, settings: Json, writer: GGUFWriter) -> tuple[Tokens, str]:
    """The tokens that were not added, and the name of the pre-tokenizer."""
    model, steps = spec.get("model", {}), [*_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))]
    if any(step["type"] == "ByteLevel" for step in steps) and model.get("type", "BPE") == "BPE":
        return {n: (text, 0, TokenType.NORMAL) for text, n in model["vocab"].items()}, _pre_tokenizer(steps, model)
    if (folder / "tokenizer.model").exists():
        tokens, prefix = _sentencepiece(folder / "tokenizer.model")
    elif model.get("type") == "BPE" and model.get("byte_fallback"):
        tokens = _ranked(model)
        prefix = any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    elif not spec:
        raise BitpressError(
            f"A GGUF file holds its tokenizer, and {folder} has neither tokenizer.json nor tokenizer.model. "
            "Name one with --tokenizer, or pass a --gguf-template."
        )
    else:
        raise Unknown(f"a {model.get('type')} tokenizer of this kind")
    if (said := settings.get("add_prefix_space")) is not None or not prefix:
        writer.add_add_space_prefix(bool(said))
    return tokens, "default"


def _pre_tokenizer(steps: list[Json], model: Json) -> str:
    patterns = []
    for step in steps:
        kind, keeps_matches = step["type"], (step.get("behavior"), step.get("invert"))
        if kind == "ByteLevel" and not step.get("add_prefix_space"):
            patterns += [_GPT2] * step.get("use_regex", True)
        elif kind == "Digits" and step["individual_digits"]:
            patterns.append(r"\p{N}")
        elif kind == "Split" and keeps_matches in (("Isolated", False), ("Removed", True)):
            patterns.append(step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n"))
        elif kind != "NFC":  # which llama.cpp leaves out, and which changes hardly any text
            raise Unknown(f"a tokenizer with a {kind} step like this one")
    if (name := PRE_TOKENIZERS.get(tuple(patterns))) is None:
        raise Unknown("a tokenizer that splits text as this one does")
    return "llama-bpe" if name == "dbrx" and model.get("ignore_merges") else name


def _steps(stage: Json | None) -> Iterator[Json]:
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(inner)
    elif stage:
        yield stage


def _sentencepiece(path: Path) -> tuple[Tokens, bool]:
    """The tokens, and whether a text gets a space in front."""
    model = sentencepiece_model_pb2.ModelProto()
    try:
        model.ParseFromString(path.read_bytes())
    except Exception as error:  # protobuf's own
        raise Unknown(f"a {path.name} that is not SentencePiece's") from error
    if model.trainer_spec.model_type != model.trainer_spec.BPE:
        raise Unknown("a SentencePiece tokenizer that does not merge pairs")
    tokens = {n: (piece.piece, piece.score, TokenType(piece.type)) for n, piece in enumerate(model.pieces)}
    return tokens, model.normalizer_spec.add_dummy_prefix


def _ranked(model: Json) -> Tokens:
    """SentencePiece's tokens, from a tokenizer.json alone. llama.cpp merges by score, so earlier merges get higher."""
    merged = [merge.replace(" ", "") if isinstance(merge, str) else "".join(merge) for merge in model["merges"]]
    scores = {text: -float(rank) for rank, text in reversed(list(enumerate(merged)))}
    single_bytes = {f"<0x{byte:02X}>" for byte in range(256)}
    return {
        n: (text, scores.get(text, -float(len(merged))), TokenType.BYTE if text in single_bytes else TokenType.NORMAL)
        for text, n in model["vocab"].items()
    }


def _added(spec: Json, settings: Json, folder: Path) -> Tokens:
    listed = read_json(path) if (path := folder / "added_tokens.json").exists() else {}
    added: dict[int, Mapping[str, Any]] = {n: {"content": text} for text, n in listed.items()}
    added |= {token["id"]: token for token in spec.get("added_tokens", ())}
    added |= {int(n): token for n, token in settings.get("added_tokens_decoder", {}).items()}
    return {
        n: (token["content"], _ADDED_SCORE, TokenType.CONTROL)
        if token.get("special") or _looks_special(token["content"])
        else (token["content"].replace(_SPACE, " "), _ADDED_SCORE, TokenType.USER_DEFINED)
        for n, token in added.items()
    }


def _looks_special(text: str) -> bool:
    """Some tokenizers do not mark all their control tokens."""
    fences = ("<|", "|>"), ("<\uff5c", "\uff5c>"), ("<unused", ">")
    return text in ("<pad>", "<mask>", "<2mass>", "[@BOS@]") or any(
        text.startswith(start) and text.endswith(end) for start, end in fences
    )

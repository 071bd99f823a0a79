"""A checkpoint's tokenizer and chat template: whether they work, suit the model, and do what the source's do."""

from collections.abc import Iterator
from typing import Any

from ..calibration.messages import BadRow
from ..calibration.rows import Chat
from ..calibration.sources import reserve
from ..calibration.tokens import Encoder, NoTokenizer
from ..checkpoint.location import Location
from ..result import Finding
from .files import has_tokenizer

TOKENIZER, TEMPLATE = "tokenizer", "chat template"
_QUESTION = "What is left of twelve apples?"
_CHAT = Chat([{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": "Five."}])


def faults(location: Location, own: Encoder, config: Any, source: Encoder | None) -> Iterator[Finding]:
    """`config` is the checkpoint's. A tokenizer that is absent altogether is for `files` to report."""
    if not has_tokenizer(location):
        return
    try:
        tokenizer = own.tokenizer
    except NoTokenizer as error:
        if source is None or _loads(source):
            yield Finding(TOKENIZER, f"does not load ({error.why}). Copy its files from the source.")
        return
    if source is not None and _loads(source):
        if _behaviour(tokenizer) != _behaviour(source.tokenizer):
            yield Finding(TOKENIZER, "gives other token ids than the source's. Copy its files from the source.")
        elif _rendered(own) != _rendered(source):
            yield Finding(TEMPLATE, "renders a chat otherwise than the source's. Copy it from the source.")
        return
    if misfit := _misfit(tokenizer, config.get_text_config()):
        yield Finding(TOKENIZER, f"{misfit}, so it is another model's. Copy its files from the source.")
    has_file = (location.folder / "chat_template.jinja").exists()
    if (has_file and not own.has_template) or _QUESTION not in (_rendered(own) or ""):
        yield Finding(TEMPLATE, "is empty, fails, or leaves out the user's message. Copy it from the source.")


def _loads(encoder: Encoder) -> bool:
    try:
        return encoder.tokenizer is not None
    except NoTokenizer:
        return False


def _behaviour(tokenizer: Any) -> tuple[list[int], int | None]:
    return tokenizer(reserve(), verbose=False).input_ids, tokenizer.eos_token_id


def _rendered(encoder: Encoder) -> str | None:
    try:
        return encoder.render(_CHAT)
    except BadRow:
        return None


def _misfit(tokenizer: Any, config: Any) -> str | None:
    size = getattr(config, "vocab_size", None)
    if size and max(_behaviour(tokenizer)[0]) >= size:
        return f"gives ids beyond the model's vocabulary of {size:,}"
    named = (getattr(config, f"{kind}_token_id", None) for kind in ("bos", "eos"))
    ids = {one for value in named for one in (value if isinstance(value, list) else [value]) if one is not None}
    if ids and not ids & {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}:
        return "has no special token at the ids that config.json gives for the start and end of text"
    return None

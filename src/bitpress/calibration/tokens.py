"""Rows to token ids, as the model would get them in use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import Any

from ..checkpoint.location import Location, locate, read_json
from ..config.options import Options
from ..errors import BitpressError, gist
from ..model.batch import WithImages, shortened
from ..model.lazy import LazyModel
from ..runtime.progress import Progress
from .images import Unseen
from .messages import MEDIA, BadRow
from .rows import Chat, Row

DEFAULT_LENGTH = 2048
CHARACTERS_PER_TOKEN = (4, 8, 16, 32, 64)  # tried in turn
SLACK = 512  # characters, so that the word that is cut in two lies beyond the row's end


class NoTokenizer(BitpressError):
    """Text was given, and there is nothing to turn it into tokens."""

    def __init__(self, model: str, why: str) -> None:
        super().__init__(
            f"The tokenizer of {model} does not load ({why}). Name another with --tokenizer, or give rows of input_ids."
        )
        self.why = why


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    cut: bool = False


class Encoder:
    def __init__(self, model: Location, vocabulary: int, context: int | None, options: Options, progress: Progress):
        self._model, self._vocabulary, self._options = model, vocabulary, options
        if context is not None and (options.seq_len or 0) > context:
            progress.note(f"Rows are limited to {context:,} tokens by the model's context.")
        self._context = context
        self._longest_ids = min(filter(None, [options.seq_len, context]), default=None)
        self.length = min(filter(None, [options.seq_len or DEFAULT_LENGTH, context]))
        """The longest row made from text."""

    @classmethod
    def of(cls, lazy: LazyModel, options: Options, progress: Progress) -> "Encoder":
        return cls(lazy.source.location, lazy.vocabulary, lazy.context, options, progress)

    def encode(self, row: Row) -> Tokens:
        if isinstance(row, list):
            return self._checked(row, self._longest_ids)
        text, special = row if isinstance(row, str) else self.render(row), not self._options.no_special_tokens
        # A tokenizer takes 500 bytes for each token, so a huge row is read only a little beyond where it will be cut.
        for characters in CHARACTERS_PER_TOKEN:
            ids = self._tokenize([text[: self.length * characters + SLACK]], special and isinstance(row, str))[0]
            if len(text) <= self.length * characters + SLACK or len(ids) > self.length + SLACK // 8:
                break
        # Templates differ on whether they write BOS, and logged text may hold one already.
        body = list(dropwhile(lambda token: token == self._bos, ids))
        lead = ids[:1] if len(body) < len(ids) else self._lead
        return self._checked(lead + body if special else body, self.length)

    def with_images(self, row: WithImages) -> Tokens:
        """The tokens of its images do not count toward its length, as far as the model's context allows."""
        kept = shortened(row, self.length)
        if self._context and row.least >= self._context:
            raise Unseen(f"they take more than the model's context of {self._context:,} tokens")
        del kept[self._context or len(kept) :]
        self._checked(kept, None)
        return Tokens(kept, len(kept) < len(row))

    def windows(self, passages: Sequence[str], length: int) -> Iterator[Tokens]:
        """Consecutive rows of a running text. Only the last may be short."""
        few = (passages[start : start + 16] for start in range(0, len(passages), 16))  # tokenizers take 500 B a token
        ids = [token for some in few for passage in self._tokenize(some, False) for token in passage]
        lead = [] if self._options.no_special_tokens or length == 1 else self._lead
        for start in range(0, len(ids), length - len(lead)):
            yield self._checked(lead + ids[start : start + length - len(lead)], None)

    def whole(self, text: str) -> Iterator[Tokens]:
        """Full rows of a text that is tokenized in one call, with the tokenizer's own defaults."""
        (ids,) = self._tokenize([text], True)
        for start in range(0, len(ids) - self.length + 1, self.length):
            yield self._checked(ids[start : start + self.length], None)

    def render(self, chat: Chat) -> str:
        messages = [{key: value for key, value in one.items() if key != MEDIA} for one in chat.messages]
        if self._options.generate:  # the model is to write the last answer itself
            while len(messages) > 1 and messages[-1]["role"] == "assistant":
                messages = messages[:-1]
        if self._template is None:
            return "\n\n".join(message["content"] for message in messages if message["content"])
        try:
            return self._apply(replace(chat, messages=messages), self._wants_parts)
        except Exception as error:  # a template is a program, and can fail in any way
            if [message["role"] for message in messages] == ["assistant"]:  # a batch's result comes with no question
                return self.render(replace(chat, messages=[{"role": "user", "content": ""}, *messages]))
            raise BadRow(f"the chat template refuses it ({type(error).__name__}: {str(error)[:200]})") from error

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def _apply(self, chat: Chat, parts: bool) -> str:
        messages = chat.messages

        def attempt(absent: str | None) -> str:
            texts = [absent if message["content"] is None else message["content"] for message in messages]
            contents = [[{"type": "text", "text": text}] if parts and text is not None else text for text in texts]
            return self.tokenizer.apply_chat_template(
                [message | {"content": content} for message, content in zip(messages, contents, strict=True)],
                tools=chat.tools,
                chat_template=self._template or None,
                add_generation_prompt=bool(self._options.generate),
                tokenize=False,
                **chat.options or {},
            )

        try:
            return attempt(None)
        except TypeError:  # many templates add the content of a tool call, which is null, to a string
            return attempt("")

    def _checked(self, ids: list[int], longest: int | None) -> Tokens:
        kept = ids[:longest]
        if not kept:
            raise BadRow("it has no tokens")
        if min(kept) < 0 or max(kept) >= self._vocabulary:
            raise BadRow(
                f"it has token ids outside the model's vocabulary of {self._vocabulary:,}; is the tokenizer right?"
            )
        return Tokens(kept, len(kept) < len(ids))

    def _tokenize(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        whole = [text.encode(errors="replace").decode() for text in texts]  # JSON can hold half a surrogate pair
        return self.tokenizer(whole, add_special_tokens=special, return_attention_mask=False, verbose=False).input_ids

    @cached_property
    def _lead(self) -> list[int]:
        """BOS, if this tokenizer starts a text with it."""
        first = self._tokenize(["a"], True)[0][:1]
        return first if first == [self._bos] else []

    @cached_property
    def _bos(self) -> int | None:
        """BERT calls it CLS."""
        return self.tokenizer.cls_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @cached_property
    def _template(self) -> str | None:
        """Empty if the tokenizer has the template. Image-text models may keep theirs in a processor's file."""
        if self.tokenizer.chat_template:
            return ""
        path = self._location.folder / "chat_template.json"
        return read_json(path).get("chat_template") if path.exists() else None

    @cached_property
    def _wants_parts(self) -> bool:
        """Templates of image-text models may drop content that is a plain string, without complaint."""
        try:
            return "probe" not in self._apply(Chat([{"role": "user", "content": "probe"}]), parts=False)
        except Exception:
            return True

    @cached_property
    def _location(self) -> Location:
        return self._model if self._options.tokenizer is None else locate(self._options.tokenizer, None)

    @cached_property
    def tokenizer(self) -> Any:
        """Loaded on first use, so that rows of ids need none."""
        try:
            tokenizer = _load_tokenizer(self._location.folder, self._options.trust_remote_code)
        except BitpressError:
            raise
        except Exception as error:
            raise NoTokenizer(self._location.name, gist(error)) from error
        # With no tokenizer files, transformers makes an empty one of the model's usual class.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise NoTokenizer(self._location.name, "it has no tokenizer files")
        return tokenizer


def _load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    """Never loads it in mistral-common's class, which cannot read a rendered chat back."""
    from transformers import AutoTokenizer
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"))
        tokenizer.add_bos_token = True  # as Mistral's own does
        return tokenizer
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)

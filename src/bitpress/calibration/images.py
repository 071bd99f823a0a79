"""Rows with images, as the model's own processor makes them. No link is followed unless that was asked for."""

import hashlib
import io
import os
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from http.client import HTTPException
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..checkpoint.location import Location
from ..config.options import Options
from ..errors import gist
from ..model.batch import WithImages
from .messages import MEDIA, Media, Message
from .rows import Chat

MOST_BYTES = 100 * 2**20  # in one image's file
FETCH_SECONDS = 30


class Unseen(Exception):
    """Says why a row's images cannot be shown to the model, without quoting the row."""


class Images:
    def __init__(self, model: Location, has_tower: bool, options: Options) -> None:
        self._model, self._has_tower, self._options = model, has_tower, options

    def row(self, chat: Chat, folder: Path) -> WithImages:
        """A relative path is looked for in `folder`, and then in the working directory."""
        if not self._has_tower:
            raise Unseen("the model has no vision tower")
        if self._options.generate:
            raise Unseen("--generate answers text alone")
        if isinstance(self._processor, str):
            raise Unseen(self._processor)
        files = [self._read(part.where, folder) for part in chat.media if part.is_image]
        inputs = _Inputs(self._processor, replace(chat, messages=list(map(_for_template, chat.messages))), files)
        try:
            made = inputs()
        except Exception as error:  # PIL, the template and the processor can each fail in any way
            raise Unseen(f"the model's processor refuses them ({type(error).__name__})") from error
        pixels = [values for name, values in made.items() if name.startswith("pixel_values")]
        if not pixels:
            raise Unseen("the model's processor leaves them out")
        row = WithImages(made["input_ids"][0].tolist())
        row.inputs, row.pixels = inputs, sum(values.numel() for values in pixels) // 3
        row.placeholders = frozenset(self._processor.image_token_ids) - {None}
        row.digest = hashlib.sha256(b"".join(files)).hexdigest()
        return row

    def _read(self, where: Any, folder: Path) -> bytes:
        if isinstance(where, Image.Image):
            where.convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()
        if isinstance(where, bytes):
            return where
        if not isinstance(where, str | Path):
            raise Unseen("a part does not say where its image is")
        address = self._address(str(where), folder)
        try:
            with urllib.request.urlopen(address, timeout=FETCH_SECONDS) as response:
                data = response.read(MOST_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise Unseen("an image's link cannot be read") from error
        if len(data) > MOST_BYTES:
            raise Unseen(f"an image is larger than {MOST_BYTES >> 20} MiB")
        return data

    def _address(self, where: str, folder: Path) -> str:
        if where.lower().startswith(("http://", "https://")):
            if not self._options.fetch_images:
                raise Unseen("links are followed only with --fetch-images")
            return where
        if where.startswith("data:"):
            return where
        name = urllib.request.url2pathname(where.removeprefix("file://")) if where.startswith("file://") else where
        if not (path := next(filter(os.path.isfile, (folder / name, Path(name))), None)):
            raise Unseen("an image's file does not exist")
        return path.resolve().as_uri()

    @cached_property
    def _processor(self) -> Any:
        """Or why there is none."""
        from transformers import AutoProcessor

        try:
            found = AutoProcessor.from_pretrained(self._model.folder, trust_remote_code=self._options.trust_remote_code)
        except Exception as error:  # such as for want of torchvision
            return f"the model's processor does not load ({gist(error)})"
        return found if hasattr(found, "image_processor") else "the model has no processor for images"


@dataclass(frozen=True)
class _Inputs:
    """Holds the images as files. It goes to the other ranks with its row."""

    processor: Any
    chat: Chat
    files: Sequence[bytes]

    def __call__(self) -> dict[str, Tensor]:
        images = (Image.open(io.BytesIO(file)) for file in self.files)

        def filled(part: dict[str, Any]) -> dict[str, Any]:
            return part | {"image": next(images)} if part["type"] == "image" else part

        messages = [message | {"content": list(map(filled, message["content"]))} for message in self.chat.messages]
        made = self.processor.apply_chat_template(
            messages,
            tools=self.chat.tools,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **self.chat.options or {},
        )
        return {name: values for name, values in made.items() if torch.is_tensor(values)}


def _for_template(message: Message) -> Message:
    parts = [part for part in message.get(MEDIA, [message["content"]]) if part and part != Media(False)]
    content = [{"type": "image"} if isinstance(part, Media) else {"type": "text", "text": part} for part in parts]
    return {key: value for key, value in message.items() if key != MEDIA} | {"content": content}

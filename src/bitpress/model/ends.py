"""The two large matrices outside the blocks: the embeddings and the head."""

from typing import NamedTuple

from .lazy import LazyModel


class Ends(NamedTuple):
    """Their tensors in the source. If they are tied, both are the embeddings'."""

    embedding: str
    head: str | None
    """None for a model that writes no text."""
    copy: str | None = None
    """A second tensor with the same values, which some sources keep for a tied head."""


def ends_of(lazy: LazyModel) -> Ends:
    embedding = lazy.origins[f"{lazy.name_of(lazy.model.get_input_embeddings())}.weight"][0].name
    if lazy.head is None:
        return Ends(embedding, None)
    head = lazy.origins[parameter := f"{lazy.name_of(lazy.head)}.weight"][0].name
    if head != embedding and parameter in lazy.tied and lazy.source.same(head, embedding):
        return Ends(embedding, embedding, head)
    return Ends(embedding, head)

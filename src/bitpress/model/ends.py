"""The matrices outside the blocks: the embeddings, the head, and the linears of towers."""

from collections.abc import Iterable
from typing import NamedTuple

from ..config.options import EMBEDDINGS, HEAD, TOWERS
from .lazy import LazyModel


class Ends(NamedTuple):
    """Their tensors in the source. If they are tied, both are the embeddings'."""

    embedding: str
    head: str | None
    """None for a model that writes no text."""
    copy: str | None = None
    """A second tensor with the same values, which some sources keep for a tied head."""


def ends_of(lazy: LazyModel) -> Ends:
    embedding = lazy.origins[_weight_of(lazy, lazy.model.get_input_embeddings())][0].name
    if lazy.head is None:
        return Ends(embedding, None)
    head = lazy.origins[parameter := _weight_of(lazy, lazy.head)][0].name
    if head != embedding and parameter in lazy.tied and lazy.source.same(head, embedding):
        return Ends(embedding, embedding, head)
    return Ends(embedding, head)


def untied_head(lazy: LazyModel) -> str:
    """The module that a tied head would be in the source's spelling, if it had a tensor of its own."""
    return (ends_of(lazy).copy or lazy.as_saved(_weight_of(lazy, lazy.head))).removesuffix(".weight")


def parts_of(lazy: LazyModel, modules: Iterable[str]) -> dict[str, str]:
    """For those of a checkpoint's modules that lie in one of `PARTS`, which that is."""
    embedding, found = _weight_of(lazy, lazy.model.get_input_embeddings()), {}
    for module in modules:
        weight = lazy.renamed(f"{module}.weight")
        if weight == embedding or lazy.in_head(weight) or lazy.in_tower(weight):
            found[module] = EMBEDDINGS if weight == embedding else HEAD if lazy.in_head(weight) else TOWERS
    return found


def _weight_of(lazy: LazyModel, module: object) -> str:
    return f"{lazy.name_of(module)}.weight"

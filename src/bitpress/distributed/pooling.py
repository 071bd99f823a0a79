"""Makes what each rank has observed on its own rows into the statistics of all rows."""

import torch

from ..methods.observers import ERROR_TOKENS, InputObserver, Ranges
from .ranks import Ranks


def pool(observer: InputObserver, ranks: Ranks) -> None:
    """The observer takes no more tokens afterwards."""
    if ranks.size == 1:
        return
    own = observer.ranges
    small = (own.amax, own.abs_sum, own.sample[:: ranks.size], observer.error_sample)
    every = ranks.all_gather((observer.tokens, own.tokens, *(x.cpu() for x in small)))
    tokens, sampled, *parts = zip(*every, strict=True)
    pooled = torch.stack(parts[0]).amax(0), torch.stack(parts[1]).sum(0), *map(torch.cat, parts[2:])
    amax, abs_sum, sample, error_sample = (x.to(observer.device) for x in pooled)
    observer.tokens, observer.ranges = sum(tokens), Ranges(amax, abs_sum, sample, sum(sampled))
    observer.error_sample = error_sample[:ERROR_TOKENS]
    if observer.needs.hessian:
        observer.finish(ranks.all_reduce)

"""Makes what each rank has observed on its own rows into the statistics of all rows."""

import numpy as np
import torch

from ..methods.observers import InputObserver
from .ranks import Ranks


def pool(observer: InputObserver, ranks: Ranks) -> None:
    """The observer takes no more tokens afterwards."""
    if ranks.size == 1:
        return
    own = (x.cpu() for x in (observer.amax, observer.abs_sum, observer.sample[:, :: ranks.size].contiguous()))
    tokens, sampled, *parts = zip(*ranks.all_gather((observer.tokens, observer.sampled, *own)), strict=True)
    pooled = torch.stack(parts[0]).amax(0), torch.stack(parts[1]).sum(0), torch.cat(parts[2], 1)
    observer.amax, observer.abs_sum, observer.sample = (x.to(observer.device) for x in pooled)
    observer.tokens, observer.sampled = np.sum(tokens, 0), np.sum(sampled, 0)
    if observer.needs.hessian:
        observer.finish(ranks.all_reduce)

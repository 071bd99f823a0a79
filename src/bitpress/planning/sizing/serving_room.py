"""`--target-size fit`: what the GPUs have left for weights, beside an engine and its cache."""

from ...config.options import Options
from ...errors import OptionError
from ...model.lazy import LazyModel
from ...runtime.display import size
from ...runtime.progress import Progress
from ..engines import Serving

USABLE = 0.9  # of a GPU's memory, which is what vLLM takes by default
WORKING = 1_500_000_000  # bytes on each GPU, for the engine's activations and graphs. It is an estimate


def room_for_weights(lazy: LazyModel, options: Options, progress: Progress) -> int:
    gpu, count = Serving.of(options).gpu, max(options.tp or 1, options.ep or 1)
    if gpu is None or gpu.gigabytes is None or options.context is None:
        raise OptionError("--target-size fit needs a --gpu whose memory is known, such as RTX4090, and a --context.")
    usable = int(count * USABLE * gpu.gigabytes * 2**30)
    cache = options.context * len(lazy.blocks) * _cached_values(lazy, options.tp or 1) * (1 if options.kv_cache else 2)
    room = usable - cache - count * WORKING
    said = (
        f"{USABLE:.0%} of {count} x {gpu.name} is {size(usable)}. Less {size(cache)} for the cache of "
        f"{options.context:,} tokens and {size(count * WORKING)} for the engine, that leaves"
    )
    if room <= 0:
        raise OptionError(f"{said} nothing for the weights. Lower --context, or raise --tp.")
    progress.note(f"{said} {size(room)} for the weights.")
    return room


def _cached_values(lazy: LazyModel, tp: int) -> int:
    """For one token and layer, on all GPUs. Each GPU holds at least one key head, or all of a latent cache."""
    if rank := lazy.setting("kv_lora_rank"):
        return tp * (rank + lazy.setting("qk_rope_head_dim"))
    heads, kv_heads = lazy.heads
    return heads and 2 * max(kv_heads, tp) * (lazy.setting("head_dim") or lazy.setting("hidden_size") // heads)

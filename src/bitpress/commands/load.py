"""`bitpress.load`: any quantized checkpoint as a transformers model."""

from typing import Any

from ..checkpoint.location import locate, locate_gguf
from ..config.options import LOAD_OPTIONS, StrPath
from ..evaluation.decoded import Decoded
from ..formats.reader import QuantizedCheckpoint
from ..loading import whole_model
from ..runtime import devices
from . import only, running


def load(checkpoint: StrPath, **options: Any) -> Any:
    """The model in `checkpoint`, a hub id, a folder or a GGUF file, computing what an engine would.

    Weights are decoded to floating point, except that NF4 stays in 4 bits. Activations and the KV cache are rounded
    where the scheme says so. The keywords are `device`, `dtype`, `revision`, `trust_remote_code`, `log_level` and
    `progress`, as in `quantize`.
    """
    chosen = only(LOAD_OPTIONS, options)
    with running(chosen, "the hub's cache") as progress:
        device = devices.choose(chosen.device)
        progress.phase("Reading the checkpoint")
        if path := locate_gguf(checkpoint, chosen.revision):
            from .gguf import load_gguf

            return load_gguf(path, chosen, progress).to(device)
        stored = QuantizedCheckpoint(locate(checkpoint, chosen.revision))
        stored.download()
        model = whole_model(stored, Decoded.alone(stored, chosen), chosen.trust_remote_code, progress)
        return model.to(device)

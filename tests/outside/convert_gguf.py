"""Runs llama.cpp's converter: CHECKOUT PRE_TOKENIZER ARGUMENTS... It knows real tokenizers only, so it is told ours."""

import runpy
import sys

_, checkout, pre, *arguments = sys.argv
sys.path[:0] = [checkout, f"{checkout}/gguf-py"]

from conversion.base import TextModel  # noqa: E402
from conversion.phi import Phi3MiniModel  # noqa: E402


def with_long_rope(model, original=Phi3MiniModel.generate_extra_tensors):
    """It looks for Phi-3's rotary factors under a name that transformers 5 no longer gives them."""
    if model.rope_parameters["rope_type"] == "longrope":
        model.hparams["rope_scaling"] = model.rope_parameters
    return original(model)


Phi3MiniModel.generate_extra_tensors = with_long_rope
TextModel.get_vocab_base_pre = lambda *_: pre
sys.argv[1:] = arguments
runpy.run_path(f"{checkout}/convert_hf_to_gguf.py", run_name="__main__")

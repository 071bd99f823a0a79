"""Builds a checkpoint's model on the meta device, in the class that its weights were saved from."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

import torch
import transformers

from ..checkpoint.source import Stored
from ..errors import BitpressError, gist, listing

# Beside language models. Each has a table in transformers, from the class of a config to that of its model.
_OTHER_HEADS = {
    "AutoModelForSequenceClassification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "AutoModelForTokenClassification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "AutoModelForQuestionAnswering": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "AutoModel": "MODEL_MAPPING",
}
_DRAFT_KEYS = ("speculators_model_type", "medusa_num_heads", "draft_vocab_size")


class Unquantizable(BitpressError):
    """A whole checkpoint, of a kind of model that bitpress does not quantize."""


def build(source: Stored, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    _refuse_drafts(source)
    try:
        config = read_config(source, trust_remote_code)
        _refuse_other_kinds(source, config)
        auto = auto_class(source, config)
        with torch.device("meta"):
            # Eager experts multiply by one expert's matrix at a time, which is what lets us observe them.
            model = auto.from_config(
                config, dtype=dtype, trust_remote_code=trust_remote_code, experts_implementation="eager"
            )
    except Unquantizable:
        raise
    except Exception as error:  # the model's own code can fail in any way
        if source.config.get("auto_map") and not trust_remote_code:
            raise BitpressError(
                f"{source.location.name} comes with its own Python code. If you trust it, pass --trust-remote-code."
            ) from error
        raise BitpressError(
            f"transformers {transformers.__version__} cannot build {source.location.name}: {gist(error)}. "
            "A new architecture may need a newer transformers."
        ) from error
    model.auto_class_name = auto.__name__
    if not writes_text(model) and getattr(text := model.config.get_text_config(), "pad_token_id", None) is None:
        text.pad_token_id = model.config.pad_token_id = -1  # or a classifier would take no batch
    if getattr(model, "pooler", None) and source.names and not any("pooler" in name for name in source.names):
        model.pooler = None  # encoders for embeddings are often saved without it
    return model.eval()


def from_state(like: Any, stored: Stored, state: dict[str, Any], trust_remote_code: bool, **choices: Any) -> Any:
    """A whole model of the class of `like`. Without `use_kernels=False`, transformers would run code from the hub."""
    choices |= {"config": read_config(stored, trust_remote_code), "dtype": like.dtype, "use_kernels": False}
    model, report = type(like).from_pretrained(None, state_dict=state, output_loading_info=True, **choices)
    if lost := listing(sorted(report["missing_keys"])):
        raise BitpressError(f"{stored.location.name} lacks {lost}. `bitpress check` says more.")
    with suppress(OSError):  # it may have none
        model.generation_config = transformers.GenerationConfig.from_pretrained(stored.location.folder)
    return model


def writes_text(model: Any) -> bool:
    return model.auto_class_name not in _OTHER_HEADS


def read_config(source: Stored, trust_remote_code: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(source.location.folder, trust_remote_code=trust_remote_code)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)  # `Source` hands out decoded weights
        vars(part).pop("transformers_weights", None)
    return config


def auto_class(source: Stored, config: Any) -> Any:
    """A checkpoint with a vision tower is built with it, so that its tensors keep their names."""
    remote, saved_as = source.config.get("auto_map") or {}, config.architectures or ()
    with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    with_images |= "AutoModelForImageTextToText" in remote
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote
    generates = {str(remote.get(f"AutoModelFor{task}")).rpartition(".")[2] for task in ("CausalLM", "ImageTextToText")}
    for auto in _OTHER_HEADS if generates.isdisjoint(saved_as) else ():
        if (str(remote[auto]).rpartition(".")[2] if auto in remote else class_name(auto, config)) in saved_as:
            return getattr(transformers, auto)
    if causal and (auto_name := _by_tensors(source.names, config)):
        return getattr(transformers, auto_name)
    if with_images and not (causal and any(name.endswith("ForCausalLM") for name in saved_as)):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def class_name(auto: str, config: Any) -> str | None:
    found = getattr(transformers, _OTHER_HEADS[auto]).get(type(config), None)
    return getattr(found, "__name__", None)


def _by_tensors(names: Collection[str], config: Any) -> str | None:
    """Trainers that change the head may leave the class of the language model in the config."""
    if "score.weight" in names and "lm_head.weight" not in names:
        return "AutoModelForSequenceClassification"
    bare = "embed_tokens.weight" in names and "lm_head.weight" not in names
    return "AutoModel" if bare and not getattr(config, "tie_word_embeddings", True) else None


def _refuse_drafts(source: Stored) -> None:
    named = "".join(map(str, source.config.get("architectures") or ())).lower()
    # EAGLE joins the target's hidden state with an embedding, in a linear that it calls `fc`.
    joins = not {"fc.weight", "model.fc.weight"}.isdisjoint(source.names)
    if joins or "medusa" in named or not source.config.keys().isdisjoint(_DRAFT_KEYS):
        raise Unquantizable(
            f"{source.location.name} is a draft model for speculative decoding, which cannot run without its target. "
            "Quantize the target, and serve this one beside it as it is."
        )


def _refuse_other_kinds(source: Stored, config: Any) -> None:
    saved_as = config.architectures or ()
    # A model with code of its own may have another name for the size of its vocabulary.
    has_tokens = hasattr(config.get_text_config(), "vocab_size") or source.config.get("auto_map")
    if getattr(config, "is_encoder_decoder", False) or source.config.get("is_encoder_decoder"):
        kind = "an encoder-decoder model"
    elif any(name.endswith(("ForMaskedLM", "ForPreTraining")) for name in saved_as):
        kind = "a masked language model"
    elif not has_tokens or any("CTC" in name for name in saved_as):
        kind = "a model of images or sound"
    else:
        return
    raise Unquantizable(
        f"{source.location.name} is {kind} ({config.model_type}), which bitpress does not quantize. It takes "
        "language models that write text, and reward, classifier and embedding models."
    )

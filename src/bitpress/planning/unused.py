"""Finds the options that a job would not use, so that none is dropped in silence."""

from collections.abc import Collection, Iterator, Sequence

import torch

from ..config.options import FIT, Options, flag
from ..errors import OptionError
from ..runtime.progress import Progress
from .recipe import PER_LAYER, Recipe

_CALIBRATION = (
    "data data_field data_lines fetch_images no_special_tokens samples seq_len seed tokenizer generate effort"
).split()
_SAMPLING = "temperature top_p top_k repetition_penalty".split()


def check_options(options: Options, recipes: Sequence[Recipe], device: torch.device, progress: Progress) -> None:
    """A limit that nothing would enforce stops the job. Other options are harmless, and get a warning."""
    if options.max_kl is not None and (options.no_eval or not all(recipe.needs_data for recipe in recipes)):
        why = "--no-eval leaves that out" if options.no_eval else "rounding to nearest makes none"
        raise OptionError(
            f"--max-kl needs a verdict, and {why}. Leave it out, and give it to `bitpress eval` afterwards."
        )
    defaults, said = Options(), set[str]()
    for names, why in _unused(options, recipes, device):
        if given := [name for name in names if name not in said and _differs(options, defaults, name)]:
            said.update(given)
            progress.warn(f"{', '.join(map(flag, given))} {'have' if given[1:] else 'has'} no effect: {why}.")


def _differs(options: Options, defaults: Options, name: str) -> bool:
    value, default = getattr(options, name), getattr(defaults, name)
    return value is not None if default is None else value != default


def _unused(options: Options, recipes: Sequence[Recipe], device: torch.device) -> Iterator[tuple[Collection[str], str]]:
    schemes = [rule.scheme for recipe in recipes for rule in (recipe.main, *recipe.layers)]
    formats = {recipe.format.name for recipe in recipes}
    if not any(recipe.needs_data for recipe in recipes):
        names = [name for name in _CALIBRATION if name != "tokenizer" or "gguf" not in formats]
        yield [*names, *_SAMPLING], "rounding to nearest does not calibrate"
    if options.data is None:
        yield ["data_field", "data_lines", "fetch_images"], "there is no --data"
    if options.data_lines:
        yield ["data_field"], "--data-lines takes each line whole"
    if not options.generate:
        yield _SAMPLING, "there is no --generate"
    if not options.temperature:
        yield ["top_p", "top_k"], "--temperature 0 always takes the likeliest token"
    if not any(scheme.smoothing for scheme in schemes):
        yield ["alpha", "per_expert_smoothing"], "--method has neither awq nor smoothquant"
    if not any(scheme.method == "aqlm" for scheme in schemes):
        yield ["beam", "tolerance"], "the scheme is not AQLM"
    if options.effort == "fast":
        yield ["tolerance"], "--effort fast makes one pass"
    if options.effort == "best" and not any(scheme.compensates_errors for scheme in schemes):
        yield ["effort"], "the best effort is for GPTQ and AQLM"
    if FIT not in options.targets:
        yield ["context"], "there is no --target-size fit"
    if "mlu" not in formats:
        yield ["mlu_qzeros"], "the format is not mlu"
    if "gguf" not in formats:
        yield ["gguf_template"], "the format is not gguf"
    if (formats <= {"gguf", "mlx"} or options.engine == "mlx") and FIT not in options.targets:
        yield ["tp", "ep"], "nothing in GGUF or MLX depends on it"
    if formats == {"mlx"} or options.engine == "mlx":
        yield ["asymmetric", "signed_scales"], "MLX's offsets do as much already"
    if device.type == "cpu" and options.gpu is None:
        yield ["max_gpu_memory"], "the job runs on the CPU"
    dropped = (name for name in PER_LAYER if not any(_differs(one.options, Options(), name) for one in recipes))
    yield list(dropped), "it suits none of the schemes"

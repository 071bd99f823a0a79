"""Every option of a run, declared once. The command's flags and the Python keywords both come from here."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin

from ..errors import OptionError
from ..result import Listener
from .scheme_table import SCHEMES, family

T = TypeVar("T")
StrPath = str | os.PathLike[str]

Method = Literal["rtn", "gptq", "awq", "smoothquant", "awq+gptq", "smoothquant+gptq", "aqlm"]
# The formats are listed by their files, as importing them would import torch.
_LAYOUTS = iter_modules([str(Path(__file__).parents[1] / "formats" / "layouts")])
FORMAT_NAMES = tuple(module.name.replace("_", "-") for module in _LAYOUTS)
if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[FORMAT_NAMES]
FloatName = Literal["auto", "bfloat16", "float16", "float32"]
LogLevel = Literal["debug", "info", "warning", "error"]
EngineName = Literal["vllm", "sglang", "tensorrt-llm", "transformers", "vllm-mlu", "llama.cpp", "ollama", "mlx"]
ProgressStyle = Literal["auto", "json"]

# What the other commands take of `Options`.
_EVERYWHERE = ("revision", "progress", "log_level")
CONVERT_OPTIONS = ("max_shard_size", "overwrite", "trust_remote_code", *_EVERYWHERE)
CHECK_OPTIONS = ("engine", "gpu", "tp", "ep", "base", "gguf_template", "trust_remote_code", *_EVERYWHERE)
LOAD_OPTIONS = ("device", "dtype", "trust_remote_code", *_EVERYWHERE)
EVAL_OPTIONS = (
    *("data", "data_field", "data_lines", "fetch_images", "no_special_tokens", "samples", "seq_len", "seed"),
    *("tokenizer", "max_kl"),
    *("device", "dtype", "max_memory", "max_gpu_memory", "base", "gguf_template", "trust_remote_code", *_EVERYWHERE),
)

PARTS = EMBEDDINGS, HEAD, TOWERS = "embeddings", "head", "towers"
"""What lies outside the layers, and can be quantized."""

FIT = "fit"
TARGETS = ("target_size", "target_bits")
NO_TARGET = dict.fromkeys([*TARGETS, "context"])

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?))?B?")


def _option(
    default: T,
    panel: str,
    text: str,
    *,
    metavar: str | None = None,
    flag_type: object = None,
    least: float | None = None,
    recipe: bool = True,
) -> T:
    """`flag_type` narrows the type for the command line. Options with `recipe=False` do not shape the output."""
    about = {"panel": panel, "help": text, "metavar": metavar, "flag_type": flag_type, "least": least, "recipe": recipe}
    return field(default=default, metadata=about)


@dataclass(frozen=True, kw_only=True)
class Options:
    """What to make, from which data, and where to compute it."""

    scheme: str | Sequence[str] = _option(
        "w4a16",
        "Scheme",
        f"One of {', '.join(SCHEMES)}. Default: w4a16, or for GGUF q4_k_m. "
        "Several share one calibration, and get a folder each inside OUT.",
        metavar="NAME",
        flag_type=list[str],
    )
    method: Method | None = _option(
        None,
        "Scheme",
        "rtn rounds to nearest, and needs no data. Default: gptq, after smoothing where activations are quantized.",
    )
    format: FormatName | None = _option(
        None, "Scheme", "The layout to write. Default: the most general that holds the scheme."
    )
    recipe: StrPath | None = _option(
        None,
        "Scheme",
        "A TOML file of options, and of other schemes for some layers. Flags outrank it.",
        metavar="FILE",
        flag_type=str,
        recipe=False,
    )
    target_size: str | int | Sequence[str | int] | None = _option(
        None,
        "Size",
        "Give each matrix the type that makes the best model in weight files of this size, such as 18GB. "
        "fit fills --gpu. Several share one measurement, and get a folder each inside OUT.",
        metavar="SIZE",
        flag_type=list[str],
    )
    target_bits: float | Sequence[float] | None = _option(
        None, "Size", "The same for so many bits a quantized weight, scales included.", metavar="B", flag_type=list[str]
    )
    context: int | None = _option(
        None, "Size", "For --target-size fit: the tokens that the cache has to hold.", metavar="N", least=1
    )
    activations: Literal["dynamic", "static", "none"] | None = _option(
        None, "Scheme", "A scale per token, one per tensor that is measured now, or 16 bits. Default: dynamic."
    )
    kv_cache: Literal["fp8"] | None = _option(None, "Scheme", "Measure scales for an FP8 key and value cache.")
    weight_scales: Literal["group", "channel", "tensor"] | None = _option(
        None, "Scheme", "What shares a scale. Default: a group; a channel for w8a8 and fp8."
    )
    group_size: int | None = _option(
        None,
        "Scheme",
        "Inputs that share a scale, or -1 for one scale per channel. "
        "Default: the largest of 128, 64 and 32 that divides every width.",
        metavar="N",
    )
    asymmetric: bool = _option(False, "Scheme", "Give each group a zero point.")
    signed_scales: bool = _option(
        False, "Scheme", "Allow negative scales: less error, but a few engine kernels misread them."
    )
    scale_dtype: FloatName = _option("auto", "Scheme", "The type that scales are stored in. Default: the format's.")
    alpha: float | None = _option(
        None,
        "Scheme",
        "The strength of smoothing, from 0 to 1. Default: searched for each linear. "
        "Without --method, it turns smoothing on.",
        metavar="A",
        least=0,
    )
    per_expert_smoothing: bool = _option(False, "Scheme", "Give each expert its own smoothing factors.")
    mlu_qzeros: bool = _option(False, "Scheme", "Add the all-zero qzeros that some readers of --format mlu want.")
    gguf_template: StrPath | None = _option(
        None,
        "Scheme",
        "A 16-bit GGUF file of this model from llama.cpp's converter, for an architecture that bitpress does not know.",
        metavar="FILE",
        flag_type=str,
    )
    beam: int = _option(16, "Scheme", "AQLM: partial sums kept while codes are searched.", metavar="N", least=1)
    tolerance: float = _option(
        0.02, "Scheme", "AQLM: stop once a pass takes less than this share off the error.", metavar="T", least=0
    )
    effort: Literal["fast", "balanced", "best"] = _option(
        "balanced",
        "Scheme",
        "fast calibrates on fewer tokens; best also aims at the source's outputs, and distils at 2 bits.",
    )
    skip: Sequence[str] = _option(
        (), "Scheme", "Leave the linears that match as they are. Repeatable.", metavar="GLOB", flag_type=list[str]
    )
    only: Sequence[str] = _option(
        (), "Scheme", "Quantize only the linears that match. Repeatable.", metavar="GLOB", flag_type=list[str]
    )
    also: str | Sequence[str] | None = _option(
        None,
        "Scheme",
        f"Quantize these too: {', '.join(PARTS)}. Repeatable. A target adds those that the engine is known to load.",
        metavar="PART",
        flag_type=list[str],
    )

    data: StrPath | Iterable[Any] | None = _option(
        None,
        "Calibration",
        "A text, JSONL, JSON, CSV or Parquet file, a folder or a quoted glob of them, or a dataset as "
        "NAME:CONFIG:SPLIT@REVISION. Repeatable. Default: a built-in mix.",
        metavar="SOURCE",
        flag_type=list[str],
        recipe=False,  # recorded by base name and hash instead
    )
    data_field: str | None = _option(None, "Calibration", "The column or key to read.", metavar="NAME")
    data_lines: bool = _option(False, "Calibration", "Take each line of a file as one prompt, whatever its suffix.")
    fetch_images: bool = _option(
        False, "Calibration", "Download the images that rows link to. Files and data URLs need no flag.", recipe=False
    )
    no_special_tokens: bool = _option(False, "Calibration", "Leave out BOS and the tokenizer's other special tokens.")
    samples: int = _option(128, "Calibration", "Rows to calibrate on, if the data holds them.", metavar="N", least=1)
    seq_len: int | None = _option(
        None,
        "Calibration",
        "Tokens in a row. Default: 2048 for text; rows of input_ids stay whole. Never more than the model's context.",
        metavar="N",
        least=1,
    )
    seed: int = _option(0, "Calibration", "Decides which rows are drawn and what is generated.", metavar="N", least=0)
    tokenizer: StrPath | None = _option(
        None, "Calibration", "A hub id or folder with the tokenizer. Default: the model's.", metavar="T", flag_type=str
    )

    generate: int = _option(
        0, "Generation", "Extend each prompt with N tokens of the model's own answer.", metavar="N", least=0
    )
    temperature: float = _option(1.0, "Generation", "0 always takes the likeliest token.", least=0)
    top_p: float = _option(1.0, "Generation", "Sample from this much of the probability.")
    top_k: int = _option(0, "Generation", "Sample from this many tokens; 0 is all.", metavar="N", least=0)
    repetition_penalty: float = _option(1.0, "Generation", "Above 1 discourages repeats.", least=0.01)

    engine: EngineName | None = _option(
        None, "Serving", "The engine that has to load the output. The format and group size are chosen to suit it."
    )
    gpu: str | None = _option(
        None, "Serving", "The GPU that it will run on, such as H100 or sm89, or cpu.", metavar="G"
    )
    tp: int | None = _option(None, "Serving", "Its tensor-parallel size.", metavar="N", least=1)
    ep: int | None = _option(None, "Serving", "Its expert-parallel size.", metavar="N", least=1)

    no_eval: bool = _option(False, "Verdict", "Do not measure the output against the source.", recipe=False)
    max_kl: float | None = _option(
        None,
        "Verdict",
        "Fail a model whose KL divergence is above this. Default: 0.5 at 8 bits, 1.5 at 4, 2.5 at 3 and 4 below.",
        metavar="KL",
        least=0,
        recipe=False,
    )

    device: str = _option("auto", "Run", "auto, cpu, cuda:N or any other torch device.", metavar="D", recipe=False)
    workers: int | None = _option(
        None,
        "Run",
        "Local GPUs, or CPU processes, to share the work. Default: the ranks of torchrun, Slurm or Ray, or else one.",
        metavar="N",
        least=1,
        recipe=False,
    )
    dtype: FloatName = _option("auto", "Run", "The type computed in and stored. auto stores the source's.")
    max_memory: str | int | None = _option(
        None,
        "Run",
        "A cap on resident memory, such as 16GB. Default: 80% of the machine's or the container's.",
        metavar="SIZE",
        flag_type=str,
        recipe=False,
    )
    max_gpu_memory: str | int | None = _option(
        None, "Run", "A cap on each GPU's memory. Default: 90% of it.", metavar="SIZE", flag_type=str, recipe=False
    )
    max_shard_size: str | int = _option(
        "5GB", "Run", "The largest weight file. Default: 5GB, or for GGUF 50GB.", metavar="SIZE", flag_type=str
    )
    revision: str | None = _option(None, "Run", "A branch, tag or commit of a hub model.", metavar="R")
    base: StrPath | None = _option(
        None,
        "Run",
        "If the model is a PEFT adapter, what to merge it into. Default: the model that the adapter names.",
        metavar="MODEL",
        flag_type=str,
        recipe=False,  # it is part of the source
    )
    trust_remote_code: bool = _option(False, "Run", "Run the Python code that comes with the model.", recipe=False)
    dump: StrPath | None = _option(
        None,
        "Run",
        "Save the token ids used, each layer's ranges and the smoothed weights in a new folder.",
        metavar="DIR",
        flag_type=str,
        recipe=False,
    )
    overwrite: bool = _option(
        False,
        "Run",
        "Replace an earlier bitpress output once the new one is complete, or an unfinished one at once.",
        recipe=False,
    )
    progress: ProgressStyle | Listener = _option(
        "auto", "Run", "json writes one event a line to stderr.", flag_type=ProgressStyle, recipe=False
    )
    log_level: LogLevel = _option("info", "Run", "How much to say on stderr. Progress shows at info.", recipe=False)

    def __post_init__(self) -> None:
        for option in fields(self):
            if isinstance(value := getattr(self, option.name), str) and _choices(option.type):
                object.__setattr__(self, option.name, value.strip().lower())
            _check(option.name, getattr(self, option.name), option.type, option.metadata["least"])
        for name in ("skip", "only"):
            object.__setattr__(self, name, texts(name, getattr(self, name) or ()))
        parts = _names("also", self.also or ())
        if unknown := [part for part in parts if part not in PARTS]:
            raise OptionError(f"--also is {unknown[0]!r}; choose from {', '.join(PARTS)}.")
        object.__setattr__(self, "also", [part for part in PARTS if part in parts] or None)
        for scheme in self.schemes or [""]:
            if family(scheme) not in SCHEMES:
                raise OptionError(
                    f"--scheme is {scheme!r}; choose one of {', '.join(SCHEMES)} (1 to 8 codebooks of 2 to 16 bits)."
                )
        if self.targets and len(self.schemes) > 1:
            raise OptionError("A target chooses the types itself, so it takes one --scheme at most.")
        if self.seed >= 2**63:
            raise OptionError(f"--seed is {self.seed}; it must be below 2**63.")
        if self.alpha is not None and self.alpha > 1:
            raise OptionError(f"--alpha is {self.alpha}; it must be from 0 to 1.")
        if self.beam not in (1, 2, 4, 8, 16, 32, 64):
            raise OptionError(f"--beam is {self.beam}; use a power of two up to 64.")
        if self.mlu_qzeros and self.format != "mlu" and self.recipe is None:
            raise OptionError("--mlu-qzeros is for --format mlu.")
        if self.group_size is not None and self.group_size != -1 and self.group_size < 8:
            raise OptionError(f"--group-size is {self.group_size}; use 8 or more, or -1 for one scale per channel.")
        if self.signed_scales and self.asymmetric:
            raise OptionError("--signed-scales adds nothing to --asymmetric, which can already mirror; choose one.")
        if not 0 < self.top_p <= 1:
            raise OptionError(f"--top-p is {self.top_p}; it must be above 0 and at most 1.")
        if not callable(self.progress):
            _check("progress", self.progress, ProgressStyle, None)
        if self.tp and self.ep and self.tp % self.ep and self.ep % self.tp:
            raise OptionError(
                f"--tp {self.tp} and --ep {self.ep} do not share out the same GPUs; one must divide the other."
            )
        for name in ("max_shard_size", "max_memory", "max_gpu_memory"):
            if (size := getattr(self, name)) is not None:
                parse_size(size, name)

    @property
    def schemes(self) -> tuple[str, ...]:
        return _names("scheme", self.scheme)

    @property
    def targets(self) -> dict[str, dict[str, Any]]:
        """The options for each target alone, by a name for its folder."""
        found: dict[str, dict[str, Any]] = {}
        for size in _words("target_size", self.target_size):
            size = FIT if size.lower() == FIT else size.replace(" ", "")
            if size != FIT:
                parse_size(size, "target_size")
            found[size] = {"target_size": size, "target_bits": None}
        for bits in _words("target_bits", self.target_bits):
            if not (re.fullmatch(r"\d{1,2}(\.\d*)?", bits) and float(bits)):
                raise OptionError(f"--target-bits is {bits!r}; write a number of bits such as 3.5.")
            found[f"{float(bits):g}bit"] = {"target_size": None, "target_bits": float(bits)}
        return found

    def settings(self) -> dict[str, Any]:
        """The options that shape the output, as JSON values."""
        chosen = {option.name: getattr(self, option.name) for option in fields(self) if option.metadata["recipe"]}
        paths = {name: public_name(chosen[name]) for name in ("tokenizer", "gguf_template") if chosen[name] is not None}
        return chosen | {"skip": list(self.skip), "only": list(self.only)} | paths


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def expanded(path: StrPath) -> Path:
    """Takes `~` for the home folder. One that names no user stays as it is, as in a shell."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises)


def public_name(source: StrPath) -> str:
    """A hub id as it is; a local path by its last part alone, as the rest is nobody else's business."""
    text = os.fspath(source)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not os.path.exists(text):  # noqa: PTH110
        return text
    return os.path.basename(os.path.abspath(text))  # noqa: PTH100, PTH119 (symbolic links must not be followed)


def parse_size(size: str | int, option: str = "max_shard_size") -> int:
    """Bytes in `500MB`, `2.5 GiB` or `1000`."""
    found = _SIZE.fullmatch(str(size).strip().upper())
    count = int(float(found[1]) * (1024 if found[3] else 1000) ** " KMGT".index(found[2] or " ")) if found else 0
    if count < 1:
        raise OptionError(f"{flag(option)} is {size!r}; write a size such as 5GB or 500MB.")
    return count


def texts(name: str, value: Any) -> tuple[str, ...]:
    found = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(text, str) for text in found):
        raise OptionError(f"{flag(name)} is {value!r}; it must be text or a list of texts.")
    return found


def _names(option: str, value: Any) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.strip().lower() for text in texts(option, value) for name in text.split(",")))


def _words(name: str, value: Any) -> list[str]:
    """One value or several. A comma between digits could be a decimal one, so only a list gives several."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    if not (words := [str(one).strip() for one in (value if several else [value])]):
        raise OptionError(f"{flag(name)} is empty; give it a value, or leave it out.")
    return [] if value is None else words


def _choices(kind: Any) -> tuple[str, ...]:
    """The values of a `Literal` type, which may be optional."""
    return next((get_args(one) for one in (kind, *get_args(kind)) if get_origin(one) is Literal), ())


def _check(name: str, value: Any, kind: Any, least: float | None) -> None:
    if len(choices := get_args(kind)) == 2 and choices[1] is type(None):
        if value is None:
            return
        kind = choices[0]
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise OptionError(f"{flag(name)} is {value!r}; choose one of {', '.join(get_args(kind))}.")
    if isinstance(value, float) and not math.isfinite(value) and name != "max_kl":
        raise OptionError(f"{flag(name)} is {value}; it must be a finite number.")
    wanted = {int: "a whole number", float: "a number", bool: "True or False", str: "text"}.get(kind)
    if wanted and not isinstance(value, float | int if kind is float else kind):
        raise OptionError(f"{flag(name)} is {value!r}; it must be {wanted}.")
    if least is not None and not value >= least:
        raise OptionError(f"{flag(name)} is {value}; it must be at least {least}.")

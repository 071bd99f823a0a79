"""What the commands tell their caller."""

import math
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

NOT_CHECKED = "not checked"
"""Said of an engine that no rule is against, but whose loader has not been tried on such an output."""

Event = dict[str, Any]
Listener = Callable[[Event], object]
HeadKind = Literal["language model", "reward", "classifier", "embedding"]
_CHOICES = {"language model": "next token", "reward": "better text", "classifier": "label", "embedding": "nearest text"}
# Up to each KL divergence, what a user can expect. These are rules of thumb.
_GRADES = {
    0.01: "as good as the source for nearly any use",
    0.05: "close to the source; a small loss may show on hard tasks",
    0.2: "a little worse than the source; try it on your own task before you rely on it",
    0.6: "clearly worse than the source; more bits, or --effort best, would help",
    math.inf: "much worse than the source, and hardly fit for use; use more bits",
}


@dataclass(frozen=True)
class _AsJson:
    def to_dict(self) -> dict[str, Any]:
        return {name: str(value) if isinstance(value, Path) else value for name, value in asdict(self).items()}


@dataclass(frozen=True)
class DataUse:
    """How much calibration data went into the statistics."""

    rows: int
    tokens: int
    rows_cut: int
    """Rows used, but only up to the longest length allowed."""
    rows_skipped: int
    """Rows in the sources that were empty or could not be read."""


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """A checkpoint against its source, on text that it was not calibrated on."""

    kl: float
    """The mean divergence from the source's distribution, in nats: over the next token, or the choices of `head`."""
    top1_agreement: float
    """How often the likeliest is the same, from 0 to 1."""
    perplexity: float | None
    source_perplexity: float | None
    """Both are None for a model that writes no text."""
    head: HeadKind = "language model"
    output_error: float | None = None
    """For a model that writes no text: the error of its outputs, relative to how much the source's vary."""
    tokens: int
    data: str
    max_kl: float
    passed: bool
    worst_layers: list[int]
    layer_errors: list[float]
    """The relative error of each layer's output, when it is given the source's input."""

    @property
    def grade(self) -> str:
        """The quality, in words that a user can act on."""
        if not self.passed:
            return f"FAILED, as {self.failure}"
        # Half the squared relative error is the divergence of two normal distributions.
        divergence = self.kl if self.output_error is None else max(self.kl, self.output_error**2 / 2)
        return next(words for most, words in _GRADES.items() if divergence <= most)

    @property
    def failure(self) -> str:
        if self.kl > self.max_kl:
            return f"its KL divergence of {self.kl:.3g} is above the limit of {self.max_kl:g}"
        return f"its outputs are {self.output_error:.0%} off the source's"

    def __str__(self) -> str:
        if self.perplexity is None:
            change = f"its outputs are {self.output_error:.1%} off"
        else:
            change = f"its perplexity is {self.perplexity:,.2f} against {self.source_perplexity:,.2f}"
        return (
            f"It agrees with the source on the {_CHOICES[self.head]} {self.top1_agreement:.1%} of the time, and "
            f"{change} (KL {self.kl:.4f}, on {self.tokens:,} tokens of {self.data})."
        )


@dataclass(frozen=True, kw_only=True)
class Outcome(_AsJson):
    """What a job makes. It is known before any work."""

    scheme: str
    method: str
    format: str
    group_size: int
    weight_scales: str
    linears: int
    """How many matrices were quantized."""
    quantized_share: float
    """Their share of all the source's weights, from 0 to 1."""
    bits_per_weight: float
    """What they cost on disk, scales and zero points included."""
    size_bytes: int
    left: dict[str, list[str]]
    """The matrices left as they were, by reason."""

    @property
    def grain(self) -> str:
        return f"groups of {self.group_size}" if self.weight_scales == "group" else f"a scale per {self.weight_scales}"


@dataclass(frozen=True, kw_only=True)
class Result(Outcome):
    """A finished output."""

    out: Path
    verdict: Verdict | None
    """None without calibration, or with `no_eval`."""
    worst_linears: dict[str, float]
    """The largest relative errors. The report has them all."""
    starved: dict[str, int]
    """Linears that saw few calibration tokens or none, such as rarely chosen experts, and how many they saw."""
    data: DataUse | None
    engines: dict[str, str | None]
    """The engines that read the format: None where it loads, `"not checked"`, or what keeps one from it."""
    source_bytes: int = 0
    """The size of the source's weights."""
    auto_class: str = "AutoModelForCausalLM"
    """The class that loads it in transformers."""
    server: list[str] = field(default_factory=list)
    """The command that serves it, with MODEL for its folder. Empty if no engine is known to."""
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    """What the run chose or warned of."""
    reused: bool = False
    """True when `out` already held this very output, so nothing was done."""
    resumed_layers: int = 0
    """The layers that an earlier, interrupted run had finished."""

    def serving(self, model: str) -> str:
        return shlex.join(model + word[5:] if word.partition("/")[0] == "MODEL" else word for word in self.server)

    def loading(self, model: str) -> str:
        """A Python expression that gives the model."""
        stock = any(name.startswith("transformers") and why is None for name, why in self.engines.items())
        return f"transformers.{self.auto_class}.from_pretrained({model!r})" if stock else f"bitpress.load({model!r})"

    def held_to(self, max_kl: float | None) -> Self:
        """The result, judged by another limit than the one that it was made with."""
        if max_kl is None or self.verdict is None:
            return self
        return replace(self, verdict=replace(self.verdict, max_kl=max_kl, passed=self.verdict.kl <= max_kl))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        data = values["data"] and DataUse(**values["data"])
        verdict = values["verdict"] and Verdict(**values["verdict"])
        typed: dict[str, Any] = {"out": Path(values["out"]), "data": data, "verdict": verdict}
        return cls(**values | typed)


@dataclass(frozen=True)
class Converted(_AsJson):
    """A checkpoint that was repacked."""

    out: Path
    source_format: str
    format: str
    linears: int
    size_bytes: int
    engines: dict[str, str | None]
    """As in `Result`."""
    seconds: float = 0.0


@dataclass(frozen=True)
class Rewritten(_AsJson):
    """An adapter that was fitted to a checkpoint."""

    out: Path
    tensors: int
    rescaled: int
    """How many of them changed."""
    seconds: float = 0.0


@dataclass(frozen=True)
class EngineFit:
    loads: bool | None
    """None if that is not checked."""
    reason: str | None
    """What it does not load."""
    version: str
    """The version of the engine whose source its rules were read from."""
    tp_sizes: list[int]
    """The tensor-parallel sizes at which it loads this output."""
    remedies: list[str]
    """The nearest options that work, as flags."""

    @property
    def objection(self) -> str:
        remedies = f" What works: {'; or '.join(self.remedies)}." if self.remedies else ""
        return f"does not load {self.reason}.{remedies}"


@dataclass(frozen=True, kw_only=True)
class Forecast(Outcome):
    """What `quantize` would make with the same options, and at what cost."""

    tokens: int
    """How many it would calibrate on."""
    seconds: float
    """For the whole command on this machine, without downloading."""
    memory_bytes: int
    gpu_memory_bytes: int | None
    disk_bytes: int
    """For the output, and for activations that do not fit in memory."""
    download_bytes: int
    engines: dict[str, EngineFit]
    loads: bool | None
    """Whether the engine that was named loads it. None if there is none, or if that is not checked."""
    obstacles: list[str]
    """What would stop the run on this machine."""
    projection: dict[str, Any] | None
    """The job on `workers` of the `gpu` that was named, from its data sheet."""
    trial: dict[int, dict[str, float]] | None
    """For each layer that was tried, its `seconds` and the mean relative `error` of its linears."""
    notes: list[str]


@dataclass(frozen=True)
class Evaluation(_AsJson):
    source_perplexity: float | None
    tokens: int
    data: str
    checkpoints: dict[str, Verdict]


@dataclass(frozen=True)
class Finding:
    name: str
    """The tensor, layer or file."""
    problem: str


@dataclass(frozen=True)
class Audit:
    format: str | None
    linears: int
    faults: list[Finding]
    notes: list[str]
    """What could not be checked, or is worth knowing."""

    @property
    def passed(self) -> bool:
        return not self.faults

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"passed": self.passed}

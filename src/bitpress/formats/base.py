"""What every format implements, and what it is told of a checkpoint."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..checkpoint import Container, Spec
from ..config.schemes import Scheme
from ..grids import Quantized
from ..model.architecture import Architecture
from ..model.siblings import expert_number, fused_name, is_expert, kind_of, matrix_name
from .containers.safetensors import Safetensors
from .pieces import View

TIED = "tie_word_embeddings"

Json = dict[str, Any]
Parts = Mapping[str, Tensor]
"""The tensors of one linear, by what follows its name."""


class Unreadable(Exception):
    """A checkpoint holds something that no scheme of ours does. The message names it."""


class Matrix(NamedTuple):
    """Siblings as an engine fuses them."""

    name: str
    scheme: Scheme
    inputs: int
    outputs: dict[str, int]
    outside: str | None
    """Which of `PARTS` it lies in, if any."""


@dataclass(frozen=True)
class Contents:
    """What a checkpoint holds, as far as its config has to say."""

    schemes: Mapping[str, Scheme]
    """The scheme of each quantized linear, by its name."""
    left: Sequence[str]
    """The modules that stay in floating point, in the source's spelling and in transformers'."""
    dtype: torch.dtype
    spellings: Mapping[str, str] = field(default_factory=dict)
    """transformers' names for the quantized linears."""
    skipped: Sequence[str] = ()
    """Those of the `left` that lie in the layers, and that an engine would otherwise take for quantized."""
    kv_cache: bool = False
    shapes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    model: Architecture = Architecture()
    size_bytes: int = 0
    act_order: bool = False
    outside: Mapping[str, str] = field(default_factory=dict)
    """For the quantized matrices outside the layers, which of `PARTS` each lies in."""

    @cached_property
    def matrices(self) -> list[Matrix]:
        """One of each kind: those that differ only in their layer or expert count once."""
        fused: dict[str, Matrix] = {}
        for name, scheme in self.schemes.items():
            if not expert_number(name):
                (outputs, inputs), whole = self.shapes[name], matrix_name(name)
                matrix = fused.setdefault(whole, Matrix(whole, scheme, inputs, {}, self.outside.get(name)))
                matrix.outputs[name.rpartition(".")[2]] = outputs
        kinds: dict[object, Matrix] = {}
        for name, scheme, inputs, outputs_of, _ in fused.values():
            kind = kind_of(name), scheme, inputs, *outputs_of.values()
            kinds.setdefault(kind, fused[name])
        return list(kinds.values())

    @cached_property
    def distinct(self) -> list[Scheme]:
        """The schemes, whatever their methods."""
        return list(dict.fromkeys(replace(scheme, method="rtn") for scheme in dict.fromkeys(self.schemes.values())))

    @cached_property
    def of_experts(self) -> list[Scheme]:
        found = dict.fromkeys(scheme for name, scheme in self.schemes.items() if is_expert(name))
        return list(dict.fromkeys(replace(scheme, method="rtn") for scheme in found))

    @property
    def left_and_fused(self) -> list[str]:
        """Engines match the config against their own modules, in which siblings are already fused."""
        return list(dict.fromkeys([*self.left, *map(fused_name, self.left)]))

    def mistaken_by_substring(self) -> str | None:
        """A quantized linear that a loader would skip, if it looks for the `left` anywhere inside a name."""
        fused = "\n".join(dict.fromkeys(map(fused_name, self.schemes)))
        for name in self.left:
            if name in fused:
                return f"a module named {name} beside a quantized one whose name contains that"
        return None


@dataclass
class Format:
    """A layout on disk. `qzeros` and `alpha` are the options of those names."""

    qzeros: bool = False
    alpha: float | None = None

    name: ClassVar[str]
    """The name of its file."""
    readers: ClassVar[tuple[str, ...]]
    """The engines that load it, the usual one first. `engines/rules.toml` has their limits."""
    quant_methods: ClassVar[tuple[str, ...]]
    """What its configs call it, if not by its name."""
    marker: ClassVar[str]
    """How the name of a tensor that every quantized linear has begins."""
    holds: ClassVar[tuple[str, ...]]
    """The schemes that it can store."""
    container: ClassVar[type[Container]] = Safetensors
    scale_dtypes: ClassVar[tuple[torch.dtype | None, ...]] = (None, torch.bfloat16, torch.float16, torch.float32)
    """The first is the default. None stands for the model's type."""
    mixes_schemes: ClassVar[bool] = False
    takes_any_mix: ClassVar[bool] = False
    """Whether its engines take each matrix as it is stored, whatever its siblings are."""
    quantizes_ends: ClassVar[bool] = False
    """Whether the embeddings and the head are quantized unasked."""
    adds: ClassVar[tuple[str, ...]] = ()
    """Those of `PARTS` that `--also` can add. Their engines cannot tie a quantized head, so it gets its own tensors."""
    largest_group: ClassVar[int] = 128
    """The largest group size to choose, where the user gave none."""
    skips: ClassVar[bool] = True
    """Whether its config can list linears that are left in floating point."""
    lists_head: ClassVar[bool] = False
    """Whether loaders take the head for quantized unless the config says otherwise."""
    optional: ClassVar[tuple[str, ...]] = ()
    """Tensors that a linear may have or lack."""
    kv_scales: ClassVar[tuple[str, str] | None] = None
    """The names of the key and value scales within an attention module."""
    rounds_scales_to_fp8: ClassVar[bool] = False
    """Whether vLLM rounds the group scales to FP8 when it loads W4A8 in this format."""
    stays_packed: ClassVar[bool] = False
    """Whether `bitpress.load` keeps its weights as they are stored."""

    def __init_subclass__(cls) -> None:
        cls.name = cls.__module__.rpartition(".")[2].replace("_", "-")
        cls.quant_methods = vars(cls).get("quant_methods", (cls.name,))

    def defaults(self, scheme: str) -> Json:
        """Options that differ from the scheme's own defaults."""
        return {}

    def adapted(self, scheme: Scheme) -> Scheme:
        """The scheme with the format's own grid, if it has one."""
        return scheme

    def for_dense(self) -> str | None:
        """The scheme of all linears but the routed experts, if the format dictates it."""
        return None

    def has_input_factor(self, scheme: Scheme) -> bool:
        """Whether the engine multiplies each input by a stored vector, so that smoothing need not be folded."""
        return False

    def folds(self, scheme: Scheme) -> bool:
        """Whether the scheme's smoothing changes the norms and linears before its own."""
        return bool(scheme.smoothing) and not self.has_input_factor(scheme)

    def objection(self, scheme: Scheme, shape: tuple[int, int]) -> str | None:
        """What it cannot hold about such a linear, with the remedy, to follow 'cannot hold w4a16 with'."""
        return None

    def overall_objection(self, contents: Contents) -> str | None:
        """What it cannot hold about the checkpoint as a whole."""
        return None

    def caveat(self, contents: Contents) -> str | None:
        """What a user should know first about a checkpoint that it can hold."""
        return None

    def encode(self, weight: Quantized, scheme: Scheme, dtype: torch.dtype) -> dict[str, Tensor]:
        """`dtype` is the model's."""
        raise NotImplementedError

    def reconcile(self, siblings: Sequence[dict[str, Tensor]]) -> None:
        """Make the encoded linears that an engine fuses agree on what only this format stores."""

    def stacked(self, pieces: Sequence[Parts]) -> dict[str, Tensor]:
        """One linear from encoded pieces of its rows, for a scheme that is encoded `row_by_row`."""
        return {part: torch.cat([piece[part] for piece in pieces]) for part in pieces[0]}

    def row_by_row(self, scheme: Scheme) -> bool:
        """Whether each of its matrices has one row for each output."""
        return self.quantizes_ends

    def encode_kv_scale(self, scale: Tensor, dtype: torch.dtype) -> Tensor:
        return scale

    def summary(self, weight: Quantized) -> Any:
        """What `files` wants to know of a linear."""
        return None

    def config(self, contents: Contents) -> Json:
        """The `quantization_config`."""
        raise NotImplementedError

    def revised(self, config: Json, contents: Contents) -> Json:
        """The whole config.json, with whatever else its engines need there."""
        return config

    def files(self, contents: Contents, summaries: Mapping[str, Any]) -> dict[str, Json]:
        """Side files, by name."""
        return {}

    def views(self, specs: Mapping[str, Spec], config: Json) -> dict[str, View]:
        """The model's tensors that are stored under other names."""
        return {}

    def recognize(self, config: Json, name: str, parts: Parts) -> Scheme:
        """The scheme of a stored linear, whichever tool wrote it."""
        raise NotImplementedError

    def declared(self, config: Json, name: str) -> Json | None:
        """What a config says of a linear beyond what `recognize` takes from it. None if it says that it is left."""
        return {}

    def decode(self, parts: Parts, scheme: Scheme, config: Json) -> Quantized:
        raise NotImplementedError

    def layout(self, shape: tuple[int, int], scheme: Scheme, dtype: torch.dtype) -> dict[str, Spec]:
        """The tensors of such a linear. They are found by encoding a blank one, so the two cannot disagree."""
        if self.row_by_row(scheme) and shape[0] > 1:  # a blank embedding would take gigabytes
            one_row = self.layout((1, shape[1]), scheme, dtype).items()
            return {part: Spec((shape[0], x.shape[1]), x.dtype) if x.shape[1:] else x for part, x in one_row}
        blank = replace(
            scheme.grid.blank(*shape),
            input_scale=torch.ones(()) if scheme.static else None,
            input_factor=torch.ones(shape[1]) if self.has_input_factor(scheme) else None,
        )
        return {part: Spec.of(x) for part, x in self.encode(blank, scheme, dtype).items()}

    def layout_of(self, contents: Contents) -> dict[str, Spec]:
        """The tensors of all quantized linears."""
        parts_of, shapes, dtype = cache(self.layout), contents.shapes, contents.dtype
        return {
            f"{name}.{part}": x
            for name, one in contents.schemes.items()
            for part, x in parts_of(shapes[name], one, dtype).items()
        }


def auto_round_settings(config: Json, name: str) -> Json:
    """AutoRound writes the GPTQ and AWQ layouts, with a list of exceptions of its own."""
    exceptions = config.get("extra_config") or {}
    return exceptions.get(name) or next((own for key, own in exceptions.items() if re.fullmatch(key, name)), {})


def first_reason(*cases: tuple[object, str | None]) -> str | None:
    return next((reason for applies, reason in cases if applies), None)

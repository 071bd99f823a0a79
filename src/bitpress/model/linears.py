"""Finds the matrices of a model that can be quantized, and says of every other one why it cannot."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import translate

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from .lazy import LazyModel, Origin
from .siblings import expert_number, is_expert

EMBEDDING = "embedding"
HEAD = "output head"
ROUTER = "router"
TOWER = "vision or audio"
UNUSED = "not used by the model class"
OUTSIDE = "outside the layers"
SHARED = "shared between layers"
NOT_LINEAR = "not a plain linear"
CONVERTED = "rearranged on loading"
NO_BLOCK = -1

_ROUTER = re.compile(r"\.(router\b|\w*_expert_gate\.|(gate|wg)\.)")
# Conversion steps that leave each row of a matrix whole, so that its input is still that of the loaded parameter.
_MOVES_OUTPUTS = {("Chunk", 0), ("Split", 0), ("Concatenate", 0), ("Interleave", 0), ("PermuteForRope", None)}
_STACKS_EXPERTS = {"MergeModulelist", "Concatenate", "Transpose"}
_STACKED_PARTS = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "gate_proj": ("gate_proj",),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj",),
}

Slot = tuple[str, int | None]
"""What the model multiplies by: a parameter, and which expert of it if it is a stack."""


@dataclass(frozen=True, eq=False)
class Linear:
    """One matrix `[out, in]` of the output, and where it lies in the loaded model."""

    name: str
    """Its module in the output, spelled as the source spells it."""
    module: str
    """The same, as transformers spells it."""
    block: int
    shape: tuple[int, int]
    origin: str
    """The source tensor that holds it, perhaps among others."""
    parameter: str
    expert: int | None = None
    transposed: bool = False
    rows: tuple[int, int | None, int] = (0, None, 1)
    """The slice of outputs, where gate and up share a parameter."""
    stacked_bias: str | None = None
    """The parameter with every expert's bias, which is cut up along with the weights."""
    rearranged: bool = False
    """transformers splits, joins or reorders its rows on loading, so the weight has to come from `origin`."""

    @property
    def slot(self) -> Slot:
        return self.parameter, self.expert

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_expert(self) -> bool:
        return self.expert is not None or is_expert(self.name)

    @property
    def number(self) -> int | None:
        """Which expert it belongs to, be they stacked or modules of their own."""
        return expert_number(self.name) if self.expert is None else self.expert

    @property
    def stacked_in_source(self) -> bool:
        return self.origin != f"{self.name}.weight"

    def weight(self, lazy: LazyModel) -> Tensor:
        stored = self.stored(lazy.model)
        return lazy.source.read([self.origin])[self.origin].to(stored) if self.rearranged else self.cut(stored)

    def cut_from(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """This matrix, without loading the block. `tensors` has its origin, or if that is a stack, its parameter."""
        if self.stacked_in_source:
            return self.cut(tensors[self.parameter])
        return tensors[self.origin].T if self.transposed and self.expert is None else tensors[self.origin]

    def stored(self, model: nn.Module) -> Tensor:
        return model.get_parameter(self.parameter).detach()

    def operand(self, stored: Tensor) -> Tensor:
        """The part of the parameter that the model multiplies by."""
        return stored if self.expert is None else stored[self.expert]

    def cut(self, stored: Tensor) -> Tensor:
        """This matrix, as a view into its parameter."""
        operand = self.operand(stored)
        return (operand.T if self.transposed else operand)[slice(*self.rows)]

    def write_copy(self, copies: dict[str, Tensor], model: nn.Module, weight: Tensor) -> None:
        """Put `weight` in this matrix's place, in a copy of its parameter that is made if `copies` has none."""
        if self.parameter not in copies:
            copies[self.parameter] = self.stored(model).clone()
        self.cut(copies[self.parameter]).copy_(weight)

    def cut_bias(self, stacked: Tensor) -> Tensor:
        return stacked[self.expert, slice(*self.rows)]


@dataclass(frozen=True)
class Left:
    """A matrix that stays in floating point."""

    name: str
    module: str
    count: int
    reason: str


Found = tuple[list[Linear], list[Left]]


def matcher(glob: str) -> Callable[[Linear | Left], bool]:
    """A glob may have either spelling of the module, or of its weight."""
    pattern = re.compile(translate(glob))
    return lambda item: any(pattern.match(name + end) for name in (item.name, item.module) for end in ("", ".weight"))


def find_linears(lazy: LazyModel) -> Found:
    linears: dict[str, Linear] = {}
    left: list[Left] = []
    ties = lazy.model.all_tied_weights_keys
    for name, parameter in lazy.model.named_parameters(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        stacked = parameter.dim() == 3 and attribute in _STACKED_PARTS
        is_matrix = parameter.dim() == 2 or stacked or (parameter.dim() == 3 and "expert" in path)
        if name not in lazy.origins or not is_matrix or attribute.endswith("bias"):
            continue
        module, block = lazy.model.get_submodule(path), lazy.block_of(name)
        reason = _reason_to_leave(lazy, name, module, stacked) or (SHARED if name in lazy.tied else None)
        if reason is None and block is not None:
            found = list((_experts if stacked else _dense)(lazy, name, block, module))
            linears |= {linear.name: linear for linear in found if linear.name not in linears}
            reason = None if found else CONVERTED
        if reason is not None:
            first, *others = lazy.origins[name]
            borrowed = name in ties and first in lazy.origins.get(ties[name], ())
            disk = name if others or borrowed else first.name
            left.append(Left(_module_name(disk), _module_name(name), 0 if borrowed else parameter.numel(), reason))

    claimed = {origin.name for origins in lazy.origins.values() for origin in origins}
    for name, spec in lazy.source.specs.items():
        if name not in claimed and len(spec.shape) in (2, 3) and spec.dtype.is_floating_point:
            left.append(Left(_module_name(name), _module_name(name), spec.numel, UNUSED))
    return list(linears.values()), left


def tower_linears(lazy: LazyModel) -> list[Linear]:
    """Those that transformers loads as they are stored. They lie in no block."""
    owners = {name: lazy.model.get_submodule(name.rpartition(".")[0]) for name in lazy.in_towers}
    plain = (name for name, module in owners.items() if isinstance(module, nn.Linear) and name not in lazy.tied)
    return [one for name in plain for one in _dense(lazy, name, NO_BLOCK, owners[name]) if not one.rearranged]


def _reason_to_leave(lazy: LazyModel, name: str, module: nn.Module, stacked: bool) -> str | None:
    if lazy.in_head(name):
        return HEAD
    if lazy.in_tower(name):
        return TOWER
    if isinstance(module, nn.Embedding):
        return EMBEDDING
    if lazy.block_of(name) is None:
        return OUTSIDE
    if found := _ROUTER.search(name):
        # Some dense MLPs call a projection `gate`; a router has experts beside it.
        beside = lazy.model.get_submodule(name[: found.start()]).named_children()
        if not found[2] or any("expert" in child for child, _ in beside):
            return ROUTER
    if not stacked and not (isinstance(module, nn.Linear | Conv1D) and name.endswith(".weight")):
        return NOT_LINEAR
    return None


def _dense(lazy: LazyModel, name: str, block: int, module: nn.Module) -> Iterator[Linear]:
    """The source's own matrices are what engines read, even where transformers splits or joins them on loading."""
    origins, transposed = lazy.origins[name], isinstance(module, Conv1D)
    for origin in origins:
        if not (origin.name.endswith(".weight") and origin.steps <= (set() if transposed else _MOVES_OUTPUTS)):
            return
    for origin in origins:
        outputs, inputs = lazy.source.specs[origin.name].shape[:: -1 if transposed else 1]
        disk = _module_name(origin.name)
        yield Linear(
            disk,
            _module_name(name),
            block,
            (outputs, inputs),
            origin.name,
            name,
            None,
            transposed,
            rearranged=origin.part is not None,
        )


def _experts(lazy: LazyModel, name: str, block: int, module: nn.Module) -> Iterator[Linear]:
    """Engines read experts as one module for each projection of each expert, however the source stored them."""
    path, _, attribute = name.rpartition(".")
    parts = _STACKED_PARTS[attribute]
    transposed = _is_transposed(module)
    count, *sides = module.get_parameter(attribute).shape
    outputs, inputs = sides[:: -1 if transposed else 1]
    shape = (outputs // len(parts), inputs)

    origins = lazy.origins[name]
    separate = {(_expert_index(origin), origin.part): origin.name for origin in origins}
    one_by_one = separate.keys() == {(expert, part) for expert in range(count) for part in range(len(parts))}
    plain = {step for step, _ in origins[0].steps} <= _STACKS_EXPERTS
    plain &= all(lazy.source.specs[origin.name].shape == shape for origin in origins)
    if not (plain if one_by_one else len(origins) == 1):
        return
    stem, _, last = _module_name(origins[0].name).rpartition(".")
    bias = f"{name}_bias" if f"{name}_bias" in lazy.origins and not one_by_one else None

    for expert in range(count):
        for part, projection in enumerate(parts):
            side_by_side = getattr(module, "is_concatenated", True)
            rows = (part * shape[0], (part + 1) * shape[0], 1) if side_by_side else (part, None, len(parts))
            origin = separate[expert, part] if one_by_one else origins[0].name
            own = f"{expert}.{projection}"
            disk = _module_name(origin) if one_by_one else f"{stem if last == attribute else path}.{own}"
            yield Linear(disk, f"{path}.{own}", block, shape, origin, name, expert, transposed, rows, bias)


def _is_transposed(experts: nn.Module) -> bool:
    """Whether the stacks are `[expert, in, out]`. Where the class does not say, gate-and-up's double width does."""
    shapes = {name: parameter.shape for name, parameter in experts.named_parameters(recurse=False)}
    gate_up, down = shapes.get("gate_up_proj"), shapes.get("down_proj")
    return bool(getattr(experts, "is_transposed", gate_up and down and gate_up[2] == 2 * down[1]))


def _expert_index(origin: Origin) -> int | None:
    found = re.search(r"\.(\d+)\.\w+\.weight$", origin.name)
    return int(found[1]) if found else None


def _module_name(tensor: str) -> str:
    return tensor.removesuffix(".weight")

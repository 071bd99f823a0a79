"""The model on the meta device, and the means to fill one part of it at a time with transformers' own loader.

That loader's functions are not public API; tests/test_architectures.py holds us to them.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    convert_and_load_state_dict_in_model,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.modeling_utils import LoadStateDictConfig
from transformers.utils.logging import set_tqdm_hook

from ..checkpoint.source import Source, Stored
from ..config.options import Options
from ..errors import BitpressError, listing
from ..runtime.devices import fast_float, moved, working_dtype
from .batch import Batching
from .building import build, writes_text
from .experts import prepare_experts

_MEDIA = re.compile(r"\b(vision|visual|image|audio|speech|multi_modal|connector)[_.]")


Reader = Callable[[list[str]], Mapping[str, Tensor]]
"""Gives tensors by the source's names."""


@dataclass(frozen=True)
class Origin:
    """A tensor of the source that goes into a parameter."""

    name: str
    part: int | None = None
    """Which of a conversion rule's inputs it is (0 for gate, 1 for up); None if it is loaded as it is."""
    steps: frozenset[tuple[str, int | None]] = frozenset()
    """The rule's operations, each with the dimension that it works along."""


class LazyModel:
    """`in_bf16` is as in `MatmulInterceptor`. `config` replaces the source's.

    A model that is `untied`, or whose `config` says so, reads its head by a name that only a checkpoint has.
    """

    def __init__(
        self,
        source: Source,
        dtype: torch.dtype,
        trust_remote_code: bool,
        in_bf16: bool = False,
        config: Stored | None = None,
        untied: bool = False,
    ) -> None:
        self.source, self.dtype, self.in_bf16 = source, dtype, in_bf16
        self.model = build(config or source, dtype, trust_remote_code)
        self.head: nn.Module | None = self.model.get_output_embeddings() if writes_text(self.model) else None
        """The head of a language model. Any other head is small, and is loaded with the embeddings."""
        self._rules = get_model_conversion_mapping(self.model)
        self._renamings = _renamings(self._rules)
        self._names: dict[Any, str] = {module: name for name, module in self.model.named_modules()}
        self._empty: dict[str, Tensor] = self.model.state_dict(keep_vars=True)

        stack = self._find_stack()
        self.blocks: list[nn.Module] = list(stack)
        self.in_batches = Batching.of(self.model, prepare_experts(self.blocks))
        self._stack_prefix = self._names[stack] + "."
        self._towers = tuple(
            f"{name}."
            for module, name in self._names.items()
            if (isinstance(module, transformers.PreTrainedModel) and stack not in module.modules())
        )
        ties = self.model.all_tied_weights_keys
        for name in [name for name in ties if untied and self.in_head(name)]:
            del ties[name]
        self.tied = {name for pair in ties.items() for name in pair}
        self.origins = self._find_origins()
        """For each parameter and stored buffer, where it comes from. Tied parameters share their origins."""
        if self.head is not None and (untied or config):
            self.origins.setdefault(head := f"{self._names[self.head]}.weight", [Origin(head)])
        self._check_complete()
        self.in_towers = list(filter(self.in_tower, self.origins))
        self._parts: dict[int | None, list[str]] = {}
        for parameter in self.origins:
            if not self.in_tower(parameter) and not self.in_head(parameter):
                self._parts.setdefault(self.block_of(parameter), []).append(parameter)

    @property
    def context(self) -> int | None:
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        # RoBERTa and its kin count positions from after the padding's id.
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        unused = 0 if (padding := getattr(table, "padding_idx", None)) is None else padding + 1
        return positions - unused if positions and positions > 0 else None

    @property
    def vocabulary(self) -> int:
        return len(self.model.get_input_embeddings().weight)

    @property
    def heads(self) -> tuple[int, int]:
        """The numbers of query heads and of key-value heads. Zero where there is no attention."""
        heads = self.setting("num_attention_heads")
        return heads, self.setting("num_key_value_heads") or heads

    @property
    def experts(self) -> int:
        return self.setting("num_experts", "n_routed_experts", "num_local_experts", "moe_num_experts")

    def setting(self, *names: str) -> int:
        """The first of these that the text model's config has as a number, or zero."""
        config = self.model.config.get_text_config()
        values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
        return next((value for value in values if isinstance(value, int) and value), 0)

    def renamed(self, name: str) -> str:
        """A checkpoint's tensor in transformers' spelling, before any merging or splitting."""
        return rename_source_key(name, self._renamings, [], self.model.base_model_prefix, self._empty)[0]

    def as_saved(self, parameter: str) -> str:
        """The inverse of `renamed`."""
        return next(iter(revert_weight_conversion(self.model, {parameter: self._empty[parameter]})))

    def has_place_for(self, name: str) -> bool:
        """Whether transformers would load a checkpoint's tensor of this name, if only by merging it with others."""
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        target, _ = rename_source_key(name, self._renamings, converters, self.model.base_model_prefix, self._empty)
        return target in self._empty

    @property
    def scans_in_chunks(self) -> bool:
        """State-space and linear attention layers, known by their convolution, pad even one token to a whole chunk."""
        return any(isinstance(module, nn.Conv1d) for block in self.blocks for module in block.modules())

    def block_of(self, name: str) -> int | None:
        number = name.removeprefix(self._stack_prefix).partition(".")[0]
        return int(number) if name.startswith(self._stack_prefix) and number.isdecimal() else None

    def name_of(self, module: object) -> str:
        return self._names[module]

    def block_name(self, block: int) -> str:
        return f"{self._stack_prefix}{block}"

    def in_tower(self, name: str) -> bool:
        """Whether it is part of a vision or audio model, which text never reaches."""
        return name.startswith(self._towers) or (self.block_of(name) is None and _MEDIA.search(name) is not None)

    def in_head(self, name: str) -> bool:
        return self.head is not None and name.startswith(self._names[self.head] + ".")

    def is_needed(self, name: str) -> bool:
        """Whether a checkpoint has to have it."""
        optional = self.model._keys_to_ignore_on_load_missing or ()
        return isinstance(self._empty[name], nn.Parameter) and not any(re.search(pattern, name) for pattern in optional)

    def needs_float32(self, parameter: str, dtype: torch.dtype) -> bool:
        return any(re.search(pattern.replace("*", ".*"), parameter) for pattern in self.model._get_dtype_plan(dtype))

    def sources(self, block: int | None, filled: Collection[str] = ()) -> list[str]:
        """The source tensors of a block. `None` stands for what runs before and between the blocks."""
        return self._sources_of(name for name in self.parameters(block) if name not in filled)

    def _sources_of(self, parameters: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(origin.name for name in parameters for origin in self.origins[name]))

    def in_block(self, name: str) -> str:
        return name.removeprefix(self._stack_prefix).partition(".")[2]

    def parameters(self, block: int | None) -> list[str]:
        return self._parts.get(block, [])

    def load(
        self, block: int | None, tensors: Mapping[str, Tensor], device: torch.device, filled: Collection[str] = ()
    ) -> None:
        """The `filled` parameters are the caller's to `allocate` and fill."""
        self._load(block, [name for name in self.parameters(block) if name not in filled], tensors, device)

    def allocate(self, parameter: str, device: torch.device) -> None:
        self._set(parameter, nn.Parameter(torch.empty_like(self._empty[parameter], device=device), False))

    def load_head(self, read: Reader, device: torch.device) -> None:
        for name in filter(self.in_head, self.origins):
            (values,) = read([self.origins[name][0].name]).values()
            self._set(name, nn.Parameter(values.to(device, self._empty[name].dtype), False))

    def release_head(self) -> None:
        self._release(filter(self.in_head, self.origins))

    def converted(self, parameter: str, tensors: Mapping[str, Tensor]) -> Tensor:
        """One parameter as the model would have it, from its origins among `tensors`."""
        own = {origin.name: tensors[origin.name] for origin in self.origins[parameter]}
        self._load(self.block_of(parameter), [parameter], own, torch.device("cpu"))
        loaded = self.model.get_parameter(parameter).detach()
        self._release([parameter])
        return loaded

    def _load(self, block: int | None, names: list[str], tensors: Mapping[str, Tensor], device: torch.device) -> None:
        state = {name: moved(values, device) for name, values in tensors.items()}
        for name in names:
            if name in self.tied and (first := self.origins[name][0]).part is None:
                state[name] = state[first.name]
        config = LoadStateDictConfig(
            weight_mapping=self._rules,
            device_map={"": device},
            dtype=self.dtype,
            dtype_plan=self.model._get_dtype_plan(self.dtype),
        )
        with without_progress_bars(), self._only(block):
            report, _ = convert_and_load_state_dict_in_model(self.model, state, config)
        if failed := [name for name in names if name in report.missing_keys]:
            raise BitpressError(
                f"{listing(failed)} cannot be built from the source's tensors, whose shapes do not fit config.json."
            )

    def release_block(self, block: int) -> None:
        self._release(self.parameters(block))

    def release_embeddings(self) -> None:
        """And the towers, which embed images."""
        self._release(self.in_towers)
        if isinstance(embeddings := self.model.get_input_embeddings(), nn.Embedding):
            self._release([f"{self._names[embeddings]}.weight"])

    def prepare_to_run(self, device: torch.device, read: Reader | None = None, towers: bool = False) -> None:
        """Load the embeddings, perhaps the `towers`, and whatever else the model needs around its blocks."""
        self._compute_buffers(device, towers)
        names = self.parameters(None) + self.in_towers * towers
        self._load(None, names, (read or self.source.read)(self._sources_of(names)), device)
        # A model takes its `device` from its first parameter, which may be in a tower that is never loaded.
        for module in self._names:
            if isinstance(module, transformers.PreTrainedModel):
                module.device_marker = nn.Parameter(torch.empty(0, dtype=self.dtype, device=device))

    def _compute_buffers(self, device: torch.device, towers: bool) -> None:
        """Make the buffers that checkpoints do not hold, such as rotary frequencies, as `from_pretrained` would."""
        for module in self._names:
            module._is_hf_initialized = True
        for name, buffer in list(self.model.named_buffers(remove_duplicate=False)):
            if name not in self.origins and (towers or not self.in_tower(name)):
                path = name.split(".")
                # NaN, so that a buffer which the model fails to fill stops the run rather than skewing it.
                unset = torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device=device)
                setattr(self.model.get_submodule(".".join(path[:-1])), path[-1], unset)
                for depth in range(len(path)):
                    self.model.get_submodule(".".join(path[:depth]))._is_hf_initialized = False
        self.model.initialize_weights()

    @contextmanager
    def _only(self, block: int | None) -> Iterator[None]:
        """Hide the other blocks. The loader walks the whole model, which would make a run quadratic in its depth."""
        stack = self.model.get_submodule(self._stack_prefix[:-1])
        every = stack._modules
        stack._modules = {name: module for name, module in every.items() if name == str(block)}
        try:
            yield
        finally:
            stack._modules = every

    def _release(self, parameters: Iterable[str]) -> None:
        for name in parameters:
            self._set(name, self._empty[name])

    def _set(self, name: str, values: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(owner), attribute, values)

    def _find_stack(self) -> nn.ModuleList:
        """The decoder's largest list of modules."""
        lists = [x for x, name in self._names.items() if isinstance(x, nn.ModuleList) and not _MEDIA.search(name)]
        decoder = set(self.model.get_decoder().modules())
        stacks = [stack for stack in lists if stack in decoder] or lists
        stack = max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters() if p.dim() > 1), default=None)
        if not stack:
            raise BitpressError(
                f"{type(self.model).__name__} has no list of layers, so it cannot be run layer by layer."
            )
        return stack

    def _find_origins(self) -> dict[str, list[Origin]]:
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        prefix = self.model.base_model_prefix
        origins: dict[str, list[Origin]] = {}
        for name in self.source.specs:
            target, pattern = rename_source_key(name, self._renamings, converters, prefix, self._empty)
            if target not in self._empty and name in self._empty:
                target, pattern = name, None
            if target not in self._empty:
                continue
            if pattern is None:
                origins.setdefault(target, []).append(Origin(name))
                continue
            rule = by_pattern[pattern]
            steps = frozenset((type(step).__name__, getattr(step, "dim", None)) for step in rule.operations)
            for other in rule.target_patterns:  # a rule may split one tensor among several parameters
                split = target.replace(rule.target_patterns[0], other)
                origins.setdefault(split, []).append(Origin(name, rule.source_patterns.index(pattern), steps))
        ties = self.model.all_tied_weights_keys.items()
        for name, other in [*((second, first) for first, second in ties), *ties]:
            if name not in origins and other in origins:
                origins[name] = origins[other]
        return origins

    def _check_complete(self) -> None:
        if missing := [name for name in self._empty if name not in self.origins and self.is_needed(name)]:
            raise BitpressError(
                f"The source lacks {listing(missing)}, which {type(self.model).__name__} needs. "
                "Its files are whole, so config.json names the wrong class, or only part of the model was saved."
            )
        for name, (origin, *_) in self.origins.items():
            wanted = tuple(self._empty[name].shape)
            found = self.source.specs[origin.name].shape if origin.name in self.source.specs else wanted
            if found == (0,) != wanted:
                raise BitpressError(
                    f"{origin.name} is empty, as DeepSpeed's ZeRO-3 saves weights that it has not gathered. "
                    "Join the checkpoint with its zero_to_fp32.py."
                )
            if origin.part is None and found != wanted:
                raise BitpressError(
                    f"{origin.name} has the shape {list(found)}, but config.json asks for {list(wanted)}. "
                    "Check that it belongs to these weights."
                )


def open_model(
    source: Source,
    options: Options,
    device: torch.device,
    to_run: bool = True,
    config: Stored | None = None,
    untied: bool = False,
) -> LazyModel:
    """Unless `--dtype` is given, a model that is to run does so in the fastest type that is safe.

    `config` is a checkpoint of the source, if the model is to be built as that describes it.
    """
    free, stored = options.dtype == "auto", stored_dtype(source, options)
    working = working_dtype(device, stored) if free and to_run else stored
    in_bf16 = free and working == torch.float32 != fast_float(device)
    source.pins = to_run and device.type == "cuda"
    return LazyModel(source, working, options.trust_remote_code, in_bf16, config, untied)


def stored_dtype(source: Source, options: Options) -> torch.dtype:
    return source.dtype if options.dtype == "auto" else getattr(torch, options.dtype)


def loaded_names(source: Stored, modules: Iterable[str]) -> dict[str, str]:
    """What transformers calls these modules of a checkpoint. It renames none in a model that brings its own code."""
    try:
        model = build(source, source.dtype, trust_remote_code=False)
    except BitpressError:
        return {name: name for name in modules}
    renamings, empty = _renamings(get_model_conversion_mapping(model)), model.state_dict()
    renamed = {x: rename_source_key(f"{x}.weight", renamings, [], model.base_model_prefix, empty) for x in modules}
    return {name: weight.removesuffix(".weight") for name, (weight, _) in renamed.items()}


def _renamings(rules: list[Any]) -> list[Any]:
    return [rule for rule in rules if isinstance(rule, WeightRenaming)]


@contextmanager
def without_progress_bars() -> Iterator[None]:
    earlier = set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(earlier)

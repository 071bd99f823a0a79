"""A PEFT adapter as a source: its base, with the adapter merged by PEFT into each module as that is read."""

import hashlib
import re
import shutil
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from ..checkpoint import Spec
from ..checkpoint.location import ADAPTER_CONFIG, Location, locate, read_json
from ..checkpoint.output import write_json
from ..checkpoint.side_files import belongs, side_files
from ..checkpoint.source import Source, Tensors, identity_of, read_adapter
from ..config.options import StrPath
from ..errors import BitpressError, OptionError, gist, listing
from ..runtime.progress import Progress
from .building import build, class_name, read_config, writes_text
from .lazy import LazyModel

_TASKS = {
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
}
# Settings with which an adapter is no change to the base's weights.
_UNMERGEABLE = ("num_virtual_tokens", "alora_invocation_tokens", "layer_replication", "arrow_config", "adapter_len")
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")  # as they begin, these take a part out of it
_NEW_HEAD = re.compile(r"(?:^|\.)((?:score|classifier|qa_outputs)\.(?:weight|bias))$")
_TOKENIZER = re.compile(r"tokenizer|special_tokens|added_tokens|vocab|merges|tekken")
_WRAPPED = re.compile(r"\b(base_layer|original_module|token_adapter)\.")


def open_source(location: Location, base: StrPath | None, trust_remote_code: bool, progress: Progress) -> Source:
    """A model's folder, or an adapter's."""
    if (location.folder / ADAPTER_CONFIG).is_file():
        source: Source = _merged_source(location, base, trust_remote_code)
    elif base is None:
        source = Source(location)
    else:
        raise OptionError(f"--base is for an adapter, and {location.name} has no {ADAPTER_CONFIG}. Leave it out.")
    for note in source.notes:
        progress.note(note)
    return source


def _merged_source(location: Location, base: StrPath | None, trust_remote_code: bool) -> "Merged":
    """As in transformers, an adapter in a local folder with full weights belongs on those."""
    settings = read_json(location.folder / ADAPTER_CONFIG)
    _check_mergeable(location.name, settings)
    if base is not None:
        found = locate(base, None)
    elif location.is_whole_model():
        found = location
    else:
        try:
            found = locate(settings.get("base_model_name_or_path") or "?", settings.get("revision"))
        except BitpressError as error:
            raise BitpressError(f"The base of {location.name} was not found; name it with --base. {error}") from error
    try:
        source = Source(replace(found, downloads=location.downloads))
    except BitpressError as error:
        raise type(error)(f"The base of {location.name} cannot be used; name another with --base. {error}") from error
    return Merged(location, source, settings, trust_remote_code)


class Merged(Source):
    """Its `location` is a temporary folder, with the merged model's config and side files but no weights."""

    def __init__(self, adapter: Location, base: Source, settings: dict[str, Any], trust_remote_code: bool) -> None:
        self.adapter, self.base, self._lock = adapter, base, threading.Lock()
        self._scratch = TemporaryDirectory(prefix="bitpress-")
        self.location = replace(adapter, folder=Path(self._scratch.name), downloads=False)
        self.config, self.specs, self.dtype = deepcopy(base.config), dict(base.specs), base.dtype
        self.notes = [*base.notes, f"The adapter in {adapter.name} is merged into the weights of {base.location.name}."]
        self._merged = lru_cache(2)(self._merge)  # a stack of experts is read one expert at a time
        self._gather_side_files()
        tensors = {_WRAPPED.sub("", name): values for name, values in read_adapter(adapter).items()}
        self._fit_config(tensors, settings, trust_remote_code)
        self._lazy = LazyModel(self, self.dtype, trust_remote_code)
        self._adapted = self._inject(tensors.keys(), trust_remote_code)
        self._parameter_of = {
            origin.name: name
            for name, origins in self._lazy.origins.items()
            for origin in origins
            if self._owner(name) and name not in self._lazy.model.all_tied_weights_keys
        }
        self._untie_if_parted()

    def read(self, names: Iterable[str], mapped: bool = False) -> Tensors:
        names = list(names)
        tensors = self.base.read((name for name in names if name not in self._parameter_of), mapped)
        with self._lock:
            for name in (name for name in names if name in self._parameter_of):
                if name not in (merged := self._merged(self._parameter_of[name])):
                    raise BitpressError(f"The adapter changes {name} in a form that cannot be undone. Merge it first.")
                tensors[name] = merged[name].to(self.specs[name].dtype, copy=True).contiguous()
                self._check(name, self.adapter.folder, tensors[name])
        return {name: tensors[name] for name in names}

    def read_part(self, name: str, part: slice) -> Tensor:
        return self.read([name])[name][part].clone() if name in self._parameter_of else self.base.read_part(name, part)

    def same(self, first: str, second: str) -> bool:
        if self._parameter_of.keys().isdisjoint((first, second)):
            return self.base.same(first, second)
        readable = self.adapter.downloads or not self.absent_bytes()
        return readable and torch.equal(*self.read([first, second]).values())

    @property
    def folders(self) -> list[Path]:
        return [self.adapter.folder, self.base.location.folder]

    def stored_bytes(self) -> int:
        return self.base.stored_bytes()

    def absent_bytes(self) -> int:
        return self.base.absent_bytes()

    def download(self, report: Callable[[float], None] = lambda _: None) -> None:
        self.base.download(report)

    def identity(self) -> str:
        return hashlib.sha256(f"{self.base.identity()} {identity_of(self.adapter)}".encode()).hexdigest()

    def _gather_side_files(self) -> None:
        """Trainers save the tokenizer and the chat template that they trained with beside the adapter."""
        own, inherited = (side_files(one).needed for one in (self.adapter, self.base.location))
        if {"tokenizer.json", "tokenizer.model", "vocab.json"}.intersection(own):
            inherited = [name for name in inherited if not _TOKENIZER.match(name)]
        inherited += ["README.md"] * belongs(self.base.location, "README.md")  # for its licence
        for folder, names in ((self.base.location.folder, inherited), (self.adapter.folder, own)):
            for name in names:
                (self.location.folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / name, self.location.folder / name)

    def _fit_config(self, tensors: Tensors, settings: dict[str, Any], trust_remote_code: bool) -> None:
        """An adapter may bring a head of another kind, or more tokens."""
        lazy = LazyModel(self.base, self.dtype, trust_remote_code)
        heads = {found[1]: values for name, values in tensors.items() if (found := _NEW_HEAD.search(name))}
        if (auto := _TASKS.get(settings.get("task_type") or "")) and heads:
            self.config["architectures"] = [class_name(auto, read_config(self.base, trust_remote_code))]
            if len(self.config.get("id2label") or "01") != (count := len(next(iter(heads.values())))):
                self.config["id2label"] = {str(label): f"LABEL_{label}" for label in range(count)}
                self.config["label2id"] = {f"LABEL_{label}": label for label in range(count)}
            self.specs = {name: spec for name, spec in self.specs.items() if not lazy.in_head(name)}
            self.specs |= {name: Spec(tuple(values.shape), self.dtype) for name, values in heads.items()}

        embeddings = lazy.name_of(lazy.model.get_input_embeddings())
        saved = (x for name, x in tensors.items() if name.endswith(f".{embeddings}.weight"))
        if (tokens := len(next(saved, range(lazy.vocabulary)))) != lazy.vocabulary:
            self.config.get("text_config", self.config)["vocab_size"] = tokens
            for name in (name for name in lazy.origins if lazy.in_head(name) or name.startswith(embeddings)):
                if (spec := self.specs.get(stored := lazy.origins[name][0].name)) is not None:
                    self.specs[stored] = Spec((tokens, *spec.shape[1:]), spec.dtype)
        write_json(self.location.folder / "config.json", self.config)

    def _inject(self, stored: Collection[str], trust_remote_code: bool) -> dict[str, nn.Module]:
        """The modules in which PEFT has put some of the adapter, by their paths."""
        from peft import PeftConfig, PeftModel
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils import AuxiliaryTrainingWrapper

        model = build(self, self.dtype, trust_remote_code)
        with _from_peft(self.adapter.name):
            config = PeftConfig.from_pretrained(str(self.adapter.folder))
        bare = config.task_type == "FEATURE_EXTRACTION" and writes_text(model)
        root = f"{model.base_model_prefix}." if bare else ""
        for name, empty in list(model.named_parameters(remove_duplicate=False)):
            # PEFT moves an adapter to its base's device, so that cannot be meta. A blank takes one number's memory.
            blank = torch.zeros((), dtype=empty.dtype).expand(empty.shape)
            values = blank.contiguous() if f"base_model.model.{name.removeprefix(root)}" in stored else blank
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(values, False))
        model.tie_weights()
        with _from_peft(self.adapter.name):
            wrapped = PeftModel(model.base_model if bare else model, config)
            report = wrapped.load_adapter(str(self.adapter.folder), "default", torch_device="cpu")
        # PEFT saves resized embeddings more than once, and reads one copy.
        strays = [name for name in report.unexpected_keys if not re.search("modules_to_save|original_module", name)]
        if strays or report.missing_keys:
            lack = f"{'the base' if strays else 'the adapter'} lacks {listing(strays or report.missing_keys, 2)}"
            raise BitpressError(f"{self.adapter.name} does not fit its base: {lack}. Check --base.")
        adapted: dict[str, nn.Module] = {}
        for path, module in wrapped.get_base_model().named_modules(remove_duplicate=False):
            filled = any(not _is_blank(parameter) for parameter in module.parameters(recurse=False))  # a trained bias
            inside = any(path.rsplit(".", depth)[0] in adapted for depth in range(1, path.count(".") + 1))
            if not inside and (filled or isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)):
                adapted[path] = module
        return {root + path: module for path, module in adapted.items()}

    def _owner(self, parameter: str) -> str | None:
        paths = (parameter.rsplit(".", depth)[0] for depth in range(1, parameter.count(".") + 1))
        return next((path for path in paths if path in self._adapted), None)

    def _untie_if_parted(self) -> None:
        """An adapter may change the embeddings and the head in different ways, and then they can share no tensor."""
        lazy = self._lazy
        for head, embedding in lazy.model.all_tied_weights_keys.items():
            if lazy.in_head(head) and (self._owner(head) or self._owner(embedding)):
                stored = lazy.origins[embedding][0].name
                self.specs[head], self._parameter_of[head] = self.specs[stored], head
                if self.same(head, stored):
                    del self.specs[head], self._parameter_of[head]
                    continue
                for part in (self.config, self.config.get("text_config", {})):
                    part["tie_word_embeddings"] = False
                write_json(self.location.folder / "config.json", self.config)

    @torch.no_grad()
    def _merge(self, parameter: str) -> Tensors:
        """The tensors that the source has for one parameter."""
        lazy, path = self._lazy, self._owner(parameter)
        if path is None:  # a head that is parted from its embeddings
            return {parameter: self._of_base(parameter)}
        adapted, filled = self._adapted[path], {}
        for name, blank in (item for item in adapted.named_parameters() if _is_blank(item[1])):
            replaced = hasattr(adapted, "modules_to_save")  # by the adapter's own copy
            values = blank if replaced else nn.Parameter(self._of_base(f"{path}.{_WRAPPED.sub('', name)}"), False)
            filled[id(blank)] = values
        module: Any = deepcopy(adapted, filled)  # merging changes it, and a copy can be dropped afterwards
        with _from_peft(self.adapter.name):
            if hasattr(module, "unload_and_optionally_merge_module"):
                module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
            elif hasattr(module, "base_layer"):
                module.merge()
                module = module.get_base_layer()
        values = module.get_parameter(parameter.removeprefix(f"{path}.")).detach()
        if values.shape != (wanted := lazy.model.get_parameter(parameter).shape):
            raise BitpressError(f"The adapter's {parameter} is {list(values.shape)}, not {list(wanted)}. Check --base.")
        if (origin := lazy.origins[parameter][0]).part is None:
            return {origin.name: values, parameter: values}
        return revert_weight_conversion(lazy.model, {parameter: values})

    def _of_base(self, parameter: str) -> Tensor:
        origins = self._lazy.origins[parameter]
        tensors = self.base.read(origin.name for origin in origins)
        return tensors[origins[0].name] if origins[0].part is None else self._lazy.converted(parameter, tensors)


def _is_blank(values: Tensor) -> bool:
    return not any(values.stride())


def _check_mergeable(name: str, settings: dict[str, Any]) -> None:
    if setting := next((key for key in _UNMERGEABLE if settings.get(key)), None):
        raise BitpressError(
            f"{name} is an adapter that cannot be merged into weights, as it has {setting}. "
            "Quantize its base, and serve the adapter on that."
        )
    if (begun := str(settings.get("init_lora_weights")).lower()).startswith(_CHANGES_BASE):
        raise BitpressError(
            f"{name} was begun with {begun}, which changes the base. Merge it with PEFT's merge_and_unload first."
        )


@contextmanager
def _from_peft(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of tied weights and the meta device, which we see to
            yield
    except Exception as error:  # its errors have no common base
        raise BitpressError(f"PEFT cannot merge {name} into its base ({gist(error)}). Check --base.") from error

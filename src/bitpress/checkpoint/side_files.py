"""Tells the files that a model needs beside its weights from whatever else lies in its folder, which may be private."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from .location import OTHER_WEIGHTS, Location, files_in, module_folders

# What loaders look for, in lower case. Paths are from the top of the folder.
_NEEDED = """
    tokenizer.json tokenizer_config.json tokenizer.model tokenizer.model.v* special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt tekken.json *.tiktoken tiktoken.model spiece.model sentencepiece*.model *.spm
    bpe.codes emoji.json chat_template.jinja chat_template.json additional_chat_templates/*.jinja
    generation_config.json *processor_config.json modules.json config_sentence_transformers.json sentence_*_config.json
    modeling_*.py modular_*.py configuration_*.py tokenization_*.py *processing_*.py
    feature_extraction_*.py *_parser.py .gitattributes
""".split()
_TERMS = "licen[cs]e* *[_.-]licen[cs]e *[_.-]licen[cs]e.* copying* notice* *use[_-]policy*".split()
# What a run writes anew, or what describes other weights.
_REPLACED = """
    config.json readme.md *.index.json quantize_config.json quantization_config.json *quant_config.json recipe.yaml
    recipe.toml smooth_info.json bitpress.json bitpress_report.* bitpress_smoothing.json adapter_config.json
""".split()
_OF_MODULES = ("*config.json", "model.safetensors", "pytorch_model.bin")  # in a module of sentence-transformers
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp")
_MOST_READ = 2**24  # bytes of a file that is searched for the names of others


class SideFiles(NamedTuple):
    needed: list[str]
    others: list[str]
    """Files that are not copied, other than weights and what a run writes anew."""

    def for_one_file(self) -> "SideFiles":
        """A model that has its config and tokenizer inside it needs only its terms, and the pictures on its card."""
        kept = [name for name in self.needed if _matches(name, _TERMS) or name.lower().endswith(_PICTURES)]
        return self._replace(needed=kept)


def side_files(location: Location, private: Collection[Path] = ()) -> SideFiles:
    """`private` files, resolved, stay behind whatever their names."""
    folder = location.folder
    names = [name for name in files_in(folder) if not _matches(name, [*OTHER_WEIGHTS, *_REPLACED], anywhere=True)]
    inside = tuple(f"{path}/" for path in module_folders(folder))
    modules = {name for name in files_in(folder) if name.startswith(inside) and _matches(name, _OF_MODULES, True)}
    names += modules
    public = (name for name in names if not any((folder / name).resolve().is_relative_to(one) for one in private))
    able = {name for name in public if belongs(location, name)}
    needed = {name for name in able if _matches(name, [*_NEEDED, *_TERMS]) or name in modules}
    unread = [*needed, "config.json", *(path.name for path in folder.iterdir() if path.name.lower() == "readme.md")]
    while unread:
        found = able.intersection(_named_in(folder, unread.pop())) - needed
        needed |= found
        unread += found
    return SideFiles(sorted(needed), sorted({*names} - needed))


def belongs(location: Location, name: str) -> bool:
    """A link may lead only to a file of its own name, or into a store such as the hub's cache."""
    path, folder = location.folder / name, location.folder.resolve()
    target, store = path.resolve(), (folder / "config.json").resolve().parent
    in_store = target.parent.name == "blobs" or target.parent == store != folder
    return path.is_file() and (target.name == path.name or in_store)


def _matches(name: str, patterns: Collection[str], anywhere: bool = False) -> bool:
    path = PurePosixPath(name.lower())
    return any(path.match(one) and (anywhere or len(path.parts) == 1 + one.count("/")) for one in patterns)


def _named_in(folder: Path, name: str) -> Iterator[str]:
    """The code that a config points to, what that code imports or opens, and the pictures on the card."""
    path, parent = folder / name, PurePosixPath(name).parent
    if not name.lower().endswith(("config.json", ".py", "readme.md")) or not path.is_file():
        return
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(_MOST_READ)
    if path.suffix == ".json":
        for entries in re.findall(r'"auto_map"\s*:\s*(\{.*?\}|\[.*?\])', text, re.DOTALL):
            yield from (f"{module}.py" for module in re.findall(r'"([\w/]+)\.\w+"', entries))
    elif path.suffix == ".py":
        modules = re.findall(r"^\s*from \.([\w.]+) import", text, re.MULTILINE)
        modules += re.findall(r"\w+", " ".join(re.findall(r"^\s*from \. import (.*)", text, re.MULTILINE)))
        stems = (parent / module.replace(".", "/") for module in modules)
        yield from (f"{stem}{end}" for stem in stems for end in (".py", "/__init__.py"))
        yield from (str(parent / file) for file in re.findall(r"""["'](\w[\w./-]*\.\w+)["']""", text))
    else:
        links = re.findall(r"""[("'](?:\./)?([\w./-]+)""", text)
        yield from (link for link in links if link.lower().endswith(_PICTURES))

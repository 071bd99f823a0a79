"""Whether an engine loads a checkpoint, on a given GPU and split so many ways.

`rules.toml` has what each engine refuses or misreads. `checked.toml` has what its own loader was seen to read right.
"""

import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...config.options import Options
from ...config.scheme_table import family
from ...config.schemes import Scheme
from ...errors import OptionError
from ...formats import FORMATS, Contents
from ...formats.base import Matrix
from ...model.architecture import Architecture
from ...model.siblings import is_expert, kind_of
from ...result import NOT_CHECKED
from ...runtime.progress import Progress

_DATA, CHECKED = (tomllib.loads(Path(__file__).with_name(x).read_text("utf-8")) for x in ("rules.toml", "checked.toml"))
VERSIONS: dict[str, str] = _DATA["versions"]
_BY_FLAG = {name.lower(): name for name in VERSIONS}


class Gpu(NamedTuple):
    name: str
    sm: int | None
    """None for a CPU."""
    gigabytes: float | None = None
    teraflops: float | None = None
    bandwidth: float | None = None


@dataclass(frozen=True)
class Serving:
    """Where the output is to run. A rule about something that is not given here does not apply."""

    engine: str | None = None
    gpu: Gpu | None = None
    tp: int | None = None
    ep: int | None = None
    size_bytes: int = 0
    """The size of the weights, for contents that have not been laid out."""

    @classmethod
    def of(cls, options: Options) -> Self:
        gpu = None if options.gpu is None else _find_gpu(options.gpu)
        return cls(_BY_FLAG.get(options.engine or ""), gpu, options.tp, options.ep)


def refusal(engine: str, format: str, contents: Contents, serving: Serving) -> str | None:
    """What keeps the engine from loading this, to follow 'does not load'."""
    if engine not in map(_engine_of, FORMATS[format].readers):
        return f"the {format} format"
    return next((reason for _, _, reason in _broken(engine, format, contents, serving)), None)


def support(reader: str, format: str, contents: Contents, serving: Serving) -> str | None:
    """None if no rule is against it and its loader has read such an output of this class. Otherwise the reason."""
    if reason := refusal(_engine_of(reader), format, contents, serving):
        return reason
    if contents.model.name in _DATA["checked"].get(reader, ()):
        return None
    engine = next((one for one in FORMATS[format].readers if _engine_of(one) == reader), reader)
    seen = CHECKED.get(engine, {"tried": [], "untried": {}})
    untried = seen["untried"].get(contents.model.name, seen["tried"])
    return None if features(format, contents) <= {*seen["tried"]} - {*untried} else NOT_CHECKED


def is_checked(engine: str, contents: Contents) -> bool:
    """Whether its loader has been tried on this class at all."""
    return contents.model.name in CHECKED.get(engine, {}).get("untried", ())


def features(format: str, contents: Contents) -> set[str]:
    """The traits of an output that make a loader run different code."""
    found = {f"{format} {_variant(scheme)}" for scheme in contents.distinct}
    extras = {
        "experts": contents.of_experts,
        "skipped linears": any(contents.of_experts or not is_expert(name) for name in contents.skipped),
        "no expert quantized": not contents.of_experts and any(map(is_expert, contents.skipped)),
        "several schemes": len(contents.distinct) > 1,
        "KV-cache scales": contents.kv_cache,
        **dict.fromkeys(contents.outside.values(), True),
    }
    return found | {f"{format} with {name}" for name, present in extras.items() if present}


def readers(format: str, contents: Contents, serving: Serving) -> dict[str, str | None]:
    """The engines that read the format, the usual one first, each with its `support`."""
    # A GPU and a split that were given for one engine say nothing of how another would be run.
    asked = {name: serving.engine in (None, _engine_of(name)) for name in FORMATS[format].readers}
    return {name: support(name, format, contents, serving if own else Serving()) for name, own in asked.items()}


def usual_reader(format: str) -> str:
    return _engine_of(FORMATS[format].readers[0])


def to_leave(engine: str, format: str, contents: Contents) -> dict[tuple[str, Scheme], str]:
    """The kinds of matrix that the engine reads only in floating point, each with what it would not load."""
    broken = _broken(engine, format, contents, Serving())
    return {
        (kind_of(matrix.name), matrix.scheme): reason
        for rule, matrix, reason in broken
        if rule.get("leave") and not matrix.outside
    }


def to_add(engine: str, model: Architecture) -> list[dict[str, Any]]:
    """The entries for matrices that we would leave, but that the engine reads only quantized."""
    entries = (entry for entry in _DATA["quantized_too"] if engine in entry["read_from"])
    return [entry for entry in entries if _meets(model.name, entry.get("architecture", model.name))]


def announce(format: str, contents: Contents, serving: Serving, progress: Progress) -> None:
    """Warns of engines that would load wrong numbers, and of the format's usual one if it would load none."""
    for engine in dict.fromkeys(map(_engine_of, FORMATS[format].readers)):
        broken = _broken(engine, format, contents, serving)
        worth_saying = (why for rule, _, why in broken if rule.get("misreads") or engine == usual_reader(format))
        if reason := next(worth_saying, None):
            remedy = " In Python, use bitpress.load." if engine == "transformers" else ""
            progress.warn(f"{engine} does not load {reason}.{remedy}")


def server_command(supported: Mapping[str, str | None], options: Options) -> list[str]:
    """The command for the engine that was asked for, or else for the first that loads it or is not checked."""
    asked = Serving.of(options).engine
    able = [name for wanted in (None, NOT_CHECKED) for name, why in supported.items() if why == wanted]
    engine = asked or next((name for name in able if name in _DATA["servers"]), None)
    if engine not in able or (words := _DATA["servers"].get(engine)) is None:
        return []
    flags = [words[name].format(value) for name in words if name != "command" and (value := getattr(options, name))]
    return " ".join([words["command"], *flags]).split()


def _broken(
    engine: str, format: str, contents: Contents, serving: Serving
) -> Iterator[tuple[dict[str, Any], Matrix, str]]:
    """Each rule that is against a matrix, with its reason."""
    every = [(matrix, {"format": format, **facts}) for matrix, facts in _facts(engine, contents, serving)]
    for rule in (rule for rule in _DATA["rule"] if engine in rule["read_from"]):
        for matrix, facts in every:
            applies = all(_meets(facts[key], wanted) for key, wanted in rule.get("when", {}).items())
            needs = (facts[key] is None or _meets(facts[key], wanted) for key, wanted in rule.get("needs", {}).items())
            if applies and not ("needs" in rule and all(needs)):
                yield rule, matrix, rule["refuses"].format_map(facts)


def _variant(scheme: Scheme) -> str:
    settings = scheme.settings()
    words = [family(scheme.name), f"per {scheme.weight_scales}", "asymmetric" * scheme.asymmetric]
    return " ".join(filter(None, [*words, str(settings["activations"]) if scheme.activations else ""]))


def _facts(engine: str, contents: Contents, serving: Serving) -> Iterator[tuple[Matrix, dict[str, Any]]]:
    """For each kind of matrix, all that a rule can ask. Sizes are those on one GPU."""
    tp, ep, gpu, (heads, kv_heads) = serving.tp or 1, serving.ep or 1, serving.gpu, contents.model.heads
    each = (contents.size_bytes or serving.size_bytes) / max(tp, ep)
    room = gpu.gigabytes if gpu and (serving.tp or serving.ep) else None
    shared = {
        "dtype": str(contents.dtype).removeprefix("torch."),
        "architecture": contents.model.name,
        "experts_as": contents.model.experts_as,
        "plain_experts_lost": contents.model.plain_experts_lost,
        "rearranged": contents.model.rearranged,
        "kv_cache": contents.kv_cache,
        "skips": bool(contents.skipped),
        "skips_experts": any(map(is_expert, contents.skipped)),
        "act_order": contents.act_order,
        "experts_alike": len(contents.of_experts) < 2,
        "sm": gpu and gpu.sm,
        "on_cpu": gpu is not None and gpu.sm is None,
        "tp": tp,
        "ep": ep,
        "heads": heads,
        "kv_heads": kv_heads,
        "whole_heads": not heads % tp and not (kv_heads % tp and tp % kv_heads),
        "whole_experts": not contents.model.experts % ep,
        "gigabytes": each / 1e9,
        "fits": room and each <= room * 2**30,
    }
    for matrix in contents.matrices:
        ways = max(1, tp // ep) if is_expert(matrix.name) else tp
        if "shared_expert" in matrix.name and engine in _DATA["splitting"]["fit_shared_experts"]:
            ways = _most_ways(matrix, ways, kv_heads)
        scheme = matrix.scheme
        own = {
            "name": matrix.name,
            "part": matrix.name.rpartition(".")[2],
            "scheme": family(scheme.name),
            "expert": is_expert(matrix.name),
            "bits": scheme.bits,
            "outside": matrix.outside or False,
        }
        yield matrix, shared | scheme.settings() | own | _split(matrix, ways, kv_heads)


def _split(matrix: Matrix, ways: int, kv_heads: int) -> dict[str, Any]:
    how, grid, first = _DATA["splitting"], matrix.scheme.grid, next(iter(matrix.outputs))
    ways = 1 if first in how["never"] else ways
    if first in how["by_input"]:
        outputs, inputs = [float(count) for count in matrix.outputs.values()], matrix.inputs / ways
        split, multiple = inputs, max(grid.group_size, 1)
    else:  # with more GPUs than key heads, each gets a copy of one
        kv_ways = min(ways, kv_heads or ways)
        outputs = [count / (kv_ways if part in how["by_kv_head"] else ways) for part, count in matrix.outputs.items()]
        inputs, split, multiple = matrix.inputs, outputs[0], max(grid.height, 1)
    return {
        "inputs": inputs,
        "outputs": sum(outputs),
        "leading_outputs": math.gcd(*map(int, outputs[:-1])),
        "ways": ways,
        "split": split,
        "multiple": multiple,
        "whole_groups": ways == 1 or not split % multiple,
    }


def _most_ways(matrix: Matrix, ways: int, kv_heads: int) -> int:
    return next(n for n in range(ways, 0, -1) if not ways % n and _split(matrix, n, kv_heads)["whole_groups"])


def _meets(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return value is not None and value >= wanted.get("least", 0) and not value % wanted.get("multiple", 1)
    return value in wanted if isinstance(wanted, list) else value == wanted


def _engine_of(reader: str) -> str:
    return reader.partition(" with ")[0]


def _find_gpu(text: str) -> Gpu:
    plain = re.sub(r"NVIDIA|GEFORCE|TESLA|SXM\d?|PCIE|80GB|HBM3E?|[\W_]", "", text.upper())
    for name, numbers in _DATA["gpus"].items():
        if plain == name.replace("-", ""):
            return Gpu(name, *numbers)
    if plain == "CPU":
        return Gpu("cpu", None)
    if found := re.fullmatch(r"SM(\d{2,3})", plain):
        return Gpu(f"sm{found[1]}", int(found[1]))
    raise OptionError(
        f"--gpu is {text!r}; choose one of {', '.join(_DATA['gpus'])}, cpu, or a capability such as sm90."
    )

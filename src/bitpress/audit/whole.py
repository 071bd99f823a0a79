"""A checkpoint as a whole: tensors that are missing or stray, and linears that disagree with one another."""

import re
from collections.abc import Iterator, Mapping
from statistics import median_low

from ..checkpoint.source import Stored, is_sound
from ..config.schemes import make_scheme
from ..evaluation.decoded import Decoded
from ..formats.reader import QuantizedCheckpoint
from ..model.siblings import fused_name, kind_of, matrix_name
from ..planning.engines import to_leave, usual_reader
from ..planning.plan import describe
from ..result import Finding
from .linears import Summary

MAPPED_FROM = 2**26  # bytes; each mapping reads the file's header anew
STRAY_SIZE = 40  # times that of the same projection in other layers

# Tensors that sound checkpoints have and transformers does not load.
_UNUSED = r"(^|\.)(mtp|visual|vision_\w+)\.|inv_freq$|position_ids$|\.(attn|attention)\.(masked_)?bias$"


def against_model(stored: QuantizedCheckpoint, model: Decoded, source: Stored | None) -> Iterator[Finding]:
    lazy, format, strays = model.lazy, stored.format, set(model.strays)
    for name in model.missing():
        module = name.removesuffix(".weight")
        rest = {stray for stray in strays if stray.startswith(f"{module}.")}
        strays -= rest
        yield Finding(f"{module}.{format.marker}" if rest else name, "is missing.")

    unused = re.compile("|".join([_UNUSED, *(lazy.model._keys_to_ignore_on_load_unexpected or ())]))
    for name in sorted(strays):
        beyond = (lazy.block_of(lazy.renamed(name)) or 0) >= len(lazy.blocks)  # layers that predict further tokens
        excused = unused.search(name) or (beyond and lazy.setting("num_nextn_predict_layers", "num_mtp_layers"))
        if not (excused or (source and name in source.specs)):
            yield Finding(name, "is stray: the model has no place for it.")
    if source is not None:
        for name in sorted(source.specs.keys() - model.stored_as.keys() - stored.specs.keys()):
            further = "mtp" in name.split(".") or (lazy.block_of(name) or 0) >= len(lazy.blocks)
            if further and name.removesuffix(".weight") not in stored.linears:
                yield Finding(name, "is missing, though the source has it.")

    # A config may spell a module as the checkpoint does, or as transformers does.
    spellings = {name: linear.module for linears in model.blocks for linear, name in linears.items()}
    for name in filter(lazy.in_head, lazy.origins if format.lists_head else ()):
        own = name if name in lazy.tied else model.stored_as.get(lazy.origins[name][0].name, name)
        spellings[own.rpartition(".")[0]] = name.rpartition(".")[0]
    excused_floats = _left_by_class(stored, model)
    for name, module in spellings.items():
        declared = [format.declared(stored.quantization, one) is not None for one in (name, module)]
        if name in stored.linears:
            if not any(declared):
                yield Finding(name, "is quantized, but the config says that it is not.")
        elif f"{name}.weight" in stored.specs and stored.specs[f"{name}.weight"].dtype.itemsize == 1:
            yield Finding(f"{name}.{format.marker}", "is missing.")
        elif all(declared) and name not in excused_floats and not format.takes_any_mix:
            yield Finding(name, "is in floating point, but the config says that it is quantized.")
    for name, own in model.stored_as.items():
        wanted, found = lazy.source.specs.get(name), stored.specs.get(own)
        if wanted and found and own.removesuffix(".weight") not in stored.linears and found.shape != wanted.shape:
            yield Finding(own, f"is {list(found.shape)}, but the config implies {list(wanted.shape)}.")


def _left_by_class(stored: QuantizedCheckpoint, model: Decoded) -> set[str]:
    """Where a format has no list of exceptions, its engine's class decides what is in floating point."""
    if (format := stored.format).skips:
        return set()
    scheme = make_scheme(format.holds[0])
    contents = describe(model.lazy, model.linears, dict.fromkeys(model.linears, scheme), [], stored.dtype, False)
    kinds = {kind for kind, _ in to_leave(usual_reader(format.name), format.name, contents)}
    return {name for block in model.blocks for linear, name in block.items() if kind_of(linear.name) in kinds}


def unquantized(stored: QuantizedCheckpoint) -> Iterator[Finding]:
    for name in stored.others:
        if not is_sound(stored.read([name], mapped=stored.specs[name].nbytes > MAPPED_FROM)[name]):
            yield Finding(name, "holds NaN or infinity.")
    for name, scale in stored.read(stored.kv_scales).items():
        if not ((scale.float() > 0) & scale.float().isfinite()).all():
            yield Finding(name, "is no positive number.")
    said = stored.quantization.get("kv_cache_scheme") or stored.quantization.get("kv_cache_quant_algo")
    if stored.kv_scales and not said:
        yield Finding(stored.kv_scales[0], "is stray: the config has no quantized cache.")
    if isinstance(said, dict) and not said.get("dynamic") and not stored.kv_scales and stored.format.lists_head:
        yield Finding("kv_cache_scheme", "is in the config, but there are no scales for the cache.")


def among_linears(stored: QuantizedCheckpoint, seen: Mapping[str, Summary]) -> Iterator[Finding]:
    if not stored.format.takes_any_mix:
        yield from _among_siblings(stored, seen)
    sizes: dict[str, list[float]] = {}
    for name, own in seen.items():
        sizes.setdefault(_role(name), []).append(own.size)
    usual = {role: median_low(found) for role, found in sizes.items()}
    for name, own in seen.items():
        if own.size > STRAY_SIZE * usual[_role(name)] > 0:
            yield Finding(
                f"{name}.{stored.format.marker}", f"makes weights over {STRAY_SIZE} times those of other layers."
            )


def _among_siblings(stored: QuantizedCheckpoint, seen: Mapping[str, Summary]) -> Iterator[Finding]:
    fused: dict[str, str] = {}
    matrices: dict[str, str] = {}
    for name, own in seen.items():
        first = fused.setdefault(fused_name(name), name)
        if len({(one.scheme.name, one.scheme.grid.group_size) for one in (own, seen[first])}) > 1:
            yield Finding(name, "has another scheme than a sibling that engines fuse it with.")
        first = matrices.setdefault(matrix_name(name), name)
        for what in sorted(own.shared.keys() | seen[first].shared.keys()):
            if own.shared.get(what) != seen[first].shared.get(what):
                yield Finding(
                    name, f"has another {what} than its sibling {first.rpartition('.')[2]}; engines keep one."
                )
    for name in stored.left():
        if fused_name(name) in fused:
            yield Finding(name, "is in floating point, but engines fuse it with siblings that are quantized.")


def against_embeddings(stored: QuantizedCheckpoint, model: Decoded, seen: Mapping[str, Summary]) -> Iterator[Finding]:
    """Scales that are all off by one factor agree with each other, but not with the matrices that have none."""
    lazy, sizes = model.lazy, []
    ends = [lazy.model.get_input_embeddings(), lazy.head]
    for path, module in lazy.model.named_modules():
        origins = lazy.origins.get(f"{path}.weight") if any(module is end for end in ends) else None
        if origins and (own := model.stored_as.get(origins[0].name)) in stored.others:
            rows = stored.read_part(own, slice(None, None, -(-stored.specs[own].shape[0] // 64)))
            sizes.append(rows.float().abs().mean(1).quantile(0.75).item())  # rows of unused tokens may be zero
    usual = median_low(one.size for one in seen.values())
    if sizes and not min(sizes) / STRAY_SIZE <= usual <= max(sizes) * STRAY_SIZE:
        how = "smaller" if usual < min(sizes) else "larger"
        yield Finding("scales", f"make the weights over {STRAY_SIZE} times {how} than the embeddings' and the head's.")


def _role(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)

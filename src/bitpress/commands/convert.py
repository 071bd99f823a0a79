"""`bitpress.convert`: the same codes and scales in another format, or a refusal."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor

from .. import __version__
from ..checkpoint import Spec, rescaling
from ..checkpoint.card import conversion_card
from ..checkpoint.journal import Json
from ..checkpoint.location import locate
from ..checkpoint.output import claim
from ..checkpoint.side_files import side_files
from ..config.options import CONVERT_OPTIONS, FormatName, Options, StrPath, expanded, parse_size
from ..config.schemes import Scheme
from ..errors import BitpressError, OptionError
from ..evaluation.decoded import Decoded
from ..formats import FORMATS, Contents, Format, check_contents
from ..formats.reader import QuantizedCheckpoint
from ..grids import IntGrid, Quantized
from ..loading.adapters import rescaled_in
from ..model.architecture import architecture_of
from ..model.lazy import loaded_names
from ..model.siblings import is_expert, matrix_name
from ..pipeline.configs import write_configs
from ..planning import engines
from ..result import Converted, Rewritten
from ..runtime.progress import Progress
from . import only, running
from .adapter import rewrite_adapter


@overload
def convert(checkpoint: StrPath, out: StrPath, *, format: FormatName, **options: Any) -> Converted: ...


@overload
def convert(checkpoint: StrPath, out: StrPath, *, for_: StrPath, **options: Any) -> Rewritten: ...


def convert(
    checkpoint: StrPath, out: StrPath, *, format: FormatName | None = None, for_: StrPath | None = None, **options: Any
) -> Converted | Rewritten:
    """Repack a quantized `checkpoint`, a hub id or a folder, in another `format`. Nothing is rounded again.

    With `for_` instead, `checkpoint` is a LoRA adapter, and is rewritten to fit the quantized model that `for_` names.
    """
    began, folder = time.monotonic(), expanded(out)
    if (format is None) == (for_ is None):
        raise OptionError("Give either --format, to repack a checkpoint, or --for, to fit an adapter to one.")
    chosen = only(("format", *CONVERT_OPTIONS), options | {"format": format})
    if for_ is not None:
        return replace(rewrite_adapter(checkpoint, folder, for_, chosen), seconds=time.monotonic() - began)
    assert format is not None
    with running(chosen, folder) as progress:
        progress.phase("Reading the checkpoint")
        location = locate(checkpoint, chosen.revision)
        with claim(folder, location.folder) as output:
            source, target = QuantizedCheckpoint(location), FORMATS[format]()
            if target.name == source.format.name:
                raise OptionError(f"{location.name} is already in the {format} format.")
            contents = _with_model(_survey(source, target, progress), source, chosen)
            check_contents(target, contents)
            shapes, refusals = contents.shapes, engines.readers(target.name, contents, engines.Serving())
            engines.announce(target.name, contents, engines.Serving(), progress)

            copies, kv_scales = source.others, _kv_scales(source, target)
            layout = {name: Spec.of(x) for name, x in kv_scales.items()}
            layout |= {name: source.specs[name] for name in copies}
            layout |= target.layout_of(contents)
            size = sum(spec.nbytes for spec in layout.values())
            origin = {"name": location.name, "identity": source.identity()}
            job: Json = {
                "bitpress": __version__,
                "source": origin,
                "recipe": {"format": format},
                "data": [],
                "tokens": None,
            }
            container = target.container(output.staging, layout, parse_size(chosen.max_shard_size))
            output.check_room(size)
            output.begin(job, container, chosen.overwrite)
            output.copy_files(location.folder, side_files(location), progress.note)
            container.write(kv_scales)
            progress.phase("Repacking", total=len(copies) + len(shapes))
            for name in copies:
                container.write(source.read([name]))
                progress.advance(1)
            for count, tensors in _repack(source, target, contents):
                container.write(tensors)
                progress.advance(count)
            container.finish()

            write_configs(output.staging, source, target, contents, {})
            if (rescaled := rescaled_in(location)) is not None:
                rescaling.write(output.staging, *rescaling.encode(rescaled))
            result = Converted(Path(), source.format.name, target.name, len(shapes), size, refusals)
            output.publish(job | {"converted": result.to_dict()}, conversion_card(location, result))
    return replace(result, out=folder, seconds=time.monotonic() - began)


def _repack(source: QuantizedCheckpoint, target: Format, contents: Contents) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Every linear is read back from its new tensors, so nothing lossy can pass, whatever the cause."""
    matrices: dict[str, list[str]] = {}
    for name in contents.schemes:
        matrices.setdefault(matrix_name(name), []).append(name)
    config = target.config(contents)
    for names in matrices.values():
        encoded = {}
        for name in names:
            scheme, weight = contents.schemes[name], source.linear(name)[1]
            if target.has_input_factor(scheme) and weight.input_factor is None:
                weight = replace(weight, input_factor=torch.ones(weight.shape[1]))
            encoded[name] = target.encode(replace(weight, grid=scheme.grid), scheme, contents.dtype)
            if lost := _difference(weight, target.decode(encoded[name], scheme, config)):
                raise BitpressError(f"--format {target.name} cannot hold the {lost} of {name} exactly. Choose another.")
        target.reconcile(list(encoded.values()))
        yield len(names), {f"{name}.{part}": x for name, parts in encoded.items() for part, x in parts.items()}


def _difference(old: Quantized, new: Quantized) -> str | None:
    """A static scale counts by its effect, as one format merges it into the other scales."""

    def effects(weight: Quantized) -> dict[str, Tensor]:
        step = 1 if weight.input_scale is None else weight.input_scale
        factor = torch.ones(weight.shape[1]) if weight.input_factor is None else weight.input_factor
        return {"zero points": weight.zeros.float(), "input scales": factor / step, "scales": weight.scales * step}

    for (what, before), after in zip(effects(old).items(), effects(new).values(), strict=True):
        if not torch.allclose(before, after, rtol=2**-21, atol=0):  # a reciprocal may cost the last bit of a float32
            return what
    return None if torch.equal(old.codes, new.codes) else "codes"


def _survey(source: QuantizedCheckpoint, target: Format, progress: Progress) -> Contents:
    """Reads everything once: only the numbers tell whether zero points are needed, and how wide the scales must be."""
    schemes, shapes, centred, narrow = {}, {}, True, True
    progress.phase("Checking the linears", total=len(source.linears))
    for name in source.linears:
        schemes[name], weight = source.linear(name)
        shapes[name] = weight.shape
        if weight.places is not None:
            raise BitpressError(
                f"{name} has groups that are scattered by act-order (desc_act), which cannot be repacked."
            )
        if weight.offsets is not None:
            raise BitpressError(f"{name} has free offsets, which only its own format holds. Quantize the source anew.")
        floats = (x for x in (weight.scales, weight.input_scale) if x is not None)
        narrow &= all(torch.equal(x.to(source.dtype).float(), x) for x in floats)
        if isinstance(grid := weight.grid, IntGrid):
            centred &= bool((weight.zeros == grid.middle).all())
            if (weight.scales < 0).any() and (objection := target.objection(_signed(schemes[name]), shapes[name])):
                raise BitpressError(f"--format {target.name} cannot hold {name}, which has {objection.split(';')[0]}.")
        progress.advance(1)
    scale_dtype = target.scale_dtypes[0] or (source.dtype if narrow else torch.float32)
    for name, scheme in schemes.items():
        grid = replace(scheme.grid, symmetric=centred) if isinstance(scheme.grid, IntGrid) else scheme.grid
        schemes[name] = replace(scheme, grid=grid, scale_dtype=scale_dtype)

    left, kinds = source.left(), {matrix_name(name).rpartition(".")[2] for name in schemes}
    skipped = [name for name in left if matrix_name(name).rpartition(".")[2] in kinds or is_expert(name)]
    spellings = loaded_names(source, [*left, *schemes])
    left = list(dict.fromkeys([*left, *map(spellings.__getitem__, left)]))
    return Contents(schemes, left, source.dtype, spellings, skipped, bool(source.kv_scales), shapes)


def _with_model(contents: Contents, source: QuantizedCheckpoint, options: Options) -> Contents:
    """Nothing is known of a model that brings code which we may not run."""
    try:
        model = Decoded.alone(source, options)
    except BitpressError:
        return contents
    quantized = {linear for block in model.blocks for linear, name in block.items() if name in source.linears}
    return replace(contents, model=architecture_of(model.lazy, model.linears, quantized), outside=model.outside)


def _signed(scheme: Scheme) -> Scheme:
    assert isinstance(scheme.grid, IntGrid)
    return replace(scheme, grid=replace(scheme.grid, symmetric=True, signed_scales=True))


def _kv_scales(source: QuantizedCheckpoint, target: Format) -> dict[str, Tensor]:
    renamed = {}
    for name, scale in source.read(source.kv_scales).items():
        if scale.numel() != 1:
            raise BitpressError(f"{name} is a scale for each head, which --format {target.name} cannot hold.")
        for old, new in zip(source.format.kv_scales or (), target.kv_scales or (), strict=True):
            if name.endswith(old):
                renamed[name.removesuffix(old) + new] = target.encode_kv_scale(scale.float().view(()), torch.float32)
    return renamed

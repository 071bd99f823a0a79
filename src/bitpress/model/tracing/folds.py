"""Finds by experiment what can absorb a smoothing factor, in any architecture.

A linear's input channels can be divided by a factor, and its columns multiplied by it, if something upstream can do the
dividing: a norm, or another linear's rows. To find out, we replay a block with one such producer scaled.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .probe import Diverged, Probe, bias_name

# Trial gains are powers of two below 2**BASE. They are exact in every type, and large enough to run into any clamp.
BASE = 8


@dataclass(frozen=True, eq=False)
class Fold:
    """Parameters are named as by the `Probe`."""

    producer: str
    offset: int | None
    """For a norm, what it adds to its weight before it multiplies. None for a linear."""
    outputs: int
    consumers: frozenset[str]
    channels: Tensor
    """`[in]`: the output of the producer that each input of the consumers is proportional to."""

    def tie(self, factor: Tensor) -> Tensor:
        """Make factors `[any, in]` equal on the inputs that come from one output, as grouped heads do."""
        logs = torch.nn.functional.pad(factor.log().T, (0, 1), value=1)  # the last column counts them
        sums = logs.new_zeros(self.outputs, logs.shape[1]).index_put_((self.channels,), logs, accumulate=True)
        return (sums[:, :-1] / sums[:, -1:]).T[:, self.channels].exp()

    def divisors(self, factor: Tensor) -> Tensor:
        """What to divide each output of the producer by. `factor` is `[..., in]`."""
        return factor.new_ones(*factor.shape[:-1], self.outputs).index_copy_(-1, self.channels, factor)


class _Division(NamedTuple):
    """Of each output of a producer. `offset` is as in `Fold`."""

    producer: str
    offset: int | None
    divisors: Tensor


def divide_norm(weight: Tensor, offset: int, divisors: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The norm's new weight in `dtype`, and what it really divides by once rounded. With `1 + w` that may differ."""
    gain = weight.float() + offset
    stored = (gain / divisors - offset).to(dtype)
    really = gain / (stored.float() + offset)
    sound = really.isfinite() & (really > 0)
    return torch.where(sound, stored, weight.to(dtype)), torch.where(sound, really, 1)


def find_folds(probe: Probe) -> list[Fold]:
    outputs = {product.parameter: product.output.shape[-1] for product in probe.products}
    trials: list[tuple[str, int | None, int]] = [
        (name, offset, len(parameter))
        for name, parameter in probe.parameters.items()
        if parameter.dim() == 1 and name.endswith("weight") and "*" not in name
        for offset in (0, 1)
    ]
    trials += [(name, None, size) for name, size in outputs.items() if name not in probe.foreign_bias]
    folds: list[Fold] = []
    for trial in trials:
        with suppress(Diverged):
            found = next((fold for fold in _guesses(probe, *trial) if confirms(probe, fold)), None)
            if found and not any(found.consumers & fold.consumers for fold in folds):
                folds.append(found)
    return folds


def confirms(probe: Probe, *folds: Fold) -> bool:
    # Idle matrices, such as experts for images, may read a norm too, and would not be seen to.
    widths = {len(fold.channels) for fold in folds if fold.offset is not None}
    if any(widths.intersection(probe.parameters[name].shape[-2:]) for name in probe.idle):
        return False
    # Neighbours, and channels a power of two apart, mostly get different gains, and each gets a large one once.
    digits = {fold: fold.channels * 5 % 67 % BASE for fold in folds}
    trials = ({fold: 0.5 ** (BASE - 1 - x if flipped else x) for fold, x in digits.items()} for flipped in (0, 1))
    return all(holds(probe, factors) for factors in trials)


def holds(probe: Probe, factors: Mapping[Fold, Tensor]) -> bool:
    """Whether, with these factors folded, every linear gets what it got before and the block gives what it gave."""
    try:
        divisions = (_Division(fold.producer, fold.offset, fold.divisors(x)) for fold, x in factors.items())
        applied, inputs, results = _divided(probe, *divisions)
    except Diverged:
        return False
    tolerance = max([1e-3, *(4 * torch.finfo(x.dtype).eps for x in inputs.values())])
    for fold in factors:
        inputs |= {
            name: inputs[name] * applied[fold.producer][fold.channels] for name in inputs.keys() & fold.consumers
        }
    pairs = [*((x, probe.inputs[name]) for name, x in inputs.items()), *zip(results, probe.results, strict=True)]
    if any(found.shape != wanted.shape for found, wanted in pairs):
        return False
    return bool(torch.stack([_close(*pair, tolerance).to(results[0].device) for pair in pairs]).all())


def _guesses(probe: Probe, producer: str, offset: int | None, outputs: int) -> Iterator[Fold]:
    every = torch.arange(outputs, device=probe.parameters[producer].device)

    def changed(place: int) -> dict[str, Tensor]:
        """Each output is multiplied by 2 to the power of one digit of its number."""
        _, inputs, _ = _divided(probe, _Division(producer, offset, 0.5 ** (every // place % BASE)))
        return {name: x for name, x in inputs.items() if not torch.equal(x, probe.inputs[name])}

    consumers = frozenset(changed(1))
    widths = {probe.inputs[name].shape[1] for name in consumers}
    if len(widths) != 1 or producer in consumers:
        return
    width, reader = widths.pop(), min(consumers)
    if outputs in (width, 2 * width):  # all of it, or one half of a fused gate and up
        yield from (Fold(producer, offset, outputs, consumers, part) for part in every.split(width))

    # The first token attends to itself alone, so its input shows the gains of the values whatever the keys do.
    before, channels, place = probe.inputs[reader][0], torch.zeros(width, device=every.device), 1
    while place < outputs:
        channels += place * (changed(place).get(reader, before[None])[0] / before).log2().round()
        place *= BASE
    if ((channels >= 0) & (channels < outputs)).all():
        yield Fold(producer, offset, outputs, consumers, channels.long())


def _divided(probe: Probe, *divisions: _Division) -> tuple[dict[str, Tensor], dict[str, Tensor], list[Tensor]]:
    """A replay with the producers' outputs divided. Returns the divisors as applied, the inputs and the results."""
    swaps, applied = {}, {}
    for producer, offset, divisors in divisions:
        if offset is not None:
            weight = probe.parameters[producer]
            swaps[weight], divisors = divide_norm(weight, offset, divisors, weight.dtype)
            if (bias := probe.parameters.get(bias_name(producer))) is not None:
                swaps[bias] = (bias / divisors).to(bias)
        applied[producer] = divisors
    return applied, *probe.replay({name: partial(torch.div, other=x) for name, x in applied.items()}, swaps)


def _close(found: Tensor, wanted: Tensor, tolerance: float) -> Tensor:
    """Compares channel by channel, so that a few large ones cannot hide the others."""
    same = (found == wanted).all()
    if not wanted.is_floating_point() or not wanted.dim():
        return same
    found, wanted = (x.reshape(-1, x.shape[-1]).float() for x in (found, wanted))
    sizes = wanted.norm(dim=0)
    return same | ((found - wanted).norm(dim=0) <= tolerance * (sizes + sizes.mean())).all()

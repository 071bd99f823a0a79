"""Finds by experiment what can absorb a smoothing factor, in any architecture.

A linear's input channels can be divided by a factor, and its columns multiplied by it, if something upstream can do the
dividing: a norm, or another linear's rows. To find out, we replay a block with one such producer scaled.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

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
        sums = factor.new_zeros(self.outputs, len(factor)).index_put_((self.channels,), factor.log().T, accumulate=True)
        return (sums.T / self.channels.bincount(minlength=self.outputs))[:, self.channels].exp()

    def divisors(self, factor: Tensor) -> Tensor:
        """What to divide each output of the producer by."""
        return factor.new_ones(self.outputs).index_put_((self.channels,), factor)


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


def confirms(probe: Probe, fold: Fold) -> bool:
    # Idle matrices, such as experts for images, may read a norm too, and would not be seen to.
    if fold.offset is not None and any(len(fold.channels) in probe.parameters[name].shape[-2:] for name in probe.idle):
        return False
    # Neighbours, and channels a power of two apart, mostly get different gains, and each gets a large one once.
    digits = fold.channels * 5 % 67 % BASE
    return holds(probe, fold, 0.5**digits) and holds(probe, fold, 0.5 ** (BASE - 1 - digits))


def holds(probe: Probe, fold: Fold, factor: Tensor) -> bool:
    """Whether, with this factor folded, every linear gets what it got before and the block gives what it gave."""
    try:
        divisors, inputs, results = _divided(probe, fold.producer, fold.offset, fold.divisors(factor))
    except Diverged:
        return False
    tolerance = max([1e-3, *(4 * torch.finfo(x.dtype).eps for x in inputs.values())])
    undone = {name: x * divisors[fold.channels] if name in fold.consumers else x for name, x in inputs.items()}
    pairs = [*((x, probe.inputs[name]) for name, x in undone.items()), *zip(results, probe.results, strict=True)]
    return all(_close(*pair, tolerance) for pair in pairs)


def _guesses(probe: Probe, producer: str, offset: int | None, outputs: int) -> Iterator[Fold]:
    every = torch.arange(outputs, device=probe.parameters[producer].device)

    def changed(place: int) -> dict[str, Tensor]:
        """Each output is multiplied by 2 to the power of one digit of its number."""
        _, inputs, _ = _divided(probe, producer, offset, 0.5 ** (every // place % BASE))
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


def _divided(
    probe: Probe, producer: str, offset: int | None, divisors: Tensor
) -> tuple[Tensor, dict[str, Tensor], list[Tensor]]:
    """A replay with the producer's outputs divided. Returns the divisors as applied, the inputs and the results."""
    swaps = {}
    if offset is not None:
        weight = probe.parameters[producer]
        swaps[weight], divisors = divide_norm(weight, offset, divisors, weight.dtype)
        if (bias := probe.parameters.get(bias_name(producer))) is not None:
            swaps[bias] = (bias / divisors).to(bias)
    return divisors, *probe.replay({producer: lambda output: output / divisors}, swaps)


def _close(found: Tensor, wanted: Tensor, tolerance: float) -> bool:
    """Compares channel by channel, so that a few large ones cannot hide the others."""
    if found.shape != wanted.shape or not wanted.is_floating_point() or not wanted.dim():
        return torch.equal(found, wanted)
    if found.dtype == wanted.dtype and torch.equal(found, wanted):
        return True
    found, wanted = (x.reshape(-1, x.shape[-1]).float() for x in (found, wanted))
    sizes = wanted.norm(dim=0)
    return bool(((found - wanted).norm(dim=0) <= tolerance * (sizes + sizes.mean())).all())

"""Gives each unit the type that leaves the least harm in all, within a number of bytes."""

import heapq
from collections.abc import Mapping

Table = Mapping[str, Mapping[str, float]]
"""A figure for each unit and each of its types."""


def total(table: Table, types: Mapping[str, str]) -> float:
    return sum(table[unit][name] for unit, name in types.items())


def allocate(sizes: Table, harms: Table, room: float) -> dict[str, str]:
    """The smallest types must fit. The largest unit is tried in each of its types, as it may be a third of a model."""
    largest = max(sizes, key=lambda unit: max(sizes[unit].values()))
    tried = (upgraded({**sizes, largest: {name: size}}, harms, room) for name, size in sizes[largest].items())
    return min((types for types in tried if total(sizes, types) <= room), key=lambda types: total(harms, types))


def upgraded(sizes: Table, harms: Table, room: float) -> dict[str, str]:
    """From the smallest types, takes the step that spares the most harm for each byte, for as long as any fits."""
    types = {unit: min(own, key=lambda name: (own[name], harms[unit][name])) for unit, own in sizes.items()}
    room -= total(sizes, types)
    steps: list[tuple[float, float, str, str]] = []

    def offer(unit: str) -> None:
        size, harm = sizes[unit][types[unit]], harms[unit][types[unit]]
        larger = ((name, own - size) for name, own in sizes[unit].items() if 0 < own - size <= room)
        best = min((((harms[unit][name] - harm) / more, more, unit, name) for name, more in larger), default=None)
        if best and best[0] < 0:
            heapq.heappush(steps, best)

    for unit in sizes:
        offer(unit)
    while steps:
        _, more, unit, name = heapq.heappop(steps)
        if more <= room:
            types[unit], room = name, room - more
        offer(unit)
    return types

"""Records each loaded block on a short batch, and finds the places where it can absorb a factor."""

from collections.abc import Sequence
from typing import NamedTuple

from ..distributed.shard import BlockShard
from ..model.forward import Forward
from ..model.tracing.folds import Fold, confirms, find_folds
from ..model.tracing.probe import Probe
from ..planning.schedule import Schedule


class Trace(NamedTuple):
    probe: Probe | None
    folds: list[Fold]


class Tracer:
    """Folds are searched on the first block of each kind, also in a resumed run, and confirmed on every block."""

    def __init__(self, schedule: Schedule) -> None:
        self._layers, self._searches = schedule.layers, any(plan.folds for plan in schedule.plans)
        self._known: dict[object, list[Fold]] = {}

    def trace(self, shard: BlockShard, probes: Sequence[Forward]) -> Trace:
        if not (probes and (call := probes[0].call) and shard.index in self._layers):
            return Trace(None, [])
        with shard.alone():
            probe = Probe(shard.block, call)
            kind = tuple((name, parameter.shape) for name, parameter in probe.parameters.items())
            if kind not in self._known:
                self._known[kind] = find_folds(probe) if self._searches else []
            known = self._known[kind]
            sound = known if not known or confirms(probe, *known) else [x for x in known if confirms(probe, x)]
        folds = {(fold.producer, fold.consumers): fold for fold in sound}
        confirmed = shard.ranks.all_gather(set(folds))
        return Trace(probe, [fold for key, fold in folds.items() if all(key in own for own in confirmed)])

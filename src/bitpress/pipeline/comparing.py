"""A pass that writes nothing, and only compares checkpoints with their source: for `eval` and `check`."""

from ..calibration import Calibration
from ..evaluation.comparison import Comparison, Scores
from ..model.linears import find_linears
from ..planning.costs.memory import Caps, budget_for
from ..planning.costs.rates import measure_rates
from ..planning.costs.timing import Timing
from ..planning.costs.workload import measure_workload
from ..runtime.devices import capped
from ..runtime.progress import Progress
from .job import Job
from .loop import walk


def compare(comparison: Comparison, caps: Caps, progress: Progress) -> Scores | None:
    schedule, rows = comparison.schedule, Calibration(held=comparison.held)
    work = measure_workload(schedule, find_linears(schedule.lazy)[0], rows)
    timing = Timing(work, measure_rates(schedule.device), budget_for([work], caps, schedule.device))
    with capped(schedule.device, caps.allocator):
        return walk(Job(timing, rows, progress), [], comparison)

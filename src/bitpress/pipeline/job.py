"""What every step of a pass is given."""

from collections.abc import Callable

from ..calibration import Calibration
from ..model.batch import show_images
from ..planning.costs.timing import Timing
from ..runtime.heap import Heap
from ..runtime.progress import Progress


class Job:
    """One pass over the model. A run has several only if its outputs cannot share one."""

    def __init__(self, timing: Timing, calibration: Calibration, progress: Progress) -> None:
        self.timing, self.calibration, self.progress = timing, calibration, progress
        self.schedule, self.budget, self.heap = timing.schedule, timing.budget, Heap(timing.budget.slack)
        self.lazy, self.device, self.ranks = self.schedule.lazy, self.schedule.device, self.schedule.ranks
        self.calibrates_on_images = self.schedule.calibrates and show_images(row.ids for row in calibration.rows)

    def advance(self, seconds: float, reused: float = 0) -> None:
        """Work counts by the time that it was expected to take. `reused` is as in `Heap.trim`."""
        self.progress.advance(seconds)
        self.heap.trim(reused)

    def reporter(self, seconds: float) -> Callable[[float], None]:
        """A callback for a run over the batches that should take so long. It takes each batch's share of the tokens."""
        return lambda share: self.advance(share * seconds, self.budget.per_batch)

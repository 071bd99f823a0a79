"""The least time that a job can take on a device: the operations that its method needs, at the measured rates."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import measure

from bitpress.calibration import Calibration, prepare
from bitpress.calibration.sources import find_sources
from bitpress.checkpoint.location import locate
from bitpress.checkpoint.source import Source
from bitpress.distributed.ranks import ONE_RANK
from bitpress.grids import CodebookGrid
from bitpress.kernels.cpu_codebooks import has_table
from bitpress.methods.aqlm import REFIT_STEPS
from bitpress.planning import recipe
from bitpress.planning.costs.rates import measure_rates
from bitpress.planning.planner import Planner
from bitpress.runtime import devices
from bitpress.runtime.progress import Progress

SWEEP = 128  # float32 operations for each weight, inside a block of 128 inputs
CANDIDATE = 6  # the same, for each scale that is tried


def floor(model: object, disk: float, **given: object) -> dict[str, float]:
    """Seconds by phase, without start-up. `disk` is in bytes a second. Forward and Hessian products count in integers
    where those are faster, and one triangle of each Hessian and of attention's scores."""
    options, recipes = recipe.resolve(given | {"no_eval": True})
    device, source = devices.choose(options.device), Source(locate(str(model), None))
    planner = Planner(source, options, recipes, device)
    plan = planner.plan(recipes[0], Progress())
    rows = (
        prepare(find_sources(options), planner.lazy, options, Progress()) if plan.recipe.needs_data else Calibration()
    )
    (work,), rates = planner.passes([plan], rows, ONE_RANK), measure_rates(device, 0.3)
    # The best effort takes some rows through two models, in 16 bits, and sums two more matrices in each layer.
    passes, product = 1 + work.schedule.quantized_share, rates.fine if plan.sequential else rates.small
    found = dict.fromkeys(["gathering", "solving"], 0.0)
    for step in work.schedule.steps():
        layer, tokens = work.layers[step.block], work.rows.tokens + work.sink_rows.tokens * step.with_sinks
        widest = max(matrix.inputs for matrix in layer.matrices if matrix.copies == 1)
        found["gathering"] += passes * 4 * work.rows.pairs * work.hidden / rates.half
        found["gathering"] += (
            work.schedule.quantized_share * 2 * tokens * work.hidden * (work.hidden + widest) / rates.fine
        )
        for matrix in layer.matrices:
            seen, width, size = tokens * matrix.share * matrix.copies, matrix.inputs, matrix.size * matrix.copies
            found["gathering"] += passes * 2 * seen * matrix.size / product
            for scheme in matrix.schemes:
                found["gathering"] += seen * width**2 * plan.needs.hessian / rates.small
                if scheme.compensates_errors:
                    found["solving"] += matrix.copies * width**3 / 3 / rates.single + size * width / rates.half
                if isinstance(grid := scheme.grid, CodebookGrid):  # one pass
                    found["solving"] += size * search_operations(grid, options.beam, rates.cpu) / rates.single
                    found["solving"] += (REFIT_STEPS + 2) * 2 * size * width / rates.half
                elif scheme.method not in ("rtn", "smoothquant"):
                    tried = grid.span[2] * (1 + scheme.signed_scales)
                    found["solving"] += size * (SWEEP * scheme.uses_gptq + CANDIDATE * tried) / rates.single
    return found | {"disk": plan.contents.size_bytes / disk}


def search_operations(grid: CodebookGrid, beam: int, cpu: bool) -> float:
    """For each weight."""
    if cpu and has_table(grid.books, 2**grid.bits):
        return 2**grid.bits * (4 + 3 * beam / grid.group_size)
    return 2**grid.bits * 2 * (1 + (grid.books - 1) * beam)


def start_up() -> float:
    """The seconds that the imports take."""
    importing = [sys.executable, "-c", "import gc, os; gc.disable(); import bitpress.commands.quantize; os._exit(0)"]
    return min(measure(*importing).seconds for _ in range(2))


def copy_seconds(source: Path) -> float:
    """Of the weight files, with a sync."""
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        subprocess.run(["cp", "-L", "--reflink=never", *source.glob("*.safetensors"), folder], check=True)
        subprocess.run(["sync", "-f", folder], check=True)
        return time.perf_counter() - began


def disk_rate(source: Path) -> float:
    return sum(path.stat().st_size for path in source.glob("*.safetensors")) / copy_seconds(source)

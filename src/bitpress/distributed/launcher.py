"""What torchrun or Slurm has said of this process."""

import os
from typing import NamedTuple

# The rank, the number of ranks, and the rank within the machine.
_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"))


class Launch(NamedTuple):
    rank: int
    size: int
    local_rank: int


def launch() -> Launch | None:
    """Without an address to meet at, tasks are taken to be jobs of their own."""
    for rank, size, local_rank in _VARIABLES:
        if {rank, size, "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            found = Launch(*(int(os.environ.get(name, 0)) for name in (rank, size, local_rank)))
            return found if found.size > 1 else None
    return None

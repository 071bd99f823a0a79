"""What the tests of grids and solvers share."""

import torch
from hypothesis import settings

from bitpress.grids import Fp8Grid, Fp8ScaledIntGrid, IntGrid, Mxfp4Grid, Nf4Grid, Nvfp4Grid
from bitpress.methods.observers import InputObserver, Needs, Sequences

# For property-based tests: the same examples every time, and no clock.
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)

GRIDS = [
    *(
        IntGrid(32, 4),
        IntGrid(-1, 3),
        IntGrid(64, 2),
        IntGrid(128, 8),
        IntGrid(32, 4, False),
        IntGrid(-1, 8, height=-1),
    ),
    *(Fp8ScaledIntGrid(32, 4), Fp8Grid(-1), Fp8Grid(-1, height=-1), Fp8Grid(128, height=128)),
    *(Nvfp4Grid(), Mxfp4Grid(), Nf4Grid()),
]


def correlated(tokens, width=256):
    mixing = torch.randn(width, width, generator=torch.Generator().manual_seed(1))
    return torch.randn(tokens, width) * torch.logspace(0, -2, width) @ mixing * torch.linspace(0.2, 2, width)


def statistics(rows, length=None, step=10**9):
    sums = InputObserver(rows.shape[1], rows.device, Needs())
    for part in rows.split(step):
        sums.add_moments(part, length and Sequences.of([len(row) for row in part.split(length)], part.device))
    return sums.statistics(keep=False)

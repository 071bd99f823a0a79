"""Settings for property-based tests: the same examples every time, and no clock."""

from hypothesis import settings

from bitpress.grids import Fp8Grid, Fp8ScaledIntGrid, IntGrid, Mxfp4Grid, Nf4Grid, Nvfp4Grid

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

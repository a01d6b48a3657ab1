from base64 import b64decode

import numpy as np

from dojoc.report.description import Block, Grid, HeatMap, Kind, Patch
from dojoc.report.page import bins


def test_cells_keep_hot_spots_and_patches_that_straddle_them(monkeypatch):
    monkeypatch.setattr(bins, "MOST_CELLS", 6)
    kinds = np.full((4, 6), Kind.CORE)
    kinds[0, 0] = kinds[2:, 4:] = Kind.DEAD
    binned = bins.Bins(Grid(kinds, [Block("die", 2, 4)]))
    assert (binned.columns, binned.rows) == (2, 2)
    assert list(b64decode(binned.grid()["kinds"])) == [Kind.CORE] * 5 + [Kind.DEAD]

    shares = np.where(kinds == Kind.DEAD, np.nan, 0)
    shares[1, 1], shares[3, 2] = 0.8, 0.4
    heat = binned.heat_map(HeatMap("", "", shares))
    assert (heat["top"], list(b64decode(heat["levels"]))) == (0.8, [254, 0, 0, 0, 127, 255])

    binned.placement([Patch(np.array([[True, False], [False, True]]), x=3, y=1)])
    ((width, bits),) = binned.masks
    assert (list(binned.placements), width, b64decode(bits)) == ([(0, 1, 0)], 2, bytes([0b1001]))

"""The numbering of one rank's units, which a program's `first_site` and `sites` refer to."""

from __future__ import annotations

import numpy as np

from dojort.errors import OptionError
from dojort.machine.rdu import Rdu

_STRIP_ROWS = 8


class Sites:
    """Sites are pairs of a PCU and a PMU, numbered along a curve that fills strips of the grid in turn.

    Any run of sites is therefore a compact patch. The sockets of several stages are drawn side by side.
    """

    def __init__(self, machine: Rdu, copies: int, stages: int = 1) -> None:
        columns, rows = machine.tiles
        ways = [(copies // down, down) for down in range(1, rows + 1) if copies % down == 0 == rows % down]
        if not (ways := [(across, down) for across, down in ways if columns % across == 0]):
            raise OptionError(f"a socket's {columns}x{rows} tiles do not divide into {copies} equal rectangles")
        self.copies_across, down = ways[0]
        die, tiles = machine.die, (rows // down, columns // self.copies_across)
        kinds = np.zeros((die.rows, die.columns), int)
        x, y = die.live_cores().T
        kinds[y, x] = 1 + (x + y) % 2
        self.kinds = np.tile(kinds, tiles)  # 0 for a dead unit, 1 for a PCU and 2 for a PMU
        self.height, self.width = self.kinds.shape
        y, x = np.indices(self.kinds.shape).reshape(2, -1)
        strip = y // _STRIP_ROWS
        pair = np.where(strip % 2, -(x // 2), x // 2)
        order = np.lexsort((x, np.where(pair % 2, -y, y), pair, strip))
        pcus, pmus = (order[self.kinds.ravel()[order] == kind] for kind in (1, 2))
        self.stages, self.stage_width, self.stage_sites = stages, self.width, min(len(pcus), len(pmus))
        self.kinds, self.width, self.sites = np.tile(self.kinds, stages), stages * self.width, stages * self.stage_sites
        cells = (y * self.width + x)[np.array([pcus[: self.stage_sites], pmus[: self.stage_sites]])]
        self.pcus, self.pmus = np.hstack([cells + stage * self.stage_width for stage in range(stages)])  # y * width + x

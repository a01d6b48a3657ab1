"""A grid and what lies on it, in few enough cells for a page to draw."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Hashable
from itertools import product
from typing import Any

import numpy as np

from dojoc.report.description import Cells, Grid, HeatMap, Kind, Patch
from dojort.dtypes import Array

MOST_CELLS = 60_000
_LEVELS = 254  # Of a heat map. The byte after them marks a cell to which it does not apply.


class Bins:
    """A cell is `columns` x `rows` nodes. `masks` and `placements` are the distinct ones that it has numbered."""

    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self.columns, self.rows = _cell_size(grid)
        self.masks: dict[tuple[int, str], int] = {}
        self.placements: dict[tuple[int, ...], int] = {}
        self._seen: dict[Hashable, tuple[object, int]] = {}  # By id, with the object, so that its id is not reused

    def grid(self) -> dict[str, Any]:
        """A cell has the commonest kind among its nodes."""
        grid = self._grid
        kinds = np.argmax([self._cut(grid.kinds == kind, False).sum(axis=(1, 3)) for kind in Kind], axis=0)
        return {
            "width": kinds.shape[1],
            "height": kinds.shape[0],
            "cell": [self.columns, self.rows],
            "kinds": _packed(kinds),
            "kindNames": [kind.name if len(kind.name) == 3 else kind.name.lower() for kind in Kind],
            "note": grid.note,
            "blocks": [vars(block) for block in grid.blocks],
            "devices": [vars(device) for device in grid.devices],
        }

    def heat_map(self, heat: HeatMap) -> dict[str, Any]:
        """A cell shows its highest node, so that no hot spot is lost."""
        shares = np.fmax.reduce(self._cut(heat.shares, np.nan), axis=(1, 3))
        applying = heat.shares[~np.isnan(heat.shares)]
        top, mean = float(applying.max(initial=0)), float(applying.sum() / max(applying.size, 1))
        levels = np.where(np.isnan(shares), _LEVELS + 1, np.round(shares / (top or 1) * _LEVELS))
        return {"name": heat.name, "caption": heat.caption, "top": top, "mean": mean, "levels": _packed(levels)}

    def placement(self, cells: Cells) -> int:
        """Its number in `placements`, whose keys hold each patch's mask, x and y."""
        if id(cells) not in self._seen:
            stamps = ((self._mask(patch), patch.x // self.columns, patch.y // self.rows) for patch in cells)
            key = tuple(number for stamp in stamps for number in stamp)
            self._seen[id(cells)] = cells, self.placements.setdefault(key, len(self.placements))
        return self._seen[id(cells)][1]

    def _mask(self, patch: Patch) -> int:
        left, top = patch.x % self.columns, patch.y % self.rows
        if (id(patch.mask), left, top) not in self._seen:
            used = self._cut(np.pad(patch.mask, ((top, 0), (left, 0))), False).any(axis=(1, 3))
            key = (used.shape[1], _packed(np.packbits(used, bitorder="little")))
            self._seen[id(patch.mask), left, top] = patch.mask, self.masks.setdefault(key, len(self.masks))
        return self._seen[id(patch.mask), left, top][1]

    def _cut(self, nodes: Array, fill: float) -> Array:
        """(cell's row, row within it, cell's column, column within it)."""
        height, width = nodes.shape
        padded = np.pad(nodes, ((0, -height % self.rows), (0, -width % self.columns)), constant_values=fill)
        return padded.reshape(-1, self.rows, padded.shape[1] // self.columns, self.columns)


def _cell_size(grid: Grid) -> tuple[int, int]:
    """The smallest and squarest that is enough. Its sides divide the first block's, or are multiples of them."""
    height, width = grid.kinds.shape
    block = (grid.blocks[0].columns, grid.blocks[0].rows) if grid.blocks else (1, 1)
    sides = [
        [n for n in range(1, min(whole, 512) + 1) if side % n == 0 or n % side == 0]
        for side, whole in zip(block, (width, height))
    ]
    enough = (size for size in product(*sides) if -(-width // size[0]) * -(-height // size[1]) <= MOST_CELLS)
    columns, rows = min(enough, key=lambda size: (sum(size), max(size)), default=(sides[0][-1], sides[1][-1]))
    return columns, rows


def _packed(numbers: Array) -> str:
    return b64encode(numbers.astype(np.uint8).tobytes()).decode()

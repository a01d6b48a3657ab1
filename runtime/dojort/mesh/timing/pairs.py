"""What each source sends to each group of readers, on parallel lines of the mesh.

The dense form is (figure, the lines' axes..., source, group), where an axis along which nothing varies has length 1.
Weights by source or by group have that form too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from scipy import sparse

from dojort.dtypes import Array
from dojort.mesh.timing.overlap import Key, Overlap, joined


@dataclass(frozen=True)
class Table:
    amounts: Array

    def dense(self) -> Array:
        return self.amounts

    def where(self, kept: Array) -> Table:
        """`kept` is (source, group)."""
        return Table(self.amounts * kept)

    def over_groups(self, weights: Array) -> Array:
        return np.asarray(self.amounts @ weights.mT)[..., 0] if not self._is_shared else self._times(weights[..., 0, :])

    def over_sources(self, weights: Array) -> Array:
        return Table(self.amounts.mT).over_groups(weights.mT)

    def used(self, sources: Array, groups: Array) -> Array:
        """(source, group): whether a pair has an amount on any line where both of those are true."""
        present = self.amounts[0] > 0
        if self._is_shared:
            lines = np.broadcast_shapes(sources.shape[:-1], groups.shape[:-1])
            left, right = (
                np.broadcast_to(x, (*lines, x.shape[-1])).reshape(prod(lines), -1) for x in (sources, groups)
            )
            return np.asarray(present.reshape(present.shape[-2:]) & (left.T.astype("f") @ right.astype("f") > 0))
        on_each = sources[..., None] & groups[..., None, :] & present
        return np.asarray(on_each.reshape(-1, *on_each.shape[-2:]).any(axis=0))

    @property
    def _is_shared(self) -> bool:
        """By all lines, so that one product of matrices serves them"""
        return prod(self.amounts.shape[1:-2]) == 1

    def _times(self, weights: Array) -> Array:
        sums = weights.reshape(2, -1, weights.shape[-1]) @ self.amounts.reshape(2, *self.amounts.shape[-2:]).mT
        return np.asarray(sums.reshape(*weights.shape[:-1], -1))


@dataclass(frozen=True)
class Listed:
    """Only the entries that are not zero. A wafer has 500 million, of which about a million are not."""

    shape: tuple[int, ...]  # Of one figure's dense form
    line: Array
    source: Array
    group: Array
    amounts: Array  # (figure, entry)

    @staticmethod
    def of(parts: Sequence[Overlap], lines: Sequence[Key], sources: Sequence[Key], groups: Sequence[Key]) -> Listed:
        varying = [key for key in lines if any(key in part.coordinates for part in parts)]
        whole = joined(parts, [*varying, *sources, *groups])
        sizes = (prod(key[1].count for key in keys) for keys in (sources, groups))
        shape = (*(key[1].count if key in varying else 1 for key in lines), *sizes)
        line, source, group = (whole.numbers(keys) for keys in (varying, sources, groups))
        return Listed(shape, line, source, group, np.array([whole.elements, whole.messages]))

    def dense(self) -> Array:
        flat = (self.line * self.shape[-2] + self.source) * self.shape[-1] + self.group
        return np.reshape([np.bincount(flat, each, prod(self.shape)) for each in self.amounts], (2, *self.shape))

    def where(self, kept: Array) -> Listed:
        return replace(self, amounts=self.amounts * kept[self.source, self.group])

    def over_groups(self, weights: Array) -> Array:
        *_, sources, groups = self.shape
        at = self.line * sources + self.source, self.line * groups + self.group
        sums = []
        for amounts, own in zip(self.amounts, map(self._rows, weights[..., 0, :])):
            matrix = sparse.coo_array((amounts, at), shape=(prod(self.shape[:-1]), len(flat := self._flat(own))))
            lead = len(self._axes) - 1
            summed = (matrix @ flat).reshape(*own.shape[:lead], sources, *own.shape[lead + 1 :])
            sums.append(np.moveaxis(summed, range(lead + 1), self._axes))
        return np.array(sums)

    def over_sources(self, weights: Array) -> Array:
        shape = (*self.shape[:-2], *self.shape[:-3:-1])
        return Listed(shape, self.line, self.group, self.source, self.amounts).over_groups(weights.mT)

    def used(self, sources: Array, groups: Array) -> Array:
        found, (width, height) = np.zeros(self.shape[-2:], bool), self.shape[-2:]
        lines = np.broadcast_shapes(sources.shape[:-1], groups.shape[:-1])
        left, right = (self._flat(self._rows(np.broadcast_to(x, (*lines, x.shape[-1])))) for x in (sources, groups))
        is_used = (left[self.line * width + self.source] & right[self.line * height + self.group]).any(axis=1)
        is_used &= self.amounts[0] > 0
        found[self.source[is_used], self.group[is_used]] = True
        return found

    @property
    def _axes(self) -> list[int]:
        """The lines' axes along which it varies, and the one after all the lines"""
        return [*(at for at, length in enumerate(self.shape[:-2]) if length > 1), len(self.shape) - 2]

    def _rows(self, weights: Array) -> Array:
        """Weights by (the lines' axes..., source or group), with `_axes` first."""
        whole = np.broadcast_to(weights, np.broadcast_shapes(weights.shape, (*self.shape[:-2], 1)))
        return np.moveaxis(whole, self._axes, range(len(self._axes)))

    def _flat(self, rows: Array) -> Array:
        return rows.reshape(prod(rows.shape[: len(self._axes)]), -1)


Pairs = Table | Listed

"""Which of a graph's repeating ops also read their operands alike, and where to cut them into turns."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from dojoc.analysis.repeats import Periodic, likely_periods, stretches
from dojoc.ir.graph import Form, Graph, Op, Value
from dojort.dtypes import Array

FEWEST_TURNS = 2
_FEWEST_FOUND = FEWEST_TURNS + 1  # Half a turn at each end stays outside the loop.
_UNCUTTABLE = 1 << 20


class Nodes:
    """A graph's values by number: first its `leaves` inputs, constants and states, and then its ops' results."""

    def __init__(self, graph: Graph) -> None:
        kinds: dict[Value, Hashable] = {value: value in graph.weight_inputs for value in graph.inputs}
        kinds |= {constant.value: ("constant", constant.trainable) for constant in graph.constants}
        kinds |= {item.value: ("state", item.persistent) for item in graph.state}
        self.graph, self.leaves = graph, len(kinds)
        self.values = [*kinds, *(op.result for op in graph.ops)]
        self.numbers = numbers = {value.name: number for number, value in enumerate(self.values)}
        forms: dict[Hashable, int] = {}
        loose: dict[Form, int] = {}
        for op in graph.ops:
            if op.form not in loose:
                loose[op.form] = forms.setdefault(_loose_form(op), len(forms))
        counts = np.array([0] * self.leaves + [len(op.operands) for op in graph.ops], np.int64)
        # Each node's operands, padded with -1
        self.sources = np.full((len(counts), counts.max(initial=0)), -1)
        is_operand = np.arange(self.sources.shape[1]) < counts[:, None]
        self.sources[is_operand] = [numbers[operand.value.name] for op in graph.ops for operand in op.operands]
        kind_numbers = [forms.setdefault(kind, len(forms)) for kind in kinds.values()]
        self._kinds = np.array([*kind_numbers, *[-1] * len(graph.ops), -1])[self.sources]  # Of each operand
        form_numbers = [loose[op.form] + len(forms) * len(op.layers) for op in graph.ops]
        # Equal for ops that differ at most in their values, their numbers and a view's offsets
        self.forms = np.array([*range(-self.leaves, 0), *form_numbers], np.int64)
        readers, read = np.nonzero(self.sources >= 0)[0], self.sources[self.sources >= 0]
        updated = [(numbers[s.update.name], numbers[s.value.name]) for s in graph.state if s.update != s.value]
        users, used = np.concatenate([np.stack([readers, read], 1), np.array(updated, np.int64).reshape(-1, 2)]).T
        # The first and the last node to read each node, or to update it
        self.first_use, self.last_use = np.full(len(self.values), len(self.values)), np.full(len(self.values), -1)
        np.minimum.at(self.first_use, used, users)
        np.maximum.at(self.last_use, used, users)

    def op(self, number: int) -> Op:
        return self.graph.ops[number - self.leaves]

    def periods(self) -> list[int]:
        """Likely periods, the one that would leave the fewest ops first."""
        tried, free = likely_periods(self.forms, _FEWEST_FOUND), np.ones(len(self.values), bool)
        saved = {p: sum(stop - start - 2 * p for start, stop in self._stretches(p, free)) for p in tried}
        return sorted(filter(saved.get, saved), key=lambda period: -saved[period])

    def runs(self, period: int, free: Array) -> Iterator[Periodic]:
        """Half a turn or more is left out at each end.

        The ends differ once they are optimised: a first state is zero, a last one is dead, and both fuse with what lies
        beyond. They also show the passes that what all turns share has more than one reader.
        """
        margin = (period + 1) // 2
        for start, stop in self._stretches(period, free):
            cuts = start + margin + np.arange(period)
            costs = self._cut_costs((start + stop) // 2 - period, period)[:, cuts % period]
            turns = (stop - margin - cuts) // period
            best = np.lexsort((-turns, *costs[::-1]))[0]
            if turns[best] >= FEWEST_TURNS and costs[1, best]:  # If nothing is carried, the ops only look alike.
                yield Periodic(int(cuts[best]), period, int(turns[best]))

    def _stretches(self, period: int, free: Array) -> list[tuple[int, int]]:
        """Where each op has the form of the op one period later, and reads in the same way."""
        least = FEWEST_TURNS * period
        if len(self.values) - self.leaves < least + period:
            return []
        matches = (self.forms[:-period] == self.forms[period:]) & free[:-period] & free[period:]
        if np.count_nonzero(matches) < least:
            return []
        here, later = self.sources[:-period], self.sources[period:]
        at = np.arange(len(here))[:, None]
        far = (here < np.maximum(at - period, self.leaves)) & (later < np.maximum(at, self.leaves))
        alike = self._kinds[:-period] == self._kinds[period:]
        matches &= (alike & (far | (later == here) | (later == here + period))).all(1)
        return stretches(matches, period, _FEWEST_FOUND)

    def _cut_costs(self, start: int, period: int) -> Array:
        """For a cut before each node, modulo the period, three costs in order of importance.

        They are how likely it is to prevent fusion, the bytes across it, and the values across it that no matmul reads,
        whose gradients may be cheap enough to compute twice.
        """
        readers: dict[int, list[int]] = {}  # By the place of a value in its turn, each reader's distance from it
        spans = []
        rows = self.sources[start : start + 2 * period].tolist()
        for at, row, next_row in zip(range(start, start + period), rows, rows[period:]):
            for source, next_source in zip(row, next_row):
                if source >= self.leaves and next_source == source + period:
                    readers.setdefault((source - start) % period, []).append(at - source)
                elif 0 <= source < self.leaves and 0 < self.last_use[source] - self.first_use[source] < period:
                    spans.append(
                        (self.first_use[source], self.last_use[source] - self.first_use[source], _UNCUTTABLE, 0, 0)
                    )

        def users(place: int) -> list[Op]:
            direct = [(self.op(start + (at := (place + d) % period)), at, d) for d in readers.get(place, ())]
            return [user for op, at, d in direct for user in (users(at) if op.is_view and at > place else [op])]

        for place, distances in readers.items():
            op, used_by = self.op(start + place), users(place)
            cost = _fusability(op, used_by), op.result.bytes, not any(user.has_dot for user in used_by)
            spans.append((start + place, min(max(distances), period), *cost))
        costs = np.zeros((3, 2 * period + 1))
        first, length, *weights = np.array(spans, np.float64).reshape(-1, 5).T
        after = ((first + 1) % period).astype(np.int64)
        for row, weight in zip(costs, weights):
            np.add.at(row, after, weight)
            np.add.at(row, after + length.astype(np.int64), -weight)
        return np.asarray(costs.cumsum(1)[:, :-1].reshape(3, 2, period).sum(1))


def _fusability(op: Op, users: list[Op]) -> int:
    """What a matmul reads is stored anyway, and so is what a reduction reads beside others. Views never are."""
    if op.is_view:
        return 3
    is_forked = len({user.result for user in users}) > 1
    is_stored = any(user.has_dot or (is_forked and len(user.sizes) > user.rank) for user in users)
    return 0 if is_stored else 1 if is_forked else 2


def _loose_form(op: Op) -> Hashable:
    body = tuple(
        [
            # A narrow float could not be loaded in a number's place without rounding it.
            (s.fn, s.dtype, s.args, s.factors, s.value if s.fn != "const" else s.dtype.wide == s.dtype or repr(s.value))
            for s in op.body
        ]
    )
    types = op.rank, op.sizes, op.result.dtype, *[(operand.value.shape, operand.value.dtype) for operand in op.operands]
    if op.is_view:
        access = op.operands[0].access
        return types, access.fill, tuple([(index.dims, index.terms) for index in access.indexes])
    return types, op.useful, body, op.form.accesses

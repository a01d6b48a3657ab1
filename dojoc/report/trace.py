"""A step in Chrome's trace event format, which Perfetto opens: a process for each lane and a thread for each track."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dojoc.report.coarse import envelope, fewer_slices, neighbours
from dojoc.report.description import Description, Detail, Lane, Run, Slice
from dojoc.report.text import op_label, printable

_MOST_EVENTS = 120_000

Event = dict[str, Any]
_Bar = tuple[float, float, str, dict[str, Any]]  # Start, seconds, name and arguments


def chrome_trace(description: Description) -> str:
    tracks = list(dict.fromkeys(track for detail in description.details for track in detail))
    names = [printable(op_label(layer.names)) for layer in description.layers]
    rows = sum(1 + len(tracks) + len(lane.memory) for lane in description.lanes)
    most = max(_MOST_EVENTS // max(rows, 1), 8)
    events: list[Event] = []
    for pid, lane in enumerate(description.lanes, 1):
        events += _titles("process", f"{lane.name} (modelled)", pid, pid=pid)
        threads = {"schedule": _run_bars(lane.runs, most)}
        threads |= {t: _slice_bars(_slices(lane, description.details, t, most), names) for t in tracks}
        for order, (track, bars) in enumerate(threads.items(), 1):
            # Perfetto identifies a thread by its number alone, and takes one numbered like a process for its main one.
            thread = {"pid": pid, "tid": len(description.lanes) + (pid - 1) * len(threads) + order}
            events += _titles("thread", track, order, **thread)
            events += _complete_events(bars, {"cat": track, **thread})
        for curve in lane.memory:
            points = zip(*envelope(curve.times, curve.used, description.summary["step_seconds"] / (most // 2 - 1)))
            events += [
                {"ph": "C", "name": curve.name, "pid": pid, "ts": round(at * 1e9) / 1e3, "args": {"bytes": int(used)}}
                for at, used in points
            ]
    about = {"target": description.summary["target"], "times": "modelled"}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns", "otherData": about}, separators=(",", ":"))


def _titles(kind: str, name: str, order: int, **ids: int) -> list[Event]:
    return [
        {"ph": "M", "name": f"{kind}_name", **ids, "args": {"name": name}},
        {"ph": "M", "name": f"{kind}_sort_index", **ids, "args": {"sort_index": order}},
    ]


def _run_bars(runs: Sequence[Run], most: int) -> Iterator[_Bar]:
    for group in neighbours(runs, most):
        first, last = group[0], group[-1]
        if len(group) > 1:
            yield first.start, last.start + last.seconds - first.start, f"{len(group)} runs", {}
        else:
            args = {} if first.microbatch is None else {"microbatch": first.microbatch}
            yield first.start, first.seconds, first.name, args


def _slices(lane: Lane, details: Sequence[Detail], track: str, most: int) -> Sequence[Slice]:
    """If there are too many, the first run of each kind keeps its detail and its repeats lose theirs."""
    runs = [(run.start, run.detail) for run in lane.runs if run.detail is not None and details[run.detail].get(track)]
    counts = Counter(detail for _, detail in runs)
    full = {detail: details[detail][track] for detail in counts}
    repeated = full
    if sum(len(full[detail]) * count for detail, count in counts.items()) > most:
        each = max((most - sum(map(len, full.values()))) // len(runs), 1)
        repeated = {detail: fewer_slices(slices, each) for detail, slices in full.items()}
    unseen = dict(full)
    placed = [replace(s, start=start + s.start) for start, at in runs for s in unseen.pop(at, repeated[at])]
    return fewer_slices(placed, most)


def _slice_bars(slices: Iterable[Slice], names: Sequence[str]) -> Iterator[_Bar]:
    for each in slices:
        name = each.limit if each.layer is None else names[each.layer]
        args = {"limit": each.limit, "load": float(f"{each.load:.4g}")}
        yield each.start, each.seconds, name + " and others" * (each.parts > 1), args


def _complete_events(bars: Iterable[_Bar], thread: Event) -> Iterator[Event]:
    """In whole nanoseconds, as Perfetto counts. Each ends a tenth of one early, so that rounding makes no overlap."""
    end = 0
    for start, seconds, name, args in bars:
        begin, end = max(round(start * 1e9), end), max(round((start + seconds) * 1e9), end)
        if end > begin:
            times = {"ts": begin / 1e3, "dur": (10 * (end - begin) - 1) / 1e4}
            yield {"ph": "X", "name": name, **thread, **times, "args": args}

"""A description as the JSON that the page's scripts draw: in columns, rounded, and with repeated text numbered."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dojoc.analysis.repeats import unique_and_inverse
from dojoc.report.cells import inert
from dojoc.report.coarse import envelope, fewer_slices
from dojoc.report.description import Curve, Description, Lane, Run, Scene, Slice
from dojoc.report.layer_table import COLUMNS, layer_columns
from dojoc.report.page.bins import Bins
from dojoc.report.page.colours import colour_of
from dojoc.report.text import printable

_MOST_CURVE_POINTS = 60_000


def page_data(description: Description, most_slices: int) -> dict[str, Any]:
    bins, layers, summary = Bins(description.grid), description.layers, description.summary
    step, columns = summary["step_seconds"], layer_columns(description)
    slices = sum(len(track) for detail in description.details for track in detail.values())
    kept = most_slices / max(slices, 1)
    details = [
        {name: _slices(fewer_slices(track, max(int(len(track) * kept), 8))) for name, track in detail.items()}
        for detail in description.details
    ]
    limits = {layer.limit for layer in layers} | {run.name for lane in description.lanes for run in lane.runs}
    limits |= {word for detail in details for track in detail.values() for word in track["limit"]["words"]}
    limits |= {region.group for scene in description.scenes for region in scene.regions}
    limits |= {layer.phase for layer in layers} | {"SRAM", "DRAM", "pipeline bubble"}
    curves = sum(len(lane.memory) for lane in description.lanes)
    width = step / min(_MOST_CURVE_POINTS // max(2 * curves, 1) + 1, 5_000)
    return {
        "summary": {key: summary[key] for key in ("step_seconds", "flops", "dram_bytes", "noc_bytes", "peak_flops")},
        "grid": bins.grid(),
        "scenes": [_scene(scene, bins) for scene in description.scenes],
        "columns": [
            vars(column) | (_cells if column.unit == "text" else _numbers)(columns[column.key]) for column in COLUMNS
        ],
        "layers": {
            "placement": [bins.placement(layer.cells) for layer in layers],
            "scene": [layer.scene for layer in layers],
            "lane": [layer.lane for layer in layers],
            "span": _numbers(layer.span_seconds or 0 for layer in layers)["values"],
            "firstLength": [len(printable(layer.names[0])) for layer in layers],
            "detail": [layer.place.detail for layer in layers],
            "start": [float(f"{layer.place.start:.9g}") for layer in layers],
            "length": _numbers(layer.place.seconds for layer in layers)["values"],
        },
        "slowestLane": description.slowest_lane,
        "masks": list(bins.masks),
        "placements": list(bins.placements),
        "lanes": [_lane(lane, width) for lane in description.lanes],
        "details": details,
        "roofline": vars(description.roofline),
        "colours": {limit: colour for limit in sorted(limits) if (colour := colour_of(limit))},
    }


def _scene(scene: Scene, bins: Bins) -> dict[str, Any]:
    return {
        "name": printable(scene.name),
        "regions": [
            {
                "name": printable(region.name),
                "placement": bins.placement(region.cells),
                "group": printable(region.group),
            }
            for region in scene.regions
        ],
        "heatMaps": [bins.heat_map(heat) for heat in scene.heat_maps],
        "routes": [{"nodes": np.asarray(route.nodes).tolist(), "layer": route.layer} for route in scene.routes],
    }


def _lane(lane: Lane, width: float) -> dict[str, Any]:
    return {
        "name": lane.name,
        **_times(lane.runs),
        "run": _words(run.name for run in lane.runs),
        "phase": _words(run.phase for run in lane.runs),
        "busy": lane.busy_seconds,
        "detail": [run.detail for run in lane.runs],
        "microbatch": _differences([-1 if run.microbatch is None else run.microbatch for run in lane.runs]),
        "memory": [_curve(curve, width) for curve in lane.memory],
    }


def _curve(curve: Curve, width: float) -> dict[str, Any]:
    times, used = envelope(curve.times, curve.used, width)
    tick = width / 16 or 1.0
    points = {"tick": tick, "times": _differences(np.round(times / tick)), "used": _numbers(used.tolist())["values"]}
    return {"name": curve.name, "capacity": curve.capacity, "lasting": curve.lasting, **points}


def _slices(slices: Sequence[Slice]) -> dict[str, Any]:
    return {
        **_times(slices),
        "layer": _differences([-1 if each.layer is None else each.layer for each in slices]),
        "limit": _words(each.limit for each in slices),
        "load": [round(each.load, 3) for each in slices],
        "parts": [each.parts for each in slices],
    }


def _times(items: Sequence[Run] | Sequence[Slice]) -> dict[str, Any]:
    """In whole ticks, of which the shortest item has some. Gaps and lengths repeat, so they compress well."""
    starts, lengths = np.array([(each.start, each.seconds) for each in items]).reshape(-1, 2).T
    end = (starts + lengths).max(initial=0)
    tick = float(max(end / 1e12, np.quantile(lengths, 0.05) / 200 if len(items) else 0)) or 1.0
    first, last = np.round(starts / tick).astype(np.int64), np.round((starts + lengths) / tick).astype(np.int64)
    return {"tick": tick, "gaps": (first - np.append(0, last)[:-1]).tolist(), "lengths": (last - first).tolist()}


def _differences(numbers: Iterable[float]) -> list[int]:
    return np.diff(np.fromiter(numbers, np.int64), prepend=0).tolist()


def _words(texts: Iterable[str]) -> dict[str, Any]:
    words, codes = unique_and_inverse(texts)
    return {"words": words, "codes": _differences(codes)}


def _cells(texts: Iterable[str]) -> dict[str, Any]:
    """As `_words`, with the escaped CSV cell of each word that a spreadsheet would evaluate."""
    found = _words(texts)
    return found | {"inert": [[word, inert(word)] for word in found["words"] if inert(word) != word]}


def _numbers(values: Iterable[float]) -> dict[str, Any]:
    return {"values": [float(f"{value:.6g}") for value in values]}

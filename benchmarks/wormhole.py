"""Tenstorrent's measurements on Wormhole beside the modelled figures, for benchmarks/accuracy.py."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import onnx.parser

import dojoc
from benchmarks.comparison import SPREAD, Row, markdown, spread, table
from dojort.machine.load import load_machine
from dojort.replay.engines import replay_seconds
from dojort.replay.trace import Trace, parse_trace, read_trace

Events = list[dict[str, Any]]
Changes = Mapping[str, Any]

_PROFILER_CYCLES = 20  # What tt-npe takes off a trace's span
_BARE_GAP = 19  # Between small reads in the cycle counts
_UNFITTED = {"matrix.efficiency": 1, "noc.efficiency": 1, "dram.efficiency": 1, "core.launch_cycles": 0}
_FITTED = {"replay.lanes": (1, 2, 3), "replay.lane_flits": (16, 32), "replay.sram_width": ("52B", "60B", "68B")}
_NO_SRAM = {"replay.sram_width": None}
# What each row of the traces' table leaves out of the target
_WITHOUT = {
    "The target": {},
    "With no packet ever blocked": {"replay.lanes": 64},
    "With no limit to SRAM": _NO_SRAM,
    "As a fluid, the way that programs are timed": {"replay.lane_flits": 0, **_NO_SRAM, "replay.launcher": None},
}
_WORKERS = list(product((1, 2, 3, 4, 6, 7, 8, 9), (1, 2, 3, 4, 5, 7, 8, 9)))
_DRAM_NODE = (0, 11)


def _cycles(trace: Trace, changes: Changes | None = None, gap: float | None = None) -> int:
    machine = load_machine("wormhole", changes)
    return round(replay_seconds(trace, machine, gap) * machine.core.clock)


@cache
def _recorded(folder: Path) -> dict[str, tuple[Trace, int]]:
    """Each trace, and the cycles that it took."""
    found = {}
    for path in sorted(folder.glob("*.json")):
        stamps = [event["timestamp"] for event in json.loads(path.read_bytes()) if event.get("proc")]
        found[path.stem] = read_trace(path), max(stamps) - min(stamps) - _PROFILER_CYCLES
    if not found:
        raise FileNotFoundError(f"{folder} has no .json traces")
    return found


def _replayed(folder: Path, changes: Changes) -> list[Row]:
    return [Row(name, measured, _cycles(trace, changes)) for name, (trace, measured) in _recorded(folder).items()]


def traces(folder: Path) -> str:
    results = {title: _replayed(folder, changes) for title, changes in _WITHOUT.items()}
    totals = [[title, *spread(rows)] for title, rows in results.items()]
    return f"{markdown(['Model', *SPREAD], totals)}\n\n{table(results['The target'], 'cycles')}"


def _family(trace: str) -> str:
    """By what is read, and by the rows of the first grid of cores in its name."""
    rows = re.findall(r"(\d+)x", trace)[0]
    return f"DRAM to {rows}xN" if trace.startswith("DRAM") else f"Reshard from {rows}xN"


def held_out(folder: Path) -> str:
    """Tests each family of traces with the constants that fit all the others best."""
    grid = [dict(zip(_FITTED, values)) for values in product(*_FITTED.values())]
    results = [_replayed(folder, changes) for changes in grid]
    lines, tested = [], []
    for family in sorted(set(map(_family, _recorded(folder)))):
        errors = [mean(abs(row.error) for row in rows if _family(row.case) != family) for rows in results]
        best = errors.index(min(errors))
        tested += (own := [row for row in results[best] if _family(row.case) == family])
        lines.append([family, *map(str, grid[best].values()), *spread(own)])
    lines.append(["All of these", *[""] * len(_FITTED), *spread(tested)])
    return markdown(["Held out", *(f"`{key}`" for key in _FITTED), *SPREAD], lines)


def _stream(kind: str, to: tuple[int, int], count: int, size: int, at: tuple[int, int] = (1, 1)) -> Events:
    ends = {"proc": "BRISC", "noc": "NOC_0", "sx": at[0], "sy": at[1], "dx": to[0], "dy": to[1]}
    return [{**ends, "type": kind, "num_bytes": size}] * count


def _multicasts(linked: bool, count: int, size: int) -> Events:
    corners = {"mcast_start_x": 2, "mcast_start_y": 2, "mcast_end_x": 7, "mcast_end_y": 7}
    events = [event | corners for event in _stream("WRITE_MULTICAST", (-1, -1), count, size)]
    return [event | {"linked": linked} for event in events[:-1]] + events[-1:]  # The last one releases the path.


_ONE_TO_ONE = [(1, 32), (1, 2048), (1, 65536), (256, 32), (64, 2048), (64, 8192)]
_MULTICAST, _DRAM = [(1, 8192), (64, 8192)], [(1, 2048), (64, 8192)]
# Per test: the words in its file's name, its engine where the file has two, its events, and the points to show
_TESTS: dict[str, tuple[str, str | None, Callable[[int, int], Events], list[tuple[int, int]]]] = {
    "Write to a core": ("one to one packet sizes", None, partial(_stream, "WRITE_", (2, 2)), _ONE_TO_ONE),
    "Read from a core": ("one from one packet sizes", None, partial(_stream, "READ", (2, 2)), _ONE_TO_ONE),
    "Linked multicast": (
        "one to all multicast linked 5x5 packet sizes without loopback",
        None,
        partial(_multicasts, True),
        _MULTICAST,
    ),
    "Multicast": (
        "one to all multicast 5x5 packet sizes without loopback",
        None,
        partial(_multicasts, False),
        _MULTICAST,
    ),
    "Read from DRAM": ("dram packet sizes 2 0", "riscv_1", partial(_stream, "READ", _DRAM_NODE), _DRAM),
    "Write to DRAM": ("dram packet sizes 2 0", "riscv_0", partial(_stream, "WRITE_", _DRAM_NODE), _DRAM),
}


def cycle_counts(folder: Path) -> str:
    files = {" ".join(re.findall("[a-z0-9]+", path.stem.lower())): path for path in folder.glob("*.csv")}
    totals, shown = [], []
    for test, (words, engine, events, points) in _TESTS.items():
        if words not in files:
            raise FileNotFoundError(f"{folder} has no CSV file named like {words!r}")
        rows = {}
        for line in csv.DictReader(files[words].read_text("utf-8-sig").splitlines()):
            if engine in (None, line.get("RISC-V Processor")):
                count, size = int(line["Number of Transactions"]), int(line["Transaction Size (bytes)"])
                modelled = _cycles(parse_trace(events(count, size)), gap=_BARE_GAP)
                rows[count, size] = Row(f"{test}, {count} x {size:,} B", float(line["Latency (cycles)"]), modelled)
        totals.append([test, *spread(list(rows.values()))])
        shown += [rows[point] for point in points]
    return f"{markdown(['Test', *SPREAD], totals)}\n\n{table(shown, 'cycles')}"


def one_channel() -> str:
    def rate(readers: int, changes: Changes) -> float:
        events = [event for core in _WORKERS[:readers] for event in _stream("READ", _DRAM_NODE, 128, 8192, core)]
        return readers * 2**20 / _cycles(parse_trace(events), changes, _BARE_GAP)  # A cycle is a nanosecond.

    rows = [
        Row(f"{readers} x 1 MiB", measured, rate(readers, {}), {"Unfitted": rate(readers, _UNFITTED)})
        for readers, measured in [(1, 22.2), (12, 22.3), (48, 22.3)]
    ]
    return table(rows, "GB/s")


def _gemm_us(side: int, changes: Changes, pinned: bool = True) -> float:
    """If `pinned`, A and C lie in SRAM, and each core makes a block of C in the fewest steps of depth that fit."""
    matrix = f"float[{side}, {side}]"
    signature = f"gemm ({matrix} A, {matrix} B) => ({matrix} C)"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {signature} {{ C = MatMul(A, B) }}')
    compiled = partial(dojoc.compile, model, target="wormhole", overrides=changes, precision="bf16", weights=False)
    if not pinned:
        return 1e6 * compiled().summary()["step_seconds"]
    plan = compiled(replicas=1, stages=1, microbatches=1, strategy="greedy").code.plan
    (stage,) = plan["stages"]
    (product,) = stage["ops"].values()
    stage.update(mesh=[8, 8], sram_inputs=["A"])
    for trips in (8, 16, 32, 64):
        product.update(y=[8, 1, 1], x=[1, 8, 1], trips=[1, 1, trips], home="sram")
        with suppress(dojoc.DojocError):
            return 1e6 * compiled(plan=plan).summary()["step_seconds"]
    raise dojoc.DojocError(f"no pinned GEMM of side {side} fits")


def gemm() -> str:
    def row(side: int, measured: float) -> Row:
        others = {"Unfitted": _gemm_us(side, _UNFITTED), "No plan": _gemm_us(side, {}, pinned=False)}
        return Row(f"N = {side}", measured, _gemm_us(side, {}), others)

    return table([row(1024, 46.3), row(2048, 326.5), row(3072, 1100)], "us")


def narrow_gemm() -> str:
    faster = {"LoFi": {"matrix.rows": 32, "matrix.columns": 32}, "HiFi2": {"matrix.rows": 32}}
    measured = {512: (10.8, 10.9), 1024: (23.4, 27.5), 2048: (119.7, 171.5), 4096: (999.8, 1431)}
    rows = []
    for side, times in measured.items():
        for (fidelity, changes), us in zip(faster.items(), times):
            modelled = partial(_gemm_us, side, pinned=side < 4096)
            rows.append(
                Row(f"N = {side}, {fidelity}", us, modelled(changes), {"Unfitted": modelled(changes | _UNFITTED)})
            )
    return table(rows, "us")

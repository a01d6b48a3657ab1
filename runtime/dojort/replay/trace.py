"""Reads the JSON that Tenstorrent's profiler writes for tt-npe, as each engine's events in order.

No timestamp is read: timestamps already hold the congestion that a replay is to predict.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from dojort.errors import TraceError
from dojort.messages import field_faults

Node = tuple[int, int]
Kind = Literal["read", "write", "atomic"]


@dataclass(frozen=True)
class Message:
    """Between the core that issues it and a rectangle of nodes, which is a single node unless it is a multicast."""

    kind: Kind
    network: int
    issuer: Node
    first: Node
    last: Node
    bytes: int
    reserves_path: bool = False

    @property
    def sender(self) -> Node:
        """The node from which the data flows."""
        return self.first if self.kind == "read" else self.issuer


@dataclass(frozen=True)
class Barrier:
    kinds: tuple[Kind, ...]
    flush: bool = False  # It waits only until the messages have left.


@dataclass(frozen=True)
class Pause:
    gaps: int


Event = Message | Barrier | Pause
Engine = tuple[Node, str]


@dataclass(frozen=True)
class Trace:
    engines: dict[Engine, list[Event]]
    notes: tuple[str, ...] = ()


_WORD = 4
# Entering a kernel takes about as long as issuing two of its events, with or without the profiler.
KERNEL_START = Pause(2)
_MESSAGES: dict[str, Kind] = {
    **dict.fromkeys(["READ", "READ_WITH_STATE", "READ_WITH_STATE_AND_TRID", "READ_DRAM_SHARDED_WITH_STATE"], "read"),
    **dict.fromkeys(["WRITE", "WRITE_", "WRITE_INLINE", "WRITE_MULTICAST", "WRITE_WITH_TRID"], "write"),
    **dict.fromkeys(["WRITE_WITH_STATE", "WRITE_WITH_TRID_WITH_STATE"], "write"),
    "SEMAPHORE_INC": "atomic",
}
_STATES: dict[str, Kind] = {
    **dict.fromkeys(["READ_SET_STATE", "READ_DRAM_SHARDED_SET_STATE"], "read"),
    **dict.fromkeys(["WRITE_SET_STATE", "WRITE_WITH_TRID_SET_STATE"], "write"),
}
_PLAIN: dict[str, Event] = {
    **dict.fromkeys(["READ_BARRIER_START", "READ_BARRIER_WITH_TRID"], Barrier(("read",))),
    **dict.fromkeys(["WRITE_BARRIER_START", "WRITE_BARRIER_WITH_TRID"], Barrier(("write",))),
    **dict.fromkeys(["WRITE_FLUSH", "WRITE_FLUSH_WITH_TRID"], Barrier(("write",), flush=True)),
    "ATOMIC_BARRIER": Barrier(("atomic",)),
    "FULL_BARRIER": Barrier(("read", "write", "atomic")),
    **dict.fromkeys(["READ_BARRIER_END", "WRITE_BARRIER_END"], Pause(0)),
    **dict.fromkeys(["READ_SET_TRID", "WRITE_SET_TRID", "SEMAPHORE_SET", "SEMAPHORE_WAIT"], Pause(1)),
}
_NOTES = {
    "SEMAPHORE_WAIT": "A trace does not say what a semaphore waits for, so such waits are taken to end at once.",
    **dict.fromkeys(
        ["READ_BARRIER_WITH_TRID", "WRITE_BARRIER_WITH_TRID", "WRITE_FLUSH_WITH_TRID"],
        "A trace does not give transaction ids, so a barrier on one waits for all of its engine's transfers.",
    ),
}
EVENT_TYPES = (*_MESSAGES, *_STATES, *_PLAIN)


class _Record(BaseModel):
    model_config = ConfigDict(strict=True)

    sx: int
    sy: int
    proc: str
    type: str | None = None
    zone: str | None = None
    zone_phase: str = "begin"
    noc: Literal["NOC_0", "NOC_1"] | None = None
    dx: int = -1
    dy: int = -1
    num_bytes: int | None = Field(None, ge=0, lt=2**40)
    mcast_start_x: int = -1
    mcast_start_y: int = -1
    mcast_end_x: int = -1
    mcast_end_y: int = -1
    linked: bool = False
    src_device_id: int | None = None
    dst_device_id: int | None = None


def read_trace(path: Path) -> Trace:
    try:
        records = json.loads(path.read_bytes())
    except OSError as error:
        raise TraceError(f"cannot read the trace {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise TraceError(
            f"cannot read the trace {path} as JSON: {error}. It may be cut short, compressed or a Git LFS pointer."
        ) from None
    try:
        return parse_trace(records)
    except TraceError as error:
        raise TraceError(f"the trace {path} is refused: {error}") from None


def parse_trace(records: Any) -> Trace:
    if not isinstance(records, list):
        raise TraceError("it must be a JSON array of events, as Tenstorrent's profiler writes for tt-npe")
    engines: dict[Engine, list[Event]] = defaultdict(list)
    states: dict[tuple[Engine, Kind], _Record] = {}
    parsed = []
    for number, fields in enumerate(records):
        try:
            if not isinstance(fields, dict):
                raise TraceError("it must be a JSON object")
            if not fields.get("proc") and not fields.get("type"):  # The profiler's own markers
                continue
            parsed.append(record := _Record.model_validate(fields))
            engines[(record.sx, record.sy), record.proc].append(_event(record, states))
        except (TraceError, ValidationError) as error:
            fault = field_faults(error) if isinstance(error, ValidationError) else error
            raise TraceError(f"event {number}: {fault}") from None
    if not any(record.type for record in parsed):
        raise TraceError("it has no network events")
    _check_one_chip(parsed)
    return Trace(dict(engines), tuple(dict.fromkeys(_NOTES[each.type] for each in parsed if each.type in _NOTES)))


def _event(record: _Record, states: dict[tuple[Engine, Kind], _Record]) -> Event:
    engine = ((record.sx, record.sy), record.proc)
    if not record.type:
        if record.zone is None:
            raise TraceError("it has neither a 'type' nor a 'zone'")
        starts_kernel = record.zone.endswith("KERNEL") and record.zone_phase in ("begin", "ZONE_START")
        return KERNEL_START if starts_kernel else Pause(0)
    if record.type in _PLAIN:
        return _PLAIN[record.type]
    if record.type in _STATES:
        states[engine, _STATES[record.type]] = record
        return Pause(1)
    if record.type not in _MESSAGES:
        known = "Traffic between chips is not modelled" if "FABRIC" in record.type else "docs/replay.md lists the types"
        raise TraceError(f"the type {record.type!r} is not supported. {known}")
    kind = _MESSAGES[record.type]
    if "WITH_STATE" not in record.type:
        return _message(kind, record, record, record.num_bytes)
    if (state := states.get((engine, kind))) is None:
        raise TraceError(f"{record.type} comes before its engine has set a state")
    return _message(kind, record, state, record.num_bytes or state.num_bytes)


def _message(kind: Kind, record: _Record, to: _Record, size: int | None) -> Message:
    if record.type in ("SEMAPHORE_INC", "WRITE_INLINE"):
        size = size or _WORD
    is_multicast = record.type == "WRITE_MULTICAST"
    keys = ("mcast_start_x", "mcast_start_y", "mcast_end_x", "mcast_end_y") if is_multicast else ("dx", "dy") * 2
    if missing := [key for key in keys if getattr(to, key) < 0]:
        raise TraceError(f"{record.type} needs {missing[0]!r}, of 0 or more")
    if size is None or record.noc is None:
        raise TraceError(f"{record.type} needs {'num_bytes' if size is None else 'noc'!r}")
    x0, y0, x1, y1 = (getattr(to, key) for key in keys)  # The second network names the far corner first.
    first, last = (min(x0, x1), min(y0, y1)), (max(x0, x1), max(y0, y1))
    network = int(record.noc == "NOC_1")
    return Message(kind, network, (record.sx, record.sy), first, last, size, is_multicast and not record.linked)


def _check_one_chip(records: Iterable[_Record]) -> None:
    ids = {chip for each in records for chip in (each.src_device_id, each.dst_device_id) if chip is not None}
    if len(chips := sorted(chip for chip in ids if chip >= 0)) > 1:
        raise TraceError(f"it spans the chips {chips}, and a replay is of one. Split it by 'src_device_id'")

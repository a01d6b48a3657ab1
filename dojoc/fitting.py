"""For a model that does not fit: the least change of precision, batch or devices with which it does compile."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dojoc.api import import_graph, open_source
from dojoc.compiler import compile_graph
from dojoc.ir.graph import Graph
from dojoc.options import Options
from dojoc.progress import progress
from dojort.errors import DojocError
from dojort.machine.load import load_machine, target_names
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu

# No further compile starts after so many CPU seconds, or so many times those of the one that failed.
_LEAST_SECONDS, _TIMES_THE_FAILURE = 30, 4
_MOST_RUNGS = 10  # Of each ladder of changes, from the first that has room for the weights
_BYTES_AT_MOST = {"bf16": 2, "fp16": 2, "cfp8": 1, "fp8": 1, "int8": 1, "int4": 0.5}


@dataclass(frozen=True)
class Change:
    flags: str
    options: Mapping[str, Any] = field(default_factory=dict)
    args: Mapping[str, Any] = field(default_factory=dict)


def advice(model: Any, args: Mapping[str, Any], graph: Graph, options: Options, failed_seconds: float) -> list[str]:
    """`graph` is the model as it was refused, after `failed_seconds` of CPU time."""
    deadline = time.process_time() + max(_LEAST_SECONDS, _TIMES_THE_FAILURE * failed_seconds)

    def changed(change: Change) -> Options:
        return options.model_copy(update={**change.options, "weights": False, "dump_ir": None})

    def may_fit(change: Change) -> bool:
        try:
            return _has_room_for_weights(graph, changed(change))
        except DojocError:  # Such as a slice of dead dies
            return False

    def fits(change: Change) -> bool:
        if time.process_time() > deadline:
            return False
        progress.info(f"it does not fit; trying {change.flags}")
        tried = changed(change)
        try:
            is_same = not change.args and (tried.dims, tried.shapes) == (options.dims, options.shapes)
            source = None if is_same else open_source(model, tried, args={**args, **change.args})
            compile_graph(import_graph(source, tried) if source else graph, tried)
        except DojocError:
            return False
        return True

    if options.plan is not None:
        return []
    narrower = [Change("--precision bf16", {"precision": "bf16"})] * (options.precision in (None, "fp32"))
    ladders = {
        "a narrower precision": narrower,
        "more devices": list(_more_devices(options)),
        "a smaller batch": list(_smaller_batches(graph, options, args)),
    }
    found = {kind: _least(list(filter(may_fit, ladder))[:_MOST_RUNGS], fits) for kind, ladder in ladders.items()}
    if lines := [f"  {change.flags}  ({kind})" for kind, change in found.items() if change]:
        return [f"It was compiled again, and fits with {'any one of these' if len(lines) > 1 else 'this'}:", *lines]
    tried = " or ".join(kind for kind, ladder in ladders.items() if ladder)
    return [f"No way was found to fit it with only {tried}."] if tried else []


def _least(ladder: Sequence[Change], fits: Callable[[Change], bool]) -> Change | None:
    """Climbs in growing strides, since larger machines take longer to compile for, and then bisects."""
    low, high = -1, 0
    while high < len(ladder) and not fits(ladder[high]):
        low, high = high, min(2 * high + 1, len(ladder) - 1) if high + 1 < len(ladder) else len(ladder)
    if high >= len(ladder):
        return None
    return ladder[bisect_left(ladder, True, low + 1, high, key=fits)]


def _has_room_for_weights(graph: Graph, options: Options) -> bool:
    """It spares compiles that cannot succeed. Training keeps a master of each weight, and AdamW two moments."""
    machine, needed = options.machine(), 0
    for constant in graph.constants:
        value = constant.value
        if options.train and constant.trainable:
            needed += value.size * (12 if options.train == "adamw" else 4)
        else:
            narrowed = (_BYTES_AT_MOST.get(name or "", 4) for name in (options.precision, options.weight_format))
            needed += int(value.size * min(value.dtype.bits / 8, *narrowed))
    return needed <= machine.dram_bytes + isinstance(machine, Rdu) * machine.cores * machine.core.sram


def _smaller_batches(graph: Graph, options: Options, args: Mapping[str, Any]) -> Iterator[Change]:
    """Halves whatever the user gave for the inputs' first dimension."""
    batch = next((value.shape[0] for value in graph.inputs if value.shape), 1)
    names = [name for name, length in {**options.dims, **args}.items() if length == batch]
    name = next((name for name in names if "batch" in name.lower()), names[0] if len(names) == 1 else None)
    given = {key: shape for key, shape in options.shapes.items() if shape[:1] == (batch,)}
    while batch := batch // 2:
        if name in options.dims:
            yield Change(f"--dim {name}={batch}", {"dims": {**options.dims, name: batch}})
        elif name:
            yield Change(f"--arg {name}={batch}", args={name: batch})
        elif given:
            shapes = {key: (batch, *shape[1:]) for key, shape in given.items()}
            flags = " ".join(f"--shape {key}={'x'.join(map(str, shape))}" for key, shape in shapes.items())
            yield Change(flags, {"shapes": options.shapes | shapes})


def _more_devices(options: Options) -> Iterator[Change]:
    """Ever larger: slices of the target, and then of the built-in ones that are made of the same die."""
    machine = options.machine()
    if isinstance(machine, Rdu):
        for sockets in (machine.sockets << doublings for doublings in range(1, 7)):
            if options.devices:
                yield Change(f"--devices {sockets}", {"devices": sockets})
            else:
                yield Change(f"--set sockets={sockets}", {"overrides": options.overrides | {"sockets": sockets}})
        return
    if machine.is_network:
        for count in (2 ** (machine.cores.bit_length() + more) for more in range(12)):
            yield Change(
                f"--devices {count}" + " in place of --slice" * bool(options.slice), {"devices": count, "slice": None}
            )
        return
    own, (columns, rows) = load_machine(options.target), (machine.die_columns, machine.die_rows)
    built_in = {name: load_machine(name) for name in target_names()}
    alike = {name: each for name, each in built_in.items() if each.die == own.die and each.core == own.core}
    for name in [
        None,
        *sorted((name for name in alike if alike[name].cores > own.cores), key=lambda n: alike[n].cores),
    ]:
        try:
            whole = load_machine(name or options.target, options.overrides | {"system.slice": None})
        except DojocError:
            continue
        assert isinstance(whole, Machine)
        while columns < whole.die_columns or rows < whole.die_rows:
            # DRAM at the edge comes with each row of dies.
            if rows < whole.die_rows and not (whole.dram.is_local and columns <= rows and columns < whole.die_columns):
                rows = min(2 * rows if whole.dram.is_local else rows + -(-rows // 4), whole.die_rows)
            else:
                columns = min(2 * columns, whole.die_columns) if whole.dram.is_local else whole.die_columns
            flags = (
                f"-t {name} " * bool(name)
                + f"--slice {columns}x{rows}"
                + " in place of --devices" * bool(options.devices)
            )
            yield Change(flags, {"target": name or options.target, "slice": (columns, rows), "devices": None})

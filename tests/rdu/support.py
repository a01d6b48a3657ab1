"""Small PCU/PMU machines, on which tiny graphs need several sections and many tiles."""

from dataclasses import replace

from dojort.rdu.program import RduProgram

# Narrow PCUs with short latencies, so that streaming pays on tiny tensors.
SMALL = {
    "die.columns": 4,
    "die.rows": 4,
    "socket.columns": 2,
    "socket.rows": 1,
    "pcu.lanes": 2,
    "pcu.stages": 2,
    "pcu.issue_cycles": 2,
    "pmu.banks": 2,
    "core.sram": 4096,
    "socket.reconfiguration": 1e-7,
    "socket.latency": 2e-8,
    "dram.latency": 2e-8,
}


def small(target="sn10", **fields):
    """Compile options. Write `core__sram=...` for `core.sram`."""
    return {"target": target, "overrides": SMALL | {key.replace("__", "."): value for key, value in fields.items()}}


def with_node(program, configuration, number, node):
    """The program with one node of one configuration replaced."""
    configurations = list(program.code.configurations)
    nodes = list(configurations[configuration].nodes)
    nodes[number] = node
    configurations[configuration] = replace(configurations[configuration], nodes=tuple(nodes))
    return RduProgram(replace(program.code, configurations=tuple(configurations)), program._arrays)

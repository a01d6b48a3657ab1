"""Small PCU/PMU machines, on which tiny graphs need several sections and many tiles."""

from dataclasses import replace

from dojort.rdu.program import RduProgram
from tests.frontend.onnx.models import normal, parse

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


def kernels(program):
    return [kernel for each in program.code.configurations for kernel in each.kernels.values()]


def residual_mlp(rows=64, width=16, layers=2):
    """As an ONNX model, with its feeds."""
    blocks = "".join(
        f"[up{n}] a{n} = MatMul(x{n}, u{n}) b{n} = Tanh(a{n}) [down{n}] c{n} = MatMul(b{n}, d{n}) "
        f"[norm{n}] e{n} = Softmax(c{n}) x{n + 1} = Add(e{n}, x{n}) "
        for n in range(layers)
    )
    shape = f"float[{rows}, {width}]"
    weights = {f"{kind}{n}": normal(width, width) / (n + 3) for kind in "ud" for n in range(layers)}
    return parse(f"g ({shape} x0) => ({shape} x{layers}) {{ {blocks} }}", **weights), {"x0": normal(rows, width)}

"""The same instructions, timed on other machines. No traffic is counted again."""

from __future__ import annotations

from dataclasses import replace

from dojort.dtypes import DType
from dojort.machine.load import doubled
from dojort.machine.model import Machine
from dojort.mesh.code import Code
from dojort.mesh.timing.step import Timer

DOUBLED_FIELDS = {
    # Launches and the network's latencies are counted in cycles, so they double too in order to last as long.
    "compute": ("core.clock", "core.launch_cycles", "core.kernel_cycles", "noc.hop_cycles", "noc.setup_cycles"),
    "links": ("noc.bandwidth", "noc.port_bandwidth", "die.edge_bandwidth", "tile.edge_bandwidth", "ethernet.bandwidth"),
    "dram": ("dram.bandwidth", "dram.link_bandwidth"),
}
# Operands of half the size are as good as twice these.
_MOVING_BYTES = ("core.load_width", "core.store_width", *DOUBLED_FIELDS["links"], *DOUBLED_FIELDS["dram"])


def seconds_if_doubled(code: Code) -> dict[str, float]:
    """What would help: twice as much of one resource."""
    return {resource: retimed(code, doubled(code.machine, keys)) for resource, keys in DOUBLED_FIELDS.items()}


def seconds_as_bf16(code: Code) -> float:
    """An estimate for a program in fp32: the matrix units take its matmuls, and its data moves twice as fast."""
    matrix = code.machine.matrix.model_copy(update={"formats": (*code.machine.matrix.formats, DType.F32)})
    return retimed(code, doubled(code.machine, _MOVING_BYTES).model_copy(update={"matrix": matrix}))


def retimed(code: Code, machine: Machine) -> float:
    """The step on another machine of the same shape."""
    return Timer().step(replace(code, machine=machine)).seconds

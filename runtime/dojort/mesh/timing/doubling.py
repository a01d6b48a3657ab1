"""The same instructions, timed on other machines. No traffic is counted again."""

from __future__ import annotations

from dataclasses import replace

from dojort.dtypes import DType
from dojort.machine.load import doubled
from dojort.machine.mesh import Fabric
from dojort.machine.model import Machine
from dojort.mesh.code import Band, Code
from dojort.mesh.timing.costs import Costs, RescaledCosts
from dojort.mesh.timing.step import Timer

DOUBLED_FIELDS = {
    # The network's latencies are counted in cycles, so they double too in order to last as long.
    "compute": ("core.clock", "noc.hop_cycles", "noc.setup_cycles"),
    "links": ("noc.bandwidth", "noc.port_bandwidth", "die.edge_bandwidth", "tile.edge_bandwidth", "ethernet.bandwidth"),
    "dram": ("dram.bandwidth", "dram.link_bandwidth"),
}
# Operands of half the size are as good as twice these.
_MOVING_BYTES = ("core.load_width", "core.store_width", *DOUBLED_FIELDS["links"], *DOUBLED_FIELDS["dram"])


def seconds_if_doubled(code: Code, timer: Timer) -> dict[str, float]:
    """What would help: twice as much of one resource."""
    return {resource: retimed(code, timer, doubled(code.machine, keys)) for resource, keys in DOUBLED_FIELDS.items()}


def seconds_as_bf16(code: Code, timer: Timer) -> float:
    """An estimate for a program in fp32: the matrix units take its products, and its data moves twice as fast."""
    matrix = code.machine.matrix.model_copy(update={"formats": (*code.machine.matrix.formats, DType.F32)})
    return retimed(code, timer, doubled(code.machine, _MOVING_BYTES).model_copy(update={"matrix": matrix}))


def retimed(code: Code, timer: Timer, machine: Machine) -> float:
    """The step on a machine of the same shape as that on which `timer` has timed it."""
    return _Retimer(timer, code.machine).step(replace(code, machine=machine)).seconds


class _Retimer(Timer):
    def __init__(self, timer: Timer, machine: Machine) -> None:
        super().__init__()
        self._timer, self._machine = timer, machine

    def _costs(self, own: Machine, band: Band) -> Costs:
        return RescaledCosts(Fabric(own, band.mesh), self._timer.clock(self._machine, band).costs)

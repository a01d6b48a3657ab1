"""What would help: the same instructions, timed on a machine with twice as much of one resource."""

from __future__ import annotations

from dataclasses import replace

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


def seconds_if_doubled(code: Code, timer: Timer) -> dict[str, float]:
    """It reuses whatever traffic `timer` has counted."""
    machines = {resource: doubled(code.machine, keys) for resource, keys in DOUBLED_FIELDS.items()}
    return {
        resource: _Retimer(timer, code.machine).step(replace(code, machine=machine)).seconds
        for resource, machine in machines.items()
    }


class _Retimer(Timer):
    def __init__(self, timer: Timer, machine: Machine) -> None:
        super().__init__()
        self._timer, self._machine = timer, machine

    def _costs(self, own: Machine, band: Band) -> Costs:
        return RescaledCosts(Fabric(own, band.mesh), self._timer.clock(self._machine, band).costs)

"""A time that no plan for these fused ops can beat. It is the longest of three.

- Work: a core runs one op at a time, so the cores' time is at least the sum of every op's least.
- Memory: DRAM must pass the inputs, the outputs, and the weights and state for which SRAM has no room.
- Latency: an op starts only after those that it reads, so one micro-batch takes at least the longest chain of them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from dojoc.analysis.kernels import stands_alone
from dojoc.analysis.least_traffic import Traffic
from dojoc.analysis.least_work import core_seconds, pcu_seconds
from dojoc.analysis.profile import profiles_of
from dojoc.ir.graph import Graph, Op, Value
from dojort.dtypes import DType
from dojort.kernel.work import multiplied_type
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.machine.sections import Core

_Kernels = Mapping[Value, Value | str]


def multiplied_types(graph: Graph) -> Counter[DType]:
    """FLOPs by the type of the operands."""
    flops: Counter[DType] = Counter()
    for op in graph.ops:
        if op.has_dot or op.flops:
            flops[multiplied_type(op.body)] += op.flops
    return flops


def bound_seconds(graph: Graph, machine: Machine | Rdu, batch: int, in_sram: Collection[str] = ()) -> float:
    """No plan cuts the step into more micro-batches than `batch`.

    `in_sram` names the tensors that a pinned plan keeps out of DRAM.
    """
    executed = {value: profile.executed for value, profile in profiles_of(graph).items()}
    counts, traffic = Counter(executed.values()), Traffic(graph, in_sram)
    if isinstance(machine, Rdu):
        busy = sum((count * np.array(pcu_seconds(each, machine)) for each, count in counts.items()), np.zeros(2))
        rate = machine.sockets * sum(memory.bandwidth * memory.efficiency for memory in machine.memories.values())
        starting = machine.socket.start_seconds(1) * bool(graph.ops)
        return max(float(busy.max()) / machine.cores, traffic.least_bytes(machine.sram_total) / rate) + starting

    least = {each: core_seconds(each, machine) for each in counts}
    costs = {value: _Cost(least[profile] / machine.cores) for value, profile in executed.items()}
    if machine.core.runs_kernels:
        costs = {op.result: _as_kernel(costs[op.result], op, machine, traffic) for op in graph.ops}
    in_dram = traffic.least_bytes(machine.cores * machine.core.sram) / machine.dram_rate
    kernels = _kernels(graph, machine.core)
    ops = max(_all_work(machine, costs, kernels), _longest_chain(graph, machine, costs, kernels, batch, traffic))
    return max(in_dram, ops) + machine.launch_seconds


class _Cost(NamedTuple):
    """Of one op, in seconds. All cores may share the first two, but each that has a part waits out the others."""

    computing: float
    streaming: float = 0.0
    first_read: float = 0.0
    last_write: float = 0.0

    def seconds(self, work_share: float, wait_share: float) -> float:
        """DRAM goes on streaming during one of the waits."""
        computing = self.computing * work_share + (self.first_read + self.last_write) * wait_share
        return max(computing, self.streaming * work_share + min(self.first_read, self.last_write) * wait_share)


def _as_kernel(cost: _Cost, op: Op, machine: Machine, traffic: Traffic) -> _Cost:
    """It reads its operands from DRAM after its launch, and has written its result there before it ends."""
    read, written = traffic.kernel_bytes(op)
    wait = machine.dram.latency + machine.setup_seconds
    return _Cost(cost.computing, (read + written) / machine.dram_rate, wait * bool(read), wait * bool(written))


def _kernels(graph: Graph, core: Core) -> _Kernels:
    """For each result, the kernel that its op could at best share: that of its layer, unless it stands alone."""
    profiles, is_alone = profiles_of(graph), cache(lambda profile: stands_alone(profile, core))
    return {op.result: op.result if is_alone(profiles[op.result]) else op.label for op in graph.ops}


def _all_work(machine: Machine, costs: Mapping[Value, _Cost], kernels: _Kernels) -> float:
    """In any order of the ops, each kernel has a launch."""
    core = machine.core
    starting = (len({*kernels.values()}) * core.kernel_cycles + len(costs) * core.issue_cycles) / core.clock
    work = sum(cost.seconds(1, 1 / machine.cores) * count for cost, count in Counter(costs.values()).items())
    return work + starting / machine.cores


def _longest_chain(
    graph: Graph, machine: Machine, costs: Mapping[Value, _Cost], kernels: _Kernels, batch: int, traffic: Traffic
) -> float:
    """A launch lies between an op and its reader, unless they can share a kernel."""
    core = machine.core
    launch, at_ends = core.kernel_cycles / core.clock, 0.0 if core.runs_kernels else machine.dram.latency
    ends: dict[Value, float] = dict.fromkeys(traffic.inputs, at_ends)
    for op in graph.ops:
        kernel = kernels[op.result]
        ready = (ends.get(value, 0.0) + launch * (kernels.get(value) != kernel) for value in traffic.bytes_read(op))
        own = core.issue_cycles / core.clock + costs[op.result].seconds(1 / batch, 1)
        ends[op.result] = max(ready, default=0.0) + own
    return max((ends[value] + at_ends * (value in traffic.outputs) for value in costs), default=0.0)

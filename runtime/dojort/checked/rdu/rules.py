"""What must hold before a rank can be configured, and whether a program is small enough to run unit by unit."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod

from dojort.checked.limits import too_large
from dojort.checked.memory import FaultError
from dojort.checked.rdu.cycles import sum_bytes
from dojort.checked.rdu.memory import named, span, used_bytes
from dojort.checked.rdu.section import Launch
from dojort.checked.rdu.streams import combines
from dojort.errors import ProgramError
from dojort.kernel.access import operand_factors
from dojort.kernel.body import last_sum, needed_whole
from dojort.kernel.work import work_of
from dojort.machine.units import format_bytes
from dojort.rdu.code import Configuration, Kernel, Load, RduCode, Store, block_of, buffers_of

MAX_EVENTS = 1_000_000  # A few minutes
MAX_BYTES = 2**31


def require_small_rdus(code: RduCode, has_values: bool) -> None:
    costs = [_events(configuration, code.ranks, has_values) for configuration in code.configurations]
    if (events := code.ranks * sum(costs[section.configuration] for section in code.sections)) > MAX_EVENTS:
        raise too_large(f"it would take about {events:.1e} events, and the limit is {MAX_EVENTS:.0e}")
    if (size := code.ranks * sum(used_bytes(code.homes(), code.ranks).values())) > MAX_BYTES:
        raise too_large(f"its memories hold {format_bytes(size)}, and the limit is {format_bytes(MAX_BYTES)}")


def _events(configuration: Configuration, ranks: int, has_values: bool) -> float:
    """On one rank. A firing is dearer among many others, with which it shares the links."""
    events, crowd = 0.0, 1 + sum(kernel.sites for kernel in configuration.kernels.values()) * ranks / 100
    for node in configuration.nodes:
        if not isinstance(node, Store):
            firings, each = prod(node.nest.trips(ranks)), crowd
            if isinstance(node, Kernel):
                each += len(node.inputs) * (1 + firings / 1e4) + ranks * node.shares + node.pcus / 100
                each += has_values * (node.pcus + prod(node.nest.tile) / 1e6)
            events += firings * each
    return events


def require_room(code: RduCode, sites: int) -> None:
    sizes = {"pmu": code.store_bytes * sites} | {k: m.size // code.copies for k, m in code.machine.memories.items()}
    pcu, kernels = code.machine.pcu, (kernel for each in code.configurations for kernel in each.kernels.values())
    sizes["ddr"] -= sum(kernel.sites * pcu.lanes * pcu.stages for kernel in kernels) * pcu.configuration
    for home in code.homes():
        if home.address < 0 or span(home, code.ranks).stop > (size := sizes.get(home.tensor.space, 0)):
            raise ProgramError(f"access out of range: {named(home)} lies outside the {size:,} B of that memory")


def require_configurable(launch: Launch) -> None:
    code, taken = launch.world.code, dict[int, int]()
    for number, node in enumerate(launch.configuration.nodes):
        is_lasting = len(code.sections) == 1 and number not in launch.watched
        if isinstance(node, Load) and node.once and not (is_lasting and len(launch.streams.made[number][0]) == 1):
            fault = FaultError("read of overwritten memory", "it runs only once, but what it brings does not last")
            raise launch.blame((number, 0), fault)
        if isinstance(node, Kernel):
            for detail in _faults(launch, number, node, taken):
                raise launch.blame((number, 0), FaultError("malformed kernel", detail))


def _faults(launch: Launch, number: int, kernel: Kernel, taken: dict[int, int]) -> Iterator[str]:
    code, nest, sites = launch.world.code, kernel.nest, launch.world.fabric.sites.sites
    if not 0 <= kernel.first_site <= sites - kernel.sites or kernel.pcus > kernel.sites:
        yield f"its {kernel.pcus} PCUs, or its {kernel.sites} sites from {kernel.first_site} on, do not exist"
    each = launch.world.fabric.sites.stage_sites
    if kernel.first_site // each != (kernel.first_site + kernel.sites - 1) // each:
        yield "it lies on two sockets"
    for site in range(kernel.first_site, kernel.first_site + kernel.sites):
        if taken.setdefault(site, number) != number:
            yield f"{launch.name(taken[site])} has its site {site} too"
    block = block_of(nest.sizes, nest.shard, code.ranks)
    if any(tile < size and factor not in nest.loops for factor, (tile, size) in enumerate(zip(nest.tile, block))):
        yield "its counters leave out a part of a factor"
    is_reduced = [factor >= kernel.rank for factor, trips in zip(nest.loops, nest.trips(code.ranks)) if trips > 1]
    if is_reduced != sorted(is_reduced):
        yield "it moves on to another tile before it has summed the last"
    pieces = [-(-min(tile, size) // parts) for tile, size, parts in zip(nest.tile, block, kernel.parts)]
    whole = needed_whole(kernel.body, kernel.rank, len(nest.sizes))
    if cut := [factor for factor in whole if pieces[factor] < nest.sizes[factor]]:
        yield f"it cuts the factor f{cut[0]}, which its body needs whole"
    if block[kernel.rank :] != nest.sizes[kernel.rank :] and not combines(kernel):
        yield "the ranks divide its sum, and nothing combines their parts"
    if combines(kernel) and code.ranks > 1 and last_sum(kernel.body, kernel.rank) < len(kernel.body) - 1:
        yield "the ranks divide its sum, and it goes on after it"
    work = work_of(kernel.body, operand_factors([each.access for each in kernel.inputs]), nest.sizes)
    held = [prod(nest.tile[factor] for factor in factors) for factors in work.kept]
    sums = any(is_reduced) * prod(nest.tile[: kernel.rank]) * sum_bytes(kernel)
    if kernel.scratch_bytes < sum(held) * kernel.dtype.wide.bytes + sums:
        yield f"its sums do not fit in its {kernel.scratch_bytes:,} B of scratch memory"
    sizes = [
        buffer.bytes
        for reader, node in enumerate(launch.configuration.nodes)
        for buffer in buffers_of(node).values()
        if launch.holder(reader) is kernel
    ]
    row_bytes = code.machine.pmu.row_bytes
    rows = sum(len(range(0, size, kernel.sites * row_bytes)) for size in [*sizes, kernel.scratch_bytes])
    if rows * row_bytes > (room := code.machine.core.sram - code.store_bytes):
        pmu = launch.world.fabric.place(0, kernel, "pmu")
        yield f"its buffers end at {rows * row_bytes:#08x} in {pmu}, past {room:#08x}"

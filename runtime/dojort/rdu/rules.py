"""What the machine demands of a program before it will run it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from math import prod

from dojort.errors import ProgramError
from dojort.kernel.body import last_sum, needed_whole
from dojort.rdu.code import Configuration, Kernel, Load, Nest, RduCode, block_of
from dojort.rdu.floor import Floor
from dojort.rdu.pcu import scratch_bytes
from dojort.rdu.tiles import loaded
from dojort.rdu.wiring import task_of


def node_name(configuration: Configuration, layers: Sequence[Sequence[str]], number: int) -> str:
    node = configuration.nodes[number]
    names = dict(zip(configuration.kernels, layers)).get(number)
    return f"{node.kind} {number}" + (f" ({names[0]!r})" if names else "")


def check_code(code: RduCode, floor: Floor) -> None:
    checked = set()
    for number, section in enumerate(code.sections):
        configuration = code.configurations[section.configuration]
        is_new, is_alone = section.configuration not in checked, len(code.sections) == 1
        if is_new and (fault := configuration_fault(configuration, floor, code.store_bytes, is_alone)):
            raise ProgramError(f"in section {number}: {node_name(configuration, section.layers, fault[0])} {fault[1]}")
        checked.add(section.configuration)
    taken = {"ddr": sum(each.bytes(code.machine) for each in code.configurations)}
    for home in code.homes():
        space, end = home.tensor.space, home.address + home.tensor.bytes(code.ranks)
        size = floor.capacity(space, code.store_bytes) - taken.get(space, 0) if space in floor.spaces else 0
        if home.address < 0 or end > size:
            raise ProgramError(f"a tensor lies at {home.address:#x} to {end:#x}, outside the {size} bytes of {space}")


def configuration_fault(
    configuration: Configuration, floor: Floor, store_bytes: int, is_alone: bool
) -> tuple[int, str] | None:
    """A node, and the rule that it breaks. It `is_alone` as a program's only section."""
    stored = configuration.written
    for number, node in enumerate(configuration.nodes):
        if isinstance(node, Load) and node.staging is not None:
            rows, length = configuration.tensors[node.staging].shape
            boxes, _ = loaded(node.nest, node.access, configuration.tensors[node.tensor].shape, floor.ranks)
            if rows > boxes.count or length < boxes.elements.max():
                return number, "has tiles that do not match the rows of its staging tensor"
            if node.prefetch and node.tensor in stored:
                return number, "fetches a tensor ahead while the section changes it"
        if isinstance(node, Load) and node.once:
            if not is_alone:
                return number, "runs only once, but other sections overwrite its buffers"
            if node.tensor in stored or prod(node.nest.trips(floor.ranks)) > 1:
                return number, "runs only once, but what it brings changes"
    kernels = sorted(configuration.kernels.items(), key=lambda item: item[1].first_site)
    for (_, kernel), (number, following) in pairwise(kernels):
        if kernel.first_site + kernel.sites > following.first_site:
            return number, f"shares the site {following.first_site} with another kernel"
    room = floor.machine.core.sram - store_bytes
    for number, kernel in kernels:
        if kernel.first_site < 0 or kernel.first_site + kernel.sites > floor.sites:
            return number, f"lies outside the {floor.sites} sites"
        if kernel.first_site % floor.stage_sites + kernel.sites > floor.stage_sites:
            return number, "lies on two sockets"
        if not 1 <= kernel.pcus <= kernel.sites:
            return number, f"cuts its tile for {kernel.pcus} PCUs, but has {kernel.sites}"
        if not _covers(kernel.nest, floor.ranks):
            return number, "has counters that do not cover its factors"
        if fault := _wrong_cut(kernel, floor.ranks):
            return number, fault
        if kernel.scratch_bytes < scratch_bytes(task_of(kernel)):
            return number, "has too little scratch memory for its sums"
        if (needed := sum(configuration.stripes(number, floor.machine.pmu.row_bytes))) > room:
            return number, f"needs {needed:,} bytes in each of its PMUs, which have {room:,}"
    return None


def _wrong_cut(kernel: Kernel, ranks: int) -> str | None:
    """Values are computed a whole tile at a time, so they would not show a cut that the PCUs cannot make."""
    nest, block = kernel.nest, block_of(kernel.nest.sizes, kernel.nest.shard, ranks)
    for factor in needed_whole(kernel.body, kernel.rank, len(block)):
        if min(block[factor], block_of(nest.tile, factor, kernel.parts[factor])[factor]) < nest.sizes[factor]:
            return f"cuts the factor f{factor}, which its body needs whole"
    moving = [factor for factor, trips in zip(nest.loops, nest.trips(ranks)) if trips > 1]
    if any(outer >= kernel.rank > inner for outer, inner in pairwise(moving)):
        return "has a counter of its result within one of its sum"
    if block[kernel.rank :] != nest.sizes[kernel.rank :] and not kernel.shares:
        return "divides its sum among the ranks, and does not combine their parts"
    if block[kernel.rank :] != nest.sizes[kernel.rank :] and last_sum(kernel.body, kernel.rank) < len(kernel.body) - 1:
        return "divides its sum among the ranks, and goes on after it"
    return None


def _covers(nest: Nest, ranks: int) -> bool:
    block = block_of(nest.sizes, nest.shard, ranks)
    return all(tile >= 1 and (f in nest.loops or tile >= size) for f, (tile, size) in enumerate(zip(nest.tile, block)))

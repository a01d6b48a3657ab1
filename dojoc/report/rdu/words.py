"""Kernels and sections in words."""

from __future__ import annotations

from collections import defaultdict

from dojoc.report.text import counted, dimensions
from dojort.rdu.clock import SectionTime
from dojort.rdu.code import Configuration, Kernel
from dojort.rdu.summary import owners

SPACES = {"pmu": "the PMUs' store", "hbm": "HBM", "ddr": "DDR"}


def layout(kernel: Kernel, firings: int, ranks: int) -> str:
    def factor(number: int) -> str:
        return f"dim {number}" if number < kernel.rank else f"a reduction over {kernel.nest.sizes[number]}"

    cuts = [f"{factor(number)} in {parts}" for number, parts in enumerate(kernel.parts) if parts > 1]
    words = f"{dimensions(kernel.shape)} result on {counted(kernel.pcus, 'PCU')} and {counted(kernel.sites, 'PMU')}"
    words += f", cutting {', '.join(cuts)}" * bool(cuts)
    words += f"; {counted(firings, 'tile')} along {', '.join(map(factor, kernel.nest.loops))}" * (firings > 1)
    return words if kernel.nest.shard is None else f"{words}; {factor(kernel.nest.shard)} among {ranks} ranks"


def seconds_by_kernel(configuration: Configuration, time: SectionTime) -> dict[int, dict[str, float]]:
    """The critical path's time, by kernel and by limit."""
    found: dict[int, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    served = owners(configuration)
    for (node, limit), seconds in time.spent.items():
        found[served[node]][limit] += seconds
    return found

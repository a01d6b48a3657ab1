"""Which ops start a kernel, on a machine that runs kernels."""

from __future__ import annotations

from dojoc.analysis.profile import Profile, profiles_of
from dojoc.ir.graph import Graph, Value
from dojort.machine.sections import Core


def stands_alone(profile: Profile, core: Core) -> bool:
    """A library's matmul does. Attention's are batched, and fuse with what lies around them."""
    looks_up = any(operand.access.lookups for operand in profile.op.operands)
    return not core.fuses_layers or any(looks_up or not each.batch for each in profile.work.matmuls)


def launching(graph: Graph, core: Core) -> set[Value]:
    """By their results. Any other op follows one of its layer, as the parts of a norm do, and shares its launch."""
    profiles, found = profiles_of(graph), set[Value]()
    for ops in graph.section_ops if core.runs_kernels else ():
        open_layer = None
        for op in ops:
            is_alone = stands_alone(profiles[op.result], core)
            found.update([op.result] * (is_alone or op.label != open_layer))
            open_layer = None if is_alone else op.label
    return found

"""Decides which values are never stored, and inlines their producers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import replace
from functools import partial
from math import prod

from dojoc.ir.graph import Graph, Op, Operand, Value
from dojoc.passes.affines import fold_affines
from dojoc.passes.attention import fuse_attention
from dojoc.passes.blockwise import sweep_blocks
from dojoc.passes.clamps import use_extrema
from dojoc.passes.diagonals import stride_diagonals
from dojoc.passes.extents import skip_masked, skip_unseen
from dojoc.passes.hoist_scales import hoist_scales
from dojoc.passes.inline import collective_steps, evaluations, has_lookups, inline, is_elementwise, overhangs
from dojoc.passes.masks import masks_from_results
from dojoc.passes.rewrite import with_live_ops
from dojoc.passes.roots import invert_roots
from dojoc.passes.runner import Pass
from dojoc.passes.simplify import simplify
from dojoc.passes.unroll import numbers_of, unroll_with_seams
from dojoc.passes.views import push_views_into_producers
from dojort.kernel.scalar import FUNCTIONS

MAX_OPERANDS = 8  # Each takes a tile of SRAM and a transfer.
_MAX_STEPS = 128  # Also keeps fusion linear in the size of the graph

# An epilogue stops a reduction from being split across cores. That costs nothing past any of these limits.
_ELEMENTS_TO_FILL_A_CORE = 256
_SHORT_REDUCTION = 128
_WORK_FOR_ONE_CORE = 4096

# Vector issues per element that are cheaper to repeat than to store and load, and the same for a value that is far
# larger than what it is made from, such as a mask.
_CHEAP_ISSUES = 4
_CHEAP_ISSUES_IF_INFLATING = 8
# A few dozen values of this share of all SRAM would spill, and a trip through DRAM is worth many more issues.
_LARGE_SHARE = 1 / 100
_CHEAP_ISSUES_IF_LARGE = 24
# What each reader spreads over this many elements, such as a row's deviation, costs less to repeat than to wait for.
_SPREAD = 64
_CHEAP_ISSUES_IF_SPREAD = 16


def fuse(graph: Graph, cores: int, sram_bytes: int, local_dram: bool = False) -> Graph:
    """Takes a simplified graph. The result can no longer be differentiated."""
    for each in fusion_passes(cores, sram_bytes, local_dram):
        graph = each.rewrite(graph)
    return graph


def fusion_passes(cores: int, sram_bytes: int, local_dram: bool = False, kernels: bool = False) -> list[Pass]:
    """With `local_dram`, large tensors lie with their cores and are dear to move, so long matmuls stay splittable.

    On a machine that runs `kernels`, a matmul takes only what a library's does: a bias, a scale and an activation.
    """
    large_bytes = cores * sram_bytes * _LARGE_SHARE
    fusion = partial(_Fusion, cores=cores, large_bytes=large_bytes, local_dram=local_dram, kernels=kernels)
    rewrites: dict[str, Callable[[Graph], Graph]] = {
        "fold_weights": _fold_weights,
        "fold_affines": fold_affines,
        "masks_from_results": masks_from_results,
        "fuse_attention": partial(_with_nameless_patterns, partial(fuse_attention, sram_bytes=sram_bytes)),
        "skip_unseen": skip_unseen,
        "skip_masked": partial(skip_masked, sram_bytes=cores * sram_bytes, local_dram=local_dram),
        "sweep_blocks": partial(sweep_blocks, sram_bytes=sram_bytes),
        "fuse": partial(_with_nameless_patterns, lambda graph: fusion(graph).run()),
        "fuse_seams": partial(_fuse_seams, fusion),
        "hoist_scales": partial(_each_op, hoist_scales),
        "invert_roots": invert_roots,
        "use_extrema": partial(_each_op, use_extrema),
        "stride_diagonals": partial(_each_op, stride_diagonals),
    }
    return [Pass(name, rewrite, takes_repeats=True) for name, rewrite in rewrites.items()]


def _fold_weights(graph: Graph) -> Graph:
    detaches = any(step.fn == "detach" for op in graph.ops for step in op.body)
    has_weights = any(constant.trainable for constant in graph.constants)
    return simplify(graph, differentiable=False) if detaches or has_weights else graph


def _each_op(rewrite: Callable[[Op], Op], graph: Graph) -> Graph:
    return replace(graph, ops=tuple(map(rewrite, graph.ops)))


def _with_nameless_patterns(rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """What follows from positions alone, such as a causal mask, is shared under the name of the first layer to make it.

    It must not lend that name to the others that it is inlined into.
    """
    patterns: dict[Value, Op] = {}
    for op in graph.ops:
        if all(operand.value in patterns for operand in op.operands) and is_elementwise(op):
            patterns[op.result] = op
    graph = rewrite(_each_op(lambda op: replace(op, layers=()) if op.result in patterns else op, graph))
    return _each_op(lambda op: replace(op, layers=patterns[op.result].layers) if op.result in patterns else op, graph)


def _fuse_seams(fusion: Callable[[Graph], _Fusion], graph: Graph) -> Graph:
    """Unrolls the loops if what crosses their boundaries need not be stored, as between the gradients of an MLP."""
    if not graph.repeats:
        return graph
    flat, seams = unroll_with_seams(graph)
    fused = _with_nameless_patterns(
        lambda nameless: fusion(nameless).run(seams), push_views_into_producers(flat, seams)
    )
    has_state = any(item.value in seams for item in flat.state)  # Later passes must see who reads it.
    return fused if has_state or len(fused.ops) < len(flat.ops) else graph


class _Fusion:
    def __init__(self, graph: Graph, cores: int, large_bytes: float, local_dram: bool, kernels: bool) -> None:
        self.ops = dict(graph.producers)
        self._cores, self._large_bytes, self._local_dram, self._kernels = cores, large_bytes, local_dram, kernels
        self._graph, self._results = graph, graph.results
        self._numbers = numbers_of(graph).keys()  # They will be no operands once the turns are stamped out.
        self._readers: dict[Value, dict[Value, None]] = defaultdict(dict)
        for op in graph.ops:
            self._link(op)

    def run(self, only: Container[Value] | None = None) -> Graph:
        def values() -> list[Value]:
            return [value for value in self.ops if only is None or value in only]

        # Backwards, so that both arms of a diamond are one reader by the time that their common source comes up.
        for value in reversed(values()):
            self.move_into_only_reader(value)
        # Forwards, so that a chain is judged by its whole cost.
        for value in values():
            self.repeat_in_readers(value)
        for value in reversed(values()):
            self.move_into_only_reader(value)
        return with_live_ops(self._graph, self.ops.values())

    def move_into_only_reader(self, value: Value) -> None:
        """Chains, prologues and epilogues: nothing is computed more often than before."""
        if value in self._results or len(self._readers[value]) != 1:
            return
        producer, reader = self.ops[value], self.ops[next(iter(self._readers[value]))]
        read = _reads(reader, value)
        if sum(evaluations(reader, operand) for operand in read) > value.size or any(
            overhangs(reader, o) for o in read
        ):
            return
        if is_elementwise(producer):
            allowed = _may_hold(reader, producer)
        else:
            allowed = len(read) == 1 and self._takes_epilogue(producer, reader)
        if allowed:
            self._inline(producer, [reader])

    def repeat_in_readers(self, value: Value) -> None:
        """A producer that is cheaper to repeat than to store goes into all of its readers, or none."""
        producer = self.ops[value]
        if value in self._results or not is_elementwise(producer) or has_lookups(producer):
            return
        read_bytes = sum(_bytes_read(producer, operand) for operand in self._fetched(producer))
        inflates = 8 * read_bytes <= value.bytes
        cheap = _CHEAP_ISSUES_IF_INFLATING if inflates else _CHEAP_ISSUES
        cheap = _CHEAP_ISSUES_IF_LARGE if value.bytes >= self._large_bytes else cheap
        readers = [self.ops[reader] for reader in self._readers[value]]
        reads = [(reader, operand) for reader in readers for operand in _reads(reader, value)]
        if value.size > 1 and all(prod(reader.sizes) >= _SPREAD * reader.points(o) for reader, o in reads):
            cheap = max(cheap, _CHEAP_ISSUES_IF_SPREAD)
        issues = _issues_per_element(producer)
        # A reader that pads it, as a concatenation does, would evaluate it in the padding too.
        padding = max((reader.points(o) / value.size - 1 for reader, o in reads if overhangs(reader, o)), default=0)
        if issues > cheap or issues * padding > _CHEAP_ISSUES / 2 or read_bytes > 1.25 * value.bytes:
            return
        if all(_may_hold(reader, producer) and not _reads_windows(reader, value) for reader in readers):
            self._inline(producer, readers)

    def _takes_epilogue(self, producer: Op, reader: Op) -> bool:
        last = collective_steps(producer)[-1]
        if not last.fn.startswith(("dot", "reduce", "scatter")) or not is_elementwise(reader) or has_lookups(reader):
            return False
        # Among devices, a matmul that narrows is best cut along its sum, and a residual is added afterwards.
        is_residual = any(o.value != producer.result and o.value.size >= reader.result.size for o in reader.operands)
        narrows = self._local_dram and any(o.value.size > reader.result.size for o in producer.operands)
        if producer.has_dot and is_residual and (self._kernels or narrows):
            return False
        # As in a weight's gradient, the partial results are less to move than either operand.
        is_best_split = self._local_dram and sum(o.value.size > reader.result.size for o in producer.operands) > 1
        return (
            (reader.result.size >= _ELEMENTS_TO_FILL_A_CORE * self._cores and not is_best_split)
            or prod(producer.sizes[factor] for factor in last.factors) <= _SHORT_REDUCTION
            or (not producer.has_dot and prod(producer.sizes) <= _WORK_FOR_ONE_CORE)
        )

    def _inline(self, producer: Op, readers: list[Op]) -> None:
        value = producer.result
        fused = [inline(reader, {value: producer}) for reader in readers]
        for old, new in zip(readers, fused):
            too_wide = len(self._fetched(new)) > max(MAX_OPERANDS, len(self._fetched(old)))
            if too_wide or len(new.body) > _MAX_STEPS or _reads(new, value):
                return
        for op in (producer, *readers):
            for operand in op.operands:
                self._readers[operand.value].pop(op.result, None)
        del self.ops[value]
        for op in fused:
            self.ops[op.result] = op
            self._link(op)

    def _fetched(self, op: Op) -> list[Operand]:
        return [operand for operand in op.operands if operand.value not in self._numbers]

    def _link(self, op: Op) -> None:
        for operand in op.operands:
            self._readers[operand.value][op.result] = None


def _reads(op: Op, value: Value) -> list[Operand]:
    return [operand for operand in op.operands if operand.value == value]


def _may_hold(reader: Op, producer: Op) -> bool:
    """Whether an elementwise producer may go where `reader` loads it."""
    collectives = collective_steps(reader)
    if not collectives:
        return True
    if has_lookups(producer):
        return False
    loads = {
        position
        for position, step in enumerate(reader.body)
        if step.fn == "load" and reader.operands[step.number].value == producer.result
    }
    fed = [step for step in collectives if not step.fn.startswith("reduce") and loads.intersection(step.args)]
    # `hoist_scales` moves a scale of queries or keys onto the scores.
    scales = [step.fn for step in producer.body] in (["load", "const", "mul"], ["load", "const", "div"])
    return all(scales and step.dtype.is_float and step is not collectives[-1] for step in fed)


def _reads_windows(reader: Op, value: Value) -> bool:
    """Whether a reduction would evaluate it once per tap, or have to test its bounds at each."""
    return not is_elementwise(reader) and any(
        overhangs(reader, operand) or reader.points(operand) > value.size for operand in _reads(reader, value)
    )


def _bytes_read(op: Op, operand: Operand) -> int:
    return min(op.points(operand), operand.value.size) * operand.value.dtype.bytes


def _issues_per_element(op: Op) -> float:
    issues = (
        FUNCTIONS[step.fn].issues * prod(op.sizes[factor] for factor in factors)
        for step, factors in zip(op.body, op.step_factors)
        if step.fn in FUNCTIONS
    )
    return sum(issues) / op.result.size

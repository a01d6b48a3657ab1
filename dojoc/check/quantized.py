"""Judges an ONNX model that rounds, where a difference in the last bit can flip a rounding and grow from there."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper

from dojoc.api import Source, compile_source
from dojoc.check.compare import Comparison, compare, largest, worst_of
from dojoc.check.ort import Session
from dojoc.check.reference import Arrays
from dojoc.frontend.onnx.files import OpenModel
from dojoc.options import Options
from dojoc.progress import progress
from dojort.dtypes import Array, DType

_ROUND_THEIR_INPUT = ("QuantizeLinear", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "Round")
_ROUND_WITHIN = ("QLinear", "QGemm")  # How their names begin
# The program that is judged flips other roundings than the ones that are measured, which may matter more.
_MARGIN = 2


@dataclass(frozen=True)
class Roundings:
    """What a program that also gives each rounded tensor shows."""

    count: int
    between: list[Comparison]  # With the reference restarted from the program's own values at each rounding
    spread: dict[str, float]  # By output: the error that flipped roundings alone were seen to cause

    def allowing(self, comparison: Comparison) -> Comparison:
        """An output's comparison, with room for flipped roundings if all else is right."""
        spread = self.spread[comparison.name]
        if comparison.passed or not all(each.passed for each in self.between) or not np.isfinite(spread):
            return comparison
        detail = f"flipped roundings alone move it by {spread:.1e}"
        return replace(comparison, tolerance=comparison.tolerance + _MARGIN * spread, detail=detail)


def rounded_tensors(graph: onnx.GraphProto) -> list[str]:
    """The floats that nodes compute and others round, and the integers that come of a rounding within a node."""
    computed = {name for node in graph.node for name in node.output}
    names = [node.input[0] for node in graph.node if node.op_type in _ROUND_THEIR_INPUT and node.input[0] in computed]
    names += [node.output[0] for node in graph.node if node.op_type.startswith(_ROUND_WITHIN)]
    return list(dict.fromkeys(names))


def measure_roundings(model: OpenModel, options: Options, feeds: Arrays, expected: Arrays, limit: float) -> Roundings:
    """`expected` is the reference's own result, and `limit` the tolerance of a model that does not round."""
    cuts = rounded_tensors(model.proto.graph)
    progress.info(f"compiling again, to compare at {len(cuts):,} roundings")
    tapped = deepcopy(model.proto)
    tapped.graph.output.extend(helper.make_empty_tensor_value_info(name) for name in cuts if name not in expected)
    source = Source(replace(model, proto=tapped), is_torch=False)
    program = compile_source(source, options.model_copy(update={"plan": None, "dump_ir": None}))
    ours = program.run({name: feeds[name] for name in program.code.inputs})

    progress.info("running onnxruntime from each rounding to the next")
    given = {name: ours[name] for name in cuts}
    theirs = _rewired(replace(model, proto=tapped), given, add=False).run({**feeds, **_renamed(given)})
    codes = [name for name in cuts if not DType.of(ours[name].dtype).is_float]
    others = [compare(name, ours[name], theirs[name], limit) for name in theirs if name not in codes]
    steps = [_compare_codes(name, ours[name], theirs[name], limit) for name in codes]
    groups = {"between roundings": others, "quantised results": steps}
    between = [worst_of(name, each) for name, each in groups.items() if each]

    nudges = {name: _last_bits(ours[name], theirs[name]) for name in cuts if name not in codes}
    nudged = _rewired(model, nudges, add=True)
    results = [ours, *(nudged.run({**feeds, **_renamed({n: x * way for n, x in nudges.items()})}) for way in (1, -1))]
    spread = {name: max(compare(name, each[name], expected[name], 0).error for each in results) for name in expected}
    return Roundings(len(cuts), between, spread)


def _compare_codes(name: str, actual: Array, expected: Array, limit: float) -> Comparison:
    """The error is a share of the type's range, and a difference of one step is always allowed."""
    dtype = DType.of(expected.dtype)
    span = float(dtype.highest) - float(dtype.lowest)
    return compare(name, actual.astype(np.float64), expected.astype(np.float64), max(limit, 1 / span), span)


def _last_bits(ours: Array, theirs: Array) -> Array:
    """A shift that takes every element across any rounding that the two could disagree about."""
    with np.errstate(all="ignore"):
        return np.array(_MARGIN * largest(ours.astype(np.float64) - theirs.astype(np.float64))).astype(ours.dtype)


def _rewired(model: OpenModel, arrays: Mapping[str, Array], add: bool) -> Session:
    """The model with a new input for each of these tensors, which is read in its place or is added to it."""
    proto = deepcopy(model.proto)
    graph = proto.graph
    for node in graph.node:
        node.input[:] = [(f"{name}#sum" if add else _fed(name)) if name in arrays else name for name in node.input]
    for name, array in arrays.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        graph.input.append(helper.make_tensor_value_info(_fed(name), kind, array.shape))
        if add:  # onnxruntime puts nodes in order itself.
            graph.node.append(helper.make_node("Add", [name, _fed(name)], [f"{name}#sum"]))
    return Session(replace(model, proto=proto))


def _fed(name: str) -> str:
    return f"{name}#fed"


def _renamed(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {_fed(name): array for name, array in arrays.items()}

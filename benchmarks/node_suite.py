"""Judges one case of ONNX's node suite through `dojoc.onnx_backend`, on a small mesh, under two plans."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.test_case import TestCase
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

from dojoc import DojocError, onnx_backend
from dojoc.analysis.profile import Profile
from dojoc.ir.graph import Op
from dojoc.ir.parse import parse
from dojoc.plan.names import Names
from dojort import Program
from dojort.mesh.consistency import check_consistency
from dojort.mesh.instructions import Compute, walk

MESH = (3, 5)  # All 15 live cores of a 4 x 4 die
OPTIONS: dict[str, Any] = {
    "replicas": 1,
    "stages": 1,
    "microbatches": 1,
    "overrides": {
        "die.columns": 4,
        "die.rows": 4,
        "die.dead": [[1, 2]],
        # Without these overheads the planner spreads even tiny ops.
        "core.issue_cycles": 0,
        "core.vector_lanes": 1,
        "noc.setup_cycles": 0,
        "dram.latency": 0,
    },
}


@dataclass(frozen=True)
class Spread:
    """What the emitted compute instructions of a case do."""

    divisible: bool  # Some op has more than one position to compute.
    shared: bool  # Several cores compute.
    uneven: bool  # Some op gives its cores different amounts, counting a core that gets only padding.
    ragged: bool  # Some core gets a part of a tile.


@dataclass(frozen=True)
class Outcome:
    name: str
    verdict: str  # "pass", "refused", "random", "reference fails too", "stored output inexact", "WRONG" or "CRASH"
    detail: str = ""
    specialised: bool = False  # Some inputs became constants.
    is_folded: bool = False  # All of them did.
    spreads: tuple[Spread, ...] = ()  # Under the planner's plan, then under the uneven one


def load_cases() -> list[TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def judge(case: TestCase) -> Outcome:
    outcome, ops = _under_both_plans(case)
    if outcome.verdict != "WRONG":
        return outcome
    if any(step.fn == "uniform" for op in ops.values() for step in op.body):
        return replace(outcome, verdict="random")
    if "_expanded" in case.name and _difference(case, partial(_reference, case)):
        return replace(outcome, verdict="reference fails too")
    with suppress(Exception):  # The reference cannot run every model in another type.
        exact = [(inputs, _reference(case, _arrays(inputs), np.float64)) for inputs, _ in case.data_sets or ()]
        if _under_both_plans(replace(case, data_sets=exact))[0].verdict == "pass":
            return replace(outcome, verdict="stored output inexact")
    return outcome


def _under_both_plans(case: TestCase) -> tuple[Outcome, Mapping[str, Op]]:
    try:
        with TemporaryDirectory() as folder:
            planned, fault = _run(case, dump_ir=folder)
            ops = _mapped_ops(Path(folder))
    except DojocError as error:
        # A refusal with a cause wraps an exception that a converter did not expect.
        return Outcome(case.name, "CRASH" if error.__cause__ else "refused", str(error)), {}
    except Exception as error:
        return Outcome(case.name, "CRASH", repr(error)), {}
    try:
        pinned, second = _run(case, plan=_uneven_plan(planned.code.plan, ops)) if ops else (planned, fault)
    except Exception as error:
        return Outcome(case.name, "CRASH", f"under the uneven plan: {error!r}"), ops
    if fault or second:
        return Outcome(case.name, "WRONG", fault or f"under the uneven plan: {second}"), ops
    specialised = any("given values" in note for note in planned.code.facts.notes)
    is_folded = specialised and not planned.code.inputs
    return Outcome(case.name, "pass", "", specialised, is_folded, (_spread(planned), _spread(pinned))), ops


def _mapped_ops(dumps: Path) -> dict[str, Op]:
    """Those of the last pass, by their names in a plan, which may list them in another order."""
    graph = parse(max(dumps.iterdir()).read_text("utf-8"))
    names = Names(graph)
    return {names.of(op.result): op for op in graph.ops}


def _run(case: TestCase, **options: Any) -> tuple[Program, str]:
    prepared = onnx_backend.prepare(case.model, **OPTIONS, **options)
    fault = _difference(case, prepared.run)
    assert prepared.program is not None
    check_consistency(prepared.program.code)
    return prepared.program, fault


def _difference(case: TestCase, run: Callable[[list[Any]], Sequence[Any]]) -> str:
    """By the comparison of ONNX's own runner, at each case's own tolerances. Empty if there is none."""
    for inputs, expected in case.data_sets or ():
        outputs = run(_arrays(inputs))
        try:
            _assert_similar(_arrays(expected), list(outputs), case)
        except AssertionError as error:
            return " ".join(str(error).split())[:300]
    return ""


def _assert_similar(expected: Any, actual: Any, case: TestCase) -> None:
    """The runner would neither count a sequence's elements nor accept an empty optional."""
    if isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), "a sequence has another length"
        for pair in zip(expected, actual):
            _assert_similar(*pair, case)
    elif expected is None:
        assert actual is None, "an optional should be empty"
    else:
        Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def _arrays(items: Sequence[Any]) -> list[Any]:
    return [numpy_helper.to_array(item) if isinstance(item, TensorProto) else item for item in items]


def _reference(case: TestCase, inputs: Sequence[Any], floats: type = np.float32) -> list[Any]:
    """`onnx.reference`, computing in `floats` what is given in float32."""
    assert case.model is not None
    feeds = {i.name: x.astype(floats) if x.dtype == np.float32 else x for i, x in zip(case.model.graph.input, inputs)}
    with np.errstate(all="ignore"):
        outputs: Any = ReferenceEvaluator(case.model).run(None, feeds)
    return [x.astype(np.float32) if x.dtype == floats else x for x in outputs]


def _uneven_plan(plan: dict[str, Any], ops: Mapping[str, Op]) -> dict[str, Any]:
    """The planner avoids uneven cuts wherever it can, so they are pinned. Neighbours cut different factors."""
    (stage,) = plan["stages"]
    entries = {}
    for number, (name, entry) in enumerate(stage["ops"].items()):
        op = ops[name]
        factors = [factor for factor, allowed in enumerate(Profile(op).splittable) if allowed]
        factors.sort(key=lambda factor: not _is_ragged(op.sizes[factor], _uneven_count(op.sizes[factor], MESH[1])))
        turn = number % max(len(factors), 1)
        cuts = {key: [1] * len(op.sizes) for key in ("y", "x", "trips")}
        for key, length, factor in zip("xy", MESH[::-1], factors[turn:] + factors[:turn]):
            cuts[key][factor] = _uneven_count(op.sizes[factor], length)
        entries[name] = entry | cuts
    return plan | {"stages": [stage | {"mesh": MESH, "ops": entries}]}


def _uneven_count(size: int, most: int) -> int:
    """Sizes such as 2, 4 and 6 cannot be cut raggedly, but they can leave a core with only padding."""
    return max(range(2, most + 1), key=lambda count: (_is_ragged(size, count), size % count > 0, -count))


def _is_ragged(size: int, count: int) -> bool:
    return size % -(-size // count) > 0


def _spread(program: Program) -> Spread:
    splits = [each.split for each in walk(program.code.stages[0].instructions) if isinstance(each, Compute)]
    cuts = [
        (size, block, prod(axis.count for axis in split.axes_of(factor)))
        for split in splits
        for factor, (size, block) in enumerate(zip(split.sizes, split.block))
    ]
    return Spread(
        divisible=any(size > 1 for size, _, _ in cuts),
        shared=any(block < size for size, block, _ in cuts),
        uneven=any(block < size != block * count for size, block, count in cuts),
        ragged=any(block < size and size % block for size, block, _ in cuts),
    )

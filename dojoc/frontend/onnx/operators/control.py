"""Branches and loops, which are resolved and unrolled when compiling."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any

from dojoc.frontend.onnx.operators.shape import stack, unstack
from dojoc.frontend.onnx.registry import Item, Node, Subgraph, operator
from dojoc.frontend.onnx.static import MAX_STEPS, integer
from dojoc.ir import ops
from dojoc.ir.builder import Tensor
from dojoc.ir.limits import check_limit
from dojort.dtypes import DType
from dojort.errors import ModelError


@operator("If", note="Constant condition")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Item, ...]:
    return tuple((then_branch if integer(condition) else else_branch).run([], 1))


@operator("Loop", note="Constant count and conditions; unrolled")
def loop(
    node: Node, count: Tensor | None = None, condition: Tensor | None = None, *carried: Item, body: Subgraph
) -> tuple[Item, ...]:
    limit = MAX_STEPS + 1 if count is None else integer(count)
    going = condition or node.builder.constant(True)
    steps: list[list[Tensor]] = []
    # Exporters write a while loop with the largest count, so the count is believed only if the condition is fixed.
    is_fixed = condition is None or body.keeps_condition
    while len(steps) < limit and (condition is None or integer(going)):
        if is_fixed and count is None:
            raise ModelError("it has no count and its condition never changes, so it never ends")
        expected = check_limit(limit if is_fixed else len(steps) + 1, MAX_STEPS, "steps to unroll")
        previous = going
        going, *results = body.run([node.builder.constant(len(steps), DType.I64), going, *carried], expected)
        is_fixed = is_fixed or going is previous
        carried = tuple(results[: len(carried)])
        steps.append(results[len(carried) :])
    if not steps and body.outputs > 1 + len(carried):
        # No step ran, but one is traced to learn the shapes of the empty results.
        traced = body.run([node.builder.constant(0, DType.I64), going, *carried], 1)[1 + len(carried) :]
        return *carried, *(ops.full(node.builder, (0, *x.shape), 0, x.dtype) for x in traced)
    return *carried, *(stack(parts, 0) for parts in zip(*steps))


@operator("Scan", note="Unrolled; in opset 8, without sequence lengths")
def scan(node: Node, *inputs: Tensor, directions: Sequence[int] = (), **attributes: Any) -> tuple[Tensor, ...]:
    if node.opset >= 9:
        return _scan(inputs, **attributes)
    if inputs[0] is not None:
        raise ModelError("the input sequence_lens is not supported")
    batches = zip(*(unstack(x, 0) for x in inputs[1:]))
    results = [_scan(batch, scan_input_directions=directions, **attributes) for batch in batches]
    return tuple(stack(parts, 0) for parts in zip(*results))


def _scan(
    inputs: Sequence[Tensor],
    *,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    state = list(inputs[:-num_scan_inputs])
    read = zip(inputs[-num_scan_inputs:], scan_input_axes or repeat(0), scan_input_directions or repeat(0))
    sequences = [unstack(x, axis)[:: -1 if backwards else 1] for x, axis, backwards in read]
    steps = []
    for slices in zip(*sequences, strict=True):
        results = body.run([*state, *slices], len(sequences[0]))
        state = results[: len(state)]
        steps.append(results[len(state) :])
    written = zip(zip(*steps), scan_output_axes or repeat(0), scan_output_directions or repeat(0))
    return *state, *(stack(parts[:: -1 if backwards else 1], axis) for parts, axis, backwards in written)

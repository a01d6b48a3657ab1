"""What a report says of any op: its kind, by the layers that it fuses, and the work that its body does."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import prod

from dojort.kernel.access import Access, operand_factors
from dojort.kernel.body import Body, Step, step_factors
from dojort.kernel.work import work_of

_MATMULS = ("attention projection", "linear", "convolution", "matmul", "attention")
# For what the ops alone do not show, and for programs of format 1, which store no kinds
_BY_NAME = {
    "expert": r"experts?(?![a-z])",
    "norm": r"norm[^./]*(/[^/]*)?$|(^|[./_])(ln|bn)(\d|_|$)[^./]*$",
    "loss": r"(loss|cross_?entropy|log_?softmax)[^./]*$",
    "pooling": r"pool(?!er)[^./]*$",
}
# An op is named after the first of these functions that it has.
_WORK = {
    "call": "user-defined",
    "dot": "product",
    "argsort": "sort",
    "cumsum": "scan",
    "scatter": "scatter",
    "reduce": "reduction",
}


def kind_of(
    names: Sequence[str], phase: str, body: Body, accesses: Sequence[Access], by_layer: Mapping[str, Sequence[str]]
) -> str:
    """`names` start with the heaviest part. A gradient has the kind of the layer that it goes back through."""
    functions = {step.fn for step in body}
    if "dot" in functions:
        matmuls = ([kind for kind in _MATMULS if kind in by_layer.get(name, ())] for name in names)
        own: list[str] = next(filter(None, matmuls), [])
        if _named(names[0]) == "expert":
            return "expert"
        # One module may hold both attention and its projections, and only the first is repeated for each head.
        if ("attention" in own or (not own and "exp" in functions)) and _is_batched(body, accesses):
            return "attention"
        return own[0] if own else "matmul"
    if phase == "update":
        return "optimizer"
    for name in names:
        kinds = by_layer.get(name, ())
        if named := _named(name):
            return named
        if "attention" in kinds and ("exp" in functions or "reduce_max" in functions):
            return "attention"
        # A layer's matmul has biases and casts about it. A block's own ops, such as residual sums, are not attention.
        rest = [kind for kind in kinds if kind != "other"]
        is_block = "attention" in kinds and "other" in kinds
        if rest and (not is_block or "reduce_add" in functions):
            return "norm" if "norm" in rest else "attention" if "attention" in rest else rest[0]
    return "user-defined" if "call" in functions else "other"


def work_in_a_word(steps: Sequence[Step]) -> str:
    functions = {step.fn.partition("_")[0] for step in steps}
    plain = "copy" if functions == {"load"} else "elementwise"
    return next((word for function, word in _WORK.items() if function in functions), plain)


def flops_of(body: Body, accesses: Sequence[Access], sizes: Sequence[int]) -> int:
    matmuls = work_of(body, operand_factors(accesses), sizes).matmuls
    return sum(2 * prod(sizes[factor] for factor in (*m.batch, *m.rows, *m.columns, *m.depth)) for m in matmuls)


@lru_cache(2**14)
def _named(layer: str) -> str | None:
    return next((kind for kind, pattern in _BY_NAME.items() if re.search(pattern, layer.lower())), None)


def _is_batched(body: Body, accesses: Sequence[Access]) -> bool:
    varies, dots = step_factors(body, operand_factors(accesses)), [step for step in body if step.fn == "dot"]
    return any(step.fn == "exp" for step in body) or any(
        (varies[dot.args[0]] & varies[dot.args[1]]).difference(dot.factors) for dot in dots
    )

"""The result of `dojoc check`, in words and as JSON."""

from __future__ import annotations

from typing import Any

from dojoc.check.checker import Verdict
from dojoc.report.text import table

_INPUTS = {"given": "the given inputs", "example": "the model's example inputs", "seeded": "seeded inputs"}


def verdict_lines(verdict: Verdict) -> list[str]:
    rows = [
        (each.name, f"{each.error:.1e}", f"{each.tolerance:g}", "agrees" if each.passed else "DISAGREES", each.detail)
        for each in verdict.comparisons
    ]
    outcome = "Passed: it agrees" if verdict.passed else "FAILED: it disagrees"
    return [
        *table([("Compared", "Relative error", "Tolerance", "", ""), *rows]),
        *verdict.notes,
        f"{outcome} with {verdict.reference} on {_INPUTS[verdict.inputs]}, in {verdict.tolerance.precision}.",
    ]


def verdict_fields(verdict: Verdict) -> dict[str, Any]:
    return {
        "passed": verdict.passed,
        "reference": verdict.reference,
        "inputs": verdict.inputs,
        "max_error": max((each.error for each in verdict.comparisons), default=0.0),
        "tolerance": verdict.tolerance.outputs,
        "errors": {
            each.name: {"error": each.error, "tolerance": each.tolerance, "passed": each.passed, "detail": each.detail}
            for each in verdict.comparisons
        },
    }

"""The ILP solver that the mapper's small models share."""

from __future__ import annotations

from typing import Any

from ortools.linear_solver import pywraplp

_GAP = 0.005
_SETTINGS = """
separating/maxrounds = 0
separating/maxroundsroot = 2
presolving/maxrestarts = 0
propagating/probing/maxprerounds = 0
branching/pscost/priority = 100000
misc/catchctrlc = FALSE
"""


def new_model() -> Any:
    return pywraplp.Solver.CreateSolver("SCIP")


def solved_gap(model: Any, nodes: int) -> float | None:
    """None if it found no solution. The limit is a count of work, so the same input gives the same answer."""
    model.SetSolverSpecificParametersAsString(f"limits/totalnodes = {max(nodes, 1)}\n{_SETTINGS}")
    parameters = pywraplp.MPSolverParameters()
    parameters.SetDoubleParam(parameters.RELATIVE_MIP_GAP, _GAP)
    if model.Solve(parameters) not in (model.OPTIMAL, model.FEASIBLE):
        return None
    value, bound = model.Objective().Value(), model.Objective().BestBound()
    return max(value / bound - 1, 0.0) if bound > 0 else 0.0

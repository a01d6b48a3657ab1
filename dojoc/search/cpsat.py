"""CP-SAT, set up so that the same input gives the same answer."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortools.sat.python.cp_model import CpSolver


def deterministic_solver(work: float) -> CpSolver:
    """It stops after that much of its own `deterministic_time`, and leaves Ctrl-C to Python."""
    from ortools.sat.python import cp_model  # It brings pandas, which most compilations never need.

    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1
    solver.parameters.catch_sigint_signal = False
    solver.parameters.max_deterministic_time = work
    return solver

import itertools

import numpy as np
import pytest
from scipy import sparse

from dojoc.search import ilp
from dojoc.search.problem import Problem, Table, greedy


def random_problem(rng):
    """Option 0 of every node takes no memory, so it is a start that fits."""
    options = tuple(int(n) for n in rng.integers(2, 4, 5))
    tables = []
    for nodes in [(n,) for n in range(5)] + [(0, 1), (1, 2), (0, 2), (2, 3), (3, 4), (1, 4)]:
        shape = [options[node] for node in nodes]
        seconds, passing, lasting = rng.random((3, *shape)) * np.reshape([1, 4, 1], (3,) + (1,) * len(shape))
        passing.flat[0] = lasting.flat[0] = 0
        tables.append(Table(nodes, tuple(map(np.arange, shape)), seconds, passing, lasting))
    rows = sparse.csc_array(rng.integers(0, 2, (3, len(tables))).astype(float))
    return Problem(options, tuple(tables), rows, capacity=float(rng.uniform(5, 20)))


@pytest.mark.parametrize("seed", range(25))
def test_sharding_matches_brute_force(seed):
    problem = random_problem(np.random.default_rng(seed))
    every = map(list, itertools.product(*map(range, problem.options)))
    best = min(problem.seconds(picks) for picks in every if problem.fits(picks))
    start = greedy(problem, [0] * 5)
    solution = ilp.solve(problem, start, effort=100, good_gap=0)
    assert problem.fits(start) and problem.fits(solution.picks)
    assert solution.seconds == pytest.approx(best)
    assert solution.bound <= best + 1e-9


def test_a_solver_out_of_effort_says_so():
    problem = random_problem(np.random.default_rng(0))
    solution = ilp.solve(problem, [0] * 5, effort=1e-4)
    assert solution.status == "heuristic"
    assert problem.fits(solution.picks)

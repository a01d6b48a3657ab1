import itertools

import numpy as np
import pytest
from scipy import sparse

from dojoc.mesh.pipeline.placement import Placement, band_starts, place
from dojoc.search import ilp
from dojoc.search.problem import Problem, Table, greedy
from dojort.errors import OptionError
from dojort.machine.load import load_machine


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


@pytest.mark.parametrize("seed", range(8))
def test_placement_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    positions = np.cumsum(rng.integers(1, 20, 6)).tolist()
    flows = [(rng.choice(5, rng.integers(2, 4), replace=False).tolist(), 10.0 * rng.integers(1, 11)) for _ in range(6)]
    problem = Placement(positions, 5, flows)
    best = min(map(problem.cost, itertools.permutations(range(6), 5)))
    assert problem.cost(place(problem, [range(5)], effort=100)) == pytest.approx(best)


def test_bands_avoid_dead_dies():
    machine = load_machine("dojo-tray", {"system.dead": [[7, 2]]})
    assert band_starts(machine, 40, 4) == [0, 60, 100, 140]
    assert band_starts(machine, 8, 1)[:5] == [0, 8, 20, 28, 60]
    with pytest.raises(OptionError, match="has room for 4"):
        band_starts(machine, 40, 5)

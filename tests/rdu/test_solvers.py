"""Each solver against brute force."""

from itertools import combinations, pairwise, permutations, product

import numpy as np
import pytest

from dojoc.rdu.codegen.allocation import Allocation, Edge, balanced, solved
from dojoc.rdu.codegen.placement import Placement, placed
from dojoc.rdu.sections.cuts import cheapest, cover


@pytest.mark.parametrize("seed", range(6))
def test_allocation(seed):
    rng = np.random.default_rng(seed)
    sites = [np.sort(rng.choice(np.arange(1, 12), 4, replace=False)) for _ in range(5)]
    seconds = [rng.uniform(1, 9) / each**0.9 for each in sites]
    edges = [
        Edge(int(rng.integers(reader)), reader, *rng.choice([0.05, 0.3, 1], 2), is_barrier=rng.random() < 0.3)
        for reader in (1, 2, 3, 4, 4)
    ]
    problem = Allocation(sites, seconds, edges, sum(each[0] for each in sites) + 12)
    best = min(map(problem.makespan, filter(problem.fits, product(range(4), repeat=5))))
    start = balanced(problem)
    picks, gap = solved(problem, start, nodes=1000)
    assert problem.fits(start)
    assert problem.fits(picks)
    assert problem.makespan(picks) == pytest.approx(best, rel=0.006)
    assert problem.makespan(picks) <= best * (1 + gap + 1e-6)


def test_what_follows_a_barrier_waits_for_the_slowest_kernel_before_it():
    edges = [Edge(0, 1, 0.1, 0.1), Edge(1, 2, 1, 1, is_barrier=True), Edge(2, 3, 0.1, 0.1)]
    problem = Allocation([np.array([1])] * 4, [np.array([each]) for each in (10.0, 1.0, 1.0, 10.0)], edges, 4)
    assert problem.makespan([0] * 4) == pytest.approx(10 + 0.1 + 0.1 + 10)


@pytest.mark.parametrize("seed", range(4))
def test_placement(seed):
    rng = np.random.default_rng(seed)
    flows = [(a, b, int(rng.integers(1, 5)) * 25) for a, b in combinations(range(5), 2) if rng.random() < 0.5]
    problem = Placement(rng.integers(1, 7, 5).tolist(), [*flows, (0, 4, 100)])
    firsts = placed(problem, work=5)
    assert firsts == problem.in_order(np.argsort(firsts).tolist())
    assert problem.cost(firsts) == min(problem.cost(problem.in_order(order)) for order in permutations(range(5)))


@pytest.mark.parametrize("seed", range(4))
def test_cuts(seed):
    rng, count = np.random.default_rng(seed), 8
    rows = [rng.uniform(1, 3, 3) * np.arange(1, 4) for _ in range(count)]
    seconds = {(a, b): rows[a][b - a - 1] for a, b in combinations(range(count + 1), 2) if b - a <= 3}
    ways = (pairwise([0, *cuts, count]) for size in range(count) for cuts in combinations(range(1, count), size))
    best = min(sum(seconds.get(run, np.inf) for run in way) for way in ways)
    assert cheapest(rows)[1] == pytest.approx(best)
    assert sum(seconds[run] for run in cheapest(rows)[0]) == pytest.approx(best)
    assert sum(seconds[run] for run in cover(seconds, count)) == pytest.approx(best, rel=0.006)

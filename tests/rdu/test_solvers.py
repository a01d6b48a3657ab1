"""Each solver against brute force."""

from itertools import combinations, combinations_with_replacement, permutations, product

import numpy as np
import pytest

from dojoc.rdu.codegen.allocation import Allocation, Edge, balanced, solved, staged
from dojoc.rdu.codegen.placement import Placement, placed, site_points
from dojort.machine.load import load_machine
from dojort.rdu.floor import Floor
from tests.rdu.support import SMALL


@pytest.mark.parametrize("seed", range(6))
def test_allocation(seed):
    rng = np.random.default_rng(seed)
    sites = [np.sort(rng.choice(np.arange(1, 12), 4, replace=False)) for _ in range(5)]
    seconds = [rng.uniform(1, 9) / each**0.9 for each in sites]
    edges = [
        Edge(int(rng.integers(reader)), reader, *rng.choice([0.05, 0.3, 1], 2), is_barrier=rng.random() < 0.3)
        for reader in (1, 2, 3, 4, 4)
    ]
    problem = Allocation(sites, seconds, edges, sum(each[0] for each in sites) + 12, (0,) * 5)
    best = min(map(problem.makespan, filter(problem.fits, product(range(4), repeat=5))))
    start = balanced(problem)
    picks, bound = solved(problem, start, nodes=1000)
    assert problem.fits(start)
    assert problem.fits(picks)
    assert problem.makespan(picks) == pytest.approx(best, rel=0.006)
    assert problem.bound <= bound <= best * (1 + 1e-6)


def test_what_follows_a_barrier_waits_for_the_slowest_kernel_before_it():
    edges = [Edge(0, 1, 0.1, 0.1), Edge(1, 2, 1, 1, is_barrier=True), Edge(2, 3, 0.1, 0.1)]
    problem = Allocation([np.array([1])] * 4, [np.array([each]) for each in (10.0, 1.0, 1.0, 10.0)], edges, 4, (0,) * 4)
    assert problem.makespan([0] * 4) == pytest.approx(10 + 0.1 + 0.1 + 10)


def random_flows(rng, count):
    pairs = [pair for pair in combinations(range(count), 2) if rng.random() < 0.5]
    return np.array([(*pair, rng.integers(1, 5) * 25) for pair in [*pairs, (0, count - 1)]])


@pytest.mark.parametrize(("seed", "count"), list(enumerate([4, 5, 6, 7, 7, 7])))
def test_placement(seed, count):
    """On two strips of the floor, so that patches far apart along the curve can be neighbours."""
    rng, floor = np.random.default_rng(seed), Floor(load_machine("sn10", SMALL | {"die.rows": 16}), 1, 1)
    points, sites, flows = site_points(floor), rng.integers(5, 10, count), random_flows(rng, count)

    def cost(firsts):
        centres = [points[first : first + size].mean(axis=0) for first, size in zip(firsts, sites)]
        return sum(size * abs(centres[a] - centres[b]).sum() for a, b, size in flows)

    problem = Placement(points, sites, flows)
    firsts = placed(problem, rounds=30)
    assert sorted(site for first, size in zip(firsts, sites) for site in range(first, first + size)) == [
        *range(sum(sites))
    ]
    orders = np.array(list(permutations(range(count))))
    assert cost(firsts) == pytest.approx(problem.costs(orders).min(), rel=1e-6, abs=0)


@pytest.mark.parametrize("seed", range(6))
def test_stages(seed):
    rng, count = np.random.default_rng(seed), 7
    sites, work, flows = rng.integers(1, 4, count), rng.uniform(1, 9, count), random_flows(rng, count)

    def slowest(stages):
        if np.bincount(stages, sites).max() > 7:
            return np.inf
        crossing = [sum(size for a, b, size in flows if stages[a] <= cut < stages[b]) / 200 for cut in range(2)]
        return max(np.bincount(stages, work).max() / 7, *crossing)

    problem = Allocation(sites[:, None], (work / sites)[:, None], [], 7, (0,) * count)
    best = min(map(slowest, combinations_with_replacement(range(3), count)))
    found = staged(problem, 3, flows, link_rate=200)
    assert (slowest(found.stages) if found else np.inf) == pytest.approx(best)

from itertools import product

import numpy as np
import pytest

from dojoc.search.message_passing import beliefs


def totals(own, pairs):
    """Of every choice, by brute force."""
    found = np.zeros([len(costs) for costs in own])
    for picks in product(*map(range, found.shape)):
        found[picks] = sum(costs[pick] for costs, pick in zip(own, picks))
        found[picks] += sum(costs[picks[first], picks[second]] for (first, second), costs in pairs.items())
    return found


def problem(seed, edges):
    rng = np.random.default_rng(seed)
    own = [rng.random(count) for count in rng.integers(1, 5, 5)]
    return own, {(a, b): 3 * rng.random((len(own[a]), len(own[b]))) for a, b in edges}


@pytest.mark.parametrize("seed", range(5))
def test_a_chain_is_solved_exactly(seed):
    own, pairs = problem(seed, [(0, 1), (2, 1), (2, 3), (3, 2), (3, 4)])
    exact = totals(own, pairs)
    for node, found in enumerate(beliefs(own, pairs)):
        best = np.moveaxis(exact, node, 0).reshape(len(found), -1).min(axis=1)
        assert found == pytest.approx(best - best.min())


@pytest.mark.parametrize("seed", range(5))
def test_with_cycles_the_best_choice_is_among_each_nodes_first_two(seed):
    own, pairs = problem(seed, [(0, 1), (1, 2), (2, 3), (3, 4), (0, 2), (2, 4)])
    exact = totals(own, pairs)
    for pick, found in zip(np.unravel_index(exact.argmin(), exact.shape), beliefs(own, pairs)):
        assert pick in found.argsort()[:2]

from itertools import combinations, product

import numpy as np
import pytest

from dojoc.mesh.pipeline.cuts import Chain, choose_cuts, slowest_shares
from dojoc.mesh.pipeline.saving import DROP, RECOMPUTE, Saving, solve
from dojoc.mesh.pipeline.search import ranked
from dojort.errors import OptionError
from tests.mesh.pipeline.graphs import DIE, model_graph


def test_cuts_match_brute_force():
    for seed in range(60):
        rng = np.random.default_rng(seed)
        microbatches, stages = int(rng.integers(1, 6)), int(rng.integers(2, 6))
        chain = Chain(rng.random(9), rng.random(10) * 2, microbatches, rng.integers(1, 9, 9), rng.integers(10, 40))
        best = min((chain.excess(cuts), chain.seconds(cuts)) for cuts in combinations(range(1, 9), stages - 1))
        chosen = choose_cuts(chain, stages, [])
        assert (chain.excess(chosen), chain.seconds(chosen)) == pytest.approx(best)


def test_the_slowest_share_of_every_depth_matches_brute_force():
    for work in np.random.default_rng(0).random((10, 7)) ** 3:
        cuts = [list(combinations(range(1, 7), min(stages, 7) - 1)) for stages in range(1, 10)]
        least = [min(np.add.reduceat(work, [0, *each]).max() for each in ways) for ways in cuts]
        assert slowest_shares(work, 9, []) == pytest.approx(least / work.sum())


def test_saving_matches_brute_force():
    for seed in range(25):
        rng = np.random.default_rng(seed)
        seconds, sizes = rng.random((4, 5)) * [0, 0, 1, 2, 0.5], rng.integers(1, 9, 4)
        seconds[rng.random(4) < 0.6, DROP] = seconds[0, RECOMPUTE] = np.inf
        held = np.stack([sizes[:, None] * (np.arange(5) == choice) for choice in (1, 2, 4)])
        problem = Saving(seconds, np.array([(1, 0), (2, 1), (3, 1)]), held, rng.integers(0, 10, 3))
        allowed = filter(problem.allows, map(np.array, product(range(5), repeat=4)))
        best, (picks, proven) = min(map(problem.cost, allowed), default=None), solve(problem)
        assert proven
        assert picks is None if best is None else problem.cost(picks) == pytest.approx(best, abs=1e-3)


def test_ranking_respects_pins_and_what_cannot_be_split():
    graph, _ = model_graph("gpt", "sgd")
    assert {(c.stages, c.microbatches) for c in ranked(graph, DIE, stages=2, microbatches=2)} == {(2, 2)}
    with pytest.raises(OptionError, match="batch of 4"):
        ranked(graph, DIE, microbatches=5)
    assert {(c.replicas, c.microbatches) for c in ranked(model_graph("llama-decode")[0], DIE)} == {(1, 1)}


@pytest.mark.parametrize(("name", "train"), [("gpt", "sgd"), ("resnet", "sgd"), ("bert", None)])
def test_one_die_is_not_cut(name, train):
    assert ranked(model_graph(name, train)[0], DIE)[0][:3] == (1, 1, 1)

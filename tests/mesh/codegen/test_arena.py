from itertools import combinations

import numpy as np

from dojoc.analysis.allocation import allocate
from dojoc.mesh.codegen.arena import Arena


def test_a_buffer_moves_to_where_it_can_start_early():
    for capacity, start in [(64, 2), (128, 0)]:
        arena = Arena({0: (0, 1), 1: (3, 3)}, {0: 64, 1: 64}, {0: 0, 1: 0}, capacity)
        assert arena.extend({1: (0, 3)}) == start
        assert arena.lifetimes[1] == (start, 3)


def test_nested_lifetimes_are_packed_without_gaps():
    """As a training step's are, with short-lived buffers that are larger than the saved ones."""
    needed = {at: (at, 39 - at) for at in range(20)} | {20 + at: (at, at + 1) for at in range(39)}
    sizes = {at: 1 + at % 3 for at in range(20)} | {20 + at: 4 + at % 5 for at in range(39)}
    peak = max(sum(sizes[each] for each, (first, last) in needed.items() if first <= at <= last) for at in range(40))
    assert allocate(needed, sizes, peak)[1] <= 1.05 * peak


def test_buffers_that_live_together_never_overlap_and_ties_stay_together():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        needed = {at: (at // 2, at // 2 + int(rng.integers(3))) for at in range(24)} | {24: (-1, 20)}
        sizes = {at: 64 * int(rng.integers(1, 5)) for at in needed}
        ties = [(2, 12), (5, 13, 21)]
        sizes |= {member: sizes[tie[0]] for tie in ties for member in tie}
        addresses, span = allocate(needed, sizes, 0, ties=ties)
        arena = Arena(needed, sizes, addresses, span + 256, ties)
        for each, (first, last) in needed.items():
            arena.extend({each: (int(rng.integers(12)), last)})
            arena.extend({each: (max(first, 0), int(rng.integers(16)))})
        lives, places = arena.lifetimes, arena.addresses
        assert lives != needed
        assert all(lives[b][0] <= first and last <= lives[b][1] for b, (first, last) in needed.items())
        assert all(places[b] + sizes[b] <= span + 256 for b in needed)
        assert all(len({places[member] for member in tie}) == 1 for tie in ties)
        for a, b in combinations(needed, 2):
            together = lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]
            assert not (together and places[a] < places[b] + sizes[b] and places[b] < places[a] + sizes[a])

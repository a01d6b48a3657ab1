from itertools import combinations

import numpy as np

from dojoc.mesh.codegen.allocate import allocate
from dojoc.mesh.codegen.arena import Arena
from dojort.dtypes import DType
from dojort.mesh.instructions import Buffer


def buffer(number, blocks):
    return Buffer("sram", number, (64 * blocks,), DType.U8)


def test_a_buffer_moves_to_where_it_can_start_early():
    first, second = buffer(0, 1), buffer(1, 1)
    for capacity, start in [(64, 2), (128, 0)]:
        arena = Arena({first: (0, 1), second: (3, 3)}, {first: 0, second: 0}, capacity)
        assert arena.start_early(second, 0) == start


def test_nested_lifetimes_are_packed_without_gaps():
    """As a training step's are, with short-lived buffers that are larger than the saved ones."""
    saved = {buffer(at, 1 + at % 3): (at, 39 - at) for at in range(20)}
    needed = saved | {buffer(20 + at, 4 + at % 5): (at, at + 1) for at in range(39)}
    peak = max(sum(each.bytes for each, (first, last) in needed.items() if first <= at <= last) for at in range(40))
    assert allocate(needed, peak)[1] <= 1.05 * peak


def test_buffers_that_live_together_never_overlap():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        needed = {buffer(at, int(rng.integers(1, 5))): (at // 2, at // 2 + int(rng.integers(3))) for at in range(24)}
        needed[buffer(24, 2)] = (-1, 20)
        addresses, span = allocate(needed, 0)
        arena = Arena(needed, addresses, span + 256)
        for each in needed:
            arena.start_early(each, int(rng.integers(12)))
            arena.end_late(each, int(rng.integers(16)))
        lives, places = arena.lifetimes, arena.addresses
        assert lives != needed
        assert all(lives[b][0] <= first and last <= lives[b][1] for b, (first, last) in needed.items())
        assert all(places[b] + b.bytes <= span + 256 for b in needed)
        for a, b in combinations(needed, 2):
            together = lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]
            assert not (together and places[a] < places[b] + b.bytes and places[b] < places[a] + a.bytes)

"""Values come from the instructions alone: a program with any one fault is refused, or gives other values."""

from dataclasses import replace
from functools import cache
from itertools import pairwise, permutations

import numpy as np
import onnxruntime
import pytest

from dojort.errors import DojocError
from dojort.mesh.instructions import ALIGNMENT, Buffer, Compute, Fetch, Loop, Shards, Store, View, Wait, buffers
from tests.dojort.programs import EXAMPLES, compiled, edited, instructions

every_example = pytest.mark.parametrize("name", EXAMPLES)


def survives(name, edit):
    program, feeds = compiled(name)
    mutant = edited(program, edit)
    try:  # A ruined weight may show only in the second step.
        return all(np.allclose(mutant.run(feeds)["y"], expected(name), 1e-4, 1e-5) for _ in range(2))
    except DojocError:
        return False


@cache
def expected(name):
    model, feeds, _ = EXAMPLES[name]()
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def swapping(old, *new):
    return lambda instruction: new if instruction is old else [instruction]


def with_buffers(item, change):
    """`item` with `change(buffer)` in place of each buffer."""
    if isinstance(item, Buffer):
        return change(item)
    if isinstance(item, tuple):
        return tuple(with_buffers(each, change) for each in item)
    if isinstance(item, Fetch | Store | Compute | View | Shards):
        return replace(item, **{key: with_buffers(value, change) for key, value in vars(item).items()})
    return item


def moving(buffer, address):
    return lambda each: [with_buffers(each, lambda b: replace(b, address=address) if b == buffer else b)]


def test_the_examples_cover_every_mechanism():
    found = [each for name in EXAMPLES for each in instructions(compiled(name)[0])]
    fetches, stores, computes = ([i for i in found if isinstance(i, kind)] for kind in (Fetch, Store, Compute))
    assert any(isinstance(each, Loop) for each in found)
    assert any(fetch.ahead and fetch.source.buffer.space == "dram" for fetch in fetches)
    assert any(fetch.indices for fetch in fetches)
    between_cores = [fetch for fetch in fetches if fetch.source.buffer.space == "sram"]
    assert any(fetch.access.overhangs(fetch.source.layout.sizes, fetch.split.sizes) for fetch in between_cores)
    assert any(store.combine for store in stores)
    assert any(compute.accumulate for compute in computes)


@every_example
def test_an_unchanged_copy_survives(name):
    assert survives(name, lambda instruction: [instruction])


@every_example
def test_dropping_a_transfer_or_a_compute(name):
    candidates = [each for each in instructions(compiled(name)[0]) if isinstance(each, Fetch | Store | Compute)]
    assert [each for each in candidates if survives(name, swapping(each))] == []


@every_example
def test_dropping_a_wait(name):
    found = instructions(compiled(name)[0])
    needed = [each for each in found if isinstance(each, Wait)]
    # A store does not have to wait for the one before it while each iteration has a slot of its own.
    roomy = {s.tag for s in found if isinstance(s, Store) and s.split.iterations(s.buffer.depth) <= s.buffer.slots}
    before_stores = [wait for wait, each in pairwise(found) if isinstance(each, Store) and each.tag in roomy]
    needed = [wait for wait in needed if not any(wait is each and wait.tag in roomy for each in before_stores)]
    assert needed
    assert [wait for wait in needed if survives(name, swapping(wait))] == []


@every_example
@pytest.mark.parametrize("shift", [-ALIGNMENT, 4, ALIGNMENT])
def test_shifting_one_use_of_an_address(name, shift):
    survivors = []
    for instruction in instructions(compiled(name)[0]):
        # Nothing reads scratch after its instruction, so it may lie anywhere that is free.
        for buffer in set(buffers(instruction)) - {getattr(instruction, "scratch", None)}:
            if survives(name, swapping(instruction, *moving(buffer, buffer.address + shift)(instruction))):
                survivors.append((instruction, buffer))
    assert survivors == []


@every_example
def test_moving_a_buffer_onto_a_live_one(name):
    """Every use moves, so the program stays consistent with itself and only the overlap is wrong."""
    pairs = {
        (moved, live)
        for each in instructions(compiled(name)[0])
        if isinstance(each, Compute)
        for moved, live in permutations({view.buffer for view in each.operands}, 2)
    }
    assert pairs
    assert [(moved, live) for moved, live in pairs if survives(name, moving(moved, live.address))] == []


@every_example
def test_shifting_the_window_of_a_fetch(name):
    survivors = []
    for fetch in instructions(compiled(name)[0]):
        for at, index in enumerate(fetch.access.indexes if isinstance(fetch, Fetch) else ()):
            indexes = list(fetch.access.indexes)
            indexes[at] = replace(index, offset=index.offset + 1)
            shifted = replace(fetch, access=replace(fetch.access, indexes=tuple(indexes)))
            if index.lookup is None and survives(name, swapping(fetch, shifted)):
                survivors.append(shifted)
    assert survivors == []

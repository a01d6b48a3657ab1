"""A run that plays an earlier run's tape computes from its own inputs, and refuses what that one would have."""

import weakref

import numpy as np
import pytest

import dojoc
from dojort.dtypes import DType
from dojort.errors import InputError, ProgramError
from dojort.kernel.access import Access
from dojort.mesh.execute.executor import Executor
from dojort.mesh.execute.recorder import Recorder
from dojort.mesh.execute.tape import Tape, Value
from dojort.mesh.instructions import Buffer, Fetch, Shards, Wait
from dojort.mesh.split import Split
from tests.dojort.programs import ONE_STAGE, small
from tests.frontend.onnx.models import normal, parse

TABLE, W = normal(17, 23), normal(23, 13)


@pytest.fixture
def program():
    text = "g (int64[5] ids) => (float[5, 13] y) { [rows] x = Gather(table, ids)  y = MatMul(x, w) }"
    return dojoc.compile(parse(text, table=TABLE, w=W), overrides=small(2, 2), strategy="greedy", **ONE_STAGE)


def test_later_runs_follow_no_instruction_and_use_their_own_inputs(program, monkeypatch):
    inputs = np.random.default_rng(0).integers(17, size=(5, 5))
    outputs = [program.run({"ids": ids})["y"] for ids in inputs[:2]]
    monkeypatch.delattr(Recorder, "run")
    outputs += [program.run({"ids": ids})["y"] for ids in inputs[2:]]
    np.testing.assert_allclose(outputs, TABLE[inputs] @ W, atol=1e-5)


def test_a_later_run_refuses_a_bad_index_and_loses_nothing(program):
    ids = np.arange(5)
    for _ in range(3):
        program.run({"ids": ids})
    with pytest.raises(InputError, match=r"in layer 'rows'.* 17 is out of range"):
        program.run({"ids": ids + 13})
    np.testing.assert_allclose(program.run({"ids": ids + 1})["y"], TABLE[ids + 1] @ W, atol=1e-5)


def test_a_tape_is_not_played_on_other_memories(program):
    def home(address, length):
        return Shards(Buffer("sram", address, (length,), DType.F32), Split.whole((length,)))

    source, target = home(0, 4), home(64, 4)
    copying = (Fetch(source, source.layout, Access.plain([0]), target.buffer, "fetch", 0), Wait(0))
    executor = Executor(program.code.machine, [["copy"]])
    for x in normal(3, 4):
        executor.put(source, x)
        executor.run(copying)
        np.testing.assert_array_equal(executor.get(target), x)
    executor.put(home(0, 5), normal(5))
    with pytest.raises(ProgramError, match="has been overwritten"):
        executor.run(copying)


def test_an_array_is_let_go_after_its_last_use():
    tape, start, seen = Tape(), Value(), []

    def doubled(array):
        assert all(earlier() is None for earlier in seen)
        seen.append(weakref.ref(array))
        return array * 2

    end = tape.add(doubled, tape.add(doubled, tape.add(doubled, start)))
    tape.close([end])
    tape.play(arrays := {start: np.ones(1), Value(): np.ones(1)})
    assert arrays == {end: 8}

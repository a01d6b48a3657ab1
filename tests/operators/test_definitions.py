import os
import subprocess
import sys

import numpy as np
import pytest

import dojort
from dojoc.compiler import compile_graph
from dojoc.options import Options
from dojort.kernel import operators
from tests.machines import small
from tests.operators.definitions import graph_of, rms_norm


def compiled(operator, *shapes, **attributes):
    graph, feeds, _ = graph_of(operator, *shapes, **attributes)
    return compile_graph(graph, Options(overrides=small(2, 2))), feeds


@pytest.mark.parametrize(
    ("name", "signature", "keywords", "cause"),
    [
        ("plain", "i->i", {}, "domain::name"),
        ("aten::relu", "i->i", {}, "standard domain"),
        ("test::bad", "i", {}, "is not like"),
        ("test::bad", "[i->i", {}, "is not like"),
        ("test::bad", "ii->i", {}, "repeats an index"),
        ("test::bad", "i->ik", {}, "no input .* has the index 'k'"),
        ("test::bad", "i->i[k]", {}, "`lengths` must give"),
        ("test::bad", "i,i->i", {}, "takes the 2 inputs"),
        ("test::bad", "i->i", {"dtype": "text"}, "not a NumPy type"),
        ("test::bad", "i->i", {"version": "1"}, "whole number"),
        ("test::bad", "i->i", {"fixed": "y"}, "its inputs are x"),
    ],
)
def test_bad_definitions(name, signature, keywords, cause):
    with pytest.raises(dojort.DojocError, match=cause):
        dojort.operator(name, signature, cost=1, **keywords)(lambda x: x)


@pytest.mark.parametrize(
    ("signature", "cost", "kernel", "cause"),
    [
        ("ij->ij", 1, lambda x: x - x.mean(1, keepdims=True), "'j' be cut.*joined"),
        ("ij->i", 1, lambda x: x.max(1), "'j' be cut.*added"),
        ("ij->i", 1, lambda x: x.mean(1), "'j' be cut.*added"),
        ("ij->ij", 1, lambda x: x.reshape(len(x), -1, 2)[..., ::-1].reshape(x.shape), "'j' be cut.*raised"),
        ("ij->ij", 1, lambda x: x.T, "gives the shape"),
        ("ijk->i", 1, lambda x: x, "does not fit the indices 'ijk'"),
        ("ij->ij", -1, lambda x: x, "needs a count"),
        ("ij->ij", {"iq": 1}, lambda x: x, "has the key 'iq'"),
        ("ij->ij", {"ij,j->": 1}, lambda x: x, "has the key"),
        ("i[j]->ij", lambda i: i, lambda x: x, "indices in brackets: j"),
    ],
)
def test_kernels_and_costs_that_contradict_their_signature(signature, cost, kernel, cause):
    with pytest.raises(dojort.DojocError, match=cause):
        compiled(dojort.operator("test::bad", signature, cost=cost)(kernel), (5, 6))


def test_a_kernel_may_refuse_made_up_values_but_never_write_to_its_inputs():
    @dojort.operator("test::picky", "i->i", cost=1)
    def picky(x):
        assert (x > 0).sum() < x.size
        if not x.flags.writeable and x[0] > 5:
            x[0] = 0
        return -x

    program, feeds = compiled(picky, (9,))
    np.testing.assert_array_equal(program.run(feeds)["y0"], -feeds["x0"])
    with pytest.raises(dojort.DojocError, match=r"kernel of test::picky raised ValueError.*read-only"):
        program.run({"x0": 6 - np.arange(9.0)})


def test_a_program_is_timed_unregistered_and_computes_only_with_its_own_version(tmp_path, monkeypatch):
    program, feeds = compiled(rms_norm, (5, 6), (6,), eps=2.0)
    program.save(tmp_path / "norm.dojo")
    monkeypatch.delitem(operators._VERSIONS, "test::rms_norm")
    loaded = dojort.load(tmp_path / "norm.dojo")
    assert loaded.summary()["step_seconds"] == program.summary()["step_seconds"]
    with pytest.raises(dojort.DojocError, match="version 1 of the user-defined operator test::rms_norm, which is not"):
        loaded.run(feeds)
    dojort.operator("test::rms_norm", "...[d], [d] -> ...[d]", cost=1, version=2)(lambda x, gain, eps: x)
    with pytest.raises(dojort.DojocError, match=r"needs version 1 .* \(only version 2 is\)"):
        loaded.run(feeds)
    dojort.operator("test::rms_norm", "...[d], [d] -> ...[d]", cost=1)(rms_norm.kernel.function)
    np.testing.assert_allclose(loaded.run(feeds)["y0"], rms_norm(*feeds.values(), eps=2.0), rtol=1e-6)


def test_an_entry_point_registers_it_for_the_runtime_alone(tmp_path):
    compiled(dojort.operator("test::twice", "i->i", cost=1)(lambda x: 2 * x), (3,))[0].save(tmp_path / "twice.dojo")
    (tmp_path / "mine.py").write_text("import dojort\ndojort.operator('test::twice', 'i->i', cost=1)(lambda x: x + x)")
    (info := tmp_path / "mine-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[dojoc.operators]\nmine = mine\n")
    script = """if True:
        import sys, dojort
        print(dojort.load("twice.dojo").run({"x0": [1.0, 2.0, 3.0]})["y0"].tolist())
        assert not {"dojoc", "onnx", "torch", "ortools"} & sys.modules.keys()"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[2.0, 4.0, 6.0]\n", "")

import pickle
from copy import deepcopy
from dataclasses import replace

import pytest

from dojoc.ir.parse import parse
from dojoc.ir.verify import InvalidGraphError, verify

VALID = """
input x: float32[4, 3]
input ids: int64[2]
state s: float32[2]
op y: float32[2] over [3]
  $0 = ids[f0]
  $1 = x[$0, f1]
  %0 = float32 load $1
  %1 = float32 add %0, %0
  %2 = float32 reduce_add %1 over f1
update s = y
"""


@pytest.mark.parametrize(
    ("right", "wrong", "cause"),
    [
        ("state s:", "input s: int8[]\nstate s:", "two values are named"),
        ("s: float32[2]", "s: float32[3]", "another shape"),
        ("x[$0, f1]", "x[$0]", "each dimension once"),
        ("x[$0, f1]", "x[$0, f2]", "missing or never moves"),
        ("over [3]", "over [1]", "missing or never moves"),
        ("over [3]", "over [3, 2]", "reduce just the factors"),
        ("x[$0, f1]", "x[$1, f1]", "not earlier"),
        ("x[$0, f1]", "x[f0, f1]", "never read"),
        ("x[$0, f1]", "y[f0]", "not defined before"),
        ("ids: int64", "ids: float32", "must look up integers"),
        ("float32 load", "float16 load", "loads another type"),
        ("add %0, %0", "add %0", "no add takes 1"),
        ("add %0, %0", "add %0, %2", "not earlier"),
        ("float32 add", "int32 add", "mixes types"),
        ("op y: float32", "op y: int32", "its body gives"),
        ("update", "%3 = float32 add %2, %0\nupdate", "varies with a reduced factor"),
        ("update", "key k = y\nupdate", "state dict"),
    ],
)
def test_each_broken_invariant_is_caught(right, wrong, cause):
    verify(parse(VALID))
    with pytest.raises(InvalidGraphError, match=cause):
        verify(parse(VALID.replace(right, wrong)))


def test_a_value_is_found_however_it_was_made():
    graph = parse(VALID)
    value = graph.ops[0].result
    for same in (parse(VALID).ops[0].result, pickle.loads(pickle.dumps(value)), deepcopy(value), replace(value)):
        assert graph.producers[same] is graph.ops[0]
    assert replace(value, shape=(3,)) not in graph.producers

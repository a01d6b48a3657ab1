import re

import numpy as np
import pytest

from dojoc.ir.interpret import interpret
from dojoc.ir.parse import parse
from dojoc.ir.text import to_text
from dojoc.ir.verify import verify
from dojort.errors import ModelError
from tests.paths import ROOT
from tests.random_graphs import assert_same_outputs, random_graph

EVERY_KIND_OF_LINE = """\
input "a \\"b\\"": float32[2, 3] weight
input lr: float32[] = [0.5]
constant w: float32[2] trainable = [-inf, 9.5367431640625e-07]
state s: bool[2] = [True, False]
op m: float32[2] over [3] useful 0.5 from "layer 1", other
  $0 = "a \\"b\\""[(1, 0): -2*f0 - f1 + 7] fill -inf
  %0 = float32 load $0
  %1 = float32 reduce_max %0 over f1 first
op n: bool[2]
  %0 = bool const True
update s = n
output y = m
key model.w = w
"""


def test_every_kind_of_line_prints_as_it_was_written():
    graph = parse(EVERY_KIND_OF_LINE)
    verify(graph)
    assert to_text(graph, data_elements=1).count("=") == EVERY_KIND_OF_LINE.count("=") - 2
    assert to_text(graph, data_elements=2) == EVERY_KIND_OF_LINE


def test_random_graphs_parse_back():
    for seed in range(60):
        graph, feeds = random_graph(seed)
        parsed = parse(to_text(graph, data_elements=10**6))
        assert parsed.ops == graph.ops
        assert_same_outputs(interpret(parsed, feeds), interpret(graph, feeds), tolerance=0)


def test_data_that_the_text_leaves_out_comes_by_name():
    text = "constant w: int64[2]\noutput y = w"
    assert interpret(parse(text, {"w": np.array([4, 5])}), {})["y"].tolist() == [4, 5]
    with pytest.raises(ModelError, match="no data for 'w'"):
        interpret(parse(text), {})


@pytest.mark.parametrize(
    ("line", "cause"),
    [("output y = z", "'z' is not defined"), ("input z: float32[2", "expected ']'"), ("%0 = x", "cannot start")],
)
def test_a_bad_line_is_named(line, cause):
    with pytest.raises(ModelError, match=f"line 2: .*{cause}"):
        parse(f"input x: float32[2]\n{line}")


def test_the_example_in_the_manual_is_valid():
    example = re.search(r"```text\n(.*?)```", (ROOT / "docs/ir.md").read_text(), re.DOTALL)[1]
    verify(parse(example))
    assert to_text(parse(example)) == example

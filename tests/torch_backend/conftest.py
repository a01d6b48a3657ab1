from dataclasses import dataclass

import pytest
import torch

from dojoc.ir.graph import Graph
from dojoc.ir.interpret import interpret
from dojoc.options import Options
from dojoc.torch_backend import specialized


@dataclass
class Interpreted:
    graph: Graph
    options: Options

    def run(self, feeds):
        return interpret(self.graph, feeds)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@pytest.fixture
def interpreted(monkeypatch):
    """Runs graphs in the IR's interpreter instead of compiling them, which tests the lowering alone."""
    monkeypatch.setattr(specialized, "compile_graph", Interpreted)

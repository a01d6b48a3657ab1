"""The recorder gives what `torch.export` gives, tells layers apart, and says when it leaves a model to export."""

import logging

import pytest
import torch
from torch import nn

from dojoc.frontend.torch import import_torch
from dojoc.frontend.torch.tensors import to_numpy
from dojoc.ir.interpret import interpret
from dojort.errors import ModelError
from tests.frontend.torch.support import Function, assert_close, check_import

X = torch.linspace(-1, 1, 12).reshape(3, 4)


@pytest.fixture
def fallbacks(caplog):
    caplog.set_level(logging.INFO, "dojoc.progress")
    return lambda: [message for message in caplog.messages if "torch.export" in message]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale, self.is_residual, self.is_frozen = nn.Linear(4, 4), 1.0, True, False
        self.table = torch.ones(4)
        self.total, self.counts = nn.Buffer(torch.zeros(4)), False

    def forward(self, x):
        with torch.set_grad_enabled(not self.is_frozen):
            y = self.linear(x).tanh() * self.scale * self.table
        if self.counts:
            self.total += y.detach().sum(0)
        return (x + y if self.is_residual else y) + self.total


DIFFERENCES = {
    "flag": lambda blocks: setattr(blocks[2], "is_residual", False),
    "number": lambda blocks: setattr(blocks[2], "scale", 2.0),
    "constant": lambda blocks: setattr(blocks[2], "table", torch.arange(4.0)),
    "no gradient": lambda blocks: setattr(blocks[2], "is_frozen", True),
    "hook": lambda blocks: blocks[2].linear.register_forward_hook(lambda _module, _args, y: y.flip(0)),
    "tied weight": lambda blocks: setattr(blocks[2].linear, "weight", blocks[0].linear.weight),
    "strides": lambda blocks: setattr(blocks[2].linear, "weight", nn.Parameter(torch.randn(4, 4).t())),
    "cache": lambda blocks: setattr(blocks[2], "counts", True),
    "aliased cache": lambda blocks: (
        setattr(blocks[1], "counts", True),
        setattr(blocks[3], "total", blocks[1].total[:]),
    ),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_layer_that_differs_from_its_siblings_keeps_its_own_work(difference, fallbacks):
    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(4)))
    DIFFERENCES[difference](model)
    graph, state = import_torch(model, (X,)), {}
    assert [op.label for op in graph.ops if op.has_dot] == [f"{number}.linear" for number in range(4)]
    for _ in range(2):
        assert_close([interpret(graph, {"input": to_numpy(X)}, state)["output"]], [model(X)])
    check_import(model, (X,))
    assert not fallbacks()


def test_calls_that_differ_only_in_where_they_lie_or_in_a_numbers_type():
    def steps(x):
        x, rows = x.clone(), []
        for step in range(3):
            x[step][1:].view(3, 1).mul_(step + 2)
            rows += [x[step:][:1].reshape(4).add_(1) * 1, x[:, step].reshape(3, 1).add_(1) * 1]
        counts = x.long()
        return x, *rows, counts * 2, counts * 2.0, counts * True

    check_import(Function(steps), (X.clone().requires_grad_(),))


def test_the_graph_is_that_of_an_export(fallbacks):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8) for _ in range(2))
            self.norm = nn.BatchNorm1d(4)

        def forward(self, x):
            for layer in self.layers:
                x = layer(x) + x.sum(0) * torch.tensor([1.0, 2.0, 3.0, 4.0])
            return nn.Softmax(1)(self.norm(x)).mT

    def described(graph):
        return [(op.form, op.layers) for op in graph.pruned().ops]

    model = Model()
    assert described(import_torch(model, (X,))) == described(import_torch(torch.export.export(model, (X,))))
    assert not fallbacks()


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2


def with_autocast(x):
    with torch.autocast("cpu"):
        return torch.einsum("ij,kj->ik", x, x).float()


def catching(x):
    try:
        return x * torch.tensor(3.0).item()
    except Exception:
        return x


class Asking(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y if y.requires_grad else -y


UNFOLLOWED = {
    "autograd.Function": lambda: Function(Doubled.apply),
    "autocast": lambda: Function(with_autocast),
    "torch.func": lambda: Function(torch.vmap(lambda row: row @ row)),
    "_local_scalar_dense": lambda: Function(catching),
    "requires_grad": lambda: Asking(4, 4),
    "several names": lambda: nn.Sequential(*[nn.Linear(4, 4)] * 2),
}


@pytest.mark.parametrize("reason", UNFOLLOWED)
def test_what_it_cannot_follow_is_exported_and_reported(reason, fallbacks):
    model = UNFOLLOWED[reason]()
    graph = import_torch(model, (X,))
    assert_close([interpret(graph, {graph.inputs[0].name: to_numpy(X)})["output"]], [model(X)], 1e-2)
    (message,) = fallbacks()
    assert reason in message


def test_a_compiled_layer_is_traced_as_any_other_and_still_compiles(fallbacks):
    graphs = []
    layer = torch.compile(lambda x: x.sin() * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    check_import(Function(layer), (X.clone().requires_grad_(),))
    assert len(graphs) == 1
    assert not fallbacks()


def test_a_branch_on_values_is_refused():
    with pytest.raises(ModelError, match="control flow"):
        import_torch(Function(lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))), (X,))


RECURRENT = {
    "projected": lambda: nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3, batch_first=True),
    "without biases": lambda: nn.LSTM(4, 5, 2, bias=False, proj_size=3),
    "gru": lambda: nn.GRU(4, 5, 2, bidirectional=True, dropout=1.0),
    "tanh": lambda: nn.RNN(4, 5, 2, dropout=0.5).eval(),
    "relu": lambda: nn.RNN(4, 5, nonlinearity="relu", bias=False, batch_first=True),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", RECURRENT)
def test_recurrent_layers(kind, fallbacks):
    torch.manual_seed(0)
    layer, x = RECURRENT[kind](), torch.randn(3, 2, 4)
    check_import(layer, (x,))
    check_import(layer, (x[0], torch.utils._pytree.tree_map(torch.detach, layer(x[1])[1])))
    assert not fallbacks()

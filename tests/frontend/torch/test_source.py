import numpy as np
import pytest
import torch

from dojoc.api import import_graph, open_source
from dojoc.frontend.torch import import_torch, load_source
from dojoc.ir.text import to_text
from dojoc.options import Options
from dojoc.passes.simplify import simplify
from dojort.errors import ModelError
from tests.frontend.torch.test_importer import Tied, X

MODEL = """
import torch
from sizes_beside_the_model import WIDTH

def build(outputs=2):
    print("building")
    return torch.nn.Linear(WIDTH, outputs), (torch.ones(1, WIDTH),)

def bare():
    return torch.nn.ReLU()

def named():
    return torch.nn.ReLU(), {"input": torch.ones(1)}
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "sizes_beside_the_model.py").write_text("WIDTH = 3")
    (tmp_path / "broken.py").write_text("def build(:")
    (tmp_path / "text.pt2").write_text("not an archive")
    torch.save({}, tmp_path / "checkpoint.pt2")
    return tmp_path


@pytest.mark.parametrize("weights", [True, False])
def test_a_function_gets_its_arguments_and_keeps_off_standard_output(folder, capsys, weights):
    module, inputs = load_source(f"{folder}/model.py:build", {"outputs": 5}, weights)
    assert module.weight.is_meta != weights
    assert import_torch(module, inputs).outputs["output"].shape == (1, 5)
    assert capsys.readouterr().out == ""


def test_each_folder_has_its_own_neighbours_even_in_forward(tmp_path):
    for width in (3, 5):
        (tmp_path / f"v{width}").mkdir()
        (tmp_path / f"v{width}/early.py").write_text(f"ROWS = {width}")
        (tmp_path / f"v{width}/late.py").write_text(f"COLUMNS = {width}")
        (tmp_path / f"v{width}/net.py").write_text(
            "import torch, early\n"
            "class Net(torch.nn.Module):\n"
            "    def forward(self, x):\n"
            "        import late\n"
            "        return x.repeat(1, late.COLUMNS)\n"
            "def build(): return Net(), (torch.ones(early.ROWS, 1),)"
        )
    for width in (3, 5, 3):
        source = open_source(f"{tmp_path}/v{width}/net.py:build", Options())
        assert import_graph(source, Options()).outputs["output"].shape == (width, width)


@pytest.mark.parametrize("weights", [True, False])
def test_a_saved_program_keeps_its_names_and_ties(tmp_path, weights):
    torch.export.save(torch.export.export(Tied(), (X,)), tmp_path / "tied.pt2")
    program, inputs = load_source(str(tmp_path / "tied.pt2"), {}, weights)
    assert program.state_dict["first.weight"].is_meta != weights
    graph = import_torch(program, inputs)
    assert [value.name for value in graph.inputs] == ["X"]
    assert graph.state_dict["first.weight"] == graph.state_dict["second.weight"] != graph.state_dict["unused.weight"]
    assert sum(constant.trainable for constant in graph.constants) == 6


@pytest.mark.parametrize(
    ("spec", "args", "message"),
    [
        ("absent.py:build", {}, "no such file"),
        ("model.py", {}, "write FILE.py:FUNCTION"),
        ("model.py:other", {}, "no function named 'other'"),
        ("model.py:build", {"depth": 1}, "unexpected keyword argument 'depth'"),
        ("model.py:bare", {}, r"must return \(module, example_inputs_tuple\)"),
        ("model.py:named", {}, "in the order of forward's parameters"),
        ("broken.py:build", {}, "SyntaxError"),
        ("text.pt2", {}, "not a program saved by torch.export.save"),
        ("checkpoint.pt2", {}, "not a program saved by torch.export.save"),
        ("text.pt2", {"depth": 1}, "--arg applies only"),
    ],
)
def test_bad_sources_are_refused(folder, spec, args, message):
    with pytest.raises(ModelError, match=message):
        load_source(f"{folder}/{spec}", args, True)


def test_a_bare_tensor_replaces_a_files_example(folder):
    source = open_source(f"{folder}/model.py:build", Options(), torch.ones(5, 3))
    assert import_graph(source, Options()).outputs["output"].shape == (5, 2)


class Layer(torch.nn.Module):
    def __init__(self, step):
        super().__init__()
        self.linear, self.step = torch.nn.Linear(4, 4), step

    def forward(self, x):
        return self.step(self.linear, x)


def with_a_row_cleared(linear, x):
    y = linear(x)
    y[0] = 0
    return y


STEPS = {
    "no device named": lambda linear, x: linear(x) + torch.arange(4) + torch.zeros(4),
    "from NumPy": lambda linear, x: linear(x) + torch.from_numpy(np.ones(4, np.float32)),
    "literal positions": lambda linear, x: linear(x)[:, torch.tensor([0, 2], device=x.device)],
    "autocast": lambda linear, x: torch.autocast("cpu")(linear)(x),
    "autocast on the input's device": lambda linear, x: torch.autocast(x.device.type)(linear)(x),
    "in place": with_a_row_cleared,
}


@pytest.mark.parametrize("step", STEPS)
def test_a_model_has_the_same_ops_without_weights(step):
    def simplified(device):
        with torch.device(device):
            module, x = Layer(STEPS[step]), torch.ones(2, 4)
        return to_text(simplify(import_torch(module, (x,))))

    assert simplified("meta") == simplified("cpu")


TABLES = """
import numpy as np, torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(4, int(torch.linspace(0, 8, 3)[-1].item()))
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.large = torch.nn.Buffer(torch.ones(2**20, 2**20 if self.up.weight.is_meta else 1), persistent=False)
        self.table = {}
    def forward(self, x):
        return self.up(x)[:, self.table] * self.gain
def stepped():
    table = torch.zeros(4, dtype=torch.long)
    table[1:] += torch.tensor([2, 4, 6])
    early = table * 1
    table.fill_(7)
    return early
def build():
    return Net(), (torch.ones(2, 4),)
"""


@pytest.mark.parametrize(
    "table",
    [
        "torch.nn.Buffer(torch.arange(0, 8, 2))",
        "torch.nn.Buffer(torch.tensor([0, 2, 4, 6]))",
        "torch.nn.Parameter(torch.from_numpy(np.arange(4)) * torch.full((4,), 2), False)",
        "torch.arange(8)[torch.arange(8) % 2 == 0]",
        "torch.tensor(torch.arange(8)[::2].tolist())",
        "stepped()",
    ],
)
def test_small_tensors_keep_their_values_without_weights(tmp_path, table):
    (tmp_path / "net.py").write_text(TABLES.format(table))
    light, whole = (load_source(f"{tmp_path}/net.py:build", {}, weights) for weights in (False, True))
    assert light[0].up.weight.is_meta
    assert light[0].large.is_meta
    assert light[0].table.tolist() == [0, 2, 4, 6]
    assert to_text(simplify(import_torch(*light))) == to_text(simplify(import_torch(*whole)))


def test_a_program_exported_on_the_meta_device_imports():
    with torch.device("meta"):
        module, x = Layer(with_a_row_cleared), torch.ones(2, 4)
    assert import_torch(torch.export.export(module, (x,))).outputs["output"].shape == (2, 4)


@pytest.mark.parametrize(("body", "is_advised"), [("torch.ones(2**30).sum().item()", True), ("1 / 0", False)])
def test_a_function_that_needs_values_is_told_how_to_get_them(tmp_path, body, is_advised):
    (tmp_path / "net.py").write_text(f"import torch\ndef build(): {body}")
    with pytest.raises(ModelError) as refusal:
        load_source(f"{tmp_path}/net.py:build", {}, False)
    assert ("weights = true" in str(refusal.value)) == is_advised

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import dojoc as compiler
import dojort
from dojoc.torch_backend import backend
from dojoc.user_files import load_operators
from dojort.kernel import operators
from tests.cli.support import SMALL, dojoc, fields, model, refusal, saved
from tests.machines import small
from tests.operators import definitions
from tests.paths import ROOT

EXAMPLES = ROOT / "examples"
SCAN = ("--ops", EXAMPLES / "scan_operator.py")
SIZES = {"batch": 4, "steps": 5, "width": 7}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def example():
    load_operators(SCAN[1])
    return runpy.run_path(str(EXAMPLES / "scan_model.py"))


def custom(text, **weights):
    proto = model(text, **weights)
    proto.opset_import.add(domain="test", version=1)
    return proto


def test_the_example_trains_as_pytorch_does():
    args = [word for name, size in SIZES.items() for word in ("--arg", f"{name}={size}")]
    options = ("--train", "sgd", "--loss", "mse", "--microbatches", 2)
    assert fields("check", f"{EXAMPLES}/scan_model.py:recurrent", *SCAN, *args, *SMALL, *options)["passed"]


def test_the_example_under_torch_compile():
    module, (x,) = example()["recurrent"](**SIZES)
    expected = torch.autograd.grad(module(x).square().sum(), list(module.parameters()))
    with compiler.capture() as programs:
        torch.compile(module, backend=backend, options={"overrides": small()}, fullgraph=True)(
            x
        ).square().sum().backward()
    assert len(programs) == 2
    torch.testing.assert_close([parameter.grad for parameter in module.parameters()], list(expected))


def test_the_example_as_pt2_and_onnx_files(monkeypatch):
    names = example()
    module, (x,) = names["recurrent"](**SIZES)
    torch.export.save(torch.export.export(module, (x,)), "scan.pt2")
    names["export"]("scan.onnx", **SIZES)
    np.savez("in.npz", x=x.numpy())
    for file in ("scan.pt2", "scan.onnx"):
        dojoc("compile", file, *SCAN, *SMALL)
        dojoc("run", "scan.dojo", "--inputs", "in.npz", "--outputs", "out.npz", *SCAN)
        (found,) = np.load("out.npz").values()
        np.testing.assert_allclose(found, module(x).detach(), atol=1e-5)
    assert "example::scan" in "".join(dojoc("dis", "scan.dojo", "--core", f"{x},0").stdout for x in range(3))
    assert "onnx.reference" in fields("check", "scan.onnx", *SCAN, *SMALL)["reference"]
    monkeypatch.delitem(operators._VERSIONS, "example::scan")
    assert fields("run", "scan.dojo")["step_seconds"] > 0
    assert "example::scan, which is not registered" in refusal("run", "scan.dojo", "--inputs", "in.npz")
    for file in ("scan.pt2", "scan.onnx"):
        assert "example.scan" in (message := refusal("compile", file)) and "--ops" in message


def test_onnx_attributes_results_and_aliases():
    dojort.operator("mine::pick", "i->i", cost=1, aliases="test::Pick")(
        lambda x, how, terms: getattr(np, how)(x) * sum(terms)
    )
    text = """g (float[5, 6] x) => (float[5, 2] y, int64[5, 2] at, float[6] z) {
        n = test.rms_norm<eps=0.5>(x, w)  y, at = test.top<count=2>(n)  z = test.Pick<how="sin", terms=[1, 2]>(w) }"""
    verdict = fields("check", saved(custom(text, w=(6,))), *SMALL)
    assert verdict["passed"] and len(verdict["errors"]) == 3
    assert "unexpected keyword argument 'epsilon'" in refusal(
        "compile", saved(custom(text.replace("eps", "epsilon"), w=(6,)))
    )
    assert "'d' has the lengths 6 and 4" in refusal("compile", saved(custom(text, w=(4,))))


def test_an_operator_replaces_a_function_and_is_checked_against_its_body():
    proto = custom("g (float[5] x) => (float[5] y) { y = test.Double(x) }")
    body = '<domain: "test", opset_import: ["": 18]> Double (x) => (y) { y = Add(x, x) }'
    proto.functions.append(onnx.parser.parse_function(body))
    for factor, status in [(2, 0), (3, 1)]:
        dojort.operator("test::Double", "i->i", cost=1)(lambda x, factor=factor: factor * x)
        assert fields("check", saved(proto), *SMALL, status=status)["reference"] == "onnxruntime"


def test_training_needs_a_gradient_for_each_input_that_is_not_fixed():
    text = "g (float[4, 6] x) => (float[4, 6] y) { h = MatMul(x, w) [turn] y = test.scale(h, table) }"
    proto = custom(text, w=(6, 6), table=(6,))

    def step(**keywords):
        operator = dojort.operator("test::scale", "ij,j->ij", cost=1, **keywords)(lambda x, table: x * table)
        operator.gradient("x", cost=1)(lambda x, table, dy: dy * table)
        return compiler.compile(proto, overrides=small(), train="adamw", loss="mse")

    with pytest.raises(
        dojort.DojocError, match=r"turn: the operator test::scale has no gradient for its input 'table'"
    ):
        step()
    program = step(fixed="table")
    before = program.state_dict()
    program.run({"x": np.ones((4, 6)), "labels": np.zeros((4, 6))})
    assert [(program.state_dict()[key] == before[key]).all() for key in ("w", "table")] == [False, True]


def test_torch_operators_with_several_results():
    @torch.library.custom_op("test::top", mutates_args=())
    def top(x: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return tuple(x.topk(count))

    top.register_fake(lambda x, count: tuple(x.topk(count)))

    class Top(torch.nn.Module):
        def forward(self, x):
            return top(x, 3)

    x = torch.randn(5, 8)
    found = compiler.compile(Top(), (x,), overrides=small()).run({"x": x.numpy()})
    np.testing.assert_equal(list(found.values()), list(definitions.top(x.numpy(), count=3)))


def test_a_file_of_operators_runs_once_and_its_faults_are_named():
    Path("once.py").write_text("print('loading')\nopen('count', 'a').write('x')")
    Path("net.py").write_text("import once, torch\ndef net(): return torch.nn.ReLU(), (torch.ones(2),)")
    assert fields("compile", "net.py:net", "--ops", "once.py", "--ops", "once.py", *SMALL)["cores"] == 6
    assert Path("count").read_text() == "x"
    Path("json.py").write_text("1 / 0")
    assert "importing json.py raised ZeroDivisionError" in refusal("run", "net.dojo", "--ops", "json.py")
    assert "cannot read the operators in absent.py" in refusal("run", "net.dojo", "--ops", "absent.py")

"""What the three mappings do, and what the large memory is for."""

import numpy as np
import onnxruntime
import pytest

import dojoc
from dojort.dtypes import DType
from dojort.machine.load import load_machine
from dojort.rdu.code import Buffer, Kernel, Store
from tests.frontend.onnx.models import normal, parse
from tests.rdu.support import kernels, residual_mlp, small

MAPPINGS = ("auto", "spatial", "temporal")


def assert_matches_onnxruntime(program, model, feeds):
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    for got, want in zip(program.run(feeds).values(), expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


@pytest.fixture(scope="module")
def programs():
    return {mapping: dojoc.compile(residual_mlp(layers=4)[0], mapping=mapping, **small()) for mapping in MAPPINGS}


@pytest.mark.parametrize(("name", "pcus", "teraflops"), [("sn10", 640, 322), ("sn30", 1280, 688), ("sn40l", 1040, 638)])
def test_targets_have_their_published_peaks(name, pcus, teraflops):
    assert (machine := load_machine(name)).cores == pcus
    assert machine.peak_flops(DType.BF16) == pytest.approx(teraflops * 1e12, rel=0.003)
    assert load_machine(name, {"sockets": 8}).cores == 8 * pcus


@pytest.mark.parametrize("mapping", MAPPINGS)
def test_every_mapping_gives_the_same_values(programs, mapping):
    assert_matches_onnxruntime(programs[mapping], *residual_mlp(layers=4))


def test_temporal_passes_every_result_through_dram(programs):
    code = programs["temporal"].code
    assert {len(section.layers) for section in code.sections} == {1}
    stores = [(each, node) for each in code.configurations for node in each.nodes if isinstance(node, Store)]
    assert len(stores) == len(code.configurations)
    assert {each.tensors[store.tensor].space for each, store in stores} == {"ddr"}


def test_auto_is_never_slower_and_spatial_has_the_fewest_sections(programs):
    auto, spatial, temporal = (programs[mapping].summary() for mapping in MAPPINGS)
    assert auto["step_seconds"] <= min(spatial["step_seconds"], temporal["step_seconds"])
    assert spatial["plan"]["sections"] <= auto["plan"]["sections"] < temporal["plan"]["sections"]
    assert max(auto["dram_bytes"], spatial["dram_bytes"]) < temporal["dram_bytes"] / 3


def test_auto_keeps_tensors_in_pmus_while_it_reuses_the_pcus():
    """Four sites cannot hold the graph at once, and DRAM is slow."""
    model, feeds = residual_mlp(layers=3)
    options = small(die__columns=2, die__rows=2, core__sram=65536, dram__bandwidth=1e9)
    auto, spatial = (dojoc.compile(model, mapping=mapping, **options) for mapping in MAPPINGS[:2])
    assert auto.summary()["dram_bytes"] <= 3 * feeds["x0"].nbytes  # The input, again for its residual, and the output
    assert auto.summary()["plan"]["sections"] > 1
    assert auto.summary()["step_seconds"] < spatial.summary()["step_seconds"] / 1.5
    assert_matches_onnxruntime(auto, model, feeds)


def test_a_residual_gets_a_deeper_buffer_than_the_path_beside_it():
    program = dojoc.compile(residual_mlp(rows=512, layers=1)[0], mapping="spatial", **small())
    (configuration,) = program.code.configurations
    last = kernels(program)[-1]
    feeds = [each.feed for each in last.inputs if isinstance(each.feed, Buffer)]
    from_memory = [feed for feed in feeds if not isinstance(configuration.nodes[feed.source], Kernel)]
    first = next(each.feed for each in kernels(program)[0].inputs if each.feed.source == from_memory[0].source)
    assert first.bytes < from_memory[0].bytes < 512 * 16 * 4
    assert program.summary()["dram_bytes"] == 2 * 512 * 16 * 4


def test_a_halo_is_read_from_dram_once():
    text = "g (float[1, 2, 96, 32] x) => (float[1, 2, 96, 32] y) { h = Conv<pads = [1, 1, 1, 1]>(x, w) y = Conv<pads = [2, 2, 2, 2]>(h, v) }"  # noqa: E501
    model, feeds = parse(text, w=normal(4, 2, 3, 3), v=normal(2, 4, 5, 5)), {"x": normal(1, 2, 96, 32)}
    program = dojoc.compile(model, mapping="spatial", **small(core__sram=1024))
    assert [kernel.nest.loops[0] for kernel in kernels(program)] == [2, 2]
    assert program.summary()["dram_bytes"] == 2 * feeds["x"].nbytes
    assert program.summary()["flops"] == 2 * 96 * 32 * 8 * (9 + 25)
    assert_matches_onnxruntime(program, model, feeds)


def test_only_the_rows_that_are_looked_up_leave_ddr():
    model = parse("g (int64[12] ids) => (float[12, 8] y) { y = Gather(table, ids) }", table=normal(50_000, 8))
    program, ids = dojoc.compile(model, **small()), np.arange(12) * 4001
    assert program.summary()["dram_bytes"] == ids.nbytes + 2 * 12 * 8 * 4
    assert_matches_onnxruntime(program, model, {"ids": ids})
    with pytest.raises(dojoc.DojocError, match="index 50000 is out of range"):
        program.run({"ids": ids * 0 + 50_000})


def test_weights_that_exceed_sram_stream_from_hbm_and_then_ddr():
    text = "g (float[2, 128] x) => (float[2, 128] y) { h = MatMul(x, a) g = Tanh(h) y = MatMul(g, b) }"
    model = parse(text, a=normal(128, 256), b=normal(256, 128))
    program = dojoc.compile(model, **small("sn40l", hbm__size=140_000))
    assert sorted(home.tensor.space for home in program.code.images.values()) == ["ddr", "hbm"]
    assert program.summary()["dram_bytes"] == pytest.approx(2 * 128 * 256 * 4, rel=0.03)
    assert_matches_onnxruntime(program, model, {"x": normal(2, 128)})


def test_weights_that_exceed_one_socket_are_sharded():
    model = parse("g (float[2, 64] x) => (float[2, 300] y) { y = MatMul(x, w) }", w=normal(64, 300))
    with pytest.raises(dojoc.DojocError, match=r"need .* of DDR .* sockets=N"):
        dojoc.compile(model, **small(dram__size=30_000, core__sram=512))
    program = dojoc.compile(model, **small(dram__size=30_000, core__sram=512, sockets=4))
    assert_matches_onnxruntime(program, model, {"x": normal(2, 64)})


def test_a_slice_has_fewer_pcus():
    whole, part = (dojoc.compile(residual_mlp()[0], slice=each, **small()).summary() for each in (None, (1, 1)))
    assert (whole["cores"], part["cores"]) == (16, 8)
    assert whole["step_seconds"] < part["step_seconds"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "sn10", "stages": 2}, "--stages 2 needs a socket for each stage"),
        ({"target": "sn10", "microbatches": 2}, "--microbatches applies to meshes"),
        ({"target": "sn10", "replicas": 3}, "2x2 tiles do not divide into 3"),
        ({"target": "sn10", "slice": (3, 1)}, "larger than its 2x2 tiles"),
        ({"target": "sn10", "overrides": {"sockets": 0}}, "sockets: .*greater than 0"),
        ({"target": "sn10", "overrides": {"pcu.lane": 4}}, "did you mean 'pcu.lanes'"),
        ({"target": "dojo-d1", "overrides": {"sockets": 2}}, "no field 'sockets' on a mesh"),
        ({"target": "dojo-d1", "mapping": "spatial"}, "--mapping applies to PCU/PMU"),
        (small(core__sram=16), "no tile of the op 'up0'"),
    ],
)
def test_refusals_name_the_cause(options, words):
    with pytest.raises(dojoc.DojocError, match=words):
        dojoc.compile(residual_mlp()[0], **options)

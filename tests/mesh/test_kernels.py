"""Machines that run kernels, as GPUs do, and the software from before blockwise attention."""

import numpy as np
import onnx
import pytest
import torch

import dojoc
from dojoc.report.mesh.listing import listing
from dojort.checked import run_checked
from dojort.machine.load import load_machine
from dojort.mesh.instructions import Fetch, walk
from dojort.mesh.timing.timeline import BUBBLE
from models import mlp
from tests.training.eager import SGD, assert_follows_eager

GPU = {"target": "dgx-a100", "devices": 1}
FOUR = {"target": "dgx-a100", "devices": 4, "replicas": 1, "stages": 1, "microbatches": 1, "strategy": "tensor"}
# So that even tiny ops are spread
SLOW_CORES = {"core.clock": "1kHz", "core.kernel_cycles": 1, "core.issue_cycles": 0, "noc.setup_cycles": 0}
SLOW_CORES |= dict.fromkeys(("core.vector_lanes", "matrix.rows", "matrix.columns", "matrix.units"), 1)
LAYER = """g (float[64, 256] x, float[256] g, float[256, 256] w) => (y) {
    a = MatMul(x, w)  b = LayerNormalization(a, g)  y = MatMul(b, w) }"""
ATTENTION = """g (float[512, 16] q, float[16, 512] k, float[512, 16] v) => (y) {
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v) }"""


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')


def gathers(program):
    fetches = (each for each in walk(program.code.stages[0].statements) if isinstance(each, Fetch))
    return [each for each in fetches if each.buffer.space == "dram"]


class Gated(torch.nn.Module):
    """With its two projections apart, or fused and then chunked."""

    def __init__(self, width, is_fused):
        super().__init__()
        self.norm, self.down = torch.nn.RMSNorm(width), torch.nn.Linear(4 * width, width, bias=False)
        widths = [8 * width] if is_fused else [4 * width] * 2
        self.ups = torch.nn.ModuleList(torch.nn.Linear(width, each) for each in widths)

    def forward(self, x):
        normed = self.norm(x)
        gate, up = [each(normed) for each in self.ups] if len(self.ups) == 2 else self.ups[0](normed).chunk(2, -1)
        return x + self.down(torch.nn.functional.silu(gate) * up)


def large_gated(is_fused, **options):
    with torch.device("meta"):
        module, inputs = Gated(4096, is_fused), (torch.zeros(1, 32768, 4096),)
    return dojoc.compile(module, inputs, precision="bf16", weights=False, **FOUR, **options)


@pytest.mark.parametrize("attention", ["blockwise", "materialized"])
def test_each_matmul_is_a_kernel_and_so_is_a_norm_or_each_of_its_ops(attention):
    fast, slow = (
        dojoc.compile(parse(LAYER), **GPU, attention=attention, overrides={"core.kernel_cycles": cycles})
        for cycles in (14_100, 28_200)
    )
    ops = len(fast.code.stages[0].layers)
    kernels = 3 if attention == "blockwise" else ops
    assert ops > 3
    assert slow.timing.seconds - fast.timing.seconds == pytest.approx(kernels * 10e-6)
    assert run_checked(fast.code).summary["step_seconds"] == pytest.approx(fast.timing.seconds, rel=0.02)
    assert sum(line.strip() == "launch" for line in listing(fast.code, 0, 0)) == kernels


@pytest.mark.parametrize("is_fused", [False, True])
def test_tensor_parallelism_costs_one_gather_and_one_sum_in_16_bits_which_nothing_hides(is_fused):
    program = large_gated(is_fused)
    machine, tensor_bytes = program.code.machine, 2 * 32768 * 4096
    collective = 3 / 4 * tensor_bytes / (machine.die.edge_bandwidth * machine.noc.efficiency)
    assert [each.buffer.bytes for each in gathers(program)].count(tensor_bytes) == 1
    # The norm's own exchanges come on top.
    assert 2 * collective <= dict(program.timing.by_limit())["links"] < 2.6 * collective


def test_a_fused_projection_trains_about_as_fast_as_its_parts():
    apart, fused = (large_gated(is_fused, train="sgd", loss="mse").timing.seconds for is_fused in (False, True))
    assert fused == pytest.approx(apart, rel=0.1)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gathered_copies_and_narrow_sums_give_the_right_values_in_both_executors(is_fused, precision):
    torch.manual_seed(0)
    module, x = Gated(16, is_fused), torch.randn(1, 24, 16)
    program = dojoc.compile(module, (x,), precision=precision, **FOUR, overrides=SLOW_CORES)
    assert gathers(program)
    feeds, tolerance = {"x": x.numpy()}, 1e-5 if precision == "fp32" else 5e-2
    for outputs in (program.run(feeds), *run_checked(program.code, program._array, [feeds]).outputs):
        np.testing.assert_allclose(*outputs.values(), module(x).detach(), atol=tolerance)


def test_a_fused_projection_trains_as_in_eager_mode():
    class Loss(Gated):
        def forward(self, x):
            return super().forward(x).square().mean()

    torch.manual_seed(0)
    batches = [(torch.randn(1, 24, 16),) for _ in range(2)]
    assert gathers(assert_follows_eager(Loss(16, True), batches, **FOUR, overrides=SLOW_CORES, **SGD | {"lr": 0.5}))


def test_a_collective_s_rate_grows_with_its_size():
    machine = load_machine("dgx-a100")
    small, large = (machine.software_seconds(size) / size for size in (2.0**20, 2.0**28))
    assert small > 10 * large > 0


def test_materialized_attention_stores_its_scores_and_gives_the_same_values():
    rng = np.random.default_rng(0)
    feeds = {name: rng.standard_normal((16, 512) if name == "k" else (512, 16), np.float32) for name in "qkv"}
    options = GPU | {"overrides": {"core.sram": "256KiB"}}
    kept, stored = (dojoc.compile(parse(ATTENTION), attention=way, **options) for way in ("blockwise", "materialized"))
    assert stored.summary()["dram_bytes"] > 2 * 4 * 512 * 512 > kept.summary()["dram_bytes"]
    np.testing.assert_allclose(stored.run(feeds)["y"], kept.run(feeds)["y"], atol=1e-4)


def test_micro_batches_in_fp8_have_their_own_scales_and_so_keep_a_pipeline_full():
    with torch.device("meta"):
        module, inputs = mlp.mlp(batch=16 * 4096, width=2048, layers=4)
    options = {"target": "dgx-h100", "devices": 2, "stages": 2, "microbatches": 16, "weights": False}
    timing = dojoc.compile(module, inputs, precision="fp8", train="sgd", loss="mse", **options).timing
    assert timing.between[BUBBLE] < 0.25 * timing.seconds

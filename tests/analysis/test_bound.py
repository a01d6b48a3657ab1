"""Each term of the bound, where it is the longest. tests/random_cases.py checks that no program beats it."""

import numpy as np
import pytest
import torch

import dojoc
from tests.frontend.onnx.models import parse

CORES, CLOCK = 354, 2e9

ONE_GPU = {"target": "dgx-h100", "devices": 1, "precision": "bf16"}


def layers(rows, width, count):
    nodes = " ".join(f"x{at + 1} = MatMul(x{at}, w{at})" for at in range(count))
    text = f"g (float[{rows}, {width}] x0) => (float[{rows}, {width}] x{count}) {{ {nodes} }}"
    return parse(text, **{f"w{at}": np.full((width, width), at + 2, np.float32) for at in range(count)})


def bound_of(model, within, **options):
    summary = dojoc.compile(model, weights=False, **options).summary()
    assert summary["bound_seconds"] <= summary["step_seconds"] <= within * summary["bound_seconds"]
    return summary["bound_seconds"]


@pytest.mark.parametrize("options", [{}, {"target": "sn10", "overrides": {"dram.bandwidth": "1000TB/s"}}])
def test_vector_work_counts(options):
    def sines(count):
        nodes = " ".join(f"x{at + 1} = Sin(x{at})" for at in range(count))
        return parse(f"g (float[4096, 4096] x0) => (float[4096, 4096] x{count}) {{ {nodes} }}")

    assert bound_of(sines(80), 3, **options) == pytest.approx(2 * bound_of(sines(40), 3, **options), rel=0.01)


def test_few_rows_pay_for_loading_a_systolic_array():
    fast = {"dram.bandwidth": "1000TB/s", "dram.latency": 0, "noc.bandwidth": "1000TB/s"}
    options = {"target": "tpu-v3", "slice": (1, 1), "precision": "bf16", "overrides": fast}
    assert bound_of(layers(16, 4096, 1), 1.5, **options) == pytest.approx(bound_of(layers(8, 4096, 1), 1.5, **options))


def test_trained_weights_beyond_sram_are_read_twice_and_written():
    width, sram = 2048, 4096
    options = {"train": "sgd", "loss": "mse", "overrides": {"core.sram": sram, "dram.bandwidth": "8GB/s"}}
    # The last layer's update can follow its forward pass column by column.
    size, held = 4 * width**2, CORES * sram
    assert bound_of(layers(1, width, 1), 4, **options) == pytest.approx(2 * (size - held) / 8e9, rel=0.01)
    assert bound_of(layers(1, width, 3), 4, **options) == pytest.approx((8 * size - 3 * held) / 8e9, rel=0.01)


def test_dependent_ops_start_one_after_another():
    bound = bound_of(layers(1, 8, 20), 1.1, overrides={"core.issue_cycles": 10_000})
    assert bound == pytest.approx(20 * 10_000 / CLOCK + 2 * 300e-9, rel=0.001)


def test_a_kernel_reads_its_weights_only_after_its_launch():
    quick, slow = (
        bound_of(layers(1, 2048, 6), 1.5, **ONE_GPU, overrides={"core.kernel_cycles": cycles, "core.sram": "4MB"})
        for cycles in (1830, 3660)
    )
    assert slow - quick == pytest.approx(6e-6) and quick > 6e-6 + (6 * 2 * 2048**2 - 4e6) / 3350e9


def test_a_kernel_takes_its_operands_from_dram_and_leaves_its_result_there():
    text = (
        "g (float[4096, 1024] x) => (float[4096, 1024] y) { a = Softmax(x) b = Softmax <axis = 0> (a) y = Softmax(b) }"
    )
    in_and_out = 2 * 4096 * 1024 * 2 / 3350e9
    assert bound_of(parse(text), 1.3, **ONE_GPU) > 3 * in_and_out


def test_what_whole_programs_lose_counts():
    whole, half = (
        bound_of(layers(4096, 2048, 2), 1.3, **ONE_GPU, overrides={"matrix.program_efficiency": share})
        for share in (1, 0.5)
    )
    assert half == pytest.approx(2 * whole, rel=0.1)


def test_a_cache_is_read_although_only_its_update_names_it():
    class Cached(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(2**18, 1024))

        def forward(self, row, at):
            return self.cache.index_copy_(0, at, row) @ row[0]

    with torch.device("meta"):
        module, inputs = Cached(), (torch.zeros(1, 1024), torch.zeros(1, dtype=torch.int64))
    summary = dojoc.compile(module, inputs, weights=False, overrides={"core.sram": 2**16}).summary()
    assert summary["bound_seconds"] == pytest.approx((2**30 - CORES * 2**16) / 800e9, rel=0.01)
    assert summary["bound_seconds"] <= summary["step_seconds"]

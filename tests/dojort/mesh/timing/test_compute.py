"""The time of a compute instruction on systolic arrays, against cycles counted from the target's fields."""

import pytest

from dojort.dtypes import DType
from dojort.kernel.access import Access
from dojort.kernel.body import Step
from dojort.machine.load import load_machine
from dojort.mesh.instructions import Buffer, Compute, View
from dojort.mesh.split import Split
from dojort.mesh.timing.compute import compute_cost

ISSUE, RAMP = 32, 3 * 128
V3_AT_PEAK = {"target": "tpu-v3", "matrix.program_efficiency": 1}


def cycles(body, sizes, orders, rank, target="tpu-v2", **overrides):
    """`orders` holds the factor along each dimension of each operand."""
    machine = load_machine(target, overrides)
    *operands, result = (
        View(Buffer("sram", 0, tuple(sizes[f] for f in order), body[0].dtype), Access.plain(order))
        for order in (*orders, range(rank))
    )
    cost = compute_cost(Compute(Split.whole(sizes), body, tuple(operands), result), machine)
    return round(cost.seconds * machine.core.clock) - ISSUE, cost.limit


def product(m, n, k, orders=((0, 2), (2, 1)), dtype=DType.BF16, **machine):
    body = (Step("load", dtype, value=0), Step("load", dtype, value=1), Step("dot", DType.F32, (0, 1), factors=(2,)))
    return cycles(body, (m, n, k), orders, 2, **machine)


@pytest.mark.parametrize(("target", "chips", "narrow", "wide"), [("tpu-v2", 256, 46, 3), ("tpu-v3", 1024, 123, 4)])
def test_peaks_are_the_published_ones(target, chips, narrow, wide):
    machine = load_machine(target)
    assert machine.cores == 2 * chips
    assert [round(machine.peak_flops(dtype) / chips / 1e12) for dtype in (DType.BF16, DType.F32)] == [narrow, wide]


@pytest.mark.parametrize(("target", "watts"), [("tpu-v2", 280), ("tpu-v3", 450)])
def test_a_busy_chip_draws_its_tdp(target, watts):
    chip = load_machine(target, {"system.slice": (1, 1)})
    core, energy = chip.core, chip.energy
    per_cycle = core.vector_lanes * core.vector_slots * energy.vector_op
    per_cycle += (core.load_width + core.store_width) * energy.sram_byte
    drawn = chip.peak_flops(DType.BF16) * energy.matrix_flop + 2 * (per_cycle * core.clock + energy.core_idle)
    drawn += chip.dram_rate * energy.dram_byte + 4 * chip.die.edge_bandwidth * energy.link_byte
    assert drawn == pytest.approx(watts, rel=0.02)


def test_a_row_passes_each_block_of_weights_in_a_cycle():
    assert product(1024, 256, 384) == (2 * 3 * 1024 + RAMP, "matrix unit")
    assert product(1024, 256, 384, **V3_AT_PEAK) == (3 * 1024 + RAMP, "matrix unit")
    assert product(1024, 128, 128, **V3_AT_PEAK) == (512 + RAMP, "matrix unit")


def test_padding_costs_as_much_as_data():
    assert product(1024, 256, 257) == product(1024, 256, 384)


def test_few_rows_wait_for_the_weights():
    assert product(32, 1024, 1024) == (64 * 128 + 2 * 128 + 32, "matrix unit")


def test_fp32_products_and_tiny_ones_use_the_vector_unit():
    assert product(256, 256, 256, dtype=DType.F32) == (256**3 // 1024, "vector unit")
    assert product(64, 64, 32) == (128, "vector unit")


def test_only_an_operand_in_the_wrong_order_is_transposed():
    slow = {"core.transpose_width": 16}
    assert product(512, 256, 128, **slow) == (2 * 512 + RAMP, "matrix unit")
    assert product(512, 256, 128, ((0, 2), (1, 2)), **slow) == (256 * 128 * 2 // 16 + RAMP, "transpose unit")
    copy = (Step("load", DType.F32, value=0),)
    assert cycles(copy, (512, 256), [(0, 1)], 2) == (512 * 256 // 1024, "SRAM ports")
    assert cycles(copy, (512, 256), [(1, 0)], 2) == (512 * 256 // 128, "transpose unit")

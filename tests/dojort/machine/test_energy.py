import pytest

import dojoc
from dojort.machine.load import load_machine
from tests.frontend.onnx.models import parse

# Of one chip: Tesla's AI Day 2021, and Jouppi et al., CACM 2020. A TPU's includes its HBM.
PUBLISHED_WATTS = {"tpu-v2": 280, "tpu-v3": 450} | {
    f"dojo-{s}": 400 for s in ("d1", "tile", "tray", "cabinet", "exapod")
}


def matmul(size):
    return parse(
        f"g (float[{size}, {size}] x, float[{size}, {size}] w) => (float[{size}, {size}] y) {{ y = MatMul(x, w) }}"
    )


@pytest.mark.parametrize("target", PUBLISHED_WATTS)
def test_a_chip_with_every_unit_busy_draws_its_published_power(target):
    machine = load_machine(target)
    core, energy, cores = machine.core, machine.energy, machine.die.live
    each_cycle = (
        2 * machine.matrix.units * machine.matrix.multiply_adds * energy.matrix_flop
        + core.vector_lanes * core.vector_slots * energy.vector_op
        + (core.load_width + core.store_width) * energy.sram_byte
    )
    link_rate = 4 * (machine.die.edge_bandwidth if machine.die.shared_edges else cores * machine.noc.bandwidth)
    dram = machine.dram.is_local * machine.dram.bandwidth * energy.dram_byte
    watts = cores * (each_cycle * core.clock + energy.core_idle) + link_rate * energy.link_byte + dram
    assert watts == pytest.approx(PUBLISHED_WATTS[target], rel=0.1)


@pytest.mark.parametrize("target", ["dojo-d1", "tpu-v2", "tpu-v3"])
def test_a_large_matmul_draws_most_of_it(target):
    summary = dojoc.compile(matmul(8192), target=target, slice=(1, 1), precision="bf16", weights=False).summary()
    assert 0.6 < summary["watts"] / PUBLISHED_WATTS[target] < 1


def test_a_matmul_on_one_core_by_hand():
    model, overrides = matmul(64), {"die.columns": 1, "die.rows": 1, "die.dead": [], "energy.core_idle": "200mW"}
    plan = dojoc.compile(model, overrides=overrides, precision="bf16").code.plan
    for op in plan["stages"][0]["ops"].values():
        op["trips"] = [1, 1, 1]
    summary = dojoc.compile(model, overrides=overrides, precision="bf16", plan=plan).summary()
    seconds, flops, matrix = summary["step_seconds"], 2 * 64**3, 2 * 64 * 64
    passes = 8 * 8 * 16  # Each reads an 8 x 4 block of both operands.
    joules = {
        "matrix units": flops * 0.5e-12,
        "DRAM": 3 * matrix * 32e-12,
        "links": 3 * matrix * 0.3e-12,
        "SRAM": (3 * matrix + passes * 2 * 8 * 4 * 2 + matrix) * 0.7e-12,
        "idle": seconds * 0.2,
    }
    found = dict(summary["joules_by_unit"])
    assert found.pop("vector units", 0) <= 64 * 64 * 2.01e-12  # At most, it rounds each result.
    assert found == pytest.approx(joules, rel=1e-6, abs=0)
    assert summary["energy_joules"] == pytest.approx(sum(summary["joules_by_unit"].values()), abs=0)
    assert summary["watts"] == pytest.approx(summary["energy_joules"] / seconds)
    assert summary["flops_per_watt"] == pytest.approx(flops / seconds / summary["watts"])

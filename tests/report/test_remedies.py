"""What is said to help, against compiling for the changed machine."""

import pytest

import dojoc
from dojoc.report.describe import describe
from tests.rdu.support import residual_mlp, small
from tests.report.examples import chain

DIE = {"die.columns": 2, "die.rows": 2}


def remedy(program, limit):
    description = describe(program)
    (found,) = (each for each in description.remedies if each.limit == limit)
    assert found.sentence in description.topics["What would help"]
    return found


def test_halved_latencies():
    delays = {"noc.hop_cycles": 4, "noc.setup_cycles": 40, "core.issue_cycles": 16, "dram.latency": 3e-7}
    program = dojoc.compile(chain("ab"), overrides=DIE | delays, strategy="greedy")
    halved = {key: type(value)(value / 2) for key, value in delays.items()}
    faster = dojoc.compile(chain("ab"), overrides=DIE | halved, plan=program.code.plan).summary()["step_seconds"]
    assert faster < 0.8 * program.summary()["step_seconds"]
    assert remedy(program, "latency").seconds == pytest.approx(faster, rel=0.01, abs=0)
    assert "no traffic" in remedy(program, "SRAM").sentence


def test_a_step_that_only_waits_on_a_gpus_latencies_is_halved_with_them():
    program = dojoc.compile(chain("ab", 8, 64), target="dgx-h100", devices=4, strategy="tensor", replicas=1)
    summary = program.summary()
    assert summary["seconds_by_limit"]["latency"] > 0.98 * summary["step_seconds"]
    assert remedy(program, "latency").seconds == pytest.approx(summary["step_seconds"] / 2, rel=0.03, abs=0)


def test_halved_reconfiguration():
    model = residual_mlp(layers=1)[0]
    program = dojoc.compile(model, mapping="temporal", **small(socket__reconfiguration=2e-5))
    faster = dojoc.compile(model, plan=program.code.plan, **small(socket__reconfiguration=1e-5)).summary()
    assert remedy(program, "reconfiguration").seconds == pytest.approx(faster["step_seconds"], rel=1e-6, abs=0)


@pytest.mark.parametrize("kib", [64, 128])
def test_more_sram_for_weights_that_stream(kib):
    """Of 16 weights of 64 KiB."""

    def compiled(size):
        overrides = DIE | {"core.sram": size * 1024, "dram.bandwidth": "10GB/s"}
        return dojoc.compile(chain("abcdefghijklmnop", 2, 128), overrides=overrides, stages=1, replicas=1)

    before, after = compiled(kib), compiled(2 * kib).summary()["step_seconds"]
    step = before.summary()["step_seconds"]
    assert step - remedy(before, "SRAM").seconds == pytest.approx(step - after, rel=0.3, abs=0)

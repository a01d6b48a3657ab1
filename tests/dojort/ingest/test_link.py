from random import Random

import pytest

from dojort.ingest.link import Link
from dojort.ingest.wire import Losses, Wire
from tests.dojort.ingest.plain import Sink, endpoint, run_plainly


def parts(wire, size, loss, seed):
    sink = Sink()
    ends = endpoint(wire, size, 2**32 - 1 - seed), endpoint(wire, sink=sink)
    return ends, (Losses(loss, f"{seed}/out"), Losses(loss, f"{seed}/back")), sink


def assert_runs_equal_single_packets(wire, size, loss, seed):
    ends, losses, sink = parts(wire, size, loss, seed)
    link = Link(*ends, wire, *losses)
    link.run()
    plain, plain_losses, plain_sink = parts(wire, size, loss, seed)
    plain[0].open()
    plain[0].close()
    ticks = run_plainly(plain, wire, lambda side, _: plain_losses[side].carries())
    assert (link.now, link.host.retransmitted) == (ticks, plain[0].retransmitted)
    assert sink == plain_sink == [range(size)]


@pytest.mark.parametrize("loss", [0, 0.002, 0.03, 0.2, 0.5])
def test_runs_equal_single_packets_on_random_wires(loss):
    for seed in range(30):
        random = Random(seed)
        wire = Wire(random.choice([2, 7, 10]), random.randint(1, 30), random.choice([1, 3, 8, 20, 500]))
        assert_runs_equal_single_packets(wire, random.randint(1, 100_000 if loss > 0.1 else 500_000), loss, seed)


@pytest.mark.parametrize("loss", [0, 0.001, 0.02])
def test_runs_equal_single_packets_on_a_mojo_card(loss):
    assert_runs_equal_single_packets(Wire(87_040), 5_000_001, loss, 3)


def test_a_run_that_wraps_the_ids_twice_takes_few_events():
    wire = Wire(87_040)
    ends, losses, sink = parts(wire, 2**33 * 1024, 0, 0)
    link = Link(*ends, wire, *losses)
    link.run()
    assert sink == [range(2**43)] and link.events < 50
    assert link.now == 3 * wire.round_trip + (2**33 - 1) * wire.slot


def test_losses_come_at_their_rate():
    losses = Losses(0.1, "any")
    assert sum(not losses.carries() for _ in range(50_000)) == pytest.approx(5000, rel=0.05)

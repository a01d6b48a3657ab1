from math import inf

import pytest

from dojort.ingest import hosts_needed, simulate

CARD = 12.5e9 * 1024 / 1088


@pytest.mark.parametrize(("hosts", "cards"), [(1, 1), (7, 7), (20, 20), (21, 21 * 4 / 5), (60, 20)])
def test_goodput_is_the_cards_until_the_processors_are_full(hosts, cards):
    result = simulate(10**12 + 1, hosts)
    assert result.goodput_bytes_per_second == pytest.approx(cards * CARD, rel=1e-4)
    assert result.delivered_bytes == result.simulated_bytes == 10**12 + 1
    assert result.retransmitted_packets == 0
    assert result.bottleneck == ("Mojo cards" if hosts <= 20 else "interface processors")


@pytest.mark.parametrize("size", [0, 1, 1023, 1025, 100_003])
def test_awkward_sizes_arrive_whole(size):
    result = simulate(size, 3, 0.3)
    assert result.delivered_bytes == result.simulated_bytes == size


def test_the_seed_chooses_the_losses_and_each_costs_a_round_trip():
    result = simulate(400_000_000, 2, 0.001, seed=1)
    assert result == simulate(400_000_000, 2, 0.001, seed=1) != simulate(400_000_000, 2, 0.001, seed=2)
    assert result.retransmitted_packets == pytest.approx(400_000_000 / 1024 * 0.001 * (4e-6 / 87.04e-9 + 2), rel=0.15)


def test_extrapolation_is_reported_and_agrees_with_the_whole_run():
    whole, cut = (simulate(200_000_000, 2, 0.01, most_events=most) for most in (inf, 8000))
    assert cut.simulated_bytes < whole.simulated_bytes / 2 and cut.delivered_bytes == whole.delivered_bytes
    assert cut.seconds == pytest.approx(whole.seconds, rel=0.05)
    assert cut.retransmitted_packets == pytest.approx(whole.retransmitted_packets, rel=0.1)


@pytest.mark.parametrize("size", [12 * 10**9, 50 * 10**9, 101 * 10**9, 235 * 10**9])
def test_hosts_needed_is_the_fewest_that_keep_up(size):
    hosts = hosts_needed(size, 1.0, 5)
    assert simulate(size, hosts).seconds <= 1.0 < simulate(size, hosts - 1).seconds


def test_no_number_of_hosts_beats_the_processors():
    assert hosts_needed(236e9, 1.0, 5) is None
    assert min(simulate(236 * 10**9, hosts).seconds for hosts in range(1, 41)) > 1.0
    assert hosts_needed(236e9, 1.0, 10) == 21
    assert (hosts_needed(0, 0.0, 5), hosts_needed(1, 0.0, 5), hosts_needed(1, 1.0, 0)) == (0, None, None)

import json

import numpy as np
import pytest
from click.testing import CliRunner

from dojoc.cli.main import main
from dojort.errors import TraceError
from dojort.machine.load import load_machine
from dojort.mesh.timing import network
from dojort.mesh.timing.fairness import fair_speeds
from dojort.replay.engines import replay_seconds
from dojort.replay.trace import EVENT_TYPES, parse_trace

IDEAL = {
    **dict.fromkeys(["noc.efficiency", "dram.efficiency", "replay.link_efficiency"], 1),
    "replay.sram_width": "1KiB",
    "replay.write_cycles": 0,
}
FLUID = {"replay.lane_flits": 0}
SETUP, HOP = 70, 9
HEAD_START = 3 * HOP  # That a packet may have on a link which it shares


def event(kind, at=(1, 1), to=(-1, -1), size=0, noc=0, **more):
    place = {"sx": at[0], "sy": at[1], "dx": to[0], "dy": to[1]}
    return {"proc": ["NCRISC", "BRISC"][noc], "noc": f"NOC_{noc}", "type": kind, "num_bytes": size, **place, **more}


def multicast(first, last, size=3200, **more):
    corners = dict(zip(["mcast_start_x", "mcast_start_y", "mcast_end_x", "mcast_end_y"], (*first, *last)))
    return event("WRITE_MULTICAST", size=size, **corners, **more)


def cycles(events, gap=0, changes=None):
    machine = load_machine("wormhole", IDEAL | (changes or {}))
    return round(replay_seconds(parse_trace(events), machine, gap) * machine.core.clock)


@pytest.mark.parametrize("kind", ["READ", "WRITE_"])
@pytest.mark.parametrize("noc", [0, 1])
@pytest.mark.parametrize(("to", "hops"), [((1, 1), 0), ((3, 1), 10), ((1, 4), 12), ((9, 9), 22)])
@pytest.mark.parametrize("model", [{}, FLUID])
def test_a_round_trip_laps_each_ring_that_it_moves_along(kind, noc, to, hops, model):
    assert cycles([event(kind, to=to, size=3200, noc=noc)], changes=model) == SETUP + hops * HOP + 101


def test_each_packet_has_a_header():
    assert cycles([event("WRITE_", to=(1, 1), size=4 * 8192)]) == SETUP + 4 * 257


def test_writes_share_a_link_only_on_the_same_network():
    def both(first, second):
        return cycles([event("WRITE_", (1, 1), (3, 1), 3200, first), event("WRITE_", (2, 1), (4, 1), 3200, second)])

    assert (both(0, 1), both(0, 0)) == pytest.approx((SETUP + 90 + 101, SETUP + 90 + 202), abs=HEAD_START)


@pytest.mark.parametrize(("noc", "rival", "shared"), [(0, (3, 2), 1), (0, (1, 2), 0), (1, (1, 10), 1), (1, (3, 10), 0)])
def test_network_0_goes_across_first_and_network_1_up_first(noc, rival, shared):
    beyond = (rival[0], 4 if noc == 0 else 8)
    events = [event("WRITE_", (1, 1), (3, 3), 3200, noc), event("WRITE_", rival, beyond, 3200, noc)]
    assert cycles(events) == pytest.approx(SETUP + 22 * HOP + 101 * (1 + shared), abs=HEAD_START * shared)


def test_a_group_of_dram_nodes_has_two_channels():
    def reading(nodes):
        return cycles([event("READ", (1, y), (0, y), 240_000) for y in nodes])

    assert [reading([1]), reading([1, 11]), reading([0, 1, 11])] == pytest.approx([10_260, 10_260, 15_260], abs=10)


def test_barriers_wait_for_their_own_kind_and_a_flush_only_for_sending():
    def with_barrier(kind):
        write = event("WRITE_", to=(1, 1), size=3200)
        return cycles([write, event(kind), write])

    assert with_barrier("WRITE_BARRIER_START") == with_barrier("FULL_BARRIER") == 2 * (SETUP + 101)
    assert with_barrier("READ_BARRIER_START") == with_barrier("WRITE_FLUSH") == SETUP + 2 * 101


def test_small_messages_are_an_issue_gap_apart():
    assert cycles([event("READ", to=(1, 1), size=32)] * 10, gap=50) == 500 + SETUP + 2


def test_a_multicast_crosses_each_link_once_and_reserves_its_path():
    assert cycles([multicast((2, 2), (4, 4), linked=True)]) == SETUP + 22 * HOP + 101
    assert cycles([multicast((2, 2), (4, 4))]) == cycles([multicast((4, 4), (2, 2), noc=1)]) == SETUP + 198 + 281
    rival = event("WRITE_", (3, 2), (3, 3), 3200)
    assert cycles([multicast((2, 2), (4, 4), linked=True), rival]) == pytest.approx(
        SETUP + 22 * HOP + 202, abs=HEAD_START
    )


@pytest.mark.parametrize("kind", ["READ", "WRITE"])
def test_a_state_gives_the_node_and_the_size(kind):
    stateful = [event(f"{kind}_SET_STATE", to=(4, 4), size=640), *[event(f"{kind}_WITH_STATE")] * 3]
    assert cycles(stateful) == cycles([event(kind, to=(4, 4), size=640)] * 3)


@pytest.mark.parametrize("kind", EVENT_TYPES)
def test_every_type_is_timed(kind):
    states = [event(f"{each}_SET_STATE", to=(2, 2), size=64) for each in ("READ", "WRITE")]
    last = multicast((2, 2), (3, 3)) | {"type": kind, "dx": 2, "dy": 2}
    assert cycles([*states, last], gap=10) >= (20 if kind.endswith("_END") else 30)


def test_timestamps_and_the_order_of_engines_do_not_matter():
    rng = np.random.default_rng(0)
    engines = [[event("READ", (x, 2), (0, int(y)), 2048) for y in rng.choice([1, 5, 7], 6)] for x in range(1, 5)]
    stamped = [each | {"timestamp": int(rng.integers(10**6))} for turn in zip(*engines[::-1]) for each in turn]
    assert cycles(stamped, 20) == cycles([each for events in engines for each in events], 20)


@pytest.mark.parametrize(
    ("to", "changes"),
    [((2, 2), {"noc.bandwidth": "16GB/s"}), ((0, 1), {"dram.bandwidth": "12GB/s"}), ((2, 2), {"core.clock": "2GHz"})],
)
def test_the_targets_rates_apply(to, changes):
    events = [event("READ", to=to, size=2**20)]
    assert cycles(events, changes=changes) / cycles(events) == pytest.approx(2, rel=0.02)


def test_a_blocked_packet_holds_up_one_that_is_bound_elsewhere():
    """The second write waits for a link that the first holds, and the third only for the links behind the second."""
    hog, blocked = event("WRITE_", (7, 1), (8, 1), 8192), event("WRITE_", (2, 1), (8, 1), 8192)
    late = [event("SEMAPHORE_SET", (3, 1)), event("WRITE_", (3, 1), (4, 1), 32), event("WRITE_BARRIER_START", (3, 1))]
    victim = [*late, *[event("SEMAPHORE_SET", (3, 1))] * 20]

    def delay(changes):
        return cycles([hog, blocked, *victim], 80, changes) - cycles(victim, 80, changes)

    assert delay({"replay.lanes": 1}) > 257 and max(delay({"replay.lanes": 2}), delay(FLUID)) < 16


def test_a_router_gives_traffic_from_afar_no_more_than_its_own_core():
    """Of three senders in a row, the nearest gets half of the last link. As a fluid it would get a third."""
    far = [event("WRITE_", (x, 1), (4, 1), 2048) for x in (1, 2)] * 40
    near = [*[event("WRITE_", (3, 1), (4, 1), 2048)] * 20, event("WRITE_BARRIER_START", (3, 1))]
    near += [event("WRITE_", (3, 1), (3, 1), 32 * 8192)]

    def share(changes):
        return 20 * 65 / (cycles([*far, *near], changes=changes | {"replay.lanes": 1}) - 32 * 257 - 2 * SETUP - 90)

    assert (share({}), share(FLUID)) == pytest.approx((1 / 2, 1 / 3), abs=0.07)


@pytest.mark.parametrize("noc", [0, 1])
def test_packets_that_chase_each_other_round_a_ring_all_arrive(noc):
    events = [event("WRITE_", (3, y), (3, (y + 6) % 12), 8192, noc) for y in range(12)]
    assert cycles(events, changes={"replay.lanes": 1}) >= 6 * 257 + SETUP


def test_both_networks_share_a_cores_sram():
    events = [event("READ", (2, 1), (1, 1), 2**16, noc) for noc in (0, 1)]
    assert cycles(events, changes={"replay.sram_width": "32B"}) - cycles(events) == pytest.approx(2048, rel=0.05)


def test_kernels_start_as_the_launch_reaches_them():
    def kernel(at):
        return [{"proc": "BRISC", "sx": at[0], "sy": at[1], "zone": "BRISC-KERNEL"}, event("READ", at, at, 32, noc=1)]

    assert cycles(kernel((1, 9)) + kernel((3, 7))) - cycles(kernel((3, 7))) == (8 + 2) * HOP


def test_a_write_takes_longer_to_issue():
    writes = [event("WRITE_", to=(1, 1), size=32)] * 11
    assert cycles(writes, 19, {"replay.write_cycles": 4}) - cycles(writes, 19) == 40


def test_a_vast_message_is_timed_in_larger_pieces():
    assert cycles([event("WRITE_", to=(2, 1), size=2**39)]) == pytest.approx(2**26 * 257, rel=1e-6)


def test_without_lanes_sharing_is_by_the_code_that_times_programs(monkeypatch):
    events = [event("WRITE_", (x, 1), (9, 1), 3200) for x in (1, 2)]
    shared = cycles(events, changes=FLUID)
    monkeypatch.setattr(network, "shared_speeds", lambda demands: [1.0] * len(demands))
    assert shared - cycles(events, changes=FLUID) == 101


@pytest.mark.parametrize("seed", range(20))
def test_each_transfer_is_the_fastest_on_some_full_resource(seed):
    rng = np.random.default_rng(seed)
    usage = rng.random((7, 9)) * (rng.random((7, 9)) < 0.4)
    usage[np.arange(7), rng.integers(9, size=7)] = 1
    speeds = fair_speeds(usage)
    load, fastest = speeds @ usage, (speeds[:, None] * (usage > 0)).max(axis=0)
    assert load.max() < 1 + 1e-5
    assert ((usage > 0) & (load > 1 - 1e-5) & (speeds[:, None] > fastest - 1e-5)).any(axis=1).all()


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ({"traceEvents": []}, "JSON array"),
        ([], "no network events"),
        ([1], "event 0: it must be a JSON object"),
        ([event("TELEPORT")], "'TELEPORT' is not supported"),
        ([event("FABRIC_UNICAST_WRITE")], "between chips"),
        ([event("READ")], "needs 'dx'"),
        ([event("READ", to=(1, 1), size=-1)], "num_bytes"),
        ([event("READ", to=(1, 1), size="8")], "num_bytes"),
        ([event("READ", to=(1, 1), num_bytes=None)], "needs 'num_bytes'"),
        ([event("READ", to=(1, 1)) | {"noc": "NOC_2"}], "NOC_0"),
        ([{"type": "READ"}], "sx"),
        ([event("READ", to=(18, 1))], r"\(18, 1\), outside"),
        ([event("READ_WITH_STATE")], "before its engine has set a state"),
        ([event("READ", to=(1, 1), src_device_id=chip) for chip in (0, 1)], "spans the chips"),
    ],
)
def test_a_bad_trace_says_why(events, words):
    with pytest.raises(TraceError, match=words):
        cycles(events)


def test_the_command(tmp_path):
    def replay(*arguments):
        return CliRunner().invoke(main, ["replay", str(tmp_path / "t.json"), *arguments])

    assert "cannot read the trace" in replay().stderr
    events = [event("READ", to=(1, 1), size=32), event("SEMAPHORE_WAIT")]
    (tmp_path / "t.json").write_text(json.dumps(events), "utf-8-sig")
    result = json.loads(replay("-t", "wormhole", "--issue-gap", "19", "--set", "noc.setup_cycles=79", "--json").stdout)
    assert (result["cycles"], result["seconds"]) == (100, pytest.approx(1e-7))
    assert "semaphore" in result["notes"][0] and "Modelled time" in replay().stdout
    assert [replay("--issue-gap", gap).exit_code for gap in ("-1", "nan", "soon")] == [2, 2, 2]
    assert "[replay]" in replay("-t", "dojo-d1").stderr
    (tmp_path / "t.json").write_text(json.dumps(events)[:-9])
    assert (replay().exit_code, "t.json as JSON" in replay().stderr) == (1, True)

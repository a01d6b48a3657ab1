"""The links and routes, against times worked out by hand."""

import pytest

from dojort.checked.network import Lane, Leg, Link, Network, Sizes
from dojort.checked.routes import Routes
from dojort.checked.wires import Wires
from dojort.machine.load import load_machine
from dojort.machine.mesh import Mesh
from dojort.machine.region import Floorplan, Rectangle
from dojort.mesh.code import Region
from tests.machines import small


def arrivals(*messages):
    """Each message is (start, lanes, bursts on each, bytes of a burst, channel)."""
    network, found = Network(packet=1), [{} for _ in messages]
    for number, (start, lanes, count, size, channel) in enumerate(messages):
        bursts = [(lane, Sizes(size, size, size / 4)) for lane in lanes] * count
        network.send(start, bursts, channel, found[number].__setitem__, (number, 0))
    network.run()
    return found, network.crossings


def over(*links):
    return [Lane([Leg(links, sink=0)])]


def test_a_message_takes_its_slowest_link_once_and_every_latency():
    links = Link(10, latency=1), Link(2, latency=3), Link(5, latency=0.5)
    assert arrivals((7, over(*links), 4, 5, "a"))[0] == [{0: pytest.approx(7 + 20 / 2 + 4.5)}]


def test_a_channel_keeps_its_order_and_channels_share_a_link():
    def ends(channel):
        lanes = over(Link(1))
        return [each[0] for each in arrivals((0, lanes, 100, 1, "a"), (10, lanes, 10, 1, channel))[0]]

    assert ends("a") == [100, 110]
    assert ends("b") == pytest.approx([110, 30], abs=1)


def test_an_earlier_instruction_that_was_held_back_goes_before_the_rest_of_a_later_one():
    lanes = over(Link(1))
    assert [each[0] for each in arrivals((4.5, lanes, 10, 1, "a"), (0, lanes, 100, 1, "a"))[0]] == [15, 110]


def routes_on(target, overrides):
    machine = load_machine(target, overrides)
    mesh = Mesh.fit(machine, machine.die.rows, machine.die.live // machine.die.rows)
    whole = 0, 0, machine.width, machine.height
    return Routes(Wires(machine), Floorplan(machine, [Rectangle(*whole)]), Region(*whole, mesh))


def test_a_multicast_crosses_each_link_once_and_passes_a_dead_core():
    routes = routes_on("dojo-d1", small(5, 1, [[2, 0]]))
    (found,), crossings = arrivals((0, routes.lanes(0, "sram", (1, 2, 3), is_store=False), 1, 128, "a"))
    assert crossings == 1 + 4 + 3  # The sender's port, the row, and the readers' ports
    assert found == pytest.approx({1: 1.5e-9, 2: 2.5e-9, 3: 3e-9}, abs=1e-15)


def test_a_store_adds_once_for_each_branch_that_joins():
    routes = routes_on("dojo-d1", small(3, 1))
    (found,), crossings = arrivals((0, routes.lanes(1, "sram", (0, 1, 2), is_store=True), 100, 128, "a"))
    assert crossings == 100 * (3 + 2 + 2 + 1)
    assert found[1] == pytest.approx(2 * 100 * 32 / 2e9, rel=0.01)  # The middle core's one lane adds twice.


def test_a_ring_is_taken_the_shorter_way_and_both_ways_to_its_far_side():
    routes = routes_on("tpu-v3", {"tile.columns": 1, "tile.rows": 4})
    last, opposite = (routes.lanes(0, "sram", (2 * row,), is_store=False) for row in (3, 2))
    assert arrivals((0, last, 1, 0, "a"))[0] == [{6: pytest.approx(500e-9)}]
    through_port = 82e3 / 962.56e9
    assert arrivals((0, opposite, 1, 82e3, "a"))[0] == [{4: pytest.approx(2 * 500e-9 + 1e-6 + through_port)}]
    assert len(opposite) == 2


def test_a_route_between_regions_goes_round_a_dead_die():
    dies = small(1, 1, tile__columns=2, tile__rows=3)
    whole, broken = (Wires(load_machine("dojo-d1", dies | {"system.dead": dead})) for dead in ([], [[0, 1]]))
    assert [len(wires.between((0, 0), (0, 2))) for wires in (whole, broken)] == [2, 4]

from random import Random

import pytest

from dojort.errors import DojocError
from dojort.ingest.protocol import Opcode, Packet, State
from dojort.ingest.wire import Wire
from tests.dojort.ingest.plain import Sink, endpoint, run_plainly

WIRE = Wire(slot=10, latency=12, window=8)


def exchange(packets, lose=(), sink=None, prepare=lambda host, peer: None):
    """The opcodes that each side sends, with the packets at the (side, position)s in `lose` lost."""
    sink = Sink() if sink is None else sink
    host, peer = endpoint(WIRE, packets * 1024), endpoint(WIRE, sink=sink)
    host.open()
    host.close()
    prepare(host, peer)
    sent = ([], [])

    def carries(side, packet):
        sent[side].append(packet.opcode.name)
        return (side, len(sent[side]) - 1) not in lose

    run_plainly((host, peer), WIRE, carries)
    assert host.state is peer.state is State.CLOSED
    assert sink == ([range(packets * 1024)] if peer.has_free_slot else [])
    return " ".join(sent[0]), " ".join(sent[1]), host, peer


def test_two_messages_open_and_two_close():
    out, back, host, peer = exchange(2)
    assert (out, back) == ("OPEN PAYLOAD PAYLOAD CLOSE", "OPEN_ACK ACK ACK CLOSE_ACK")
    assert [state.name for state in host.history] == ["CLOSED", "OPEN_SENT", "OPEN", "CLOSE_SENT", "CLOSED"]
    assert [state.name for state in peer.history] == ["CLOSED", "OPEN_RECD", "OPEN", "CLOSE_RECD", "CLOSED"]


@pytest.mark.parametrize(
    ("packets", "lose", "out", "back"),
    [
        (1, [(0, 0)], "OPEN OPEN PAYLOAD CLOSE", "OPEN_ACK ACK CLOSE_ACK"),
        (1, [(1, 0)], "OPEN OPEN PAYLOAD CLOSE", "OPEN_ACK OPEN_ACK ACK CLOSE_ACK"),
        (1, [(0, 1)], "OPEN PAYLOAD PAYLOAD CLOSE", "OPEN_ACK ACK CLOSE_ACK"),
        (1, [(1, 1)], "OPEN PAYLOAD PAYLOAD CLOSE", "OPEN_ACK ACK ACK CLOSE_ACK"),
        (2, [(1, 1)], "OPEN PAYLOAD PAYLOAD CLOSE", "OPEN_ACK ACK ACK CLOSE_ACK"),
        (1, [(0, 2)], "OPEN PAYLOAD CLOSE CLOSE", "OPEN_ACK ACK CLOSE_ACK"),
        (1, [(1, 2)], "OPEN PAYLOAD CLOSE CLOSE", "OPEN_ACK ACK CLOSE_ACK NACK_NOLINK"),
        (3, [(0, 1)], f"OPEN {'PAYLOAD ' * 6}CLOSE", "OPEN_ACK NACK ACK ACK ACK CLOSE_ACK"),
        (12, [(0, 1), (1, 1)], f"OPEN {'PAYLOAD ' * (8 + 12)}CLOSE", f"OPEN_ACK NACK {'ACK ' * 12}CLOSE_ACK"),
    ],
    ids=["open", "open-ack", "tail", "last-ack", "early-ack", "close", "close-ack", "go-back", "nack-fills-window"],
)
def test_each_kind_of_loss(packets, lose, out, back):
    assert exchange(packets, lose)[:2] == (out, back)


def test_ids_follow_the_opens_and_wrap():
    host = endpoint(WIRE, 2048, open_id=2**32 - 2)
    host.open()
    host.close()
    ids = [host.transmit(0).tx_id]
    assert not host.ready
    host.receive(Packet(Opcode.OPEN_ACK, tx_id=70), 1)
    ids += [host.transmit(2).tx_id, host.transmit(3).tx_id]
    host.receive(Packet(Opcode.ACK, rx_id=0), 4)
    assert ids == [2**32 - 2, 2**32 - 1, 0]
    assert host.transmit(5) == Packet(Opcode.CLOSE, tx_id=1, rx_id=70)


def test_a_peer_with_no_free_slot_refuses():
    assert exchange(1, prepare=lambda _, peer: setattr(peer, "has_free_slot", False))[:2] == ("OPEN", "OPEN_NACK")


def test_a_full_queue_delays_and_loses_nothing():
    class FullOnce(Sink):
        was_full = False

        def __call__(self, payload):
            was_full, self.was_full = self.was_full, True
            return was_full and super().__call__(payload)

    assert exchange(2, sink=FullOnce())[1] == "OPEN_ACK NACK_FULL ACK ACK CLOSE_ACK"


def test_crossing_opens_need_their_acks_and_close_aborts_an_open():
    end = endpoint(WIRE)
    end.open()
    assert end.receive(Packet(Opcode.OPEN, 9), 0).opcode is Opcode.OPEN_ACK
    assert end.receive(Packet(Opcode.PAYLOAD, 10), 1).opcode is Opcode.NACK_NOLINK
    assert end.state is State.OPEN_SENT
    assert end.receive(Packet(Opcode.CLOSE, 10), 2).opcode is Opcode.CLOSE_ACK
    assert end.state is State.CLOSED and not end.ready


def test_a_close_waits_for_the_peers_outstanding_packets():
    out, back, _, peer = exchange(1, prepare=lambda _, peer: setattr(peer, "size", 20 * 1024))
    assert out.split().count("CLOSE") == 2 and back.split().count("CLOSE_NACK") == 1
    assert peer.acked == 20


@pytest.mark.parametrize("seed", range(40))
def test_both_ends_open_send_and_close_at_once_under_loss(seed):
    random, sinks = Random(seed), (Sink(), Sink())
    ends = [endpoint(WIRE, random.randrange(1, 30_000), sink=sink) for sink in sinks]
    for end in ends:
        end.open()
        end.close()
    run_plainly(ends, WIRE, lambda *_: random.random() > 0.2)
    assert sinks == ([range(ends[1].size)], [range(ends[0].size)])
    assert all(end.state is State.CLOSED for end in ends)


def test_a_dead_wire_is_given_up():
    host = endpoint(WIRE)
    host.open()
    with pytest.raises(DojocError, match="gave up after 1,000 timeouts"):
        run_plainly((host, endpoint(WIRE)), WIRE, lambda *_: False)

"""One end of a TTPoE link: the state machine, with no wire and no clock of its own."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum, IntEnum
from math import inf
from typing import NamedTuple

from dojort.errors import DojocError
from dojort.ingest.constants import ID_COUNT, MOST_RETRIES, PAYLOAD_BYTES

State = Enum("State", "CLOSED OPEN_SENT OPEN_RECD OPEN CLOSE_SENT CLOSE_RECD")
Opcode = IntEnum(
    "Opcode", "OPEN OPEN_ACK OPEN_NACK CLOSE CLOSE_ACK CLOSE_NACK PAYLOAD ACK NACK NACK_FULL NACK_NOLINK", start=0
)


class Packet(NamedTuple):
    """Stands for `packets` in a row, which are alike but for their consecutive IDs."""

    opcode: Opcode
    tx_id: int = 0
    rx_id: int = 0
    packets: int = 1
    payload: range = range(0)  # Which bytes of the sender's data


def ahead(packet_id: int, of: int) -> int:
    """IDs wrap, so the nearer way round decides which of two is the newer."""
    return (packet_id - of + ID_COUNT // 2) % ID_COUNT - ID_COUNT // 2


class Endpoint:
    """Sends `size` bytes, and hands what it receives to `deliver`, which returns False if its queue is full.

    Its owner calls `transmit` when it is `ready` and the wire is free, `expire` at its `deadline`, and `receive`.
    """

    def __init__(
        self, open_id: int, size: int, window: int, timeout: int, deliver: Callable[[range], bool] = lambda _: True
    ) -> None:
        self.history = [State.CLOSED]
        self.state = State.CLOSED
        self.has_free_slot = True
        self.deadline: float = inf
        self.size = size
        self.retransmitted = 0  # Payload packets
        # Counts of payload packets. Going back moves `cursor` from `sent` to `acked`.
        self.acked = self.cursor = self.sent = 0
        self.expected_id = 0
        self.is_ignoring = False  # Newer packets, until the one that it asked for arrives
        self._open_id, self._window, self._timeout, self._deliver = open_id, window, timeout, deliver
        self._retries = 0
        self._owes_control = self._wants_close = self._is_paused = False
        self._close_after_id: int | None = None

    def open(self) -> None:
        self._enter(State.OPEN_SENT)
        self._owes_control = True

    def close(self) -> None:
        """Closes once it is idle, with all that it has to send acknowledged."""
        self._wants_close = True

    @property
    def unsent(self) -> int:
        return -(-self.size // PAYLOAD_BYTES) - self.cursor

    @property
    def room(self) -> int:
        return self._window - (self.cursor - self.acked)

    @property
    def next_id(self) -> int:
        return self._id(self.cursor)

    @property
    def ready(self) -> bool:
        if self.state is not State.OPEN:
            return self._owes_control
        if self.unsent:
            return self.room > 0 and not self._is_paused
        return self._wants_close and self.acked == self.sent and self._close_after_id is None

    def transmit(self, now: int, packets: int = 1) -> Packet:
        self.deadline = min(self.deadline, now + self._timeout)
        if self.state is State.OPEN and self.unsent:
            first = self.cursor
            self.cursor += packets
            self.retransmitted += min(self.cursor, self.sent) - first
            self.sent = max(self.sent, self.cursor)
            payload = range(first * PAYLOAD_BYTES, min(self.cursor * PAYLOAD_BYTES, self.size))
            return Packet(Opcode.PAYLOAD, self._id(first), 0, packets, payload)
        self._owes_control = False
        if self.state is State.OPEN_SENT:
            return Packet(Opcode.OPEN, self._open_id)
        if self.state is State.OPEN:
            self._enter(State.CLOSE_SENT)
            self.deadline = now + self._timeout
        return Packet(Opcode.CLOSE, self.next_id, (self.expected_id - 1) % ID_COUNT)

    def expire(self) -> None:
        self._retries += 1
        if self._retries > MOST_RETRIES:
            raise DojocError(f"a link gave up after {MOST_RETRIES:,} timeouts in a row; lower the loss rate")
        self.deadline, self.cursor, self._is_paused = inf, self.acked, False
        self._owes_control = self.state is not State.OPEN

    def receive(self, packet: Packet, now: int) -> Packet | None:
        """Gives the reply, if there is one."""
        match packet.opcode, self.state:
            case Opcode.ACK, State.OPEN:
                self._acknowledge(self._number(packet.rx_id) + packet.packets, now)
            case Opcode.PAYLOAD, State.OPEN | State.CLOSE_SENT:
                return self._accept(packet)
            case Opcode.NACK, State.OPEN if (missing := self._number(packet.rx_id)) >= self.acked:
                self._acknowledge(missing, now)
                self.cursor, self.deadline = missing, inf
            case Opcode.NACK_FULL, State.OPEN:
                self._is_paused = self.acked < self.cursor  # The timeout replays it.
            case Opcode.OPEN, _:
                return self._answer_open(packet)
            case Opcode.OPEN_ACK, State.OPEN_SENT:
                self.expected_id = (packet.tx_id + 1) % ID_COUNT
                self._enter(State.OPEN)
            case Opcode.CLOSE, State.OPEN_SENT | State.OPEN | State.CLOSE_SENT:
                return self._answer_close(packet, now)
            case Opcode.CLOSE_NACK, State.CLOSE_SENT:
                self._close_after_id = packet.tx_id if ahead(packet.tx_id, self.expected_id) >= 0 else None
                self._enter(State.OPEN)
            # With no TIME_WAIT, a peer whose CLOSE_ACK was lost answers the next CLOSE with NACK_NOLINK.
            case (Opcode.OPEN_NACK, State.OPEN_SENT) | (Opcode.CLOSE_ACK | Opcode.NACK_NOLINK, State.CLOSE_SENT):
                self._enter(State.CLOSED)
            case Opcode.PAYLOAD | Opcode.CLOSE, _:
                return Packet(Opcode.NACK_NOLINK, rx_id=packet.tx_id)
        return None

    def _answer_open(self, packet: Packet) -> Packet:
        """A repeated OPEN is acknowledged again. One that crosses its own does not stand in for its OPEN_ACK."""
        if self.state is State.CLOSED:
            self._enter(State.OPEN_RECD)
            if not self.has_free_slot:
                self._enter(State.CLOSED)
                return Packet(Opcode.OPEN_NACK, rx_id=packet.tx_id)
            self.expected_id = (packet.tx_id + 1) % ID_COUNT
            self._enter(State.OPEN)
        return Packet(Opcode.OPEN_ACK, self._open_id, packet.tx_id)

    def _answer_close(self, packet: Packet, now: int) -> Packet:
        if self.state is State.OPEN:
            self._acknowledge(self._number(packet.rx_id) + 1, now)
            if self.unsent or self.acked < self.sent:
                return Packet(Opcode.CLOSE_NACK, self._id(self.cursor + self.unsent - 1), packet.tx_id)
        self._enter(State.CLOSE_RECD)
        self._enter(State.CLOSED)
        return Packet(Opcode.CLOSE_ACK, rx_id=packet.tx_id)

    def _accept(self, packet: Packet) -> Packet | None:
        gap = ahead(packet.tx_id, self.expected_id)
        if gap > 0:
            was_ignoring, self.is_ignoring = self.is_ignoring, True
            return None if was_ignoring else Packet(Opcode.NACK, rx_id=self.expected_id)
        if gap == 0:
            self.is_ignoring = not self._deliver(packet.payload)
            if self.is_ignoring:
                return Packet(Opcode.NACK_FULL)
            self.expected_id = (self.expected_id + packet.packets) % ID_COUNT
            if self._close_after_id is not None and ahead(self._close_after_id, self.expected_id) < 0:
                self._close_after_id = None
        return Packet(Opcode.ACK, 0, packet.tx_id, packet.packets)

    def _acknowledge(self, packets: int, now: int) -> None:
        """The peer accepts only in order, so an ACK vouches for every earlier packet too."""
        if packets > self.acked:
            self.acked, self.cursor, self._retries = packets, max(self.cursor, packets), 0
            self.deadline = now + self._timeout if self.acked < self.cursor else inf
            self._is_paused &= self.acked < self.cursor

    def _enter(self, state: State) -> None:
        self.state, self.deadline, self._retries, self._owes_control = state, inf, 0, False
        self.history.append(state)

    def _id(self, number: int) -> int:
        return (self._open_id + 1 + number) % ID_COUNT

    def _number(self, packet_id: int) -> int:
        return self.acked + ahead(packet_id, self._id(self.acked))

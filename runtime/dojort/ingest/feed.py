"""Many hosts into a machine's interface processors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil
from random import Random

from dojort.errors import OptionError
from dojort.ingest import constants
from dojort.ingest.constants import PACKET_BYTES, PAYLOAD_BYTES, PROCESSORS_PER_TILE
from dojort.ingest.link import Link
from dojort.ingest.protocol import Endpoint
from dojort.ingest.wire import TICKS_PER_SECOND, Losses, Wire

_MOST_EVENTS = 400_000  # A few seconds' work


@dataclass(frozen=True)
class Ingest:
    seconds: float  # From the first OPEN until the last host's link is closed
    goodput_bytes_per_second: float
    retransmitted_packets: int
    delivered_bytes: int
    simulated_bytes: int  # The figures for the rest, if any, are extrapolated from these
    bottleneck: str


def simulate(size: int, hosts: int = 1, loss: float = 0.0, seed: int = 0, most_events: float = _MOST_EVENTS) -> Ingest:
    """Splits `size` bytes evenly over hosts, which take a tile's interface processors in turn.

    Each packet, in either direction, is lost with the chance `loss`.
    """
    _check(size, hosts, loss)
    shares = [size // hosts + (host < size % hosts) for host in range(hosts)]
    sharing = [len(range(host % PROCESSORS_PER_TILE, hosts, PROCESSORS_PER_TILE)) for host in range(hosts)]
    received: list[range] = []

    def deliver(payload: range) -> bool:
        received.append(payload)
        return True  # HBM takes it sixteen times as fast as Ethernet brings it.

    links = [_link(shares[host], sharing[host], loss, f"{seed}/{host}", deliver) for host in range(hosts)]
    for link in links:
        link.run(most_events / hosts)
    simulated = sum(map(len, received))

    # Links that were cut short go on at the mean pace of all that have the same share of a processor.
    ticks = retransmitted = 0.0
    delivered = simulated
    for wire in dict.fromkeys(link.wire for link in links):
        alike = [(link, share - link.host.size) for link, share in zip(links, shares) if link.wire == wire]
        done = sum(link.host.size for link, _ in alike) or 1
        pace = sum(link.payload_ticks for link, _ in alike) / done
        left = sum(rest for _, rest in alike)
        ticks = max(ticks, *(link.now + rest * pace for link, rest in alike))
        retransmitted += sum(link.host.retransmitted for link, _ in alike) * (1 + left / done)
        delivered += left
    seconds = ticks / TICKS_PER_SECOND
    return Ingest(seconds, delivered / seconds, round(retransmitted), delivered, simulated, _limit(max(sharing))[1])


def hosts_needed(bytes_per_step: float, step_seconds: float, interface_processors: int) -> int | None:
    """The fewest hosts that bring a step's input within the step, over open links that lose nothing.

    None if the interface processors cannot take it that fast from any number of hosts.
    """
    if not bytes_per_step:
        return 0
    most = interface_processors * constants.PROCESSOR_BYTES_PER_SECOND * PAYLOAD_BYTES / PACKET_BYTES
    if bytes_per_step > most * step_seconds:
        return None
    return ceil(bytes_per_step / step_seconds / _limit(1)[0])  # Whole cards fill a processor exactly.


def _limit(sharing: int) -> tuple[float, str]:
    """Payload bytes a second for each of that many hosts on one processor, and what sets it."""
    efficiency = PAYLOAD_BYTES / PACKET_BYTES
    return min(
        (constants.CARD_BYTES_PER_SECOND * efficiency, "Mojo cards"),
        (constants.PCIE_BYTES_PER_SECOND, "PCIe"),
        (constants.PROCESSOR_BYTES_PER_SECOND * efficiency / sharing, "interface processors"),
    )


def _link(size: int, sharing: int, loss: float, seed: str, deliver: Callable[[range], bool]) -> Link:
    wire = Wire(round(PAYLOAD_BYTES / _limit(sharing)[0] * TICKS_PER_SECOND))
    ids = Random(seed)
    host = Endpoint(ids.randrange(constants.ID_COUNT), size, wire.window, wire.timeout)
    processor = Endpoint(ids.randrange(constants.ID_COUNT), 0, wire.window, wire.timeout, deliver)
    return Link(host, processor, wire, Losses(loss, f"{seed}/out"), Losses(loss, f"{seed}/back"))


def _check(size: int, hosts: int, loss: float) -> None:
    most_hosts = PROCESSORS_PER_TILE * constants.LINKS_PER_PROCESSOR
    if not 0 <= size < 2**63:
        raise OptionError("--bytes must be zero or more, and less than 8,192 PiB")
    if not 1 <= hosts <= most_hosts:
        raise OptionError(f"--hosts must be from 1 to {most_hosts:,}, the links that a tile can hold, not {hosts}")
    if not 0 <= loss < 1:
        raise OptionError(f"--loss is the share of packets lost, from 0 to below 1, such as 0.001, not {loss}")

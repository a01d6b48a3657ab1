"""`dojoc ingest`."""

from __future__ import annotations

from dataclasses import asdict

import click

from dojoc.cli import flags
from dojoc.cli.streams import print_json, print_lines
from dojoc.report.text import counted, table
from dojort.errors import OptionError
from dojort.machine.units import format_seconds, format_si, parse_quantity


def _size(text: str) -> int:
    size = parse_quantity(text, "size")
    if size < 0 or 0 < size < 1:
        raise ValueError(f"{text!r} is not a number of bytes")
    return round(size)


@click.command("ingest")
@click.option("--bytes", "size", type=_size, required=True, metavar="SIZE", help="How much to send, such as 1.7GB.")
@click.option("--hosts", type=int, default=1, show_default=True, metavar="N", help="Each has one 100 Gb/s Mojo card.")
@click.option("--loss", type=float, default=0.0, metavar="RATE", help="The share of packets lost, such as 0.001.")
@click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="Chooses which packets are lost.")
@flags.as_json
def command(size: int, hosts: int, loss: float, seed: int, as_json: bool) -> None:
    """Model hosts sending data to a Dojo tile over TTPoE."""
    from dojort.ingest import simulate

    try:
        result = simulate(size, hosts, loss, seed)
    except OptionError as error:
        raise click.UsageError(str(error)) from None
    if as_json:
        print_json(asdict(result))
    else:
        rows = [
            ("Delivered", f"{counted(result.delivered_bytes, 'byte')} from {counted(hosts, 'host')}"),
            ("Modelled time", format_seconds(result.seconds)),
            ("Goodput", format_si(result.goodput_bytes_per_second, "B/s")),
            ("Rate set by", result.bottleneck),
            ("Retransmitted", counted(result.retransmitted_packets, "packet")),
        ]
        print_lines(table(rows))
    if result.simulated_bytes < result.delivered_bytes:
        simulated = format_si(result.simulated_bytes, "B")
        print_lines([f"Note: {simulated} was simulated, and the rest is extrapolated at the same pace."], err=True)

"""`dojoc targets`."""

from __future__ import annotations

import click

from dojoc.cli.streams import print_lines


@click.command("targets")
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the built-in machines, or print one as TOML that -t accepts."""
    from dojoc.report.targets import target_lines
    from dojort.machine.load import target_text

    print_lines(target_lines() if name is None else target_text(name).splitlines())

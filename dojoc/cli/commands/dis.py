"""`dojoc dis`."""

from __future__ import annotations

from pathlib import Path

import click

from dojoc.cli import flags, parsers
from dojoc.cli.progress import working
from dojoc.cli.streams import print_lines
from dojoc.progress import progress


@click.command("dis")
@click.argument("path", metavar="PROGRAM.dojo", type=flags.PATH)
@click.option("--core", type=parsers.core, required=True, metavar="X,Y", help="Its physical column and row, from 0.")
def command(path: Path, core: tuple[int, int]) -> None:
    """List one core's instructions, with its addresses, tiles and peers."""
    with working():
        from dojoc.report.mesh.listing import listing
        from dojoc.report.rdu.listing import rdu_listing
        from dojort import load
        from dojort.program.consistency import blaming_file
        from dojort.rdu.code import RduCode

        progress.info(f"listing {path}")
        with blaming_file(path):
            code = load(path).code
        lines = rdu_listing(code, *core) if isinstance(code, RduCode) else listing(code, *core)
    print_lines(lines)

"""`dojoc compare`."""

from __future__ import annotations

from pathlib import Path

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.progress import working
from dojoc.cli.streams import print_json, print_lines
from dojoc.file_kinds import PAGE
from dojoc.progress import progress


@click.command("compare")
@click.argument("paths", metavar="A.dojo B.dojo...", nargs=-1, required=True, type=flags.PATH)
@flags.path("-o", "--output", metavar="PAGE.html", help="Also write the comparison as a page.")
@flags.as_json
def command(paths: tuple[Path, ...], output: Path | None, as_json: bool) -> None:
    """Show programs side by side: their speed, energy and cost, and what accounts for the difference."""
    if len(paths) < 2:
        raise click.UsageError("give at least two programs; `dojoc report` describes one")
    with working():
        from dojoc.report.comparison import Comparison, Entry
        from dojoc.report.page.comparison import comparison_page
        from dojort import load
        from dojort.files import replacing
        from dojort.program.consistency import blaming_file

        check_destination(output, PAGE, {f"the program {path}": path for path in paths})
        programs, entries = list(map(load, paths)), []
        are_names_distinct = len({path.name for path in paths}) == len(paths)
        for path, program in zip(paths, programs):
            progress.info(f"timing {path}")
            with blaming_file(path):
                entries.append(Entry.of(path.name if are_names_distinct and not as_json else str(path), program))
        comparison = Comparison(entries)
        if output:
            with replacing(output) as draft:
                draft.write_text(comparison_page(comparison), "utf-8")
    if as_json:
        print_json(comparison.as_json())
    else:
        print_lines([*comparison.lines(), *["", f"Wrote {output}."] * bool(output)])

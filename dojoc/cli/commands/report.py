"""`dojoc report`."""

from __future__ import annotations

from pathlib import Path

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.progress import working
from dojoc.cli.streams import print_lines
from dojoc.file_kinds import LAYERS, PAGE, TRACE
from dojoc.progress import progress


@click.command("report")
@click.argument("path", metavar="PROGRAM.dojo", type=flags.PATH)
@flags.path(
    "-o", "--output", metavar="REPORT.html", help="Where to write the page.  [default: the program's stem.html]"
)
@flags.path("--trace", metavar="TRACE.json", help="Also write a Chrome trace, which Perfetto opens.")
@flags.path("--csv", metavar="LAYERS.csv", help="Also write the table of layers.")
def command(path: Path, output: Path | None, trace: Path | None, csv: Path | None) -> None:
    """Write a page that shows how a program is mapped, where its time goes and what would help."""
    with working():
        from dojoc.report.describe import describe
        from dojoc.report.layer_table import layers_csv
        from dojoc.report.page.render import page
        from dojoc.report.trace import chrome_trace
        from dojort import load
        from dojort.files import replacing
        from dojort.program.consistency import blaming_file

        output = output or Path(f"{path.stem}.html")
        taken: dict[str, Path | None] = {"the program": path}
        for role, file, kind in [("the page", output, PAGE), ("the trace", trace, TRACE), ("the table", csv, LAYERS)]:
            check_destination(file, kind, taken)
            taken[role] = file
        progress.info(f"timing {path}")
        with blaming_file(path):
            description = describe(load(path))
        writers = [(output, lambda found: page(found, path.name)), (trace, chrome_trace), (csv, layers_csv)]
        for file, writer in writers:
            if file:
                progress.info(f"writing {file}")
                with replacing(file) as draft:
                    draft.write_text(writer(description), "utf-8")
    print_lines(f"Wrote {file}." for file, _ in writers if file)

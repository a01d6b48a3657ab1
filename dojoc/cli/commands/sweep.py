"""`dojoc sweep`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.progress import working
from dojoc.cli.streams import print_lines
from dojoc.file_kinds import PLAN, PLOT, RESULTS, TARGET
from dojoc.progress import progress
from dojort.errors import DojocError, OptionError

_UNFINISHED = "not finished; run the same command to resume"
_VARY_HELP = """A target field (core.sram), a compile option (target, precision, slice...), dim.NAME, shape.INPUT or
arg.NAME, with its values. Repeat it to sweep every combination."""


@click.command("sweep", epilog=flags.MODEL_HELP)
@click.argument("model")
@click.option("--vary", metavar="KEY=A,B,C", multiple=True, required=True, help=_VARY_HELP)
@flags.path("-o", "--output", metavar="RESULTS.csv", help="Where to write the rows.  [default: the model's stem.csv]")
@flags.path("--plot", metavar="FILE", help="A .png, .svg or .pdf file.  [default: RESULTS.png]")
@flags.path("--save-plans", metavar="FOLDER", help="Write each row's plan and target there, to compile its program.")
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Local processes.  [default: one for each CPU]")
@click.option("--scheduler", metavar="ADDRESS", help="Time the points on this Dask cluster.")
@flags.compile_options
@click.option("--no-weights", is_flag=True, help="Call FUNCTION on the meta device. A sweep needs no weights.")
def command(
    model: str,
    vary: tuple[str, ...],
    output: Path | None,
    plot: Path | None,
    save_plans: Path | None,
    jobs: int | None,
    scheduler: str | None,
    no_weights: bool,
    **keywords: Any,
) -> None:
    """Time a model on many machines, or with many options, and plot the Pareto front."""
    with working():
        from dojoc.cli.vary import axes_of
        from dojoc.report.text import counted
        from dojoc.sweep.journal import Journal
        from dojoc.sweep.plot import check_plot, write_plot
        from dojoc.sweep.points import points_of
        from dojoc.sweep.results import row_files, table_lines, write_csv, write_plans
        from dojoc.sweep.run import Row, Sweep
        from dojoc.sweep.workers import started

        axes, file = axes_of(vary, keywords, model), flags.model_file(model)
        points = points_of(keywords | {"weights": not no_weights}, axes)
        try:
            sweep = Sweep(model, flags.operator_files(), points)
        except OptionError as error:
            raise click.UsageError(str(error)) from None
        output = output or Path(f"{file.stem}.csv")
        replaces = check_destination(output, RESULTS, {"the model": file, "the plot": plot})
        plot = plot or output.with_suffix(".png")
        check_plot(plot)
        check_destination(plot, PLOT, {"the model": file, "the results": output})
        journal = Journal(Path(f"{output}.journal"))
        if save_plans:
            save_plans.mkdir(parents=True, exist_ok=True)
            targets = {str(point.keywords["target"]) for point in points if point.keywords.get("target")}
            sources = {f"the target {name}": Path(name) for name in targets}
            sources |= {"the results": output, "the plan": keywords["plan"]}
            for number in range(1, len(points) + 1):
                for path, kind in zip(row_files(save_plans, number), (PLAN, TARGET)):
                    check_destination(path, kind, sources)

        def save() -> None:
            if any(row and row.summary for row in sweep.rows):  # A mistyped model leaves earlier results alone.
                write_csv(output, [row or Row(point, error=_UNFINISHED) for row, point in zip(sweep.rows, points)])

        with started(jobs or _processors(), scheduler) as workers:
            rows = sweep.run(workers, journal, save)
        written = [output] if any(row.summary for row in rows) or not replaces else []
        if written:
            write_csv(output, rows)
        if any(row.summary for row in rows):
            progress.info(f"drawing {plot}")
            write_plot(plot, Path(model).name, axes, rows)
            written.append(plot)
            if save_plans:
                write_plans(save_plans, rows)
                written.append(save_plans)
    ending = [f"Resumed with {counted(sweep.reused, 'timing')} from {output}.journal."] * bool(sweep.reused)
    ending += [f"Wrote {', '.join(map(str, written))}{', in place of earlier results' * replaces}."] * bool(written)
    print_lines([*table_lines(rows), "", *ending])
    if not any(row.summary for row in rows):
        raise DojocError(f"every point failed; the first because {rows[0].error}")


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

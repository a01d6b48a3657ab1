"""`dojoc sweep`."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.progress import working
from dojoc.cli.streams import print_lines
from dojoc.file_kinds import PLAN, PLOT, RESULTS, TARGET
from dojoc.model_names import is_hugging_face, model_file, model_stem
from dojoc.progress import progress
from dojort.errors import DojocError, OptionError

if TYPE_CHECKING:
    from dojoc.sweep.goals import Goal
    from dojoc.sweep.points import Axis
    from dojoc.sweep.run import Row

_UNFINISHED = "not finished; run the same command to resume"
_VARY_HELP = """A target field (core.sram), a compile option (target, precision, slice...), dim.NAME, shape.INPUT or
arg.NAME, or with --new-tokens also batch, prompt-tokens or new-tokens, with its values.
Repeat it to sweep every combination."""


@click.command("sweep", epilog=flags.MODEL_HELP)
@click.argument("model")
@click.option("--vary", metavar="KEY=A,B,C", multiple=True, required=True, help=_VARY_HELP)
@click.option("--where", metavar="'KEY<=VALUE'", multiple=True, help="A limit on a column. May be repeated.")
@click.option("--minimize", metavar="KEY", help="Name the row with the least of this column, within the limits.")
@click.option("--maximize", metavar="KEY", help="The same, with the most.")
@click.option("--points", "most", type=click.IntRange(1), metavar="N", help="Search for it among only so many points.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="Of that search.  [default: 0]")
@flags.path("-o", "--output", metavar="RESULTS.csv", help="Where to write the rows.  [default: the model's stem.csv]")
@flags.path("--plot", metavar="FILE", help="A .png, .svg or .pdf file.  [default: RESULTS.png]")
@flags.path("--save-plans", metavar="FOLDER", help="Write each row's plan and target there, to compile its program.")
@click.option("-j", "--jobs", type=click.IntRange(1), metavar="N", help="Local processes.  [default: one for each CPU]")
@click.option("--scheduler", metavar="ADDRESS", help="Time the points on this Dask cluster.")
@click.option("--new-tokens", type=int, metavar="N", help="Sweep `generate`, with answers of this length.")
@click.option("--prompt-tokens", type=int, metavar="N", help="For --new-tokens.")
@click.option("--batch", type=int, metavar="N", help="For --new-tokens: the users.  [default: 1]")
@flags.compile_options
@click.option("--no-weights", is_flag=True, help="Call FUNCTION on the meta device. A sweep needs no weights.")
def command(
    model: str,
    vary: tuple[str, ...],
    where: tuple[str, ...],
    minimize: str | None,
    maximize: str | None,
    most: int | None,
    seed: int,
    output: Path | None,
    plot: Path | None,
    save_plans: Path | None,
    jobs: int | None,
    scheduler: str | None,
    new_tokens: int | None,
    prompt_tokens: int | None,
    batch: int | None,
    no_weights: bool,
    **keywords: Any,
) -> None:
    """Time a model on many machines, or with many options, and plot the Pareto front."""
    with working():
        from dojoc.cli.vary import axes_of
        from dojoc.report.text import counted
        from dojoc.sweep.goals import Goal, Limit, check_figures
        from dojoc.sweep.journal import Journal
        from dojoc.sweep.plot import check_plot, write_plot
        from dojoc.sweep.points import points_of
        from dojoc.sweep.results import best_in_words, best_row, table_lines, write_csv, write_plans
        from dojoc.sweep.run import Row, Sweep
        from dojoc.sweep.search import Search
        from dojoc.sweep.workers import started

        keywords["request"] = _request(vary, batch, prompt_tokens, new_tokens)
        if keywords["request"] and save_plans:
            raise click.UsageError("--save-plans writes one program's plan for each row, and generation has two")
        axes, file = axes_of(vary, keywords, model), model_file(model)
        keywords["weights"], varied = not no_weights, [axis.key for axis in axes]
        grid_size = prod(len(axis.texts) for axis in axes)
        try:
            limits, goal = [Limit.parse(text, varied) for text in where], Goal.parse(minimize, maximize, varied)
            tested = [limit.key for limit in limits] + ([goal.key] if goal else [])
            check_figures(tested, bool(keywords["request"]))
            if most and not goal:
                raise OptionError("--points needs a goal to search for; add --minimize KEY or --maximize KEY")
            if {"run_seconds", "run_dollars"}.intersection(tested) and not (keywords["steps"] or "steps" in varied):
                raise OptionError("run_seconds and run_dollars need the length of the run; add --steps N")
            search = Search(keywords, axes, limits, goal, most, seed) if goal and most and most < grid_size else None
            points = search.next_points([]) if search else points_of(keywords, axes)
            sweep = Sweep(model, flags.operator_files(), points, limits)
            if None not in sweep.rows:
                left_out = search.left_out if search else [row for row in sweep.rows if row]
                first = min(left_out, key=lambda row: (not row.breaks, sum(x.excess(row.columns) or 0 for x in limits)))
                raise first.refusal or DojocError(f"no point meets the limits; the nearest breaks {first.breaks[0]}")
        except OptionError as error:
            raise click.UsageError(str(error)) from None
        output = output or Path(f"{model_stem(model)}.csv")
        replaces = check_destination(output, RESULTS, {"the model": file, "the plot": plot})
        plot = plot or output.with_suffix(".png")
        check_plot(plot)
        check_destination(plot, PLOT, {"the model": file, "the results": output})
        journal = Journal(Path(f"{output}.journal"))
        if save_plans:
            _check_plan_files(save_plans, min(most or grid_size, grid_size), output, keywords, axes)

        def save() -> None:
            if any(row and row.summary for row in sweep.rows):  # A mistyped model leaves earlier results alone.
                rows = [row or Row(point, error=_UNFINISHED) for row, point in zip(sweep.rows, sweep.points)]
                write_csv(output, rows, bool(limits))

        with started(jobs or _processors(), scheduler) as workers:
            rows = sweep.run(workers, journal, save, search.next_points if search else lambda _: ())
        best = best_row(rows, goal) if goal else None
        written = [output] if any(row.summary for row in rows) or not replaces else []
        if written:
            write_csv(output, rows, bool(limits))
        if any(row.summary for row in rows):
            progress.info(f"drawing {plot}")
            write_plot(plot, model_stem(model) if is_hugging_face(model) else Path(model).name, axes, rows, best)
            written.append(plot)
            if save_plans:
                write_plans(save_plans, rows)
                written.append(save_plans)
    ending = [f"Searched {len(rows):,} of {counted(grid_size, 'point')}."] * bool(search)
    ending += [best_in_words(rows, best, goal)] if goal and best else []
    ending += [f"Resumed with {counted(sweep.reused, 'timing')} from {output}.journal."] * bool(sweep.reused)
    ending += [f"Wrote {', '.join(map(str, written))}{', in place of earlier results' * replaces}."] * bool(written)
    print_lines([*table_lines(rows, tested), "", *ending])
    _require_a_result(rows, goal, bool(best))


def _request(
    vary: Sequence[str], batch: int | None, prompt_tokens: int | None, new_tokens: int | None
) -> dict[str, Any]:
    """Empty unless it sweeps `generate`. A length that is varied need not be given too."""
    varied = {text.partition("=")[0].strip().lstrip("-").replace("-", "_") for text in vary}
    if new_tokens is None and "new_tokens" not in varied:
        if batch is not None or prompt_tokens is not None:
            raise click.UsageError("--batch and --prompt-tokens are for sweeps of `generate`; add --new-tokens N")
        return {}
    if prompt_tokens is None and "prompt_tokens" not in varied:
        raise click.UsageError("--new-tokens needs the length of the prompt; add --prompt-tokens N")
    return {"batch": 1 if batch is None else batch, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}


def _check_plan_files(folder: Path, rows: int, output: Path, keywords: Mapping[str, Any], axes: Sequence[Axis]) -> None:
    from dojoc.sweep.results import row_files

    folder.mkdir(parents=True, exist_ok=True)
    targets = [keywords["target"], *(name for axis in axes if axis.keyword == "target" for name in axis.values)]
    sources = {f"the target {name}": Path(name) for name in targets if name}
    sources |= {"the results": output, "the plan": keywords["plan"]}
    for number in range(1, rows + 1):
        for path, kind in zip(row_files(folder, number), (PLAN, TARGET)):
            check_destination(path, kind, sources)


def _require_a_result(rows: Sequence[Row], goal: Goal | None, has_best: bool) -> None:
    if not any(row.summary for row in rows):
        raise DojocError(f"every point failed; the first because {next(row.error for row in rows if not row.breaks)}")
    if goal and not has_best:
        are_within = any(row.summary and not row.breaks for row in rows)
        why = f"{goal.key} is unknown" if are_within else "none meets the limits"
        raise DojocError(f"there is no best point: {why}")


def _processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

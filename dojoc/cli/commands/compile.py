"""`dojoc compile`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.progress import interruptible, working
from dojoc.cli.streams import print_json, print_lines
from dojoc.progress import progress


@click.command("compile", epilog=flags.MODEL_HELP)
@click.argument("model")
@flags.path("-o", "--output", metavar="OUT.dojo", help="Where to write the program.  [default: the model's stem.dojo]")
@flags.compile_options
@flags.path("--save-plan", metavar="FILE.json", help="Write the decisions there, to read, edit or pin.")
@click.option("--no-weights", is_flag=True, help="Timing only: weights are never allocated or read.")
@flags.as_json
def command(
    model: str,
    output: Path | None,
    save_plan: Path | None,
    args: dict[str, Any],
    no_weights: bool,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Compile a model, write its program and print a summary."""
    with working():
        from dojoc.api import import_graph, open_source
        from dojoc.compiler import compile_graph
        from dojoc.plan.file import write_plan
        from dojoc.report.summary import summary_lines

        options = flags.checked_options(weights=not no_weights, **keywords)
        file = flags.model_file(model)
        output = output or Path(f"{file.stem}.dojo")
        sources = {"the model": file, "the target": Path(options.target)}
        check_destination(output, sources | {"the plan": keywords["plan"]}, is_program=True)
        check_destination(save_plan, sources | {"the program": output})
        graph = import_graph(open_source(model, options, args=args), options)
        program = interruptible(lambda: compile_graph(graph, options))
        summary = program.summary()
        progress.info(f"writing {output}")
        program.save(output)
        if save_plan:
            write_plan(save_plan, program.code.plan)
    if as_json:
        print_json({**summary, "program": str(output)})
    else:
        print_lines([*summary_lines(program), "", f"Wrote {output}{' (timing only)' * no_weights}."])

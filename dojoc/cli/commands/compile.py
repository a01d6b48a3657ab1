"""`dojoc compile`."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.progress import interruptible, working
from dojoc.cli.streams import print_json, print_lines
from dojoc.file_kinds import PLAN, PROGRAM
from dojoc.model_names import model_file, model_stem
from dojoc.progress import progress
from dojort.errors import DoesNotFitError, DojocError


@click.command("compile", epilog=flags.MODEL_HELP)
@click.argument("model")
@flags.path("-o", "--output", metavar="OUT.dojo", help="Where to write the program.  [default: the model's stem.dojo]")
@flags.compile_options
@flags.path("--save-plan", metavar="FILE.json", help="Write the decisions there, to read, edit or pin.")
@click.option("--no-weights", is_flag=True, help="Timing only: weights are never allocated or read.")
@click.option("--force", is_flag=True, help="Let the default name replace a trained program.")
@flags.as_json
def command(
    model: str,
    output: Path | None,
    save_plan: Path | None,
    args: dict[str, Any],
    no_weights: bool,
    force: bool,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Compile a model, write its program and print a summary."""
    with working():
        from dojoc.api import import_graph, open_source, options_for
        from dojoc.compiler import compile_graph
        from dojoc.fitting import advice
        from dojoc.plan.file import write_plan
        from dojoc.report.summary import summary_lines
        from dojort.program.archive import holds_training

        options = flags.checked_options(weights=not no_weights, **keywords)
        file = model_file(model)
        may_replace_training = force or output is not None
        output = output or Path(f"{model_stem(model)}.dojo")
        sources = {"the model": file, "the target": Path(options.target)}
        replaces = check_destination(output, PROGRAM, sources | {"the plan": keywords["plan"]})
        if replaces and not may_replace_training and holds_training(output):
            raise DojocError(
                f"will not write over {output}, which may hold trained weights. Choose a name with -o, or add --force."
            )
        check_destination(save_plan, PLAN, sources | {"the program": output})
        source = open_source(model, options, args=args)
        graph, options = import_graph(source, options), options_for(source, options)
        started = time.process_time()
        try:
            program = interruptible(lambda: compile_graph(graph, options, reads_later=True))
        except DoesNotFitError as refusal:
            lines = interruptible(lambda: advice(model, args, graph, options, time.process_time() - started))
            raise DoesNotFitError("\n".join([str(refusal), *lines])) from refusal
        summary = program.summary()
        progress.info(f"writing {output}")
        program.save(output)
        if save_plan:
            write_plan(save_plan, program.code.plan)
    if as_json:
        print_json({**summary, "program": str(output)})
    else:
        written = [f"{output}{' (timing only)' * (not options.weights)}", save_plan]
        print_lines([*summary_lines(program), "", *(f"Wrote {file}." for file in written if file)])

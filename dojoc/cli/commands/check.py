"""`dojoc check`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from dojoc.cli import flags
from dojoc.cli.progress import interruptible, working
from dojoc.cli.streams import print_json, print_lines
from dojort.errors import DojocError


@click.command("check", epilog=flags.MODEL_HELP)
@click.argument("model")
@flags.compile_options
@flags.inputs("[default: example or seeded inputs]")
@flags.as_json
def command(model: str, inputs: tuple[Path, ...], args: dict[str, Any], as_json: bool, **keywords: Any) -> None:
    """Compile and run a model, and compare with onnxruntime or PyTorch."""
    with working():
        from dojoc.api import import_graph, open_source
        from dojoc.check.checker import Checker
        from dojoc.cli.array_files import read_inputs
        from dojoc.compiler import compile_graph
        from dojoc.report.summary import summary_lines
        from dojoc.report.verdict import verdict_fields, verdict_lines

        options = flags.checked_options(**keywords)
        source = open_source(model, options, args=args)
        if not source.has_weights:
            raise DojocError(f"{model} is a config without weights, so it has no values to check; `compile` times it")
        if source.is_hugging_face:
            source.model.stop_dropout()
        graph = import_graph(source, options)
        needed = [value.name for value in graph.inputs if value.name not in graph.defaults]
        given = read_inputs(inputs, needed + ["labels"] * bool(options.loss)) if inputs else None
        checker = Checker(source, graph, options)
        if given is not None:
            checker.check_inputs(given)
        program = interruptible(lambda: compile_graph(graph, options))
        verdict = interruptible(lambda: checker.check(program, given))
        summary = program.summary()
    if as_json:
        print_json({**summary, "notes": [*summary["notes"], *verdict.notes], **verdict_fields(verdict)})
    else:
        print_lines([*summary_lines(program), "", *verdict_lines(verdict)])
    if not verdict.passed:
        wrong = ", ".join(repr(each.name) for each in verdict.comparisons if not each.passed)
        raise DojocError(f"the program disagrees with {verdict.reference} in {wrong}")

"""The commands. Each imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.ingest import ingest_command
from dojoc.cli.progress import interruptible, progress, working
from dojoc.cli.refusals import RefusingGroup
from dojoc.cli.streams import print_json, print_lines
from dojort.errors import DojocError

_MODEL_HELP = """MODEL is an .onnx file, a .pt2 file from torch.export.save, or FILE.py:FUNCTION, where the function
returns (module, example_inputs_tuple). The last two can run code, so use only ones that you trust."""


@click.group(cls=RefusingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="dojoc", message="dojoc %(version)s")
@click.option("--debug", is_flag=True, help="Show Python's traceback for any error.")
def main(debug: bool) -> None:
    """Compile ONNX and PyTorch models into per-core programs for spatial dataflow machines, and run them."""


@main.command("compile", epilog=_MODEL_HELP)
@click.argument("model")
@flags.path("-o", "--output", metavar="OUT.dojo", help="Where to write the program.  [default: the model's stem.dojo]")
@flags.compile_options
@flags.path("--save-plan", metavar="FILE.json", help="Write the decisions there, to read, edit or pin.")
@click.option("--no-weights", is_flag=True, help="Timing only: weights are never allocated or read.")
@flags.as_json
def compile_command(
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
        from dojoc.mapping.plan_file import write_plan
        from dojoc.report.summary import summary_lines

        options = flags.checked_options(weights=not no_weights, **keywords)
        file = flags.model_file(model)
        output = output or Path(f"{file.stem}.dojo")
        sources = {"the model": file, "the target": Path(options.target)}
        check_destination(output, sources | {"the plan": keywords["plan"]})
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


@main.command("run")
@click.argument("path", metavar="PROGRAM.dojo", type=flags.PATH)
@flags.path("--inputs", metavar="IN.npz", help="Arrays keyed by input name. Without them the program is only timed.")
@flags.path("--outputs", metavar="OUT.npz", help="Where to write the outputs, keyed by name.")
@flags.path("--save", metavar="OUT.dojo", help="Write the program with its state after this step, to go on training.")
@flags.as_json
def run_command(path: Path, inputs: Path | None, outputs: Path | None, save: Path | None, as_json: bool) -> None:
    """Time a program and, given inputs, compute its outputs."""
    with working():
        from dojoc.cli.npz import read_npz, write_npz
        from dojoc.report.arrays import array_facts, array_lines
        from dojoc.report.summary import summary_lines
        from dojort import load

        progress.info(f"reading {path}")
        program = load(path)
        needed = [name for name, port in program.code.inputs.items() if port.default is None]
        if needed and not inputs and (outputs or save):
            flag = "--outputs" if outputs else "--save"
            raise click.UsageError(f"{flag} needs --inputs, with an array for each of: {', '.join(needed)}")
        check_destination(outputs, {"the program": path, "the inputs": inputs, "the same file as --save": save})
        check_destination(save, {"the inputs": inputs})
        progress.info("timing")
        summary = program.summary()
        results = {}
        if inputs or outputs or save:
            feeds = read_npz(inputs) if inputs else {}
            progress.info("computing values")
            results = program.run(feeds)
        if outputs:
            write_npz(outputs, results)
        if save:
            progress.info(f"writing {save}")
            program.save(save)
    if as_json:
        print_json({**summary, "outputs": {name: array_facts(array) for name, array in results.items()}})
    else:
        values = array_lines(results) if results else ["Timed only. Give --inputs IN.npz to compute values."]
        print_lines([*summary_lines(program), "", *values, *(f"Wrote {file}." for file in (outputs, save) if file)])


@main.command("check", epilog=_MODEL_HELP)
@click.argument("model")
@flags.compile_options
@flags.path("--inputs", metavar="IN.npz", help="Arrays keyed by input name.  [default: example or seeded inputs]")
@flags.as_json
def check_command(model: str, inputs: Path | None, args: dict[str, Any], as_json: bool, **keywords: Any) -> None:
    """Compile and run a model, and compare with onnxruntime or PyTorch."""
    with working():
        from dojoc.api import import_graph, open_source
        from dojoc.check import Checker
        from dojoc.cli.npz import read_npz
        from dojoc.compiler import compile_graph
        from dojoc.report.summary import summary_lines
        from dojoc.report.verdict import verdict_fields, verdict_lines

        options = flags.checked_options(**keywords)
        given = read_npz(inputs) if inputs else None
        source = open_source(model, options, args=args)
        graph = import_graph(source, options)
        checker = Checker(source, graph, options)
        program = interruptible(lambda: compile_graph(graph, options))
        verdict = checker.check(program, given)
        summary = program.summary()
    if as_json:
        print_json({**summary, "notes": [*summary["notes"], *verdict.notes], **verdict_fields(verdict)})
    else:
        print_lines([*summary_lines(program), "", *verdict_lines(verdict)])
    if not verdict.passed:
        wrong = ", ".join(repr(each.name) for each in verdict.comparisons if not each.passed)
        raise DojocError(f"the program disagrees with {verdict.reference} in {wrong}")


@main.command("dis")
@click.argument("path", metavar="PROGRAM.dojo", type=flags.PATH)
@click.option("--core", type=flags.core, required=True, metavar="X,Y", help="Its physical column and row, from 0.")
def dis_command(path: Path, core: tuple[int, int]) -> None:
    """List one core's instructions, with its addresses, tiles and peers."""
    with working():
        from dojoc.report.listing import listing
        from dojort import load

        progress.info(f"listing {path}")
        lines = listing(load(path).code, *core)
    print_lines(lines)


@main.command("targets")
@click.argument("name", required=False)
def targets_command(name: str | None) -> None:
    """List the built-in machines, or print one as TOML that -t accepts."""
    from dojoc.report.targets import target_lines
    from dojort.machine.load import target_text

    print_lines(target_lines() if name is None else target_text(name).splitlines())


main.add_command(ingest_command)

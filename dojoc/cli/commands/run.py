"""`dojoc run`."""

from __future__ import annotations

from pathlib import Path

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.progress import working
from dojoc.cli.streams import print_json, print_lines
from dojoc.file_kinds import PROGRAM
from dojoc.progress import progress


@click.command("run")
@click.argument("path", metavar="PROGRAM.dojo", type=flags.PATH)
@flags.inputs("Without them the program is only timed.")
@flags.path("--outputs", metavar="OUT.npz", help="Where to write the outputs: .npz, .safetensors, or .npy for one.")
@flags.path("--save", metavar="OUT.dojo", help="Write the program with its state after this step, to go on training.")
@click.option("--checked", is_flag=True, help="Also run it core by core, looking for races and deadlock.")
@flags.ops
@flags.as_json
def command(
    path: Path, inputs: tuple[Path, ...], outputs: Path | None, save: Path | None, checked: bool, as_json: bool
) -> None:
    """Time a program and, given inputs, compute its outputs."""
    with working():
        from dojoc.cli.array_files import output_kind, read_inputs, write_outputs
        from dojoc.report.arrays import array_facts, array_lines
        from dojoc.report.checked import checked_facts, checked_lines
        from dojoc.report.summary import summary_lines
        from dojort import load
        from dojort.checked import run_checked
        from dojort.program.consistency import blaming_file
        from dojort.program.feeds import checked_feeds

        progress.info(f"reading {path}")
        program = load(path)
        needed = [name for name, port in program.code.inputs.items() if port.default is None]
        if needed and not inputs and (outputs or save):
            flag = "--outputs" if outputs else "--save"
            raise click.UsageError(f"{flag} needs --inputs, with an array for each of: {', '.join(needed)}")
        sources = {f"the inputs in {file}": file for file in inputs}
        if outputs:
            kind = output_kind(outputs, program.code.outputs)
            check_destination(outputs, kind, {"the program": path, "the same file as --save": save, **sources})
        check_destination(save, PROGRAM, sources)
        steps = [read_inputs(inputs, needed)] if inputs or outputs or save else []
        steps = [checked_feeds(program.code.inputs, feeds) for feeds in steps]
        if checked:  # First, since it is the one that can say which core breaks a rule.
            progress.info("running core by core")
            with blaming_file(path):
                oracle = run_checked(program.code, program._array, steps)
        progress.info("timing")
        summary = program.summary()
        results = {}
        for feeds in steps:
            progress.info("computing values")
            results = program.run(feeds)
        if checked:
            summary["checked"] = checked_facts(oracle, summary["step_seconds"], results)
            results = oracle.outputs[0] if steps else {}
        if outputs:
            write_outputs(outputs, results)
        if save:
            progress.info(f"writing {save}")
            program.save(save)
    if as_json:
        print_json({**summary, "outputs": {name: array_facts(array) for name, array in results.items()}})
    else:
        values = array_lines(results) if results else ["Timed only. Give --inputs IN.npz to compute values."]
        verdict = [*checked_lines(summary["checked"]), ""] if checked else []
        print_lines(
            [*summary_lines(program), "", *verdict, *values, *(f"Wrote {file}." for file in (outputs, save) if file)]
        )

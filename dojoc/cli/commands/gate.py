"""`dojoc gate`."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dojoc.cli import flags
from dojoc.cli.destinations import check_destination
from dojoc.cli.progress import interruptible, working
from dojoc.cli.streams import print_json, print_lines
from dojoc.file_kinds import BASELINE
from dojoc.progress import progress
from dojort.errors import DojocError

if TYPE_CHECKING:
    from dojoc.gate.judge import Outcome


@click.command("gate", epilog="A case whose model is a .pt2 file or FILE.py:FUNCTION can run code.")
@click.argument("file", metavar="CASES.toml", type=flags.PATH)
@click.option("--update", is_flag=True, help="Store the modelled times as the baseline, in place of judging them.")
@click.option("--case", "chosen", metavar="NAME", multiple=True, help="Run only this case. May be repeated.")
@flags.path("--baseline", metavar="FILE.json", help="[default: CASES.baseline.json, beside the cases]")
@flags.ops
@flags.as_json
def command(file: Path, update: bool, chosen: tuple[str, ...], baseline: Path | None, as_json: bool) -> None:
    """Fail if a case's modelled step is slower than its stored baseline."""
    with working():
        from dojoc.gate.files import read_baseline, read_cases, write_baseline
        from dojoc.gate.judge import judge, updated

        cases = read_cases(file)
        if unknown := [name for name in chosen if name not in cases.cases]:
            raise click.UsageError(f"{file} has no case {unknown[0]!r}; it has {', '.join(cases.cases)}")
        baseline = baseline or file.with_suffix(".baseline.json")
        if not update and not baseline.exists():
            raise DojocError(f"there is no baseline at {baseline}. Make it with --update, and commit it.")
        stored = read_baseline(baseline) if baseline.exists() else {}
        if update:
            check_destination(baseline, BASELINE, {"the cases": file})
        outcomes = {}
        for name in dict.fromkeys(chosen or cases.cases):
            progress.info(f"case {name}")
            work = partial(judge, cases.cases[name], file.parent, stored.get(name), cases.tolerance)
            outcomes[name] = interruptible(work)
        if update:
            write_baseline(baseline, updated(cases, stored, outcomes))
    failed = [name for name, each in outcomes.items() if (each.verdict == "refused" if update else not each.passed)]
    if as_json:
        fields = {name: asdict(outcome) for name, outcome in outcomes.items()}
        print_json({"passed": not failed, "tolerance": cases.tolerance, "baseline": str(baseline), "cases": fields})
    else:
        width = max(map(len, outcomes))
        lines = [f"{name:{width}}  {each.verdict:7}  {_figures(each)}" for name, each in outcomes.items()]
        is_outdated = any(each.verdict in ("faster", "slower", "new") for each in outcomes.values())
        last = f"Wrote {baseline}." if update else "To accept these times, run it with --update." * is_outdated
        print_lines([*lines, *(["", last] if last else [])])
    if failed:
        raise DojocError(f"the gate failed: {', '.join(f'{name!r} is {outcomes[name].verdict}' for name in failed)}")


def _figures(outcome: Outcome) -> str:
    if outcome.step_seconds is None:
        return " ".join(str(outcome.error).split())
    before = outcome.baseline_seconds
    change = f", {outcome.step_seconds / before - 1:+.1%} from {before * 1e6:,.2f}" if before else ""
    return f"{outcome.step_seconds * 1e6:,.2f} us modelled{change}  ({outcome.cpu_seconds:.1f} s of host CPU)"

"""Runs cases, stores each one's figures in results.json, and rewrites benchmarks/results/suite.md.

    python -m benchmarks.suite                    # every group but `long`
    python -m benchmarks.suite long '*/bert*'     # groups, and patterns of names
    python -m benchmarks.suite --tables           # only rewrite the page

The exit status is 1 if a case failed or computed wrong values. A missed goal shows in the page.
"""

from __future__ import annotations

import argparse
import json
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from benchmarks import measure, pages
from benchmarks.suite import jobs
from benchmarks.suite.cases import CASES, DEFAULT_GROUPS, GROUPS, Case
from benchmarks.suite.tables import MOST_ERROR, Row, results_text
from dojort.files import replacing

RESULTS = Path(__file__).with_name("results.json")

_HELP_RUNS = 5
_TIMES = ("step_seconds", "cautious_seconds", "bound_seconds", "seconds_by_limit")
_KEPT = (*_TIMES, "utilization", "bottleneck", "plan", "notes")


def run_case(case: Case) -> Row:
    provenance = measure.provenance()
    measured = []
    with tempfile.TemporaryDirectory() as folder:
        model, program = case.model, Path(folder, "program.dojo")
        if "/" not in model:
            model = measure.in_process(jobs.onnx_path, model, case.batch, folder).result
        if case.is_executed:
            measured.append(compiled := measure.compile_command(model, case.options, program))
            measured.append(executed := measure.in_process(jobs.execute, case.model, str(program), model))
            row = {"summary": compiled.result, "compile": compiled.costs, "run_peak_bytes": executed.peak_bytes}
            row |= executed.result
        else:
            job = model, case.options, case.batch, case.step, str(program), time.time()
            measured.append(compiled := measure.in_process(jobs.compile_timed, *job))
            row = compiled.result
    summary = row.pop("summary")
    modelled = {key: summary[key] for key in _KEPT} | {"gap": summary["solver"]["gap"]}
    return modelled | row | {"case_cpu_seconds": sum(each.cpu_seconds for each in measured), "measured": provenance}


def run_cases(cases: Sequence[Case], workers: int) -> Iterator[tuple[Case, Row]]:
    """Those whose host times have goals run alone."""

    def attempt(case: Case) -> tuple[Case, Row]:
        try:
            return case, run_case(case)
        except measure.FailedError as error:  # The other cases are still worth their time.
            print(error, file=sys.stderr)
            return case, {"failure": str(error).strip().splitlines()[-1]}

    yield from map(attempt, (case for case in cases if case.is_executed))
    pool = ThreadPoolExecutor(workers)
    try:
        started = [pool.submit(attempt, case) for case in cases if not case.is_executed]
        yield from (future.result() for future in as_completed(started))
    finally:
        pool.shutdown(cancel_futures=True)


def time_help() -> dict[str, float]:
    runs = [measure.process(sys.executable, "-m", "dojoc", "--help", parse=len) for _ in range(_HELP_RUNS)]
    return min(runs, key=lambda run: run.seconds).costs


def stored(**changes: Any) -> dict[str, Any]:
    """The results, after these changes. Cases that have left the suite are dropped."""
    results = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}
    rows = results.get("cases", {}) | changes.pop("cases", {})
    results |= changes | {"cases": {case.name: rows[case.name] for case in CASES if case.name in rows}}
    with replacing(RESULTS) as draft:
        draft.write_text(json.dumps(results, indent=1) + "\n", "utf-8")
    return results


def _matches(case: Case, pattern: str) -> bool:
    return case.group == pattern or fnmatch(case.name, pattern)


def main() -> None:
    names = "\n  ".join(["cases:", *(case.name for case in CASES)])
    parser = argparse.ArgumentParser(description=__doc__, epilog=names, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help=f"A case, or one of {', '.join(GROUPS)}.")
    parser.add_argument("--tables", action="store_true", help="Run nothing.")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="Timing-only cases at a time. Default: 2")
    args = parser.parse_args()
    for pattern in args.patterns:
        if not any(_matches(case, pattern) for case in CASES):
            parser.error(f"no case matches {pattern!r}")
    patterns = () if args.tables else args.patterns or DEFAULT_GROUPS
    cases = [case for case in CASES if any(_matches(case, pattern) for pattern in patterns)]
    if any(case.is_executed for case in cases):
        stored(help=time_help())
    has_failed = False
    for case, row in run_cases(cases, args.jobs):
        stored(cases={case.name: row})
        has_failed |= "failure" in row or not row.get("error", 0) <= MOST_ERROR
        outcome = row.get("failure") or f"{row['utilization']:.1%} of peak, in {row['case_cpu_seconds']:.0f} CPU s"
        print(f"{case.name}: {outcome}", file=sys.stderr, flush=True)
    results = stored()
    measured = {case.title: when for case in CASES if (when := results["cases"].get(case.name, {}).get("measured"))}
    pages.write_results("suite", results_text(results), measured=measured)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()

"""The long mode of the property tests: random programs through the IR interpreter, the executor and checked mode.

Each seed's result is appended to a JSONL file, and seeds that have passed there are skipped, so a run can be stopped,
resumed, or shared among processes by ranges. The figures cover the whole file, and replace those in results/checked.md.
"""

from __future__ import annotations

import argparse
import json
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import pages
from benchmarks.measure import ROOT
from dojort.collecting import rare_collections
from tests.random_cases import check_case

_PERCENTILES = (1, 5, 25, 50, 75, 95, 99)

Result = dict[str, Any]


def run_seed(seed: int) -> Result:
    started = time.process_time()
    try:
        result = check_case(seed, is_deep=seed % 10 == 9, is_update=seed % 10 == 8, is_branched=seed % 10 == 7)
    except Exception:
        result = {"failure": traceback.format_exc()}
    return {"seed": seed, **result, "cpu_seconds": round(time.process_time() - started, 3)}


def read_results(path: Path) -> dict[int, Result]:
    """The latest of each seed."""
    lines = path.read_text("utf-8").splitlines() if path.exists() else []
    return {result["seed"]: result for result in map(json.loads, lines)}


def figures_of(results: Sequence[Result]) -> dict[str, Any]:
    passed = [result for result in results if "failure" not in result]
    families = sorted({result["family"] for result in passed})
    groups = {"all": passed} | {name: [each for each in passed if each["family"] == name] for name in families}
    uses = Counter(name for result in passed for name in result["uses"])
    return {
        "programs": len(results),
        "failed_seeds": sorted(result["seed"] for result in results if "failure" in result),
        "cpu_seconds_each": sum(result["cpu_seconds"] for result in results) / max(len(results), 1),
        "executor_against_checked": {n: _errors(g, "executor_seconds", "checked_seconds") for n, g in groups.items()},
        "planner_against_executor": {n: _errors(g, "predicted_seconds", "executor_seconds") for n, g in groups.items()},
        "share_using": {name: count / len(passed) for name, count in uses.most_common()},
    }


def _errors(results: Iterable[Result], estimate: str, truth: str) -> dict[str, Any]:
    """A program with no instructions takes no time, and has no relative error."""
    errors = np.array(
        [each[estimate] / each[truth] - 1 for each in results if each[truth] and each[estimate] is not None]
    )
    if not errors.size:
        return {"programs": 0}
    return {
        "programs": errors.size,
        "within_10_percent": float(np.mean(np.abs(errors) <= 0.1)),
        "median_magnitude": float(np.median(np.abs(errors))),
        "percentiles": dict(zip(map(str, _PERCENTILES), np.percentile(errors, _PERCENTILES).tolist())),
    }


def as_markdown(figures: dict[str, Any]) -> str:
    failed = figures["failed_seeds"]
    verdict = f"{len(failed)} failed (seeds {', '.join(map(str, failed))})" if failed else "all agree on their values"
    parts = [
        f"Of {figures['programs']:,} programs, {verdict}. "
        f"Each took {figures['cpu_seconds_each']:.2f} CPU s on average.\n"
    ]
    titles = {
        "executor_against_checked": "Executor against checked mode",
        "planner_against_executor": "Planner against executor",
    }
    for key, title in titles.items():
        rows = [
            [name, f"{e['programs']:,}", f"{e['within_10_percent']:.1%}", f"{e['median_magnitude']:.1%}"]
            + [f"{error:+.1%}" for error in e["percentiles"].values()]
            for name, e in figures[key].items()
            if e["programs"]
        ]
        parts.append(
            pages.table([title, "Programs", "Within 10%", "Median size", *(f"P{p}" for p in _PERCENTILES)], rows)
        )
    shares = [[name, f"{share:.0%}"] for name, share in figures["share_using"].items()]
    return "\n".join([*parts, pages.table(["Mechanism", "Programs that use it"], shares)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--seeds", nargs=2, type=int, default=(0, 5000), metavar=("FIRST", "END"), help="Default: 0 5000"
    )
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "checked.jsonl", metavar="FILE.jsonl")
    arguments = parser.parse_args()
    path = arguments.results
    path.parent.mkdir(parents=True, exist_ok=True)
    done = {seed for seed, result in read_results(path).items() if "failure" not in result}
    with rare_collections():
        for seed in (seed for seed in range(*arguments.seeds) if seed not in done):
            result = run_seed(seed)
            with path.open("a", encoding="utf-8") as results:
                results.write(json.dumps(result) + "\n")
            if "failure" in result:
                print(f"seed {seed}: {result['failure']}", file=sys.stderr, flush=True)
    figures = figures_of(list(read_results(path).values()))
    path.with_suffix(".summary.json").write_text(json.dumps(figures, indent=2) + "\n", "utf-8")
    print(text := as_markdown(figures))
    pages.write_results("checked", text)
    sys.exit(bool(figures["failed_seeds"]))


if __name__ == "__main__":
    main()

"""All of ONNX's node suite, through the compiler and the executor.

python -m benchmarks.conformance            every case; rewrites results/conformance.md
python -m benchmarks.conformance PATTERN    the cases whose names hold this regular expression

It exits with status 1 if a case crashes or gives a wrong result.
"""

from __future__ import annotations

import argparse
import platform
import re
import sys
import time
from collections import Counter
from collections.abc import Sequence

import onnx

from benchmarks import pages
from benchmarks.node_suite import Outcome, judge, load_cases

VERDICTS = {
    "pass": "Give the stored outputs under both plans",
    "refused": "Refused by name",
    "random": "Draw random numbers, so they differ from NumPy's stored ones",
    "reference fails too": "Expansions whose stored outputs `onnx.reference` does not give either",
    "stored output inexact": "Miss the stored outputs, but give those of `onnx.reference` in float64",
    "WRONG": "Wrong",
    "CRASH": "Crash",
}
SPREADS = {
    "divisible": "Compute more than one element",
    "shared": "Cut some op over several cores",
    "uneven": "Give some op's cores unequal shares",
    "ragged": "Leave some core a part of a tile",
}


def results(outcomes: Sequence[Outcome], cpu_seconds: float) -> str:
    verdicts = Counter(outcome.verdict for outcome in outcomes)
    passed = [outcome for outcome in outcomes if outcome.verdict == "pass"]
    causes = Counter(_cause(outcome.detail) for outcome in outcomes if outcome.verdict == "refused")
    spreads = {key: [sum(getattr(o.spreads[plan], key) for o in passed) for plan in (0, 1)] for key in SPREADS}
    others = {v: _families([o.name for o in outcomes if o.verdict == v]) for v in list(VERDICTS)[2:]}
    parts = [
        f"The {len(outcomes):,} cases of onnx {onnx.__version__} took {cpu_seconds:.0f} s of one "
        f"{platform.machine()} core.\n",
        pages.table(
            ["Cases", "Outcome", "Names"],
            ([f"{verdicts[v]:,}", text, ", ".join(others.get(v, ()))] for v, text in VERDICTS.items()),
        ),
        f"Of those that pass, {sum(o.specialised for o in passed):,} were compiled for the values of some inputs. In "
        f"{sum(o.is_folded for o in passed):,} of these that was every input, so the compiler had the answer.\n",
        pages.table(
            ["Passing cases whose instructions", "Planner's plan", "Uneven plan"],
            ([text, *(f"{count:,}" for count in spreads[key])] for key, text in SPREADS.items()),
        ),
        pages.table(["Refused for", "Cases"], ([cause, str(count)] for cause, count in sorted(causes.items()))),
    ]
    return "\n".join(parts)


def _cause(message: str) -> str:
    """The operator or the type that a refusal names."""
    if kind := re.search(r"element type (\w+)", message):
        return f"The element type `{kind[1]}`"
    named = re.search(r"\n  ([\w.]+):|^node .*? \((\w+)\)", message)
    return f"`{named[1] or named[2]}`" if named else message


def _families(names: Sequence[str]) -> list[str]:
    """Their first two words, or fewer if those are a name too."""
    starts = {"_".join(name.split("_")[1:3]) for name in names}
    return [f"`{start}*`" for start in sorted(starts) if not any(start.startswith(f"{other}_") for other in starts)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    pattern = parser.parse_args().pattern
    outcomes = []
    for case in load_cases():
        if re.search(pattern, case.name):
            outcomes.append(outcome := judge(case))
            if outcome.verdict != "pass":
                print(f"{outcome.name}: {outcome.verdict}: {' '.join(outcome.detail.split())}", file=sys.stderr)
    text = results(outcomes, time.process_time())
    print(text)
    if not pattern:
        pages.write_results("conformance", text)
    sys.exit(any(outcome.verdict in ("WRONG", "CRASH") for outcome in outcomes))


if __name__ == "__main__":
    main()

"""Runs GenZ on the measured rows of generation on GPUs, and rewrites results/genz.md.

times.json keeps GenZ's times. Ours are those that `benchmarks.measured` last stored.
"""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median

from pydantic import BaseModel, TypeAdapter

from benchmarks import measure, pages
from benchmarks.measured.rows import Row, read_results, read_rows
from benchmarks.peers import environment
from dojort.files import replacing

_HERE = Path(__file__).parent
_REQUIREMENT = "genz-llm==0.0.16"
_EFFICIENCIES = [percent / 100 for percent in range(20, 101)]


class Theirs(BaseModel):
    """At an efficiency of 1. Another efficiency divides the `scaled_seconds`, which are all but the collectives."""

    seconds: float | None = None
    scaled_seconds: float = 0
    refusal: str | None = None
    cpu_seconds: float

    def at(self, efficiency: float) -> float:
        assert self.seconds
        return self.seconds + self.scaled_seconds * (1 / efficiency - 1)


_TIMES = TypeAdapter(dict[str, Theirs])


def read_times() -> dict[str, Theirs]:
    return _TIMES.validate_json((_HERE / "times.json").read_bytes())


def run(rows: Sequence[Row], interpreter: Path) -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".json", encoding="utf-8") as file:
        json.dump({row.name: row.model_dump() for row in rows}, file)
        file.flush()
        times = measure.process(str(interpreter), "-I", str(_HERE / "child.py"), file.name).result
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(own)}" for name, own in sorted(times.items()))
    with replacing(_HERE / "times.json") as draft:
        draft.write_text(f"{{\n{lines}\n}}\n", "utf-8")


def median_error(rows: Sequence[Row], seconds: Callable[[Row], float]) -> float:
    return median(abs(seconds(row) / row.seconds - 1) for row in rows)


def fitted_efficiency(rows: Sequence[Row], theirs: Mapping[str, Theirs]) -> float:
    return min(_EFFICIENCIES, key=lambda each: median_error(rows, lambda row: theirs[row.name].at(each)))


def _grouped(rows: Sequence[Row], key: str) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(getattr(row, key), []).append(row)
    return groups


def results(rows: Sequence[Row]) -> str:
    ours, theirs = read_results(), read_times()
    timed = [{name: own.seconds for name, own in tool.items() if own.seconds} for tool in (ours, theirs)]
    both = [row for row in rows if all(row.name in tool for tool in timed)]
    if not both:
        raise SystemExit("no row has both tools' times; run benchmarks.measured first")
    targets, sources = _grouped(both, "target"), _grouped(both, "source")
    fitted, by_source = (
        {name: fitted_efficiency(own, theirs) for name, own in groups.items()} for groups in (targets, sources)
    )
    tools: dict[str, Callable[[Row], float]] = {
        "dojoc": lambda row: timed[0][row.name],
        "GenZ, default": lambda row: theirs[row.name].at(1),
        "GenZ, fitted": lambda row: theirs[row.name].at(fitted[row.target]),
        "GenZ, fitted by source": lambda row: theirs[row.name].at(by_source[row.source]),
    }

    def line(title: str, own: Sequence[Row]) -> list[str]:
        errors = []
        for seconds in tools.values():
            signed = [seconds(row) / row.seconds - 1 for row in own]
            errors.append(f"{median_error(own, seconds):.0%} ({min(signed):+.0%} to {max(signed):+.0%})")
        costs = (f"{median(tool[row.name].cpu_seconds for row in own):.2g}" for tool in (ours, theirs))
        return [title, str(len(own)), *errors, *costs]

    lines = [line(title, own) for title, own in (sources | {"All": both}).items()]
    refused = [sum(bool(tool[row.name].refusal) for row in rows if row.name in tool) for tool in (ours, theirs)]
    return (
        f"{pages.table(['Source', 'Rows', *tools, 'dojoc, CPU s', 'GenZ, CPU s'], lines)}\n"
        f"GenZ's fitted efficiency is {', '.join(f'{each} on `{target}`' for target, each in fitted.items())}, and "
        f"by source {', '.join(f'{each} for {source}' for source, each in by_source.items())}. "
        f"Of {len(rows)} rows, dojoc timed {sum(row.name in timed[0] for row in rows)} and refused {refused[0]}, "
        f"and GenZ timed {sum(row.name in timed[1] for row in rows)} and refused {refused[1]}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--page-only", action="store_true", help="Use GenZ's stored times")
    parser.add_argument("--folder", type=Path, default=measure.ROOT / "build" / "peers", help="For its environment")
    args = parser.parse_args()
    rows = [row for row in read_rows() if row.task in ("prefill", "token", "request") and row.target.startswith("dgx")]
    if not args.page_only:
        run(rows, environment(args.folder.resolve() / "genz", "GenZ", [_REQUIREMENT]))
    print(text := results(rows))
    pages.write_results("genz", text)


if __name__ == "__main__":
    main()

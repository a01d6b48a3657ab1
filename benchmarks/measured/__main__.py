"""Scores the model on public measurements, and rewrites results/measured.md and the targets' caveats.

Rows are taken from each source in turn, so that a short run covers them all. modelled.json keeps the times so far.
"""

from __future__ import annotations

import argparse
import json
import re
import time
from itertools import chain, zip_longest

from benchmarks.measured import page
from benchmarks.measured.rows import HERE, Row, read_rows
from dojort import DojocError
from dojort.files import replacing

RESULTS = HERE / "modelled.json"


def in_turn(rows: list[Row]) -> list[Row]:
    """Kernels and collectives, which are quick, and then the rest. Halving spreads each source's first few rows."""
    sources: dict[str, list[Row]] = {}
    for row in rows:
        sources.setdefault(row.source, []).append(row)
    spread = [
        [row for _, row in sorted(enumerate(own), key=lambda at: f"{at[0]:016b}"[::-1])] for own in sources.values()
    ]
    return sorted(filter(None, chain(*zip_longest(*spread))), key=lambda row: row.task not in ("gemm", "collective"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="Score only the rows whose names match. Default: all")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="Of CPU time, after which no row starts")
    parser.add_argument("--layers", type=int, help="Cut models of one stage to so many, and scale their times")
    chosen, rows = parser.parse_args(), read_rows()
    results: dict[str, float | str] = json.loads(RESULTS.read_text("utf-8")) if RESULTS.exists() else {}
    for row in in_turn([row for row in rows if re.search(chosen.pattern, row.name)]):
        if time.process_time() > 60 * chosen.minutes:
            break
        from benchmarks.measured.workloads import modelled_seconds

        try:
            results[row.name] = seconds = float(f"{modelled_seconds(row, chosen.layers):.5g}")
            print(f"{row.name}: {seconds / row.seconds - 1:+.0%}", flush=True)
        except DojocError as error:
            results[row.name] = str(error).splitlines()[0]
            print(f"{row.name}: refused: {error}", flush=True)
        with replacing(RESULTS) as draft:
            draft.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n", "utf-8")
    page.write(rows, results)


if __name__ == "__main__":
    main()

"""Scores the model on public measurements, and rewrites results/measured.md and the targets' caveats.

Rows are taken from each source in turn, so that a short run covers them all. JSON files keep the times so far.
"""

from __future__ import annotations

import argparse
import re
import time
from itertools import chain, zip_longest
from typing import Any

from benchmarks.measured import page
from benchmarks.measured.rows import Layout, Modelled, Row, read_results, read_rows, write_results
from dojort import DojocError


def in_turn(rows: list[Row]) -> list[Row]:
    """Kernels and collectives, which are quick, and then the rest. Halving spreads each source's first few rows."""
    sources: dict[str, list[Row]] = {}
    for row in rows:
        sources.setdefault(row.source, []).append(row)
    spread = [
        [row for _, row in sorted(enumerate(own), key=lambda at: f"{at[0]:016b}"[::-1])] for own in sources.values()
    ]
    return sorted(filter(None, chain(*zip_longest(*spread))), key=lambda row: row.task not in ("gemm", "collective"))


def scored(row: Row, is_pinned: bool) -> Modelled:
    from benchmarks.measured.workloads import modelled_seconds

    started = time.process_time()
    try:
        found: dict[str, Any] = {"seconds": float(f"{modelled_seconds(row, is_pinned):.5g}")}
    except DojocError as error:
        found = {"refusal": str(error).splitlines()[0]}
    return Modelled(**found, cpu_seconds=round(time.process_time() - started, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="Score only the rows whose names match. Default: all")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="Of CPU time, after which no row starts")
    parser.add_argument("--auto", action="store_true", help="Leave the layout of each row with several devices open")
    chosen, rows = parser.parse_args(), read_rows()
    layout: Layout = "auto" if chosen.auto else "published"
    wanted = (row for row in rows if re.search(chosen.pattern, row.name) and (row.has_layout or not chosen.auto))
    for row in in_turn(list(wanted)):
        if time.process_time() > 60 * chosen.minutes:
            break
        result = scored(row, not chosen.auto)
        print(f"{row.name}: {result.refusal or f'{(result.seconds or 0) / row.seconds - 1:+.0%}'}", flush=True)
        write_results(read_results(layout) | {row.name: result}, layout)
    page.write(rows, read_results(), read_results("auto"))


if __name__ == "__main__":
    main()

"""Compares dojoc with eager PyTorch on random functions of views, in-place writes and graph breaks.

python -m benchmarks.aliasing                  seeds 0 to 1,999
python -m benchmarks.aliasing FIRST [LAST]     those seeds

It prints each function that disagrees, and the exit status is 1 if any does.
"""

from __future__ import annotations

import argparse
import sys

from tests.random_functions import check_backend, check_whole, random_case

FUNCTIONS = 2000
CHECKS = {"dojoc.compile": check_whole, "torch.compile": check_backend}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int, nargs="?")
    parser.add_argument("last", type=int, nargs="?")
    given = parser.parse_args()
    seeds = range(FUNCTIONS) if given.first is None else range(given.first, (given.last or given.first) + 1)
    failed = set()
    for done, seed in enumerate(seeds, 1):
        case = random_case(seed)
        for call, check in CHECKS.items():
            try:
                check(case)
            except Exception as error:
                failed.add(seed)
                print(f"seed {seed}, {call}: {type(error).__name__}: {error}\n{case.source}", flush=True)
        if done % 100 == 0 or done == len(seeds):
            print(f"{done - len(failed):,} of {done:,} agree", flush=True)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

import pytest

from benchmarks.measured.page import caveat, errors_of
from benchmarks.measured.rows import read_results, read_rows
from benchmarks.measured.workloads import modelled_seconds
from dojort.machine.load import load_machine

ROWS = read_rows()


def test_each_target_says_what_its_scores_are():
    assert len({row.name for row in ROWS}) == len(ROWS)
    errors = errors_of(ROWS, read_results())
    for target in {row.target for row in ROWS}:
        assert load_machine(target).caveat == caveat(target, errors)


@pytest.mark.parametrize("case", ["1 x 12288 x 12288 on", "8192 x 4096 x 4096 on", "all_gather of 268,435,456 B on 8"])
def test_large_kernels_and_collectives_stay_near_their_measurements(case):
    rows = [row for row in ROWS if row.source.startswith("aic") and f": {case}" in row.name]
    assert len(rows) == 2
    for row in rows:
        assert modelled_seconds(row) == pytest.approx(row.seconds, rel=0.15)

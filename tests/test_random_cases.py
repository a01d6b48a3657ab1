"""The quick mode of the property tests. `python -m benchmarks.checked` is the long one."""

import pytest

from benchmarks.checked import as_markdown, figures_of
from tests.machines import FAMILIES
from tests.random_cases import check_case, random_case

SEEDS = range(48)


def test_the_three_interpreters_agree_on_values_and_mostly_on_time():
    results = []
    for seed in SEEDS:
        try:
            results.append({"seed": seed, "cpu_seconds": 0, **check_case(seed)})
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    figures = figures_of(results)
    assert figures["executor_against_checked"].keys() == {"all", *FAMILIES}
    assert figures["executor_against_checked"]["all"]["within_10_percent"] >= 0.9
    for mechanism in ("sharding", "multicast", "combining stores", "loops", "spills to DRAM", "stages", "training"):
        assert figures["share_using"][mechanism] >= 0.05


def test_the_three_interpreters_agree_on_repeated_blocks():
    assert sum("repeats" in check_case(seed, is_deep=True)["uses"] for seed in range(4)) >= 1


def test_the_three_interpreters_agree_on_branches_side_by_side():
    seeds = [seed for seed in range(5) if random_case(seed, is_branched=True).family != "RDU"]
    assert sum("branches side by side" in check_case(seed, is_branched=True)["uses"] for seed in seeds) >= 2


def test_the_three_interpreters_agree_on_updates_in_place():
    results = [check_case(seed, is_update=True) for seed in range(10)]
    assert {"RDU", "torus", "one die"} <= {each["family"] for each in results if "updates in place" in each["uses"]}


def test_the_figures_count_failures_and_misses():
    times = {"family": "torus", "uses": ["loops"], "checked_seconds": 1.0, "predicted_seconds": None}
    results = [times | {"executor_seconds": seconds} for seconds in (1.0, 1.05, 0.8, 1.5)] + [{"failure": "wrong"}]
    figures = figures_of([each | {"seed": seed, "cpu_seconds": 1} for seed, each in enumerate(results)])
    assert figures["failed_seeds"] == [4]
    errors = figures["executor_against_checked"]["torus"]
    assert (errors["within_10_percent"], errors["median_magnitude"]) == pytest.approx((0.5, 0.125))
    assert "1 failed (seeds 4)" in as_markdown(figures)

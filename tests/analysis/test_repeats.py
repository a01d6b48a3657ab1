import pytest

from dojoc.analysis.repeats import numbered, periodic_runs


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("", []),
        ("abcdef", []),
        ("x" + "abc" * 5 + "y", [("abc", 5)]),
        ("x" + "abac" * 6, [("abac", 6)]),
        ("abc" * 4 + "-" + "zy" * 7, [("abc", 4), ("zy", 7)]),
        (("n" + "s" * 3 + "m") * 30, [("nsssm", 30)]),
        (("n" + "st" * 40) * 2 + "st" * 9, [("st", 40), ("st", 49)]),
    ],
)
def test_the_blocks_that_repeat_are_found(text, blocks):
    runs = periodic_runs(numbered(text))
    assert [(text[run.start : run.start + run.period], run.turns) for run in runs] == blocks
    assert all(text[run.start : run.stop] == block * turns for run, (block, turns) in zip(runs, blocks))


def test_a_short_run_is_left_out():
    assert periodic_runs(numbered("ababab"), fewest_turns=4) == []

"""CI leaves out some long cases of a test whose other cases it runs. `scripts/test -m slow` runs those."""

import pytest


def slow(*values, **keywords):
    return pytest.param(*values, marks=pytest.mark.slow, **keywords)


def slow_among(values, *chosen):
    assert set(chosen) <= set(values)
    return [slow(value) if value in chosen else value for value in values]

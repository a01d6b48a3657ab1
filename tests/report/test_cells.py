import pytest

from dojoc.report.cells import inert


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", "  =1", "\t1", "\r=1", "\uff1d1"])
def test_formulas_are_quoted(text):
    assert inert(text) == f"'{text}"


@pytest.mark.parametrize("cell", [-2, -1.5, None, True, "", "conv1", "/a/b=c"])
def test_the_rest_is_untouched(cell):
    assert inert(cell) is cell

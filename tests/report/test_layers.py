import pytest

from dojoc.report.layers import work_in_a_word
from dojort.dtypes import DType
from dojort.kernel.body import Step


@pytest.mark.parametrize(
    ("functions", "word"),
    [
        ("load", "copy"),
        ("load exp", "elementwise"),
        ("load reduce_max dot", "product"),
        ("load scatter_add", "scatter"),
        ("load call", "user-defined"),
    ],
)
def test_an_op_is_named_after_its_work(functions, word):
    assert work_in_a_word([Step(function, DType.F32) for function in functions.split()]) == word

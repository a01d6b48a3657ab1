import pytest

from tests.frontend.torch.cases import CASES
from tests.frontend.torch.support import Function, arguments, check_compile


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_eager(name):
    function, *specs = CASES[name]
    check_compile(Function(function), arguments(specs), fullgraph=True)

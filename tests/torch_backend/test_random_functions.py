"""`python -m benchmarks.aliasing` runs 2,000 seeds."""

import pytest

from tests.random_functions import check_backend, check_whole, random_case


@pytest.mark.parametrize("seed", range(24))
def test_both_doors_agree_with_eager(seed):
    case = random_case(seed)
    print(case.source)
    check_whole(case)
    check_backend(case)

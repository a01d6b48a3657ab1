"""All of ONNX's node suite: each case gives its stored outputs or is refused."""

import re
import warnings

from onnx.backend.test.loader import load_model_tests

from dojort.errors import DojocError
from tests.frontend.onnx.node_suite import OTHER_OUTPUTS, check_case


def test_each_case_passes_or_is_refused():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    passed, faults = 0, []
    for case in cases:
        if any(re.fullmatch(f"test_({pattern})", case.name) for pattern in OTHER_OUTPUTS):
            continue
        try:
            check_case(case.model, case.data_sets, case.rtol, case.atol)
            passed += 1
        except DojocError as refusal:
            if refusal.__cause__:  # A converter broke on a valid node.
                faults.append((case.name, refusal))
        except AssertionError as error:
            faults.append((case.name, error))
    assert not faults
    assert passed >= 2096

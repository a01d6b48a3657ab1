"""A fixed part of ONNX's node suite, through the compiler and the executor. benchmarks/conformance.py runs it all."""

import re
from collections import Counter
from dataclasses import replace
from zlib import crc32

import numpy as np
import pytest

from benchmarks.conformance import results
from benchmarks.node_suite import judge, load_cases
from dojort.kernel.evaluate import Frame

# By a hash of the name, so that a case stays in or out when ONNX adds others.
ONE_IN = 24
SLOW = "logcumsumexp"
AWKWARD = {
    "attention_4d_causal_fp16": "pass",
    "attention_4d_fp16": "pass",
    "attention_4d_gqa_with_past_and_present_fp16": "pass",
    "loop13_seq": "pass",
    "scan9_scalar": "pass",  # Its turns are rolled into a repeat, and written out again.
    "linear_attention_gated_delta_gqa": "pass",
    "training_dropout_zero_ratio_mask": "pass",  # The mapper reorders its ops.
    "if_opt": "pass",
    "optional_has_element_empty_optional_input": "pass",
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "refused",
    "bernoulli": "random",
    "logsoftmax_small_log_probability_float32_axis_0_expanded": "reference fails too",
    "dft_inverse": "stored output inexact",
}


@pytest.fixture(scope="module")
def cases():
    return {case.name.removeprefix("test_"): case for case in load_cases()}


def test_a_fixed_part_passes_on_uneven_shards(cases):
    chosen = [case for name, case in cases.items() if crc32(name.encode()) % ONE_IN == 0 and not re.match(SLOW, name)]
    outcomes = list(map(judge, chosen))
    assert [outcome for outcome in outcomes if outcome.verdict in ("WRONG", "CRASH")] == []
    passed = Counter(outcome.verdict for outcome in outcomes)["pass"]
    assert passed > 0.9 * len(chosen) > 60
    assert sum(outcome.spreads[1].ragged for outcome in outcomes if outcome.spreads) > 0.6 * passed
    assert f"| {passed} | Give the stored outputs" in results(outcomes, 0)


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_cases(cases, name):
    assert judge(cases[name]).verdict == AWKWARD[name]


def test_a_wrong_value_is_not_excused(cases, monkeypatch):
    case = cases["abs"]
    (inputs, _), other = case.data_sets[0], cases["neg"].model
    assert judge(replace(case, data_sets=[(inputs, [np.abs(inputs[0])])])).verdict == "pass"
    monkeypatch.setattr("dojoc.onnx_backend.deepcopy", lambda model: other)
    assert judge(case).verdict == "WRONG"


def test_the_uneven_plan_finds_padding_that_is_not_masked(cases, monkeypatch):
    monkeypatch.setattr(Frame, "mask", lambda self, array, factors, neutral: self.spread(array, factors))
    monkeypatch.setattr("dojort.mesh.execute.joined.computed", lambda *args: None)
    assert judge(cases["reduce_prod_default_axes_keepdims_example"]).verdict == "WRONG"

"""Through the whole compiler and the executor."""

import pytest
import torch
from torch import nn

from dojoc.capture import capture
from tests.frontend.torch.architectures import build
from tests.frontend.torch.support import check_compile

SMALL = {"overrides": {"die.columns": 2, "die.rows": 2, "die.dead": []}, "strategy": "greedy"}


@pytest.mark.parametrize("name", ["bert", "gpt2", "vit", "resnet"])
def test_hugging_face_models_match_eager(name):
    with capture() as programs:
        check_compile(*build(name), fullgraph=True, options=SMALL)
    assert [program.summary()["cores"] for program in programs] == [4, 4]


def test_forward_and_backward_programs_count_their_own_work():
    with capture() as programs:
        check_compile(nn.Linear(8, 4), (torch.randn(2, 3, 8, requires_grad=True),), options=SMALL)
    assert [program.summary()["flops"] for program in programs] == [2 * 6 * 8 * 4, 2 * 2 * 6 * 8 * 4]

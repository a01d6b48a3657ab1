import pytest
import torch
import transformers

from dojoc.frontend.torch import import_torch
from tests.frontend.torch.architectures import ARCHITECTURES, build
from tests.frontend.torch.support import check_import


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_values_and_gradients_match_eager(name):
    check_import(*build(name))


def test_a_model_output_gives_its_fields_but_not_its_cache():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1))
        graph = import_torch(model, (torch.zeros(1, 8, dtype=torch.int64),))
    assert [value.name for value in graph.inputs] == ["input_ids"]
    assert list(graph.outputs) == ["logits"]

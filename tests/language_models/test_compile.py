"""Hugging Face models as the MODEL of commands."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import dojoc
from tests.cli.support import SMALL, fields, refusal
from tests.language_models.families import SIZES
from tests.machines import small
from tests.slow import slow

SHAPES = ("--dim", "batch=2", "--dim", "sequence=5")
ENCODER = SIZES | {"num_hidden_layers": 2, "intermediate_size": 24}


def test_a_folder_trains_with_its_own_loss_and_keeps_its_keys(folder, llama):
    program = dojoc.compile(folder, dims={"batch": 2, "sequence": 5}, train="sgd", lr=0.1, overrides=small(1, 1))
    tokens = torch.randint(61, (2, 5), generator=torch.Generator().manual_seed(0))
    expected = llama(tokens, labels=tokens).loss
    assert program.run({"input_ids": tokens, "labels": tokens})["loss"] == pytest.approx(expected.item(), 1e-5)
    trained = program.state_dict()
    assert trained.keys() == llama.state_dict().keys()
    for (key, weight), gradient in zip(llama.named_parameters(), torch.autograd.grad(expected, llama.parameters())):
        np.testing.assert_allclose(trained[key], (weight - 0.1 * gradient).detach(), atol=1e-5)


def test_a_config_alone_is_only_timed(folder):
    summary = fields("compile", folder / "config.json", *SMALL, "--dim", "sequence=4", "--arg", "num_hidden_layers=1")
    assert summary["program"] == "tiny-1.5.dojo"
    assert "Its inputs are taken to have --dim batch=1." in summary["notes"]
    np.savez("in.npz", input_ids=np.ones((1, 4), int))
    assert "--no-weights" in refusal("run", "tiny-1.5.dojo", "--inputs", "in.npz")
    assert "without weights" in refusal("check", folder / "config.json")


@pytest.mark.parametrize(
    ("name", "config", "flags"),
    [
        ("BertForSequenceClassification", transformers.BertConfig(**ENCODER), (*SHAPES, "--train", "sgd")),
        slow("BertModel", transformers.BertConfig(**ENCODER), SHAPES),
        slow("BertForQuestionAnswering", transformers.BertConfig(**ENCODER), (*SHAPES, "--train", "sgd")),
        slow("GPT2LMHeadModel", transformers.GPT2Config(**SIZES), (*SHAPES, "--train", "adamw")),
        slow("ViTForImageClassification", transformers.ViTConfig(image_size=32, **ENCODER), ("--train", "sgd")),
        slow("T5ForConditionalGeneration", transformers.T5Config(d_ff=8, d_kv=4, **SIZES), SHAPES),
    ],
)
def test_each_kind_of_model_gets_its_inputs(name, config, flags):
    getattr(transformers, name)(config).save_pretrained("model")
    assert fields("check", "model", *SMALL, *flags)["passed"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--dim", "seq=4"), "no dimension 'seq' (did you mean 'sequence'?). It has: batch, sequence"),
        (("--arg", "hidden_sise=4"), "did you mean 'hidden_size'"),
        (("--arg", "architectures=LlamaModel", "--train", "sgd", "--no-weights"), "no loss of its own"),
        (("--arg", "num_hidden_layers=3"), "has no weights of the right shape for model.layers.2"),
    ],
)
def test_refusals(folder, flags, words):
    assert words in refusal("compile", folder, *flags)
    assert not list(Path().iterdir())

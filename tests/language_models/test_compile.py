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


@pytest.mark.parametrize(
    "command",
    [("compile", "--dim=sequence=12"), ("generate", "--prompt-tokens=12", "--new-tokens=1")],
    ids=lambda c: c[0],
)
def test_more_tokens_than_a_table_of_positions_has(command):
    transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, n_positions=8).save_pretrained("model")
    remedy = "--arg max_position_embeddings=12 --no-weights"
    assert f"at most 8 tokens, and fails on 12. Give fewer, or time a longer one with {remedy}" in refusal(
        *command, "model"
    )
    assert not any("at most" in note for note in fields(*command, "model", *SMALL, *remedy.split())["notes"])


def test_more_tokens_than_rotary_positions_were_made_for(folder):
    flags = ("--arg=max_position_embeddings=4", "--arg=num_hidden_layers=1", "--dim=sequence=6", "--no-weights")
    assert "It is given 6 tokens, but was made for at most 4." in fields("compile", folder, *SMALL, *flags)["notes"]

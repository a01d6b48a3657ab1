"""Hugging Face models as the MODEL of commands."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import dojoc
from dojoc.api import import_graph, open_source
from dojoc.frontend.torch import import_torch
from dojoc.ir.interpret import interpret
from dojoc.options import Options
from tests.cli.support import SMALL, fields, refusal
from tests.language_models.families import SIZES, build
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


@pytest.mark.parametrize("family", ["gpt2", slow("gemma3_text")])
def test_copied_layers_are_those_that_a_trace_gives(family):
    """In training, so that each layer must draw its own dropout."""
    build(family, scale_attn_by_inverse_layer_idx=False).save_pretrained("model")
    options = Options(train="sgd", dims={"batch": 1, "sequence": 6})
    source = open_source("model", options)
    copied, traced = import_graph(source, options), import_torch(source.model, source.example_inputs, for_training=True)
    feeds = {value.name: example.numpy() for value, example in zip(copied.inputs, source.example_inputs)}
    assert interpret(copied, feeds) == interpret(traced, feeds)
    assert [op.layers for op in copied.pruned().ops if op.has_dot] == [op.layers for op in traced.ops if op.has_dot]


def test_a_layer_that_computes_with_its_number_is_not_copied(folder):
    class Scaled(torch.nn.Module):
        def __init__(self, layer_idx):
            super().__init__()
            self.layer_idx = layer_idx

        def forward(self, x):
            return x * [2.0, 3.0][self.layer_idx]

    options = Options(dims={"batch": 1, "sequence": 3})
    source = open_source(folder, options)
    for number, layer in enumerate(source.model.model.layers):
        layer.mlp = Scaled(number)
    (tokens,) = source.example_inputs
    logits = interpret(import_graph(source, options), {"input_ids": tokens.numpy()})["logits"]
    np.testing.assert_allclose(logits, source.model(tokens)["logits"].detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--dim", "seq=4"), "no dimension named 'seq'; it has batch, sequence"),
        (("--arg", "hidden_sise=4"), "did you mean 'hidden_size'"),
        (("--arg", "architectures=LlamaModel", "--train", "sgd", "--no-weights"), "no loss of its own"),
        (("--arg", "num_hidden_layers=3"), "has no weights of the right shape for model.layers.2"),
    ],
)
def test_refusals(folder, flags, words):
    assert words in refusal("compile", folder, *flags)
    assert not list(Path().iterdir())

import re

import numpy as np
import pytest

import dojoc
from dojoc.generation.request import Request
from tests.cli.support import SMALL, fields, refusal
from tests.cli.support import dojoc as command
from tests.language_models.families import FAMILIES, build, config_of, greedy
from tests.machines import small
from tests.slow import slow

PROMPT = [3, 5, 7, 9, 11]
TPU = {"target": "tpu-v3", "slice": (2, 1)}


@pytest.mark.parametrize("family", [name if name == "gemma3_text" else slow(name) for name in FAMILIES])
def test_the_tokens_are_those_of_transformers(family):
    """The prompt is longer than some windows, and the answer outgrows the others."""
    model = build(family)
    result = dojoc.generate(model, prompt=PROMPT, new_tokens=7, overrides=small(2, 1))
    assert result["token_ids"] == greedy(model, PROMPT, 7)


@pytest.mark.slow
@pytest.mark.parametrize("machine", [{}, TPU, {"target": "sn40l"}], ids=["die", "tpu", "sn40l"])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_on_every_kind_of_machine(family, machine):
    model = build(family)
    assert dojoc.generate(model, prompt=PROMPT, new_tokens=7, batch=2, **machine)["token_ids"] == greedy(
        model, PROMPT, 7
    )


def test_a_prompt_in_words_and_the_figures(folder, llama):
    result = fields("generate", folder, "--prompt", "w3 w5 w7", "--new-tokens", 5, "--batch", 2, "-t", "sn40l")
    assert result["token_ids"] == greedy(llama, [3, 5, 7], 5)
    assert result["text"].split() == [f"w{token}" for token in result["token_ids"]]
    prefill, decode = result["prefill"], result["decode"]
    assert result["request_seconds"] == pytest.approx(prefill["step_seconds"] + 4 * decode["step_seconds"])
    assert result["tokens_per_second"] == pytest.approx(2 / result["token_seconds"])
    assert result["joules_per_token"] == pytest.approx((prefill["energy_joules"] + 4 * decode["energy_joules"]) / 10)
    users, layers, keys_and_values, heads, rows, depth = 2, 2, 2, 2, 8, 8
    assert result["cache_bytes"] == users * layers * keys_and_values * heads * rows * depth * 4


@pytest.mark.parametrize("window", [3, 6, 8, 11, float("inf")])
def test_the_mean_length_of_a_cache(window):
    assert Request(1, 5, 7).mean_rows(window) == int(np.minimum(np.arange(6, 12), window).mean() + 0.5)


def test_the_largest_batch_fits_and_no_more():
    config_of("llama", num_hidden_layers=2).save_pretrained("model")
    flags = ("generate", "model", *SMALL, "--prompt-tokens", 8, "--new-tokens", 120, "--set", "dram.size=512KiB")
    flags += ("--set", "core.sram=16KiB")
    largest = int(re.search(r"does not fit: .* Use --batch (\d+) or less", refusal(*flags, "--batch", 1000))[1])
    printed = command(*flags, "--batch", largest).stdout
    assert f"room for {largest} users" in printed
    assert "not validated on silicon" in printed


def test_changes_to_the_config_of_a_built_model_are_refused(llama):
    with pytest.raises(dojoc.DojocError, match="before its model is built"):
        dojoc.generate(llama, prompt_tokens=4, new_tokens=2, args={"num_hidden_layers": 1})


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (("--new-tokens", 2), 2, "either --prompt-tokens"),
        (("--new-tokens", 0, "--prompt-tokens", 2), 2, "--new-tokens must be"),
        (("--new-tokens", 2, "--prompt-tokens", 2, "--train", "sgd"), 2, "--train is for `compile`"),
        (("--new-tokens", 2, "--prompt", "w1", "--no-weights"), 2, "needs the weights"),
        (("--new-tokens", 2, "--prompt", ""), 1, "no tokens"),
    ],
)
def test_bad_requests(folder, flags, status, words):
    assert words in refusal("generate", folder, *flags, status=status)


def test_models_that_cannot_generate(folder, llama):
    words, lengths = ("--prompt", "w1", "--new-tokens", 2), ("--prompt-tokens", 2, "--new-tokens", 2)
    assert "config without weights" in refusal("generate", folder / "config.json", *words)
    llama.save_pretrained("bare")
    assert "has no tokenizer" in refusal("generate", "bare", *words)
    assert "needs a Hugging Face language model" in refusal("generate", "model.onnx", *lengths)
    with open("bert.json", "w") as file:
        file.write('{"model_type": "bert"}')
    assert "no causal language model" in refusal("generate", "bert.json", *lengths)

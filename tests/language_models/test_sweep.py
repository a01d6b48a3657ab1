import asyncio
from pathlib import Path

import pytest

import dojoc
from dojoc.sweep import child, workers
from dojort.errors import DojocError
from tests.cli.support import SMALL, refusal
from tests.cli.support import dojoc as command
from tests.language_models.families import config_of
from tests.slow import slow
from tests.sweep.support import read_rows

REQUEST = ("--prompt-tokens", 4, "--new-tokens", 3)


def in_this_process(job):
    async def run(_workers, *arguments):
        try:
            return await asyncio.to_thread(job, *arguments)
        except DojocError as error:
            return {"error": str(error)}

    return run


@pytest.mark.parametrize("is_in_process", [True, slow(False)])
def test_rows_are_those_of_generate(monkeypatch, is_in_process):
    if is_in_process:  # Another would have to import PyTorch.
        monkeypatch.setattr(workers.Workers, "load", in_this_process(child.load))
        monkeypatch.setattr(workers.Workers, "time", in_this_process(child.time))
    config_of("llama", num_hidden_layers=1).save_pretrained("tiny")
    goal = ("--maximize", "tokens_per_second", "--where", "first_token_seconds<1s")
    printed = command("sweep", "tiny", *SMALL, *REQUEST, "--vary", "batch=1,4", *goal, "-j", 1).stdout
    assert "Best: row 2 (batch=4)" in printed and Path("tiny.png").stat().st_size
    alone = dojoc.generate("tiny", batch=4, prompt_tokens=4, new_tokens=3, overrides={"die.columns": 3, "die.rows": 2})
    row = read_rows("tiny.csv")[1]
    for key in ("first_token_seconds", "token_seconds", "cache_bytes", "largest_batch", "joules_per_token"):
        assert float(row[key]) == alone[key]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--new-tokens", 3), "add --prompt-tokens N"),
        (("--batch", 3), "add --new-tokens N"),
        (("--minimize", "token_seconds"), "is a figure of generation"),
        ((*REQUEST, "--minimize", "step_seconds"), "has no column 'step_seconds'"),
        ((*REQUEST, "--train", "sgd"), "--train is for `compile`"),
    ],
)
def test_wrong_usage(flags, words):
    assert words in refusal("sweep", "hf:org/name", "--vary", "core.sram=1MiB,2MiB", *flags, status=2)

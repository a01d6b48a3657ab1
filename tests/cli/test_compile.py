import errno
from pathlib import Path

import pytest

import dojort
from dojoc.cli import parsers
from tests.cli.support import SMALL, dense, dojoc, fields, refusal, saved


def test_writes_the_stem_here_and_prints_the_summary():
    Path("nets").mkdir()
    summary = fields("compile", saved(dense("batch"), "nets/my net.v2.onnx"), *SMALL, "--dim", "batch=4")
    assert (summary["flops"], summary["cores"], summary["program"]) == (2 * 4 * 6 * 5, 6, "my net.v2.dojo")
    assert dojort.load("my net.v2.dojo").summary()["step_seconds"] == summary["step_seconds"]


def test_flags_reach_the_compiler():
    summary = fields(
        *("compile", saved(dense("batch")), *SMALL, "--shape", "x=2x6", "--set", "core.sram=1.5 MiB"),
        *(
            "--set",
            "die.dead=[[1,1]]",
            "--precision",
            "bf16",
            "--strategy",
            "data",
            "--no-weights",
            "--dump-ir",
            "ir/a",
        ),
    )
    assert (summary["flops"], summary["cores"], summary["sram_bytes"]) == (120, 5, 3 * 2**19)
    facts = dojort.load("model.dojo").code.facts
    assert (facts.precision, facts.strategy) == ("bfloat16", "data")
    assert list(Path("ir/a").glob("*import.txt"))


@pytest.mark.parametrize(
    ("typed", "value"),
    [("1.25MiB", "1.25MiB"), ("128 GB/s", "128 GB/s"), ("4", 4), ("[[1,2]]", [[1, 2]]), ("[]", []), ("'a'", "a")],
)
def test_target_values_as_typed(typed, value):
    assert parsers.target_value(typed) == value


@pytest.mark.parametrize(
    ("typed", "value"),
    [("false", False), ("False", False), ("true", True), ("null", None), ("none", "none"), ("'false'", "false")],
)
def test_arguments_as_python_or_a_config_spells_them(typed, value):
    assert repr(parsers.python_value(typed)) == repr(value)


@pytest.mark.parametrize("typed", ["1x3x8", "1X3X8", "1,3,8", "[1, 3, 8]", "(1, 3, 8,)", "1 x 3 x 8"])
def test_shapes_as_typed(typed):
    assert parsers.shape(typed) == (1, 3, 8)


@pytest.mark.parametrize(
    ("flag", "value", "words"),
    [
        ("--dim", "batch", "NAME=N"),
        ("--dim", "batch=-1", "whole number"),
        ("--shape", "x=1xNx3", "'N'"),
        ("--set", "=4", "KEY=VALUE"),
        ("--slice", "2", "WxH"),
        ("--lr", "0.1", "--train"),
        ("--time-limit", "0", "greater than 0"),
    ],
)
def test_wrong_usage(flag, value, words):
    assert words in refusal("compile", saved(dense()), flag, value, status=2)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["model.onnx"], "--dim batch=N"),
        (["model.onnx", "-t", "dojo-d2"], "dojo-tile"),
        (["model.onnx", "--set", "core.srm=1"], "'core.sram'"),
        (["model.onnx", "--dim", "batch=64", *SMALL, "--set", "dram.size=128"], "dram.size"),
        # The destination is refused before the unbound dimension is found.
        (["model.onnx", "-o", "absent/out.dojo"], "cannot write absent/out.dojo"),
        (["model.onnx", "-o", "."], "folder"),
        (["model.onnx", "-o", "./model.onnx"], "it is the model"),
        (["model.onnx", "-o", "link.dojo"], "it is the model"),
        (["model.onnx", "-o", "model.onnx.data"], "will not write"),
    ],
)
def test_refusals_change_no_file(args, words):
    Path("link.dojo").symlink_to(saved(dense("batch")))
    Path("model.dojo").touch()
    Path("model.onnx.data").write_text("weights")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert words in refusal("compile", *args, "--json")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(
    ("error", "words"), [(OSError(errno.ENOSPC, "No space left"), "No space left"), (MemoryError(), "out of memory")]
)
def test_a_failed_write_keeps_the_earlier_program(monkeypatch, error, words):
    def fail(path, entries, metadata):
        path.write_text("half")
        raise error

    dojoc("compile", saved(dense()), *SMALL, "--no-weights")
    earlier = Path("model.dojo").read_bytes()
    monkeypatch.setattr("dojort.program.archive.write_entries", fail)
    assert words in refusal("compile", saved(dense()), *SMALL)
    assert Path("model.dojo").read_bytes() == earlier
    assert sorted(path.name for path in Path().iterdir()) == ["model.dojo", "model.onnx"]


def test_a_printed_target_is_accepted_back():
    assert "8,850" in dojoc("targets").stdout
    Path("mine.toml").write_text(dojoc("targets", "dojo-d1").stdout)
    model = saved(dense())
    ours, built_in = (fields("compile", model, *SMALL, "-t", target) for target in ("mine.toml", "dojo-d1"))
    assert ours["step_seconds"] == built_in["step_seconds"]


@pytest.mark.parametrize(
    "command", [("compile",), ("check",), ("generate", "--prompt-tokens=4", "--new-tokens=2")], ids=lambda c: c[0]
)
@pytest.mark.parametrize("typed", ["org/Model-3.1-8B", "https://hub.example/org/Model-3.1-8B/tree/main"])
def test_a_repository_without_its_prefix_is_told_it(command, typed):
    assert "write hf:org/Model-3.1-8B" in refusal(*command, typed)


@pytest.mark.parametrize("typed", ["nets/absent", "absent/model.onnx"])
def test_a_missing_file_is_not_taken_for_a_repository(typed):
    Path("nets").mkdir()
    assert "hf:" not in refusal("compile", typed)


def test_a_mistyped_option_in_a_sweep_is_told_its_spelling():
    assert "did you mean 'precision'" in refusal("sweep", saved(dense()), "--vary", "precison=bf16,fp16", status=2)


def test_it_names_every_file_that_it_wrote():
    assert dojoc("compile", saved(dense()), *SMALL, "--save-plan", "p.json").stdout.endswith(
        "Wrote model.dojo.\nWrote p.json.\n"
    )

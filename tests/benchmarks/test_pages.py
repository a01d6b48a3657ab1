"""The benchmarks find their places in their results files, and change nothing around them."""

import re
import shutil

import pytest

from benchmarks import accuracy, convergence, pages, tpu
from benchmarks.parts import chosen


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "RESULTS", shutil.copytree(pages.RESULTS, tmp_path / "results"))
    return pages.RESULTS


def test_each_part_of_the_accuracy_page_has_a_maker(results):
    names = re.findall(r"<!-- (\S+) -->", (results / "accuracy.md").read_text("utf-8"))
    assert [name for name in names if name != "end"] == list(accuracy.PARTS)
    with pytest.raises(LookupError, match="no part 'absent'"):
        pages.replace_part("accuracy", "absent", "")


def test_the_mean_gain_is_written_with_its_table(results, monkeypatch):
    def summary(name, arguments, target, chips):
        return {"step_seconds": {"tpu-v2": 3e-3, "tpu-v3": 2e-3}[target], "utilization": 0.5, "bottleneck": "DRAM"}

    monkeypatch.setattr(tpu, "summary", summary)
    monkeypatch.setattr("sys.argv", ["accuracy", "v3-over-v2"])
    accuracy.main()
    last = "| 3 | 2 | 1.50 | 50% | DRAM |\n\nThe geometric mean is **1.50**.\n<!-- end -->"
    assert last in (results / "accuracy.md").read_text("utf-8")


def test_a_benchmark_rewrites_its_results_and_keeps_its_method(results, monkeypatch):
    method = (page := results / "convergence.md").read_text("utf-8").partition("## Results")[0]
    monkeypatch.setattr(convergence, "train", lambda precision: (2, 1, 0.5))
    convergence.main()
    assert page.read_text("utf-8").startswith(method)
    assert page.read_text("utf-8").endswith("| cfp8 | 2.000 | 1.000 | 50.00% |\n")


@pytest.mark.parametrize(
    ("words", "expected"), [("", "a100 a100-40gb TPU"), ("tpu a100", "a100 TPU"), ("a1", "a100 a100-40gb")]
)
def test_parts_are_chosen_by_their_names_or_some_of_them(monkeypatch, words, expected):
    monkeypatch.setattr("sys.argv", ["values", *words.split()])
    assert chosen(["a100", "a100-40gb", "TPU"], None) == expected.split()


def test_a_mistyped_part_is_refused(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["values", "tup"])
    with pytest.raises(SystemExit):
        chosen(["TPU"], None)
    assert "no part matches 'tup'" in capsys.readouterr().err

import pytest

from benchmarks import pages
from benchmarks.suite.tables import best_gain, results_text

PAGE = "# T\n\n## A\n\n```sh\n# no heading\n```\n\n| old |\n|---|\n\n### Within\n\nx\n\n## B\n\n| other |\n|---|\n"


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "DOCS", tmp_path)
    (path := tmp_path / "page.md").write_text(PAGE)
    return path


def test_a_table_is_replaced_and_nothing_else(page):
    pages.replace_table(page.name, "## A", pages.table(["new"], [["a|b \\1"]]))
    assert page.read_text() == PAGE.replace("| old |\n|---|\n", "| new |\n|---|\n| a\\|b \\1 |\n")
    with pytest.raises(LookupError):
        pages.replace_table(page.name, "### Within", "")


def test_a_section_ends_at_the_next_of_its_level(page):
    pages.replace_section(page.name, "## A", "new")
    assert page.read_text() == "# T\n\n## A\n\nnew\n\n## B\n\n| other |\n|---|\n"


def test_the_gain_is_over_the_fastest_baseline_that_fits_and_no_mapping():
    rivals = {"data": None, "tensor": 6.0, "greedy": 3.0, "spatial": 2.0}
    assert best_gain({"step_seconds": 2.0, "rival_seconds": rivals}) == 1.5


def test_no_goal_is_met_without_results():
    text = results_text({"cases": {}})
    assert "no result" in text
    assert "| yes |" not in text

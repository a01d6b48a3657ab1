import pytest

from benchmarks import measure, pages
from benchmarks.suite.tables import results_text

PAGE = "# T\n\nThe method.\n\n## A\n\nMeasured long ago.\n\n### Within\n\n| old |\n|---|\n\n## B\n\n| other |\n|---|\n"


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    (path := tmp_path / "page.md").write_text(PAGE)
    return path


def test_a_section_is_replaced_and_dated_and_nothing_else(page):
    pages.write_results("page", pages.table(["new"], [["a|b \\1"]]), "A")
    new = f"Measured {measure.provenance()}.\n\n| new |\n|---|\n| a\\|b \\1 |\n"
    assert page.read_text() == PAGE.replace("Measured long ago.\n\n### Within\n\n| old |\n|---|\n", new)
    with pytest.raises(LookupError):
        pages.write_results("page", "", "Within")


def test_stored_figures_keep_their_own_commits(page):
    pages.write_results("page", "new", "B", {"a": "at 1", "b": "at 2", "c": "at 2"})
    assert page.read_text().endswith("## B\n\nMeasured at 2, except:\n\n- a: at 1.\n\nnew\n")


def test_no_goal_is_met_without_results():
    text = results_text({"cases": {}})
    assert "no result" in text
    assert "| yes |" not in text

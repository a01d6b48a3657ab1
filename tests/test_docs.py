"""The manual's links lead somewhere, it lists every option, and results say where they come from."""

import re

import pytest
from click.testing import CliRunner

from dojoc.cli.main import main
from tests.paths import ROOT

RESULTS = sorted(ROOT.glob("benchmarks/results/*.md"))
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "models/README.md", *RESULTS]


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


@pytest.mark.parametrize("page", RESULTS, ids=lambda page: page.name)
def test_results_are_listed_and_say_when_they_were_measured(page):
    assert f"../benchmarks/results/{page.name}" in prose(ROOT / "docs" / "benchmarks.md")
    assert f"python -m benchmarks.{page.stem}" in page.read_text("utf-8")
    assert re.search(r"(?m)^(Measured .*\b[0-9a-f]{7,}\b|Not measured yet)", prose(page))


def test_every_option_of_compile_is_listed():
    options = re.findall(r"(?m)^  (?:-\w, )?(--[\w-]+)", CliRunner().invoke(main, ["compile", "--help"]).output)
    assert set(options) - set(re.findall(r"--[\w-]+", prose(ROOT / "docs" / "cli.md"))) == {"--help"}


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## How `a/b` works\n[`a`](#how-ab-works) [b](page.md#other) [c](absent.md)\n")
    assert list(broken_links(page)) == ["page.md#other", "absent.md"]


def test_the_readme_gives_the_miss_that_the_accuracy_page_measures():
    readme, accuracy = (" ".join(prose(page).split()) for page in (PAGES[0], ROOT / "benchmarks/results/accuracy.md"))
    error = float(re.search(r"\| 4 chips \|[^|]+\|[^|]+\| (\S+)% \|", accuracy)[1])
    assert f"a GPT step is off by {error:+.0f}%" in readme
    held_out = re.search(r"\| All of these[ |]+\d+ \| ([\d.]+%)", accuracy)[1]
    assert f"{held_out}, each family held out" in readme

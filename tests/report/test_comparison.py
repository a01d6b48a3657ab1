from pathlib import Path

import pytest

import dojoc
from dojort.machine.units import format_seconds
from tests.cli.support import dojoc as command
from tests.cli.support import fields, refusal
from tests.report.browser import click, errors, find, texts
from tests.report.examples import HOSTILE_NAMES, chain, described


@pytest.fixture(autouse=True)
def programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    described("hostile")[0].save("a.dojo")
    overrides = {"die.columns": 3, "die.rows": 2, "dram.latency": "30us"}
    dojoc.compile(chain(HOSTILE_NAMES), overrides=overrides, strategy="greedy").save("b.dojo")


def test_layers_and_limits_account_for_each_step():
    described("three stages")[0].save("stages.dojo")
    described("rdu transformer")[0].save("rdu.dojo")
    found = fields("compare", "a.dojo", "stages.dojo", "rdu.dojo")
    assert [each["target"] for each in found["programs"]] == ["dojo-d1", "dojo-d1", "sn10"]
    for at, summary in enumerate(found["programs"]):
        layers, kinds, limits = (sum(row["seconds"][at] for row in found[key]) for key in ("layers", "kinds", "limits"))
        outside = found["outside_seconds"][at]
        assert [layers + outside, kinds + outside, limits] == pytest.approx(
            [summary["step_seconds"]] * 3, rel=1e-9, abs=0
        )
    assert found["outside_seconds"][2] == pytest.approx(summary["seconds_by_limit"]["reconfiguration"], rel=1e-9, abs=0)
    assert "not the same work" in command("compare", "a.dojo", "rdu.dojo").stdout


def test_it_names_the_cause_and_the_field():
    text = command("compare", "a.dojo", "b.dojo").stdout
    assert text.startswith("b.dojo takes") and "The largest change is in latency (+" in text
    assert fields("compare", "a.dojo", "b.dojo")["fields"] == [
        {"name": "dram.latency", "values": pytest.approx([3e-7, 3e-5])}
    ]
    assert "\x1b" not in text and "not the same work" not in text
    assert command("compare", "a.dojo", "a.dojo").stdout.startswith("a.dojo is as fast as a.dojo.")


@pytest.mark.parametrize(
    ("args", "cause", "status"),
    [
        ([], "at least two", 2),
        (["absent.dojo", "-o", "page.html"], "absent.dojo", 1),
        (["b.dojo", "-o", "b.dojo"], "it is the program", 1),
        (["b.dojo", "-o", "mine.html"], "will not write over", 1),
    ],
)
def test_a_refusal_loses_nothing(args, cause, status):
    Path("mine.html").write_text("<p>Mine</p>")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert cause in refusal("compare", "a.dojo", *args, status=status)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_the_page_works_offline_and_keeps_names_as_text(browser):
    described("transformer")[0].save("c.dojo")
    for _ in range(2):
        found = fields("compare", "a.dojo", "b.dojo", "c.dojo", "-o", "page.html")
    browser.get(Path("page.html").resolve().as_uri())
    steps = [format_seconds(each["step_seconds"]) for each in found["programs"]]
    assert texts(browser, "#steps .bar > :last-child") == steps
    widths = browser.execute_script(
        """return [...document.querySelectorAll('.stack')]
            .map(stack => [...stack.children].reduce((width, part) => width + part.offsetWidth, 0))"""
    )
    seconds = [each["step_seconds"] for each in found["programs"]]
    assert widths == pytest.approx([max(widths) * each / max(seconds) for each in seconds], abs=4)
    assert "dram.latency" in find(browser, "#fields").text and "30 us" in find(browser, "#fields").text
    assert HOSTILE_NAMES[1] in find(browser, "#modules").text
    assert not browser.find_elements("css selector", "img, script")
    assert "/encoder/layer.1" not in find(browser, "#modules").text
    click(browser, "#modules summary")
    assert "/encoder/layer.1" in find(browser, "#modules").text
    assert errors(browser) == [] and browser.execute_script("return performance.getEntriesByType('resource')") == []

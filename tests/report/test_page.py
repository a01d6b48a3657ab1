"""The page, in a real browser."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest
from selenium.webdriver.support.wait import WebDriverWait

from dojoc.report import description as d
from dojoc.report.layer_table import layers_csv
from dojoc.report.mesh.floor import grid_of
from dojoc.report.text import printable
from dojort.machine.load import load_machine
from dojort.machine.units import format_seconds
from tests.report.browser import MARK, click, find, pixels, point_at, texts
from tests.report.examples import HOSTILE_NAMES, checkerboard, described


@pytest.mark.parametrize("name", ["training", "torus", "empty", "rdu training", "rdu empty"])
def test_it_gives_the_verdict_and_draws_every_picture(browser, opened, name):
    program, description = described(name)
    opened(description)
    summary = program.summary()
    assert f"A step takes {format_seconds(summary['step_seconds'])} (modelled)" in find(browser, "h1").text
    assert texts(browser, "#energy .bar > :first-child") == list(summary["joules_by_unit"])
    assert len(texts(browser, "tbody tr")) == len(description.layers)
    canvases = browser.find_elements("css selector", "main canvas")
    assert len(canvases) == 5 + len(description.scenes[0].heat_maps)
    assert all(pixels(browser, canvas) > 500 for canvas in canvases)
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_names_stay_text_and_can_be_found_and_exported(browser, opened, tmp_path):
    description = described("hostile")[1]
    source = opened(description, HOSTILE_NAMES[0]).read_text("utf-8")
    assert source.count("<script") == 2 and "<img" not in source and "&lt;img src=x" in source
    assert sorted(texts(browser, "td.layer")) == sorted(map(printable, HOSTILE_NAMES))
    for row in range(1, 5):
        click(browser, f"tbody tr:nth-child({row})")
        assert texts(browser, "#selection-text div")[0] == texts(browser, "td.layer")[row - 1]
    assert browser.title.startswith("</script>") and not browser.find_elements("css selector", "img")

    find(browser, "#search").send_keys('hyperlink("a"')
    assert texts(browser, "td.layer") == [HOSTILE_NAMES[2]]
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    click(browser, "#export")
    file = tmp_path / "layers.csv"
    WebDriverWait(browser, 60, 0.05).until(lambda _: file.exists() and file.stat().st_size)
    exported, written = (
        list(csv.reader(io.StringIO(text), quoting=csv.QUOTE_NONNUMERIC))
        for text in (file.read_text("utf-8"), layers_csv(description))
    )
    assert exported == [written[0], [float(f"{cell:.6g}") if isinstance(cell, float) else cell for cell in written[3]]]
    assert exported[1][0] == f"'{HOSTILE_NAMES[2]}"


def test_columns_sort_both_ways(browser, opened):
    description = checkerboard(12)
    opened(description)

    def order():
        return browser.execute_script("return [...document.querySelectorAll('tbody tr')].map(r => +r.dataset.layer)")

    assert order() == sorted(range(12), key=lambda at: -description.layers[at].seconds)
    click(browser, "th[data-key=layer] button")
    assert order() == list(range(12))  # block.10 comes after block.9.
    click(browser, "th[data-key=flops] button")
    click(browser, "th[data-key=flops] button")
    assert order() == sorted(range(12), key=lambda at: description.layers[at].flops)


def test_selecting_a_layer_shows_its_cells_in_its_scene(browser, opened):
    description = checkerboard()
    lone = d.Patch(np.array([[True]]), x=6, y=4)  # Its corner is the middle of the grid.
    last = replace(description.layers[5], cells=[lone], seconds=1e-9)
    opened(replace(description, layers=[replace(description.layers[0], seconds=1e-5), *description.layers[1:5], last]))
    floor = find(browser, "#floor")
    assert pixels(browser, floor, MARK) == 0 and "Heat in section 0." in find(browser, "#heat-maps").text
    click(browser, "tbody tr[data-layer='5']")
    assert "on 5 PCUs" in find(browser, "#selection").text
    assert "Heat in section 1." in find(browser, "#heat-maps").text
    assert pixels(browser, floor, MARK) == pytest.approx(54**2, rel=0.05)
    point_at(browser, "#floor", 20, 20).perform()
    assert find(browser, "#tip").text.startswith("PCU (6, 4)") and "the selected op" in find(browser, "#tip").text
    point_at(browser, "#floor", -20, 20).perform()
    assert find(browser, "#tip").text.startswith("PMU (5, 4)") and "the selected op" not in find(browser, "#tip").text
    click(browser, "#deselect")
    assert pixels(browser, floor, MARK) == 0


def test_an_rdu_opens_on_the_section_of_its_slowest_kernel(browser, opened):
    description = described("rdu sockets")[1]
    opened(description)
    slowest = max(description.layers, key=lambda layer: layer.seconds)
    assert texts(browser, "#scenes option:checked") == [description.scenes[slowest.scene].name] != ["the whole step"]
    assert "PCUs compute" in find(browser, ".figures").text and "micro-batch" not in find(browser, "#timeline").text
    assert "one of 2 ranks" in find(browser, "#floor-legend").text
    click(browser, "#slowest button")
    assert pixels(browser, find(browser, "#floor"), MARK) > 500


def test_the_timeline_names_bubbles_and_zooms(browser, opened):
    description = described("training")[1]
    opened(description)
    size = find(browser, "#tracks").size
    start, second_lane = 86 - size["width"] // 2, 55 - size["height"] // 2

    def tip(x):
        point_at(browser, "#tracks", x, second_lane).perform()
        return find(browser, "#tip").text

    bubble = tip(start)
    title = "stage 1" + ", the slowest" * (description.slowest_lane == 1)
    before, after = description.lanes[1].runs[:2]
    assert bubble.startswith(f"{title}: pipeline bubble\n{format_seconds(after.start - before.seconds)} from")
    assert tip(0) != bubble
    point_at(browser, "#tracks", start, second_lane).click_and_hold().move_by_offset(6, 0).release().perform()
    assert tip(0) == bubble


def test_an_exapod_with_many_layers_stays_small(browser, opened):
    description, grid = checkerboard(20_000, lanes=24, runs=16), grid_of(load_machine("dojo-exapod"))
    noise = np.random.default_rng(0).random(grid.kinds.shape)
    scene = d.Scene("", [], [d.HeatMap(name, "", noise) for name in "abcd"])
    assert opened(replace(description, grid=grid, scenes=[scene, scene])).stat().st_size < 5_000_000
    assert "a cell is 6 \u00d7 4 nodes" in find(browser, "#floor-legend").text
    browser.execute_script("search.value = 'block.19999/'; search.oninput()")
    assert texts(browser, "td.layer") == [", ".join(description.layers[-1].names)]

"""The questions that a new user puts to the page, in a real browser."""

import re

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from dojoc.report.page.colours import colour_of
from dojort.machine.units import format_seconds, parse_quantity
from tests.report.browser import MARK, click, find, pixels, point_at, texts
from tests.report.examples import described


def search(browser, text):
    browser.execute_script("search.value = arguments[0]; search.oninput()", text)


def listed(browser):
    return browser.execute_script("return [...document.querySelectorAll('tr[data-layer]')].map(r => +r.dataset.layer)")


def seconds_in(text):
    return [parse_quantity(each, "time") for each in re.findall(r"[\d.]+ [num]?s\b", text)]


def close(*seconds):
    return pytest.approx(list(seconds), rel=1e-3, abs=0)


def press(browser, *keys):
    ActionChains(browser, duration=0).send_keys(*keys).perform()


def test_a_search_for_attention_adds_up_attention_and_not_its_norms(browser, opened):
    description = described("transformer")[1]
    opened(description)

    def ops(pattern):
        return [
            at
            for at, layer in enumerate(description.layers)
            if re.search(pattern, layer.names[0]) and layer.phase != "update"
        ]

    def total(numbers):
        return sum(description.layers[at].seconds for at in numbers)

    core, projections, norms = ops("mix/[abc]$"), ops("mix/(in|out)$"), ops("attention_norm")
    search(browser, "attention")
    assert core and projections and norms and sorted(listed(browser)) == sorted(core + projections)
    assert seconds_in(find(browser, "#matches").text) == close(total(core + projections))
    assert sorted(seconds_in(find(browser, "#match-kinds").text)) == close(*sorted(map(total, (core, projections))))
    click(browser, "#by-name")
    assert set(norms) < set(listed(browser))
    search(browser, "backward attention layer.1/")
    found = [description.layers[at] for at in listed(browser)]
    assert found and all(layer.phase == "backward" and "layer.1/" in "".join(layer.names) for layer in found)
    click(browser, "#kinds [data-search=norm]")
    assert set(texts(browser, "td.kind")) == {"norm"} and set(norms) < set(listed(browser))


def test_the_slowest_ops_and_the_timeline_have_phases(browser, opened):
    program, description = described("transformer")
    opened(description)
    slowest = sorted(description.layers, key=lambda layer: -layer.seconds)[:20]
    assert [text.split(",")[0] for text in texts(browser, "#slowest small")] == [layer.phase for layer in slowest]
    assert seconds_in(find(browser, "#phases").text) == close(*program.summary()["seconds_by_phase"].values())
    for phase in ("forward", "backward", "update"):
        assert phase in texts(browser, "#timeline-legend span")
        assert pixels(browser, find(browser, "#tracks"), list(bytes.fromhex(colour_of(phase)[1:]))) > 10


def test_keys_keep_their_meaning_in_the_table(browser, opened):
    opened(described("transformer")[1])
    browser.execute_script("window.cancelled = []; onkeydown = e => { if (e.defaultPrevented) cancelled.push(e.key) }")
    first, second = browser.find_elements("css selector", "tbody tr")[:2]
    browser.execute_script("arguments[0].focus()", first)
    press(browser, Keys.TAB, Keys.ENTER)
    assert browser.switch_to.active_element == second and "selected" in second.get_attribute("class")
    press(browser, Keys.PAGE_DOWN)
    WebDriverWait(browser, 30, 0.05).until(lambda _: find(browser, ".scroll").get_property("scrollTop") > 0)
    ActionChains(browser, duration=0).key_down(Keys.CONTROL).send_keys("f").key_up(Keys.CONTROL).perform()
    assert browser.execute_script("return cancelled") == []


def test_the_slowest_stage_is_the_same_everywhere(browser, opened):
    program, description = described("three stages")
    opened(description)
    summary, slowest = program.summary(), program.timing.stage
    assert f"The slowest is stage {slowest}." in find(browser, "h1").text
    assert texts(browser, "#lanes option:checked") == [f"stage {slowest}"]
    times = [seconds_in(text) for text in texts(browser, "#stages .bar > :last-child")]
    assert [sum(each) for each in times] == close(*[summary["step_seconds"]] * 3)
    assert [min(bubble for _, bubble in times), times[slowest][1]] == close(
        *[summary["seconds_by_limit"]["pipeline bubble"]] * 2
    )
    for stage in range(3):
        point_at(browser, "#tracks", 0, 30 + 24 * stage - find(browser, "#tracks").size["height"] // 2).perform()
        tip = find(browser, "#tip").text
        assert tip.startswith(f"stage {stage}{', the slowest' * (stage == slowest)}:")
        assert seconds_in(tip)[-2:] == close(*times[stage])


def test_any_kernel_is_marked_in_the_timeline_and_reconfigurations_are_labelled(browser, opened):
    description = described("rdu transformer")[1]
    opened(description)
    tracks = find(browser, "#tracks")
    assert pixels(browser, tracks, MARK) == 0 and "reconfiguration" in texts(browser, "#timeline-legend span")
    # Those that are never the busiest in the timeline are the hardest.
    for layer in sorted(range(len(description.layers)), key=lambda at: description.layers[at].seconds)[::6]:
        click(browser, f"tr[data-layer='{layer}']")
        assert pixels(browser, tracks, MARK) > 100


def test_a_small_op_has_a_start_one_count_of_cores_and_a_key_that_zooms_to_it(browser, opened):
    description = described("transformer")[1]
    opened(description)
    number, op = min(enumerate(description.layers), key=lambda each: each[1].place.seconds or 1)
    browser.execute_script("arguments[0].focus()", find(browser, f"tr[data-layer='{number}']"))
    press(browser, Keys.ENTER)
    lines = texts(browser, "#selection-text div")
    start = next(each.start for each in description.details[0]["ops"] if each.layer == number)
    assert seconds_in(lines[2]) == close(start)
    assert re.findall(r"(\d+) (?:core|node)", "".join(lines)) == [str(sum(patch.mask.sum() for patch in op.cells))]
    tracks = find(browser, "#tracks")
    speck = pixels(browser, tracks, MARK)
    press(browser, "z")
    assert browser.switch_to.active_element == tracks and pixels(browser, tracks, MARK) > speck + 1000
    point_at(browser, "#tracks", 38, 85 - tracks.size["height"] // 2).perform()
    assert find(browser, "#tip").text.startswith(op.names[0])
    press(browser, "0")
    assert pixels(browser, tracks, MARK) == speck


def test_names_are_whole_in_a_narrow_window(browser, opened):
    size = browser.get_window_size()
    browser.set_window_size(900, 900)
    try:
        opened(described("transformer")[1])
        cut = browser.execute_script(
            """return [...document.querySelectorAll('#slowest .bar > :first-child, html')]
                .filter(e => e.scrollWidth > e.clientWidth).map(e => e.textContent)"""
        )
        assert cut == [] and any("/encoder/layer.1/" in text for text in texts(browser, "#slowest .bar"))
    finally:
        browser.set_window_size(size["width"], size["height"])


def test_the_table_folds_by_module_and_counts_each_op_once(browser, opened):
    program, description = described("transformer")
    opened(description)
    assert any(len(layer.names) > 1 for layer in description.layers)

    def times(selector="tbody tr"):
        return seconds_in(" ".join(texts(browser, f"{selector} td:nth-child(6)")))

    click(browser, "#fold")
    assert [sum(times())] == close(program.summary()["step_seconds"])
    assert texts(browser, "td.layer")[0] == "encoder/layer"
    click(browser, "tr.module")
    assert sorted(texts(browser, "td.layer")[1:3]) == ["0", "1"]
    within = sum(layer.seconds for layer in description.layers if layer.names[0].startswith("/encoder/layer.1/"))
    assert texts(browser, "[data-path='/encoder/layer/1'] td:nth-child(6)") == [format_seconds(within)]
    press(browser, Keys.ENTER)
    assert not texts(browser, "[data-path='/encoder/layer/1']")

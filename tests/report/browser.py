"""Headless Chromium, with the driver that is installed, so that Selenium downloads nothing."""

import os
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

MARK = [0xD6, 0x33, 0x6C]  # The colour of what is selected


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def chromium(width=1320, height=900):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = ["disable-background-networking", "disable-component-update", "disable-sync", "disable-quic"]
    offline = "host-resolver-rules=MAP * ~NOTFOUND"  # So a page that needed the network would fail
    for flag in ("headless", "disable-gpu", "disable-dev-shm-usage", *quiet, offline, f"window-size={width},{height}"):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # It does not start as root otherwise.
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def show(browser, path):
    """Waits until the page has drawn itself, and fails on any error in its console."""
    browser.get(Path(path).resolve().as_uri())

    def is_drawn(_):
        assert errors(browser) == []
        return browser.execute_script("return document.body.dataset.ready")

    WebDriverWait(browser, 120, poll_frequency=0.05).until(is_drawn)


def errors(browser):
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def find(browser, selector):
    return browser.find_element("css selector", selector)


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def pixels(browser, canvas, colour=None):
    """How many are of that colour, or of any."""
    script = """const [canvas, colour] = arguments;
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        let found = 0;
        for (let at = 0; at < data.length; at += 4)
            found += data[at + 3] > 0 && colour.every((c, k) => c === data[at + k]);
        return found"""
    return browser.execute_script(script, canvas, colour or [])


def click(browser, selector):
    browser.execute_script("arguments[0].click()", find(browser, selector))


def point_at(browser, selector, x=0, y=0):
    """Gives the pointer, that far from the element's middle."""
    browser.execute_script("arguments[0].scrollIntoView({block: 'center'})", found := find(browser, selector))
    return ActionChains(browser, duration=0).move_to_element_with_offset(found, x, y)

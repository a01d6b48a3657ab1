"""Headless Chromium, with the driver that is installed, so that Selenium downloads nothing."""

import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def chromium(width=1320, height=900):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Its sandbox does not start in a container. It resolves no name, so a page that needed the network would fail.
    for flag in (
        "headless",
        "no-sandbox",
        "disable-gpu",
        "disable-dev-shm-usage",
        "host-resolver-rules=MAP * ~NOTFOUND",
    ):
        options.add_argument(f"--{flag}")
    options.add_argument(f"--window-size={width},{height}")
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

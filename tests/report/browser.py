"""Headless Chromium, with the driver that is installed, so that Selenium downloads nothing."""

import os
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait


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

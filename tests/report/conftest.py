import os

import pytest

from dojoc.report.page.render import page
from tests.report.browser import chromium, errors, is_installed, show


@pytest.fixture(scope="session")
def browser():
    if not is_installed():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("needs Debian's packages chromium and chromium-driver")
    with chromium() as driver:
        yield driver


@pytest.fixture
def opened(browser, tmp_path):
    def open_page(description, title="model.dojo"):
        path = tmp_path / "report.html"
        path.write_text(page(description, title), "utf-8")
        show(browser, path)
        return path

    yield open_page
    assert errors(browser) == []

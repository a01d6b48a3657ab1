"""Redraws docs/report.png from a real report. It needs Chromium and its driver: python -m benchmarks.report"""

from __future__ import annotations

import io
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image

import dojoc
import dojort
from dojoc.report.describe import describe
from dojoc.report.page.render import page
from models.resnet import resnet
from tests.report.browser import chromium, show

PICTURE = Path(__file__).parents[1] / "docs" / "report.png"


def main() -> None:
    module, inputs = resnet(size="18", batch=64)
    program = dojoc.compile(module, inputs, precision="bf16", weights=False, replicas=1, stages=3, microbatches=8)
    with TemporaryDirectory() as folder, chromium(width=1200, height=2900) as browser:
        path = Path(folder, "report.html")
        program.save(saved := Path(folder, "resnet18.dojo"))
        path.write_text(page(describe(dojort.load(saved)), saved.name), "utf-8")
        show(browser, path)
        bottom = browser.execute_script("return document.getElementById('memory').offsetTop")
        picture = Image.open(io.BytesIO(browser.get_screenshot_as_png())).convert("RGB")
    picture.crop((0, 0, picture.width - 16, bottom - 8)).quantize(256).save(PICTURE, optimize=True)


if __name__ == "__main__":
    main()

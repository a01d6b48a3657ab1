"""Where the checkout and the files of the released formats lie."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
VERSION_1 = ROOT / "tests" / "formats" / "version_1"

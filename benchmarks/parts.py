"""The command line of a benchmark that can run only some of its parts."""

from __future__ import annotations

import argparse
from collections.abc import Collection


def chosen(parts: Collection[str], description: str | None) -> list[str]:
    """Those that the command line names, in their own order. Without a name, all of them."""
    listing = "\n  ".join(["parts:", *parts])
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=description, epilog=listing, formatter_class=formatter)
    parser.add_argument("words", nargs="*", metavar="PART", help="Its name, or some of it. Default: all")
    wanted: set[str] = set()
    for word in parser.parse_args().words:
        matches = [word] if word in parts else [part for part in parts if word.lower() in part.lower()]
        if not matches:
            parser.error(f"no part matches {word!r}; --help lists them")
        wanted.update(matches)
    return [part for part in parts if part in wanted or not wanted]

"""Writes results into the docs."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from dojort.files import replacing

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |\n"

    return "".join([line(header), "|---" * len(header) + "|\n", *map(line, rows)])


def replace_table(page: str, heading: str, text: str, number: int = 0) -> None:
    """Replaces one of the tables under `heading`, such as "## Results", and keeps the prose."""
    before, section, after = _split(page, heading)
    tables = list(re.finditer(r"(?m)(?:^\|.*\n)+", section))
    if number >= len(tables):
        raise LookupError(f"{page} has {len(tables)} tables under {heading!r}")
    _write(page, before + section[: tables[number].start()] + text + section[tables[number].end() :] + after)


def replace_section(page: str, heading: str, text: str) -> None:
    """Replaces everything under `heading`, with its subsections."""
    before, _, after = _split(page, heading)
    _write(page, f"{before}\n{text.strip()}\n" + (after and f"\n{after}"))


def replace_part(page: str, name: str, text: str) -> None:
    """Replaces what lies between the lines `<!-- NAME -->` and `<!-- end -->`."""
    before, marker, rest = (DOCS / page).read_text("utf-8").partition(f"<!-- {name} -->\n")
    if not marker:
        raise LookupError(f"{page} has no part {name!r}")
    _write(page, f"{before}{marker}{text.strip()}\n{rest[rest.index('<!-- end -->') :]}")


def _split(page: str, heading: str) -> tuple[str, str, str]:
    before, found, rest = (DOCS / page).read_text("utf-8").partition(f"\n{heading}\n")
    if not found:
        raise LookupError(f"{page} has no heading {heading!r}")
    outside_code = re.finditer(rf"(?ms)^```.*?^```|^#{{1,{heading.index(' ')}}} ", rest)
    end = next((each.start() for each in outside_code if each[0].startswith("#")), len(rest))
    return before + found, rest[:end], rest[end:]


def _write(page: str, text: str) -> None:
    with replacing(DOCS / page) as draft:
        draft.write_text(text, "utf-8")

"""Writes a benchmark's tables into its file in results/."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from benchmarks import measure
from dojort.files import replacing

RESULTS = Path(__file__).with_name("results")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |\n"

    return "".join([line(header), "|---" * len(header) + "|\n", *map(line, rows)])


def write_results(name: str, text: str, heading: str = "Results", measured: Mapping[str, str] | None = None) -> None:
    """Replaces what stands under `## heading` in results/NAME.md, and keeps the method above it.

    Where `text` comes from stored figures, `measured` gives each case's `measure.provenance()`.
    """
    path = RESULTS / f"{name}.md"
    before, found, rest = path.read_text("utf-8").partition(f"\n## {heading}\n")
    if not found:
        raise LookupError(f"{path.name} has no heading {heading!r}")
    _, next_heading, after = rest.partition("\n## ")
    stamp = _stamp({"": measure.provenance()} if measured is None else measured)
    _write(path, f"{before}{found}\n{stamp}\n\n{text.strip()}\n{next_heading}{after}")


def replace_part(name: str, part: str, text: str) -> None:
    """For a file whose tables each have a method: replaces what lies between `<!-- PART -->` and `<!-- end -->`."""
    path = RESULTS / f"{name}.md"
    before, marker, rest = path.read_text("utf-8").partition(f"<!-- {part} -->\n")
    if not marker:
        raise LookupError(f"{path.name} has no part {part!r}")
    after = rest[rest.index("<!-- end -->") :]
    _write(path, f"{before}{marker}Measured {measure.provenance()}.\n\n{text.strip()}\n{after}")


def _stamp(measured: Mapping[str, str]) -> str:
    if not measured:
        return "Not measured yet."
    usual, *others = (provenance for provenance, _ in Counter(measured.values()).most_common())
    lines = [f"- {'; '.join(case for case in measured if measured[case] == other)}: {other}." for other in others]
    return "\n".join([f"Measured {usual}" + (", except:\n" if others else "."), *lines])


def _write(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, "utf-8")

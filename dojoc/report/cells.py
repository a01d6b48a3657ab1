"""Cells of a CSV file that a spreadsheet shows and never evaluates."""

from __future__ import annotations

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")  # The same four at full width


def inert(cell: object) -> object:
    """Text that a spreadsheet would evaluate gets a leading apostrophe. Numbers stay numbers."""
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_STARTS) or cell.startswith(("\t", "\r", "\n"))):
        return f"'{cell}"
    return cell

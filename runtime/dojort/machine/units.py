"""Quantities as people write them: `1.25MiB`, `128 GB/s`, `2GHz`, `100ns`, or a plain SI number."""

from __future__ import annotations

import math
import re

_DECIMAL = {"": 1, "k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50}
_SMALL = {"": 1, "m": 1e-3, "u": 1e-6, "\N{MICRO SIGN}": 1e-6, "\N{GREEK SMALL LETTER MU}": 1e-6}
_SMALL |= {"n": 1e-9, "p": 1e-12, "f": 1e-15}

_BYTES = {f"{prefix}B": scale for prefix, scale in (_DECIMAL | _BINARY).items()}
_BYTE_RATES = {f"{unit}{per}": scale for unit, scale in _BYTES.items() for per in ("/s", "ps")}
_BIT_RATES = {f"{prefix}{unit}": scale / 8 for prefix, scale in _DECIMAL.items() for unit in ("b/s", "bps", "bit/s")}

# kind: (the scale of each unit, an example)
_KINDS: dict[str, tuple[dict[str, float], str]] = {
    "size": (_BYTES, "1.25MiB"),
    "rate": (_BYTE_RATES | _BIT_RATES, "128GB/s"),
    "frequency": ({f"{prefix}Hz": scale for prefix, scale in _DECIMAL.items()}, "2GHz"),
    "time": ({f"{prefix}s": scale for prefix, scale in _SMALL.items()}, "100ns"),
    "energy": ({f"{prefix}J": scale for prefix, scale in _SMALL.items()}, "0.5pJ"),
    "power": ({f"{prefix}W": scale for prefix, scale in (_SMALL | {"k": 1e3}).items()}, "250mW"),
}
_QUANTITY = re.compile(r"([-+]?(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(.*)")


def parse_quantity(written: object, kind: str) -> float:
    """A unit may be in lower case only where that has one meaning: `gb/s` could be `Gb/s` or `GB/s`."""
    units, example = _KINDS[kind]
    match = _QUANTITY.fullmatch(str(written).strip())
    unit = "".join(match[2].split()) if match else ""
    meant = {scale: name for name, scale in units.items() if name.lower() == unit and unit not in units}
    if len(meant) > 1:
        raise ValueError(f"{written!r} is ambiguous; write {' or '.join(meant.values())}, for bytes or bits")
    unit = next(iter(meant.values()), unit)
    if not match or (unit and unit not in units) or not math.isfinite(value := float(match[1]) * units.get(unit, 1)):
        raise ValueError(
            f"{written!r} is not a valid {kind}; write it like {example}, or as a plain number in SI units"
        )
    if kind == "size" and unit in ("", "B") and not value.is_integer():
        raise ValueError(f"{written!r} is not a whole number of bytes; give it a unit, as in {match[1]}MiB")
    return value


def not_boolean(written: object) -> object:
    """Pydantic would take `true` for 1."""
    if isinstance(written, bool):
        raise ValueError(f"{str(written).lower()} is not a whole number")
    return written


def format_bytes(count: float) -> str:
    return _scaled(count, [("B", 1), *((f"{prefix}B", scale) for prefix, scale in _BINARY.items())])


def format_seconds(seconds: float) -> str:
    return _scaled(seconds, [("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1)])


def format_si(value: float, unit: str) -> str:
    prefixes = dict(zip(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"], range(-9, 19, 3)))
    return _scaled(value, [(prefix + unit, 10.0**power) for prefix, power in prefixes.items()])


def _scaled(value: float, units: list[tuple[str, float]]) -> str:
    fitting = [(unit, scale) for unit, scale in units if scale <= (value or 1)]
    unit, scale = fitting[-1] if fitting else units[0]
    return f"{value / scale:.4g} {unit}"

"""Fills the page's template."""

from __future__ import annotations

import gzip
import json
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from dojoc.report import sentences
from dojoc.report.description import Description
from dojoc.report.layer_table import COLUMNS, layer_columns, shares_by_kind
from dojoc.report.page.colours import colour_of
from dojoc.report.page.data import page_data
from dojoc.report.text import printable, quantity

_SCRIPTS = ("common.js", "model.js", "floor.js", "timeline.js", "roofline.js", "table.js", "main.js")
_MOST_DATA_BYTES = 4_000_000
_MOST_SLICES = (120_000, 30_000, 5_000)  # Tried in turn
_ROWS = 600  # Of the table, at a time. The first ones are in the HTML, so they show without scripts.


def page(description: Description, title: str) -> str:
    script = "\n".join(map(_text, _SCRIPTS))
    columns = layer_columns(description)
    slowest = sorted(range(len(description.layers)), key=lambda layer: -columns["seconds"][layer])[:_ROWS]
    return filled(
        "page.html",
        title=title,
        summary=description.summary,
        topics=description.topics,
        speedups=sentences.speedups(description.summary),
        resources=sentences.RESOURCES,
        remedies=description.remedies,
        kinds=shares_by_kind(description.layers),
        phases=sentences.phases(description.summary),
        lanes=description.lanes,
        slowest_lane=description.slowest_lane,
        roofline=description.roofline,
        captions=description.captions,
        columns=COLUMNS,
        rows=[[columns[column.key][layer] for column in COLUMNS] for layer in slowest],
        rows_at_a_time=_ROWS,
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
        data=_packed_data(description),
    )


def filled(template: str, **values: object) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"quantity": quantity, "printable": printable, "colour": colour_of}
    return environment.from_string(_text(template)).render(style=_text("page.css"), **values)


def _packed_data(description: Description) -> str:
    """Compressed, in base 64, so no name in it can be taken for markup. Only the timeline ever gives up detail."""
    for most_slices in _MOST_SLICES:
        text = json.dumps(page_data(description, most_slices), separators=(",", ":"), allow_nan=False)
        packed = b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()
        if len(packed) <= _MOST_DATA_BYTES:
            break
    return packed


def _text(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")

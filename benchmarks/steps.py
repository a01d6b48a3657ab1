"""The modelled step of a bundled model, for the pages that compare machines."""

from __future__ import annotations

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from dojoc.api import import_graph, open_source
from dojoc.compiler import compile_graph
from dojoc.ir.graph import Graph
from dojoc.options import Options

ONE_REGION = {"replicas": 1, "stages": 1, "microbatches": 1}


def summary(model: str, arguments: Mapping[str, Any], **keywords: Any) -> dict[str, Any]:
    """`model` is FILE:FUNCTION in models/. It is compiled without weights, in bf16 unless stated."""
    options = Options.from_keywords(**{"precision": "bf16", "weights": False} | keywords)
    return compile_graph(_imported(model, json.dumps(arguments), options.train), options).summary()


@lru_cache(maxsize=1)  # Machines that are compared share one trace.
def _imported(model: str, arguments: str, train: str | None) -> Graph:
    options = Options.from_keywords(weights=False, train=train)
    return import_graph(open_source(f"models/{model}", options, args=json.loads(arguments)), options)

"""What timing needs of a model, in a form that travels: its graph, without its weights and its operators' kernels."""

from __future__ import annotations

import pickle
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from dojoc.api import import_graph, open_source, require_torch
from dojoc.ir.graph import Constant, Graph
from dojoc.ir.ops.custom import without_kernels
from dojoc.ir.text import to_text
from dojoc.options import Options
from dojoc.user_files import load_operators
from dojort.dtypes import Array
from dojort.errors import DojocError, ModelError
from dojort.kernel.operators import register

# Passes look into small constants, and into what they fold from masks and tables, but never into weights.
_TABLE_ELEMENTS = 2**20
_TABLE_BYTES = 2**25


@dataclass(frozen=True)
class _Data:
    array: Array | None = None

    def __call__(self) -> Array:
        if self.array is None:
            raise ModelError("a sweep holds no weights")
        return self.array


def load(model: str, args: Mapping[str, Any], options: Options, code: Sequence[Path]) -> dict[str, Any]:
    """Each Python file is run once in a process, whatever the number of arguments that its function is given."""
    file = Path(model.rpartition(":")[0])
    if file.suffix == ".py" and file.is_file():
        require_torch()
        code = [*code, file]
    for path in code:
        load_operators(path)
    source = replace(open_source(model, options, args=args), has_weights=False)  # No values will be computed.
    return pack(import_graph(source, options), options.train is not None)


def pack(graph: Graph, is_trained: bool) -> dict[str, Any]:
    """The `workload`, and a `digest` of all in it that a time depends on."""
    data = _tables(graph.constants)
    graph = replace(
        graph,
        constants=tuple(replace(each, read=_Data(data.get(each.value.name))) for each in graph.constants),
        state=tuple(replace(each, initial=replace(each.initial, read=_Data())) for each in graph.state),
    )
    operators = without_kernels(graph.ops) if is_trained else []
    digest = sha256(repr((to_text(graph), [each.gradients for each in operators], list(data))).encode())
    for array in data.values():
        digest.update(array.tobytes())
    return {"digest": digest.hexdigest(), "workload": zlib.compress(pickle.dumps((graph, operators)), 1)}


def unpack(workload: bytes) -> Graph:
    """Its operators take the place of any that this process has under their names."""
    graph, operators = pickle.loads(zlib.decompress(workload))
    for operator in operators:
        register(operator)
    return graph


def _tables(constants: Sequence[Constant]) -> dict[str, Array]:
    data, room = {}, _TABLE_BYTES
    for each in sorted(constants, key=lambda each: each.value.size):
        if each.value.size <= (1 if each.trainable else _TABLE_ELEMENTS) and (room := room - each.value.bytes) >= 0:
            with suppress(DojocError, OSError):  # As with --no-weights, timing does without.
                data[each.value.name] = np.array(each.read())
    return data

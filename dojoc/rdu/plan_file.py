"""Writes a mapping as a plan file: as plain JSON, since every compile does it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dojoc.analysis.op_classes import weights_of
from dojoc.ir.graph import Op, Value
from dojoc.plan.file import VERSION
from dojoc.plan.matching import described
from dojoc.rdu.prepare import Prepared
from dojort.rdu.code import Configuration, Home, Kernel


def kernel_fields(kernel: Kernel) -> dict[str, Any]:
    nest = kernel.nest
    tiles = {"shard": nest.shard, "tile": list(nest.tile), "loops": list(nest.loops)}
    return {**tiles, "parts": list(kernel.parts), "first_site": kernel.first_site, "sites": kernel.sites}


def plan_file(
    prepared: Prepared, sections: Sequence[Configuration], homes: Mapping[Value, Home], store_bytes: int
) -> dict[str, Any]:
    """Sections with one configuration share their lists."""
    names, weights, ops = prepared.names, weights_of(prepared.graph), iter(prepared.graph.ops)
    distinct = {id(section): section for section in sections}
    shared = {key: list(map(kernel_fields, section.kernels.values())) for key, section in distinct.items()}

    def entries(kernels: Iterable[tuple[dict[str, Any], Op]]) -> dict[str, Any]:
        return {
            names.of(op.result): described(op, [operand.value in weights for operand in op.operands]) | fields
            for fields, op in kernels
        }

    return {
        "format": VERSION,
        "kind": "rdu",
        "fusion": prepared.fusion.model_dump(),
        "sockets": prepared.floor.sockets,
        "pipeline_stages": prepared.floor.stages,
        "copies": prepared.floor.copies,
        "store_bytes": store_bytes,
        "gathers_weights": prepared.gathers_weights,
        "separated": list(map(names.of, prepared.totals)),
        "sharded": {names.of(value): dim for value, dim in prepared.sharding.dims.items()},
        "homes": {names.of(value): home.tensor.space for value, home in homes.items() if home.tensor.space != "ddr"},
        "sections": [{"ops": entries(zip(shared[id(section)], ops))} for section in sections],
    }

"""Sweeps a graph in this process, which spares starting others."""

import csv
from pathlib import Path

from dojoc.cli.vary import axes_of
from dojoc.sweep import child
from dojoc.sweep.journal import Journal
from dojoc.sweep.points import points_of
from dojoc.sweep.run import Sweep
from dojoc.sweep.workload import pack
from dojort.errors import DojocError

TABLES = {"overrides": {}, "dims": {}, "shapes": {}, "args": {}}


class InProcess:
    def __init__(self, graph):
        self.graph = graph

    async def load(self, *arguments):
        return pack(self.graph, False)

    async def time(self, options, workload):
        try:
            return child.time(options, workload)
        except DojocError as error:
            return {"error": str(error)}


def swept(workers, folder, *vary, **keywords):
    points = points_of(TABLES | keywords, axes_of(vary, TABLES, "model.onnx"))
    return Sweep("", [], points).run(workers, Journal(folder / "journal"), lambda: None)


def read_rows(path="model.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))

"""Picks the adaptor for a kind of program."""

from __future__ import annotations

from dojoc.report.description import Description
from dojoc.report.mesh.adaptor import describe_mesh
from dojort.program.program import Program


def describe(program: Program) -> Description:
    return describe_mesh(program)

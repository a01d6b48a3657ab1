"""Picks the adaptor for a kind of program."""

from __future__ import annotations

from dojoc.report.description import Description
from dojoc.report.mesh.adaptor import describe_mesh
from dojoc.report.rdu.adaptor import describe_rdu
from dojort.mesh.program import MeshProgram
from dojort.rdu.program import RduProgram


def describe(program: MeshProgram | RduProgram) -> Description:
    return describe_mesh(program) if isinstance(program, MeshProgram) else describe_rdu(program)

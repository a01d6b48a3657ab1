"""A program in plain words: does it fit, how is it mapped, how long does it take, and what limits it."""

from __future__ import annotations

from dojoc.report.mesh.topics import mesh_topics
from dojoc.report.sentences import topic_lines
from dojort.mesh.program import MeshProgram
from dojort.program.program import Program


def summary_lines(program: Program) -> list[str]:
    if isinstance(program, MeshProgram):
        return topic_lines(mesh_topics(program)[0])
    from dojoc.report.rdu.topics import rdu_topics
    from dojort.rdu.program import RduProgram

    assert isinstance(program, RduProgram)
    return topic_lines(rdu_topics(program)[0])

"""A program in plain words: does it fit, how is it mapped, how long does it take, and what limits it."""

from __future__ import annotations

from dojoc.report.mesh.topics import mesh_topics
from dojoc.report.rdu.topics import rdu_topics
from dojoc.report.sentences import topic_lines
from dojort.mesh.program import MeshProgram
from dojort.program.program import Program
from dojort.rdu.program import RduProgram


def summary_lines(program: Program) -> list[str]:
    assert isinstance(program, MeshProgram | RduProgram)
    topics, _ = mesh_topics(program) if isinstance(program, MeshProgram) else rdu_topics(program)
    return topic_lines(topics)

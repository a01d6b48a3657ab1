"""Reads the code of format 1, which has bands, and lists its links and all-reduces beside the sections."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, replace

from pydantic import TypeAdapter, ValidationError

from dojort.machine.model import Machine
from dojort.mesh.code import Code, Link
from dojort.mesh.consistency import check_consistency
from dojort.mesh.instructions import Exchange, Shards, Statement, When, buffers, walk, without_idle_waits
from dojort.program.consistency import require


@dataclass(frozen=True)
class _Link(Link):
    after: int  # The section that ends by sending it
    before: int  # The section that waits for it


@dataclass(frozen=True)
class _Total:
    section: int  # After its last run
    home: Shards
    combine: str


class OlderCode:
    """`text` is in today's form, but lacks the exchanges."""

    def __init__(self, text: bytes) -> None:
        code = json.loads(text)
        self._links, self._totals = [], []
        with suppress(AttributeError, LookupError, TypeError, ValidationError):  # Validation names what is malformed.
            width = Machine.model_validate(code["machine"]).width
            for stage in code["stages"]:
                bands = stage.pop("bands")
                stage["regions"] = [{"x": 0, "y": band.pop("first_row"), "columns": width, **band} for band in bands]
                self._totals.append(stage.pop("totals", None))
            self._links = code["links"]
            code["links"] = [{key: link[key] for key in ("name", "source", "target")} for link in self._links]
        self.text = json.dumps(code)

    def migrated(self, code: Code) -> Code:
        # It kept the waits of fetches that reuse had made needless. They now show a missing fetch.
        stages = (replace(each, sections=tuple(map(without_idle_waits, each.sections))) for each in code.stages)
        code = replace(code, stages=tuple(stages))
        if not self._links and all(each == [] for each in self._totals):
            return code
        check_consistency(code)
        links = TypeAdapter(list[_Link]).validate_python(self._links)
        return _with_exchanges(code, links, TypeAdapter(list[list[_Total]]).validate_python(self._totals))


def _with_exchanges(code: Code, links: list[_Link], totals: list[list[_Total]]) -> Code:
    used = [(number, total.section) for number, own in enumerate(totals) for total in own]
    used += [end for link in links for end in ((link.source, link.after), (link.target, link.before))]
    require(all(section in code.stages[number].runs for number, section in used), "an exchange lacks its section")
    sections = [[list[Statement](section) for section in stage.sections] for stage in code.stages]
    for own, reduced in zip(sections, totals):
        for total in reduced:
            own[total.section].append(Exchange("allreduce", total.home, "last", combine=total.combine))
        for total in reduced:
            own[total.section].append(Exchange("await", total.home, "last"))
    for link in links:
        (source, target), receiver = code.ends_of(link), code.stages[link.target]
        when: When = "every" if code.stages[link.source].runs[link.after] > 1 else "first"
        sections[link.source][link.after].insert(0, Exchange("await", source))
        if (send := Exchange("send", source, when)) not in sections[link.source][
            link.after
        ]:  # One serves all its links.
            sections[link.source][link.after].append(send)
        sections[link.target][link.before].insert(0, Exchange("receive", target, when))
        readers = [
            at
            for at in dict.fromkeys(section for section, _ in receiver.schedule)
            if any(target.buffer in buffers(each) for each in walk(receiver.unrolled[at]))
        ]
        sections[link.target][[link.before, *readers][-1]] += [Exchange("release", target)] * (when == "every")
    stages = (replace(stage, sections=tuple(map(_with_origins, own))) for stage, own in zip(code.stages, sections))
    return replace(code, stages=tuple(stages))


def _with_origins(section: list[Statement]) -> tuple[Statement, ...]:
    """The exchanges count as part of the section's last op."""
    origin = max((each.origin for each in section), default=0)
    return tuple(replace(each, origin=origin) if isinstance(each, Exchange) else each for each in section)

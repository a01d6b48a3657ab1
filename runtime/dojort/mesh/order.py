"""The runs of all stages' sections, in an order that their links allow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from dojort.errors import ProgramError
from dojort.mesh.code import Code, Link, Total


@dataclass(frozen=True)
class Run:
    stage: int
    section: int
    microbatch: int
    awaited: list[tuple[Link, int]]  # With the number of the send that it waits for
    totals: list[Total]  # What follows it
    sends: list[Link]


def run_order(code: Code) -> Iterator[Run]:
    incoming: dict[tuple[int, int], list[Link]] = defaultdict(list)
    outgoing: dict[tuple[int, int], list[Link]] = defaultdict(list)
    for link in code.links:
        incoming[link.target, link.before].append(link)
        outgoing[link.source, link.after].append(link)
    done: Counter[tuple[int, int]] = Counter()
    positions = [0] * len(code.stages)

    def next_run(number: int) -> Run | None:
        stage = code.stages[number]
        if positions[number] == len(stage.schedule):
            return None
        section, microbatch = stage.schedule[positions[number]]
        is_last = done[number, section] + 1 == stage.runs[section]
        awaited = []
        for link in incoming[number, section]:
            last_send = code.stages[link.source].runs[link.after] - 1
            awaited.append((link, last_send if is_last else min(microbatch, last_send)))
        if any(done[link.source, link.after] <= send for link, send in awaited):
            return None
        totals = [total for total in stage.totals if total.section == section] if is_last else []
        return Run(number, section, microbatch, awaited, totals, outgoing[number, section])

    while unfinished := [number for number, stage in enumerate(code.stages) if positions[number] < len(stage.schedule)]:
        before = sum(positions)
        for number in unfinished:
            while run := next_run(number):
                yield run
                done[number, run.section] += 1
                positions[number] += 1
        if sum(positions) == before:
            raise ProgramError(f"deadlock: the stages {unfinished} all wait for links that nothing will send")

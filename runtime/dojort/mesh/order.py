"""The runs of all stages' sections, in an order that their links allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from dojort.errors import ProgramError
from dojort.mesh.code import Code
from dojort.mesh.instructions import Buffer, Exchange

SectionRun = tuple[int, int, int]  # (stage, section, micro-batch)
# A link has two counters: of sends that wait to be received, and of slots that are free. A run takes from some, and
# then adds to others. Those of a section differ by whether the run is its first, and whether it is its last.
_Tokens = tuple[tuple[int, ...], tuple[int, ...]]
_Stage = tuple[tuple[tuple[int, int], ...], tuple[tuple[int, tuple[_Tokens, ...]], ...]]
ENDS = ((False, False), (True, False), (False, True), (True, True))


class Wiring:
    """The links, by their numbers, that each send, receive or release concerns."""

    def __init__(self, code: Code) -> None:
        self._links: dict[tuple[int, bool, Buffer], list[int]] = defaultdict(list)
        self.slots = []
        for number, link in enumerate(code.links):
            source, target = code.ends_of(link)
            self._links[link.source, True, source.buffer].append(number)
            self._links[link.target, False, target.buffer].append(number)
            self.slots.append(target.buffer.copies)

    def links(self, stage: int, exchange: Exchange) -> Sequence[int]:
        is_linked = exchange.action in ("send", "receive", "release")
        return self._links.get((stage, exchange.action == "send", exchange.home.buffer), ()) if is_linked else ()


def run_order(code: Code) -> Sequence[SectionRun]:
    """No run starts before its inputs have been sent, and its outputs have room."""
    wiring = Wiring(code)

    def tokens(stage: int, exchanges: Sequence[Exchange], ends: tuple[bool, bool]) -> _Tokens:
        acts = [(each.action, link) for each in exchanges if each.acts(*ends) for link in wiring.links(stage, each)]
        taken = tuple(2 * link + (action == "send") for action, link in acts if action != "release")
        return taken, tuple(2 * link + (action == "release") for action, link in acts if action != "receive")

    stages = []
    for number, stage in enumerate(code.stages):
        by_ends = [tuple(tokens(number, own, ends) for ends in ENDS) for own in stage.exchanges]
        stages.append((tuple(stage.schedule), tuple((stage.runs[at] - 1, own) for at, own in enumerate(by_ends))))
    return _ordered(tuple(stages), tuple(wiring.slots))


@lru_cache(maxsize=2)  # A summary times the same step on several machines.
def _ordered(stages: tuple[_Stage, ...], slots: tuple[int, ...]) -> list[SectionRun]:
    counters = [count for free in slots for count in (0, free)]
    order: list[SectionRun] = []
    done = [0] * len(stages)
    while unfinished := [number for number, (schedule, _) in enumerate(stages) if done[number] < len(schedule)]:
        before = len(order)
        for number in unfinished:
            schedule, sections = stages[number]
            for place in range(done[number], len(schedule)):
                section, microbatch = schedule[place]
                last, by_ends = sections[section]
                taken, added = by_ends[(microbatch == 0) + 2 * (microbatch == last)]
                if not all(map(counters.__getitem__, taken)):
                    break
                for counter in taken:
                    counters[counter] -= 1
                for counter in added:
                    counters[counter] += 1
                order.append((number, section, microbatch))
                done[number] += 1
        if len(order) == before:
            raise ProgramError(f"deadlock: the stages {unfinished} all wait for a link's data or for room for it")
    return order

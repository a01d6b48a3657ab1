"""A step's critical path through the stages' schedules, with the exchanges between them."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from dojoc.mesh.estimate.exchanges import Cost, ExchangeCosts
from dojoc.mesh.estimate.sections import Milestone
from dojoc.mesh.pipeline.pipeline import Partition
from dojort.mesh.instructions import Exchange, Shards

_Landing = tuple[str, int]  # A link's tensor, and the stage that it goes to


class Outline(NamedTuple):
    """A stage's plan, as far as other stages can tell."""

    sections: Sequence[Sequence[Milestone]]
    linked: Mapping[str, Shards]  # By name, the homes of what it sends and receives


class _Event(NamedTuple):
    after_start: float
    after_previous: float
    action: str
    buffers: tuple[int, ...] = ()
    moves: tuple[tuple[_Landing | None, Cost], ...] = ()


def step_seconds(parts: Partition, outlines: Sequence[Outline], costs: ExchangeCosts) -> float:
    """Without its launch. Each stage goes on until it needs what another has not yet sent."""
    arrivals: dict[_Landing | None, deque[float]] = defaultdict(deque)
    ends = [0.0] * len(outlines)

    def events(stage: int, section: int, is_first: bool, is_last: bool) -> Iterator[_Event]:
        gap = 0.0
        for exchange, after_start, after_previous in outlines[stage].sections[section]:
            gap += after_previous
            if exchange is None:
                yield _Event(after_start, gap, "end")
            elif exchange.action != "release" and exchange.acts(is_first, is_last):
                buffers = exchange.home.buffer.address, exchange.target.buffer.address
                yield _Event(after_start, gap, exchange.action, buffers, tuple(moves(stage, exchange)))
                gap = 0.0

    def moves(stage: int, exchange: Exchange) -> Iterator[tuple[_Landing | None, Cost]]:
        if exchange.is_collective:
            yield None, costs.collective(stage, exchange)
        elif exchange.action != "await":
            name = next(name for name, home in outlines[stage].linked.items() if home.buffer == exchange.home.buffer)
            if exchange.action == "receive":
                yield (name, stage), Cost(0, 0)
            for target in targets[name, stage] if exchange.action == "send" else ():
                yield (name, target), costs.send(stage, exchange.home, target, outlines[target].linked[name])

    def run(stage: int) -> Iterator[None]:
        now, runs = 0.0, Counter(section for section, _ in parts.schedule[stage])
        scripts: dict[Hashable, list[_Event]] = {}
        drained, over = [0.0, 0.0], dict[int, float]()  # Of its collectives and its sends; and by buffer
        for section, microbatch in parts.schedule[stage]:
            start, key = now, (section, microbatch == 0, microbatch == runs[section] - 1)
            for event in scripts.get(key) or scripts.setdefault(key, list(events(stage, *key))):
                now = max(start + event.after_start, now + event.after_previous)
                if event.action == "await":
                    now = max(now, over.get(event.buffers[0], 0.0))
                for landing, cost in event.moves:
                    if event.action == "receive":
                        while not arrivals[landing]:
                            yield
                        now = max(now, arrivals[landing].popleft())
                        continue
                    drained[is_send] = left = max(drained[is_send := landing is not None], now) + cost.drain
                    over.update(dict.fromkeys(event.buffers, left + cost.latency * (not is_send)))
                    arrivals[landing].append(left + cost.latency)
        ends[stage] = max([now, *over.values()])

    targets: dict[tuple[str, int], list[int]] = defaultdict(list)
    for link in parts.links:
        targets[link.name, link.source].append(link.target)
    running = [run(stage) for stage, outline in enumerate(outlines) if outline.sections]
    while running:
        running = [each for each in running if next(each, True) is None]
    return max(ends)

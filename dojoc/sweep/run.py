"""Takes each point to its row: reads the model, times its own plan, and then those of faster, smaller machines."""

from __future__ import annotations

import asyncio
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from dojoc.generation.request import Request
from dojoc.options import Options
from dojoc.progress import progress
from dojoc.sweep.borrow import for_whole, offers
from dojoc.sweep.goals import Columns, Limit, column_of
from dojoc.sweep.hardware import Amounts, amounts_of, is_less
from dojoc.sweep.journal import Journal
from dojoc.sweep.points import Point
from dojoc.sweep.processes import Outcome, source_digest
from dojoc.sweep.workers import Workers
from dojort.errors import DojocError, OptionError
from dojort.program.figures import hardware_figures

_SAME_TIME = 1.001
_LENDERS_TRIED = 4


class Settled(Options):
    """Options that name no file, and so mean the same on any computer."""

    resolved: Any = None
    request: Request | None = None

    def machine(self) -> Any:
        return self.resolved


@dataclass(frozen=True)
class Row:
    point: Point
    machine: Any = None
    summary: dict[str, Any] = field(default_factory=dict)
    error: str = ""
    plan: dict[str, Any] = field(default_factory=dict)
    part: Any = None  # What the program was compiled for: the machine, or a part of it
    own_seconds: float | None = None  # Of the plan that the search made for this machine
    own_error: str = ""  # Why that search failed
    borrowed_from: int | None = None  # The number of the row whose search made the plan, from 1
    beaten_by: int | None = None  # A row with less hardware that is still faster
    breaks: tuple[str, ...] = ()  # The limits that it does not meet
    refusal: DojocError | None = None  # Of its options or its machine

    @property
    def columns(self) -> Columns:
        """As far as they are known. Some need only the machine."""
        found: dict[str, Any] = {column_of(key): text for key, text in self.point.cells.items()}
        if self.machine:
            found |= {"cores": self.machine.cores, "sram_bytes": self.machine.core.sram}
            found |= hardware_figures(self.machine)
        return found | self.summary | ({"own_step_seconds": self.own_seconds} if self.summary else {})

    @property
    def seconds(self) -> float:
        return self.summary.get("token_seconds" if self.point.generates else "step_seconds", math.inf)


def screened(point: Point, limits: Sequence[Limit]) -> Settled | Row:
    """Its options, or its row if it is refused or breaks a limit on what is known before compiling."""
    try:
        options = _settled(point.options(), point.request())
    except DojocError as error:
        return Row(point, error=str(error), refusal=error)
    row = Row(point, options.resolved)
    known = row.columns
    if breaks := _broken([limit for limit in limits if limit.key in known], known):
        return replace(row, error=f"not compiled, since it breaks {' and '.join(breaks)}", breaks=breaks)
    return options


def _broken(limits: Sequence[Limit], columns: Columns) -> tuple[str, ...]:
    return tuple(limit.complaint(columns) for limit in limits if limit.excess(columns) is not None)


class Sweep:
    """`code` holds the files of user-defined operators."""

    def __init__(self, model: str, code: Sequence[Path], points: Sequence[Point], limits: Sequence[Limit] = ()) -> None:
        self._model, self._code, self._limits = model, code, limits
        self._options: dict[int, Settled] = {}
        self._amounts: dict[int, Amounts] = {}
        self._jobs: dict[int, tuple[str, str]] = {}
        self.points: list[Point] = []
        self.rows: list[Row | None] = []
        self.reused = 0
        self._add(points)

    def run(
        self,
        workers: Workers,
        journal: Journal,
        on_row: Callable[[], None],
        more: Callable[[Sequence[Row]], Sequence[Point]] = lambda _: (),
    ) -> list[Row]:
        """Whenever all points have their rows, `more` may give further ones."""
        self._workers, self._journal, self._on_row = workers, journal, on_row
        self._loads: dict[str, asyncio.Task[Outcome]] = {}
        self._timings: dict[str, asyncio.Task[Outcome]] = {}
        self._tasks: dict[int, asyncio.Task[Row]] = {}
        return asyncio.run(self._all_rows(more))

    def _add(self, points: Sequence[Point]) -> None:
        for at, point in enumerate(points, len(self.points)):
            self.points.append(point)
            self.rows.append(found if isinstance(found := screened(point, self._limits), Row) else None)
            if isinstance(found, Settled):
                self._options[at], self._amounts[at] = found, amounts_of(found.resolved)
                self._jobs[at] = point.work, _described(found)

    async def _all_rows(self, more: Callable[[Sequence[Row]], Sequence[Point]]) -> list[Row]:
        while True:
            self._show_progress()
            self._tasks |= {at: asyncio.create_task(self._finish(at)) for at in self._options if at not in self._tasks}
            await asyncio.gather(*self._tasks.values())
            rows = [row for row in self.rows if row]
            if not (points := more(rows)):
                return rows
            self._add(points)

    async def _finish(self, at: int) -> Row:
        row = await self._row(at)
        self.rows[at] = row = replace(row, breaks=_broken(self._limits, row.columns) if row.summary else ())
        self._is_shown = False
        await asyncio.sleep(0)  # Rows that finish together are shown together.
        if not self._is_shown:
            self._is_shown = True
            self._show_progress()
            self._on_row()
        return row

    def _show_progress(self) -> None:
        progress.info(f"{sum(map(bool, self.rows)):,} of {len(self.rows):,} points done")

    async def _row(self, at: int) -> Row:
        point, options = self.points[at], self._options[at]
        row = Row(point, options.resolved)
        if "error" in (loaded := await self._loaded(point, options)):
            return replace(row, error=loaded["error"])
        if "error" in (own := await self._timed(loaded, options)):
            row = replace(row, error=own["error"], own_error=own["error"])
        else:
            row = replace(row, **own, part=row.machine, own_seconds=own["summary"].get("step_seconds"))
        if options.plan is not None:  # The user asked for this plan's time.
            return row
        smaller = {other: await self._tasks[other] for other in self._options if self._is_smaller(other, at)}
        lenders = sorted(smaller.items(), key=lambda item: item[1].seconds)
        for other, lender in lenders[: 0 if point.generates else _LENDERS_TRIED]:
            row = await self._borrowing(row, loaded, options, lender, lender.borrowed_from or other + 1)
        beaten = [other + 1 for other, lender in lenders if lender.seconds * _SAME_TIME < row.seconds]
        return replace(row, beaten_by=next(iter(beaten), None))

    def _is_smaller(self, other: int, at: int) -> bool:
        return self._jobs[other] == self._jobs[at] and is_less(self._amounts[other], self._amounts[at])

    async def _borrowing(self, row: Row, loaded: Outcome, options: Settled, lender: Row, origin: int) -> Row:
        """Goes through the ways to run the lender's plan until the row is as fast as the lender."""
        bound = row.summary.get("bound_seconds")
        for plan, part in offers(lender.plan, lender.part, row.machine) if lender.seconds < row.seconds else ():
            if row.seconds <= lender.seconds * _SAME_TIME:
                break
            timed = await self._timed(loaded, options.model_copy(update={"plan": plan, "resolved": part}))
            if "error" in timed:
                continue
            summary = timed["summary"]
            if part != row.machine:
                summary = for_whole(summary, part, row.machine, bound, options.steps)
            bound = summary["bound_seconds"]
            if summary["step_seconds"] < row.seconds:
                row = replace(row, summary=summary, error="", plan=timed["plan"], part=part, borrowed_from=origin)
        return row

    async def _loaded(self, point: Point, options: Settled) -> Outcome:
        if point.reading not in self._loads:
            request = (self._model, point.keywords.get("args", {}), options, self._code)
            self._loads[point.reading] = asyncio.create_task(self._workers.load(*request))
        return await self._loads[point.reading]

    async def _timed(self, loaded: Outcome, options: Settled) -> Outcome:
        facts = (source_digest(), loaded["digest"], _described(options), options.resolved.model_dump_json())
        key = sha256(json.dumps(facts).encode()).hexdigest()
        if key not in self._timings:
            self._timings[key] = asyncio.create_task(self._timed_once(key, loaded["workload"], options))
        return await self._timings[key]

    async def _timed_once(self, key: str, workload: bytes, options: Settled) -> Outcome:
        if key in self._journal.outcomes:
            self.reused += 1
            return self._journal.outcomes[key]
        outcome = await self._workers.time(options.model_copy(update={"weights": False}), workload)
        if not outcome.get("retry"):
            self._journal.add(key, outcome)
        return outcome


def _settled(options: Options, request: Request | None) -> Settled:
    plan = options.plan
    if isinstance(plan, Path):
        from dojoc.plan.file import blaming

        with blaming(plan):
            try:
                plan = json.loads(plan.read_bytes())
            except (OSError, ValueError) as error:
                raise OptionError(f"it cannot be read as JSON: {error}") from None
            if not isinstance(plan, dict):
                raise OptionError("it is not a JSON object")
    fields = options.model_dump(exclude={"target", "overrides", "slice", "devices", "plan"})
    return Settled(**fields, plan=plan, resolved=options.machine(), request=request)


def _described(options: Settled) -> str:
    """The options as text, without the machine."""
    return json.dumps(options.model_dump(mode="json", exclude={"resolved"}), sort_keys=True)

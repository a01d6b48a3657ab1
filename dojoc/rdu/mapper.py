"""Maps a graph onto a PCU/PMU machine, top to bottom."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from dojoc.ir.graph import Graph
from dojoc.options import Options
from dojoc.plan.file import Fusion
from dojoc.plan.names import Names
from dojoc.progress import progress
from dojoc.rdu.codegen.emit import Ports, emit
from dojoc.rdu.codegen.kernels import Catalog
from dojoc.rdu.prepare import Prepared, prepare, reading_masters, separable, worth_separating
from dojoc.rdu.ranks import Sharding, shard
from dojoc.rdu.sections.search import Mapped, Search
from dojort.errors import DoesNotFitError, OptionError
from dojort.machine.rdu import Rdu
from dojort.program.facts import Facts
from dojort.rdu.code import RduCode
from dojort.rdu.floor import Floor

_SRAM_SHARE_OF_ONE_OP = 1 / 16
_MOST_OPS_FOR_RIVALS = 2000
_CLOSE = 1.5  # A division that the ILP puts further behind than this is not mapped.


def rdu_fusion(machine: Rdu) -> Fusion:
    """A kernel can widen to any number of PCUs, so fusion need not leave it reductions to split."""
    return Fusion(cores=1, sram_bytes=max(int(machine.sram_total / machine.sockets * _SRAM_SHARE_OF_ONE_OP), 1))


def map_rdu(graph: Graph, machine: Rdu, fusion: Fusion, ports: Ports, facts: Facts, options: Options) -> RduCode:
    _refuse_mesh_options(options)
    names, graph, floor = Names(graph), reading_masters(graph), _floor(machine, options.replicas)
    tried: list[tuple[Prepared, Mapped]] = []
    refusals = []
    for prepared in _shardings(graph, floor, fusion, names, options):
        catalog = Catalog(prepared.graph, prepared.axes, prepared.sharding, prepared.floor, fusion.sram_bytes)
        search = Search(catalog, {catalog.position[value] for value in prepared.totals}, options.time_limit)
        try:
            tried.append((prepared, search.mapped(options.mapping, with_solvers=options.strategy != "greedy")))
        except DoesNotFitError as error:
            refusals.append(error)
    if not tried:
        raise refusals[0]
    prepared, mapped = min(tried, key=lambda each: each[1].seconds)
    gap = max(prepared.sharding.gap, sum(each.gap * each.seconds for each in mapped.timed) / (mapped.seconds or 1))
    notes = list(facts.notes)
    if options.strategy in ("data", "tensor") and floor.ranks == 1:
        notes.append(f"--strategy {options.strategy} says how to divide ops among sockets, and there is only one.")
    if prepared.floor.sockets < machine.sockets:
        notes.append(f"It uses {prepared.floor.sockets} of the {machine.sockets} sockets.")
    if (options.replicas or 1) > 1 and all(axes.batch is None for axes in prepared.axes.values()):
        notes.append("There is no batch for the replicas to divide, so each does all of the work.")
    status = "heuristic" if options.strategy == "greedy" else "feasible"
    facts = replace(
        facts, solver_status=status, solver_gap=gap, predicted_seconds=mapped.predicted_seconds, notes=tuple(notes)
    )
    sections = [(timed.configuration, run.values) for run, timed in zip(mapped.runs, mapped.timed)]
    return emit(prepared, sections, mapped.homes, mapped.store_bytes, ports, facts)


def _refuse_mesh_options(options: Options) -> None:
    asked = {"--stages": (options.stages or 1) > 1, "--microbatches": (options.microbatches or 1) > 1}
    for flag, is_asked in (asked | {"--recompute all": options.recompute == "all"}).items():
        if is_asked:
            raise OptionError(
                f"{flag} applies to meshes and tori. On PCUs and PMUs every section is a pipeline of tiles, and "
                "activations wait in DDR; see --mapping"
            )


def _floor(machine: Rdu, replicas: int | None) -> Floor:
    """More replicas than sockets divide each socket's tiles among them."""
    if replicas is None or replicas == 1:
        return Floor(machine, machine.sockets, 1)
    if replicas > machine.sockets and replicas % machine.sockets:
        raise OptionError(f"--replicas {replicas} is not a multiple of the {machine.sockets} sockets")
    return Floor(machine, min(replicas, machine.sockets), -(-replicas // machine.sockets))


def _shardings(graph: Graph, floor: Floor, fusion: Fusion, names: Names, options: Options) -> Iterator[Prepared]:
    """The ILP's costs are rough, so `auto` also tries the baselines that come close."""
    separating = cache(partial(prepare, graph, floor, fusion, names))
    apart = frozenset(worth_separating(graph, separating(frozenset()).axes, floor.sites * floor.machine.core.sram))
    if floor.ranks == 1:
        yield separating(apart)
        return
    strategy = {None: options.strategy, 1: "tensor"}.get(options.replicas, "data")
    has_rivals = strategy == "auto" and len(graph.ops) <= _MOST_OPS_FOR_RIVALS
    everything = separating(frozenset(value.name for value in separable(graph)))
    seen: list[Sharding] = []
    for each in ["auto", "data", "tensor"] if has_rivals else [strategy]:
        progress.info(f"dividing {len(graph.ops):,} ops among {floor.ranks} ranks ({each})")
        # The first solve only finds the reductions that are worth cutting, and so must be kernels of their own.
        factors = shard(everything.graph, everything.axes, floor, each).factors
        cut = [value.name for value, total in everything.totals.items() if factors.get(total, -1) >= len(total.shape)]
        prepared = separating(apart.union(cut))
        sharding = shard(prepared.graph, prepared.axes, floor, each)
        if not seen or (sharding not in seen and sharding.factors and sharding.seconds < _CLOSE * seen[0].seconds):
            seen.append(sharding)
            is_idle = not sharding.factors and options.replicas is None
            yield replace(prepared, sharding=sharding, floor=Floor(floor.machine, 1, 1) if is_idle else floor)

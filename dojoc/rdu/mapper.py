"""Maps a graph onto a PCU/PMU machine, top to bottom."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import isfinite

from dojoc.analysis.op_classes import weights_of
from dojoc.ir.graph import Graph
from dojoc.options import Options
from dojoc.plan.file import Fusion
from dojoc.plan.names import Names
from dojoc.progress import progress
from dojoc.rdu.codegen.emit import Ports, emit
from dojoc.rdu.prepare import Prepared, gathering_weights, prepare, reading_masters, separable, worth_separating
from dojoc.rdu.ranks import Sharding, exchange_seconds, shard
from dojoc.rdu.sections.search import Mapped, search
from dojoc.rdu.sections.table import Division
from dojoc.search import tuning
from dojort.errors import DoesNotFitError, OptionError
from dojort.machine.rdu import Rdu
from dojort.program.facts import Facts
from dojort.rdu.code import RduCode
from dojort.rdu.floor import Floor


def rdu_fusion(machine: Rdu) -> Fusion:
    """A kernel can widen to any number of PCUs, so fusion need not leave it reductions to split."""
    return Fusion(cores=1, sram_bytes=max(int(machine.sram_total / machine.sockets * tuning.OP_SHARE), 1))


def map_rdu(graph: Graph, machine: Rdu, fusion: Fusion, ports: Ports, facts: Facts, options: Options) -> RduCode:
    _refuse_mesh_options(options)
    names, graph, floor = Names(graph), reading_masters(graph), _floor(machine, options)
    gathers = options.shard_state == "all" and floor.ranks > 1
    graph = gathering_weights(graph) if gathers else graph
    is_greedy = options.strategy == "greedy"

    def mapped_on(used: Floor) -> Mapped:
        divisions = (replace(each, gathers_weights=gathers) for each in _divisions(graph, used, fusion, names, options))
        return search(list(map(Division, divisions)), options.mapping, options.time_limit, is_greedy)

    mapped = latest = mapped_on(floor)
    may_shrink = options.strategy == "auto" and not (options.replicas or options.stages or gathers)
    bound = facts.bound_seconds - machine.socket.start_seconds(1)  # The part that grows as sockets are left out
    with suppress(DoesNotFitError):
        while may_shrink and (fewer := _fewer_sockets(latest, bound / (mapped.seconds or 1))):
            mapped = min(mapped, latest := mapped_on(fewer), key=lambda each: each.seconds)
    prepared = mapped.division.prepared
    notes = list(facts.notes)
    if options.strategy in ("data", "tensor") and floor.ranks == 1:
        notes.append(f"--strategy {options.strategy} says how to divide ops among sockets, and there is only one.")
    if prepared.floor.sockets < machine.sockets:
        notes.append(f"It uses {prepared.floor.sockets} of the {machine.sockets} sockets.")
    if (options.replicas or 1) > 1 and all(axes.batch is None for axes in prepared.axes.values()):
        notes.append("There is no batch for the replicas to divide, so each does all of the work.")
    ranks = prepared.sharding.solution
    facts = replace(
        facts,
        solver_status="heuristic" if is_greedy or (ranks and ranks.status == "heuristic") else "feasible",
        solver_gap=max(mapped.gap, ranks.gap if ranks else 0.0),
        solver_options="the ways to share the ranks and sites",
        predicted_seconds=mapped.predicted_seconds if isfinite(mapped.predicted_seconds) else None,
        notes=tuple(notes),
    )
    return emit(prepared, mapped.launches, mapped.division.catalog.liveness, mapped.memory, ports, facts)


def _fewer_sockets(mapped: Mapped, bound_share: float) -> Floor | None:
    """Half as many, if the ranks exchange for much of the step and the bound leaves so few a chance.

    `bound_share` is the whole machine's bound over the best step so far.
    """
    prepared = mapped.division.prepared
    floor, sharding, sockets = prepared.floor, prepared.sharding, prepared.floor.sockets // 2
    shared = (op for op in prepared.graph.ops if op.result in sharding.factors and op.result not in sharding.dims)
    seconds = sum(exchange_seconds(op, sharding.factors[op.result], floor) + floor.peer_latency for op in shared)
    if not sockets or seconds < tuning.MATTERS * mapped.seconds:
        return None
    has_chance = tuning.CONTENDER * bound_share * floor.machine.sockets < sockets
    return Floor(floor.machine, sockets, 1) if has_chance else None


def _refuse_mesh_options(options: Options) -> None:
    asked = {"--microbatches": (options.microbatches or 1) > 1, "--recompute all": options.recompute == "all"}
    asked |= {"--interleave": (options.interleave or 1) > 1, "--schedule": options.schedule != "auto"}
    if flags := [flag for flag, is_asked in asked.items() if is_asked]:
        raise OptionError(
            f"{flags[0]} applies to meshes and tori. On PCUs and PMUs every section is a pipeline of tiles, and "
            "activations wait in DDR; see --mapping"
        )


def _floor(machine: Rdu, options: Options) -> Floor:
    """Each stage has a socket. Without stages, more replicas than sockets divide each socket's tiles among them."""
    stages, replicas = options.stages or 1, options.replicas or 1
    if stages > 1 and stages * replicas > machine.sockets:
        raise OptionError(
            f"--stages {stages} needs a socket for each stage of each replica, {stages * replicas} in all, but "
            f"{machine.name} has {machine.sockets}. Use --set sockets=N"
        )
    if replicas == 1:
        return Floor(machine, machine.sockets // stages * stages, 1, stages)
    if replicas > machine.sockets and replicas % machine.sockets:
        raise OptionError(f"--replicas {replicas} is not a multiple of the {machine.sockets} sockets")
    return Floor(machine, min(replicas, machine.sockets) * stages, -(-replicas // machine.sockets), stages)


def _divisions(graph: Graph, floor: Floor, fusion: Fusion, names: Names, options: Options) -> Iterator[Prepared]:
    """The ILP's costs are rough, so `auto` also tries the baselines that come close, and a stage on each socket."""
    separating, machine = cache(partial(prepare, graph, floor, fusion, names)), floor.machine
    sram = floor.stage_sites * machine.core.sram
    apart = frozenset(worth_separating(graph, floor))
    if floor.ranks == 1:
        yield separating(apart)
        return
    strategy = {None: options.strategy, 1: "tensor"}.get(options.replicas, "data")
    everything, seen = separating(frozenset(value.name for value in separable(graph))), list[Sharding]()
    for each in ["auto", "data", "tensor"] if strategy == "auto" else [strategy]:
        progress.info(f"dividing {len(graph.ops):,} ops among {floor.ranks} ranks ({each})")
        # The first solve only finds the reductions that are worth cutting, and so must be kernels of their own.
        factors = shard(everything.graph, floor, each, options.time_limit, options.shard_state).factors
        cut = [value.name for value, total in everything.totals.items() if factors.get(total, -1) >= len(total.shape)]
        prepared = separating(apart.union(cut))
        sharding = shard(prepared.graph, floor, each, options.time_limit, options.shard_state)
        if not seen or (
            sharding not in seen and sharding.factors and sharding.seconds < tuning.CONTENDER * seen[0].seconds
        ):
            seen.append(sharding)
            is_idle = not sharding.factors and options.replicas is None
            used = Floor(machine, floor.stages, 1, floor.stages) if is_idle else floor
            yield replace(prepared, sharding=sharding, floor=used)
    # Stages gain where they keep weights on the chips that one socket cannot.
    if (
        strategy == "auto"
        and options.stages is None
        and sram < sum(v.bytes for v in weights_of(graph)) < sram * floor.sockets
    ):
        yield replace(separating(apart), floor=Floor(machine, floor.sockets, 1, floor.sockets))

"""Seeded random programs on random machines, on which the IR interpreter, the executor and checked mode must agree."""

from dataclasses import dataclass
from itertools import count

import numpy as np

from dojoc.compiler import compile_graph, fusion_for, run_passes
from dojoc.ir.graph import Graph
from dojoc.ir.interpret import interpret
from dojoc.mesh.pipeline.batch import batch_size
from dojoc.options import Options
from dojoc.passes.training import training_step
from dojoc.rdu.mapper import rdu_fusion
from dojoc.schedules import SCHEDULES
from dojort.checked import run_checked
from dojort.errors import DoesNotFitError, ModelError, OptionError
from dojort.machine.rdu import Rdu
from dojort.mesh.instructions import Compute, Exchange, Fetch, Loop, Ready, Repeat, Store, walk
from dojort.rdu.code import RduCode
from tests.deep_networks import branched_network, deep_network
from tests.machines import FAMILIES
from tests.random_graphs import LENGTHS, assert_same_outputs, random_graph, random_network
from tests.random_updates import random_update

# Of a tensor's largest magnitude. Sums in another order can tip a narrow type's rounding, by one step of that type.
TOLERANCES = {None: 1e-4, "fp32": 1e-4, "bf16": 2**-5, "cfp8": 2**-2}


@dataclass(frozen=True)
class Case:
    family: str
    graph: Graph
    feeds: dict
    options: dict


def random_case(seed, is_deep=False, is_update=False, is_branched=False):
    rng = np.random.default_rng([seed, 1])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    family = pick(*FAMILIES)
    target, overrides = FAMILIES[family](rng)
    options = {"target": target, "overrides": overrides, "precision": pick(None, None, "fp32", "bf16", "bf16", "cfp8")}
    options["strategy"] = pick("auto", "data", "tensor", *["greedy"] * 4)
    is_network, is_trained = rng.random() < 0.45, rng.random() < 0.25
    is_network, is_trained = (is_network or is_deep or is_branched) and not is_update, is_trained and not is_update
    least = pick(0, 150, 150, 400, 400, 400)  # Most graphs are drawn again until there is something to spread.
    least //= 2 if family == "RDU" else 1  # Its ops are also cut in time, so each costs more to check.
    for attempt in count():
        if is_update:
            graph, feeds = random_update([seed, attempt])
        elif is_network:
            network = branched_network if is_branched else deep_network if is_deep else random_network
            graph, feeds = network([seed, attempt])
        else:
            lengths = pick(LENGTHS, (*LENGTHS, 9, 12, 17, 30))
            graph, feeds = random_graph([seed, attempt], steps=pick(2, 3, 4, 5), lengths=lengths, trainable=is_trained)
        if (largest := max((op.result.size for op in graph.ops), default=0)) >= least:
            break
    if is_trained:
        options |= pick({"train": "sgd"}, {"train": "sgd", "momentum": 0.9}, {"train": "adamw"})
        options |= {"lr": 0.02, "loss": "mse", "recompute": pick("auto", "none", "all")}
        shape = graph.outputs["y"].shape
        feeds = feeds | {"labels": rng.standard_normal(shape).astype(np.float32)}
        if is_network and rng.random() < 0.5:
            options |= {"loss": "cross-entropy", "class_axis": -1}
            feeds["labels"] = rng.integers(0, shape[-1], shape[:-1])
    if family == "RDU":
        options.pop("recompute", None)
        options["mapping"] = pick("auto", "spatial", "spatial", "temporal")
        if rng.random() < 0.25:
            options["replicas"] = overrides["sockets"] * overrides["socket.columns"] * pick(1, overrides["socket.rows"])
            options["shard_state"] = ("optimizer" if is_trained else "auto", "all", "auto")[seed % 3]
        elif overrides["sockets"] > 1 and seed % 2:
            options["stages"] = overrides["sockets"]
        # A socket's PMUs hold from a few activations to all of them, and each has some rows for every buffer.
        machine = Options(target=target, overrides=overrides).machine()
        share = 4 * largest * machine.sockets // machine.cores
        overrides["core.sram"] = max(32 * machine.pmu.row_bytes, share * pick(2, 4, 8, 16, 64))
        return Case(family, graph, feeds, options)
    if rng.random() < (0.6 if is_network else 0.25) or is_branched:
        batch = batch_size(graph)
        replicas = pick(1, *(n for n in (2, 3) if n <= batch))
        microbatches = pick(1, *(n for n in (2, 3, 4) if n * replicas <= batch))
        options |= {"replicas": replicas, "microbatches": microbatches, "stages": pick(1, 2, 2, 3) + is_branched}
        options |= _tactics(np.random.default_rng([seed, 2]), options)
    elif rng.random() < 0.8:  # The rest are the compiler's to choose, which takes longer.
        options |= {"replicas": 1, "microbatches": 1, "stages": 1}
    # From about what one activation takes of a region's cores, to what holds everything on one of them
    regions = options.get("replicas", 1) * options.get("stages", 1)
    cores = max(Options(target=target, overrides=overrides).machine().cores // regions, 1)
    overrides["core.sram"] = max(1280, 4 * largest // cores * pick(2, 2, 3, 3, 4, 8, 32, 1024))
    return Case(family, graph, feeds, options)


def _tactics(rng, options):
    drawn = {"schedule": rng.choice(["auto", *SCHEDULES]).item()}
    drawn["shard_state"] = rng.choice(["auto", "none", "all", *["optimizer", "all"] * ("train" in options)]).item()
    return drawn | ({"interleave": 2} if options["stages"] > 1 and rng.random() < 0.4 else {})


def compiled(case):
    """The program and its options. What the compiler refuses by name is asked for again, with less."""
    options = dict(case.options)
    while True:
        try:
            return compile_graph(case.graph, Options(**options)), Options(**options)
        except OptionError:
            pinned = [name for name in ("interleave", "stages", "replicas", "microbatches") if options.get(name, 1) > 1]
            if not pinned:
                raise
            options["interleave" if "interleave" in pinned else max(pinned[:2], key=options.get)] -= 1
        except DoesNotFitError:
            if (sram := options["overrides"]["core.sram"]) > 2**20:
                raise
            options["overrides"] = options["overrides"] | {"core.sram": 2 * sram}
        except ModelError as error:
            if "nothing to train" not in str(error):
                raise
            options = {
                k: v
                for k, v in options.items()
                if k not in ("train", "momentum", "lr", "loss", "class_axis", "shard_state")
            }


def check_case(seed, **kind):
    """Raises if any two of the three disagree. Gives the times, and the mechanisms that the program uses."""
    case = random_case(seed, **kind)
    program, options = compiled(case)
    feeds = {name: array for name, array in case.feeds.items() if name in program.code.inputs}
    is_rdu = isinstance(program.code, RduCode)
    steps = [feeds] * (2 if any(each.state for each in ([program.code] if is_rdu else program.code.stages)) else 1)
    checked = run_checked(program.code, program._array, steps)
    reference, state, tolerance = _reference(case.graph, options), {}, TOLERANCES[options.precision]
    for outputs in checked.outputs:
        expected, executed = interpret(reference, feeds, state), program.run(feeds)
        expected = {name: array.astype(executed[name].dtype) for name, array in expected.items()}
        _assert_agree(expected, executed, outputs, tolerance)
    # AdamW takes a full step along a gradient that is only rounding. Its moments and the next loss show its weights.
    weights = {constant.value.name for constant in case.graph.constants} if options.train == "adamw" else set()
    names = sorted(checked.state.keys() & state.keys() - weights)
    states = [{name: _widened(get(name)) for name in names} for get in (state.get, program._array, checked.state.get)]
    _assert_agree(*states, tolerance)
    seconds = program.timing.seconds
    assert min(seconds, checked.summary["step_seconds"]) >= program.code.facts.bound_seconds * (1 - 1e-9)
    uses = (_rdu_mechanisms if is_rdu else _mechanisms)(program.code) | {
        "dead cores": bool(program.code.machine.die.dead),
        "replicas": program.code.replicas > 1,
        "training": bool(options.train),
        "bf16 or cfp8": options.precision in ("bf16", "cfp8"),
    }
    return {
        "family": case.family,
        "checked_seconds": checked.summary["step_seconds"],
        "executor_seconds": seconds,
        "predicted_seconds": program.code.facts.predicted_seconds,
        "uses": [name for name, is_used in uses.items() if is_used],
    }


def _assert_agree(interpreted, executed, checked, tolerance):
    assert_same_outputs(executed, interpreted, tolerance)
    assert_same_outputs(checked, interpreted, tolerance)
    assert_same_outputs(checked, executed, tolerance)


def _widened(array):
    return array.astype(np.float64) if "float" in array.dtype.name else array


def _reference(graph, options):
    """The graph as drawn. A narrow precision changes what it computes, so there it is the graph after the passes."""
    if options.precision in ("bf16", "cfp8"):
        machine = options.machine()
        fusion = rdu_fusion(machine) if isinstance(machine, Rdu) else fusion_for(machine, options)
        return run_passes(graph, fusion, options)[1]
    if options.train:
        return training_step(
            graph,
            options.train,
            lr=options.lr,
            momentum=options.momentum,
            loss=options.loss,
            class_axis=options.class_axis,
        )
    return graph


def _rdu_mechanisms(code):
    kernels = [kernel for each in code.configurations for kernel in each.kernels.values()]
    nodes = [node for each in code.configurations for node in each.nodes]
    shared = [kernel for kernel in kernels if kernel.shares and kernel.nest.shard is not None]
    return {
        "sharding": any(kernel.pcus > 1 for kernel in kernels),
        "loops": any(kernel.nest.loops for kernel in kernels),
        "lookups": any(each.access.lookups for kernel in kernels for each in kernel.inputs),
        "updates in place": any(node.kind == "store" and node.dim is not None for node in nodes),
        "all-reduces": any(kernel.nest.shard >= kernel.rank for kernel in shared),
        "RDU: all-gathers": any(kernel.nest.shard < kernel.rank for kernel in shared),
        "RDU: several sections": len(code.sections) > 1,
        "RDU: tiles streamed between kernels": any(
            len([kernel for kernel in each.kernels.values() if kernel.nest.loops]) > 1 for each in code.configurations
        ),
        "RDU: epilogues of sums that are cut": any(kernel.sum_and_epilogue[1] for kernel in kernels),
        "RDU: gathered weights": code.plan["gathers_weights"],
        "RDU: stages": code.stages > 1,
        "RDU: prefetches": any(node.kind == "load" and node.prefetch for node in nodes),
        "RDU: loops of launches": len(code.schedule) < len(code.sections),
        "RDU: stores that wait for readers": any(node.kind == "store" and node.after for node in nodes),
    }


def _mechanisms(code):
    found = [each for stage in code.stages for each in walk(stage.instructions)]
    fetches, stores, computes = ([each for each in found if isinstance(each, kind)] for kind in (Fetch, Store, Compute))
    exchanges = [each for each in found if isinstance(each, Exchange)]
    lasting = {home.buffer for s in code.stages for home in (*s.outputs.values(), *s.state.values(), *s.zeroed)}
    return {
        "sharding": any(compute.split.axes for compute in computes),
        "resharding": any(fetch.source.buffer.space == "sram" for fetch in fetches),
        "multicast": any(a.factor not in f.access.factors for f in fetches if not f.indices for a in f.split.axes),
        "combining stores": any(store.combine for store in stores),
        "early ready signals": any(isinstance(each, Ready) for each in found),
        "loops": any(isinstance(each, Loop) for each in found),
        "repeats": any(isinstance(each, Repeat) for stage in code.stages for each in stage.statements),
        "spills to DRAM": any(s.target.buffer.space == "dram" and s.target.buffer not in lasting for s in stores),
        "lookups": any(fetch.indices for fetch in fetches),
        "updates in place": any(store.indices for store in stores),
        "stages": len(code.stages) > 1,
        "micro-batches": code.microbatches > 1,
        "padded batches": any(
            port.batch_dim is not None and port.shape[port.batch_dim] % (code.replicas * code.microbatches)
            for port in code.inputs.values()
        ),
        "regions side by side": any(region.x for stage in code.stages for region in stage.regions),
        "all-reduces": any(each.action == "allreduce" for each in exchanges),
        "sharded state": bool(code.sharded),
        "interleaved stages": code.plan["partition"]["interleave"] > 1,
        "branches side by side": code.plan["partition"]["side_by_side"],
        "sends from SRAM to SRAM": any({end.buffer.space for end in code.ends_of(k)} == {"sram"} for k in code.links),
    }

"""The compiler, top to bottom: a graph goes in and a program comes out."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from dojoc.backend.emit import SramOverflowError, emit
from dojoc.ir.graph import Graph
from dojoc.ir.text import to_text
from dojoc.ir.verify import verify
from dojoc.options import Options
from dojoc.passes.cfp8 import to_cfp8
from dojoc.passes.fuse import fuse
from dojoc.passes.legalize import legalize
from dojoc.passes.precision import to_bf16, to_fp32
from dojoc.passes.simplify import simplify
from dojoc.passes.training import training_step
from dojoc.plan.bound import bound_seconds, multiplied_types
from dojoc.plan.planner import Planner
from dojort.dtypes import Array, DType
from dojort.errors import DoesNotFitError
from dojort.files import replacing
from dojort.machine.model import Machine
from dojort.program.code import Code, Facts
from dojort.program.program import Program
from dojort.timing.clock import time_step

progress = logging.getLogger("dojoc.progress")

_BASELINES = ("greedy", "tensor", "data")
_PRECISION_PASSES = {None: [], "fp32": [to_fp32], "bf16": [to_bf16], "cfp8": [to_bf16, to_cfp8]}
_REPLANS = 6


def compile_graph(model: Graph, options: Options) -> Program:
    machine = options.machine()
    run = _PassRunner(options)
    graph = run("simplify", simplify, model if options.train else _without_constant_keys(model))
    if options.train:
        settings = options.model_dump(include={"lr", "momentum", "weight_decay", "loss"})
        graph = run("differentiate", partial(training_step, optimizer=options.train, **settings), graph)
        graph = run("simplify", simplify, graph)
    unfused = graph
    room = machine.core.sram * (2 if options.precision in ("bf16", "cfp8") else 1)  # Fusion sees the wide types.
    graph = run("fuse", partial(fuse, cores=machine.cores, sram_bytes=room), graph)
    for narrow in _PRECISION_PASSES[options.precision]:
        graph = run(narrow.__name__, narrow, graph)
    graph = run("legalize", legalize, graph)

    mapper = _Mapper(graph, machine, options, min(unfused.flops, graph.flops))
    code = _with_types_of(unfused, mapper.best_code())
    return Program(code, _read_arrays(graph) if options.weights else None, mapper.solver_seconds)


class _PassRunner:
    def __init__(self, options: Options) -> None:
        self._folder, self._count = options.dump_ir, 0

    def __call__(self, name: str, rewrite: Callable[[Graph], Graph], graph: Graph) -> Graph:
        progress.info(f"{name}: {len(graph.ops):,} ops")
        if not self._count:
            self._dump("import", graph)
        graph = rewrite(graph)
        self._dump(name, graph)
        verify(graph)
        return graph

    def _dump(self, name: str, graph: Graph) -> None:
        self._count += 1
        if self._folder:
            with replacing(self._folder / f"{self._count}-{name}.txt") as draft:
                draft.write_text(to_text(graph), "utf-8")


class _Mapper:
    """Plans and emits."""

    def __init__(self, graph: Graph, machine: Machine, options: Options, flops: int) -> None:
        self._graph, self._machine, self._strategy = graph, machine, options.strategy
        self._planner = Planner(graph, machine, options.time_limit)
        self.solver_seconds = 0.0
        types = list(multiplied_types(graph)) or [DType.BF16 if options.precision in ("bf16", "cfp8") else DType.F32]
        precision = max(types, key=machine.peak_flops)
        bound = bound_seconds(graph, flops, precision, machine)
        self._facts = partial(Facts, flops, graph.flops - flops, precision, bound)

    def best_code(self) -> Code:
        """The planner only estimates, so `auto` also emits and times each baseline that might be faster."""
        best = self._code(self._strategy)
        seconds = time_step(best).seconds if self._strategy == "auto" else 0.0
        for baseline in _BASELINES:
            if seconds and self._planner.compute_floor(baseline) < seconds:
                with suppress(DoesNotFitError):
                    rival = self._code(baseline)
                    if (rival_seconds := time_step(rival).seconds) < seconds:
                        note = f"The {baseline} baseline's program is faster than the solver's, so it is the one used."
                        facts = replace(best.facts, predicted_seconds=rival.facts.predicted_seconds, notes=(note,))
                        best, seconds = replace(rival, facts=facts), rival_seconds
        return best

    def _code(self, strategy: str) -> Code:
        budget, attempt = float(self._machine.core.sram), 0
        while True:
            progress.info(f"planning ({strategy}): {len(self._graph.ops):,} ops on {self._machine.cores:,} cores")
            started = time.perf_counter()
            solved = self._planner.plan(strategy, budget)
            self.solver_seconds += time.perf_counter() - started
            progress.info(f"emitting and timing ({strategy})")
            facts = self._facts(self._strategy, solved.status, solved.gap, solved.predicted_seconds, solved.notes)
            try:
                return emit(self._graph, solved.plan, self._machine, facts)
            except SramOverflowError as overflow:
                attempt += 1
                if attempt > _REPLANS:
                    raise
                budget -= max(overflow.excess, budget * 0.01 * 2**attempt)


def _without_constant_keys(graph: Graph) -> Graph:
    """Outside training, weights are folded freely, and only what changes can be read back."""
    changing = {state.value for state in graph.state}
    return replace(graph, state_dict={key: value for key, value in graph.state_dict.items() if value in changing})


def _with_types_of(model: Graph, code: Code) -> Code:
    """Whatever the precision, users give and get the model's own types."""
    inputs = {value.name: replace(code.inputs[value.name], dtype=value.dtype) for value in model.inputs}
    outputs = {name: replace(code.outputs[name], dtype=value.dtype) for name, value in model.outputs.items()}
    return replace(code, inputs=inputs, outputs=outputs)


def _read_arrays(graph: Graph) -> dict[str, Array]:
    """Copies, so that later changes to the model or its files leave the program as it is."""
    progress.info("reading the weights")
    stored = (*graph.constants, *(state.initial for state in graph.state))
    with np.errstate(all="ignore"):
        return {each.value.name: np.array(each.read(), each.value.dtype.numpy, order="C") for each in stored}

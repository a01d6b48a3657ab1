"""The compiler, top to bottom: a graph goes in and a program comes out."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from dojoc.analysis.bound import bound_seconds, multiplied_types
from dojoc.analysis.caching import per_graph
from dojoc.analysis.layer_kinds import layer_kinds
from dojoc.file_kinds import GRAPH_TEXT
from dojoc.ir.graph import Graph
from dojoc.ir.text import to_text
from dojoc.mesh.expert_parallel import map_sharing_experts
from dojoc.mesh.pins import Pins, pins_of
from dojoc.mesh.pipeline.batch import batch_size
from dojoc.mesh.system import Job, corner_cores, faster_in_shape, map_pinned
from dojoc.mesh.trials import Effort
from dojoc.options import Options
from dojoc.passes.cfp8 import to_cfp8, to_fp8
from dojoc.passes.dequantize import fuse_dequantization
from dojoc.passes.extents import masked_flops
from dojoc.passes.fuse import fusion_passes
from dojoc.passes.legalize import legalize
from dojoc.passes.pack_codes import pack_codes
from dojoc.passes.precision import to_bf16, to_fp16, to_fp32
from dojoc.passes.projections import separate_chunked_weights, separate_chunks
from dojoc.passes.quantize import quantize_weights
from dojoc.passes.quantize_caches import quantize_caches, read_caches_narrow
from dojoc.passes.quotients import defer_quotients
from dojoc.passes.roll import roll
from dojoc.passes.runner import Pass, run_each
from dojoc.passes.simplify import simplify
from dojoc.passes.sums import pair_sums
from dojoc.passes.training import training_step
from dojoc.passes.unroll import stamp, unroll
from dojoc.passes.updates import update_rows
from dojoc.plan.file import Fusion, MeshPlanFile, RduPlanFile, blaming, read_plan
from dojoc.progress import progress
from dojoc.weights import Reader, weights_for
from dojort.collecting import rare_collections
from dojort.dtypes import DType
from dojort.errors import OptionError
from dojort.files import replacing
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.mesh.program import MeshProgram
from dojort.mesh.timing.step import Timer
from dojort.program.facts import Facts, Port
from dojort.program.program import Program

_PRECISION_PASSES = {
    None: [],
    "fp32": [to_fp32],
    "bf16": [to_bf16],
    "fp16": [to_fp16],
    "cfp8": [to_bf16, to_cfp8],
    "fp8": [to_bf16, to_fp8],
}
_BLOCKWISE_PASSES = ("fuse_attention", "skip_masked", "sweep_blocks")
_LEAST_UPDATED_SHARE = 1 / 1024  # Of all SRAM. A smaller tensor is rewritten whole sooner than a store would end.
_FP16_LOSS_SCALE = 1024

Passes = Callable[[Graph, Fusion, Options], tuple[Graph, Graph]]


@rare_collections()
def compile_graph(model: Graph, options: Options, passes: Passes | None = None, reads_later: bool = False) -> Program:
    """`passes` stands in for `run_passes`, so that several mappings of one model can share its result.

    A program that `reads_later` holds no weights, and so must be saved before the model or its files can change.
    """
    machine, passes, read = options.machine(), passes or run_passes, partial(weights_for, options, reads_later)
    if isinstance(machine, Rdu):
        return _for_rdu(model, machine, options, passes, read)
    return _for_mesh(model, machine, options, passes, read)


def _for_mesh(model: Graph, machine: Machine, options: Options, passes: Passes, read: Reader) -> MeshProgram:
    if options.mapping != "auto":
        raise OptionError(
            f"--mapping applies to PCU/PMU targets such as sn10, and {machine.name} is none; see --strategy"
        )
    with blaming(options.plan):
        pinned = None if options.plan is None else read_plan(options.plan, MeshPlanFile)
    fusion = pinned.fusion if pinned else fusion_for(machine, options)
    effort = Effort(options, Timer())

    def prepared(fusion: Fusion, options: Options) -> tuple[Job, Pins | None]:
        unfused, graph = passes(model, fusion, options)
        graph = _in_place_on_mesh(graph, loaded := _as_run(unfused, machine, options), options, pinned)
        with blaming(options.plan):
            pins = pins_of(pinned, graph, loaded, options) if pinned else None
        facts = _facts(model, unfused, graph, loaded, options, pins.in_sram if pins else ())
        return Job(graph, loaded, fusion, *_ports(unfused), facts, effort), pins

    job, pins = prepared(fusion, options)
    code = map_pinned(job, pins) if pins else map_sharing_experts(job)
    # Fusion took the whole machine to be in use. A small graph that keeps to a corner is fused again for that.
    if not pins and (cores := corner_cores(job, code)):
        again, _ = prepared(fusion.model_copy(update={"cores": cores}), options.model_copy(update={"dump_ir": None}))
        if faster := faster_in_shape(again, job, code):
            job, code = again, faster
            _dump(job.graph, "99-update_rows", options)
    return MeshProgram(code, read(job.graph, code.images), effort.solver_seconds, effort.timer)


def _for_rdu(model: Graph, machine: Rdu, options: Options, passes: Passes, read: Reader) -> Program:
    from dojoc.rdu.mapper import map_rdu, rdu_fusion
    from dojoc.rdu.pinned import map_pinned as map_rdu_pinned
    from dojoc.rdu.prepare import with_room
    from dojort.rdu.program import RduProgram

    with blaming(options.plan):
        pinned = None if options.plan is None else read_plan(options.plan, RduPlanFile)
    fusion = pinned.fusion if pinned else rdu_fusion(machine)
    unfused, graph = passes(model, fusion, options)
    # The readers of an update start a new section, which costs as much as rewriting this many bytes.
    graph = with_room(_in_place(graph, options, machine.socket.reconfiguration * machine.dram_rate / 2))
    ports, facts, started = _ports(unfused), _facts(model, unfused, graph, machine, options), time.perf_counter()
    if pinned:
        with blaming(options.plan):
            code = map_rdu_pinned(graph, machine, pinned, ports, facts, options)
    else:
        code = map_rdu(graph, machine, fusion, ports, facts, options)
    solver_seconds = time.perf_counter() - started
    return RduProgram(code, read(graph, code.images), solver_seconds)


def _as_run(graph: Graph, machine: Machine, options: Options) -> Machine:
    """A lone matmul loses nothing of what whole programs do. Software that stores scores fuses no layers either."""
    if sum(op.has_dot for op in graph.ops) <= 1:
        machine = machine.model_copy(update={"matrix": machine.matrix.model_copy(update={"program_efficiency": 1.0})})
    if options.attention == "materialized":
        machine = machine.model_copy(update={"core": machine.core.model_copy(update={"fuses_layers": False})})
    return machine


def _in_place_on_mesh(graph: Graph, machine: Machine, options: Options, pinned: MeshPlanFile | None) -> Graph:
    """Summing a table's gradient row by row needs the batch whole, so it is done only where tables are most weights."""
    least_bytes = _LEAST_UPDATED_SHARE * machine.cores * machine.core.sram
    parts = (
        (len(pinned.stages[0].first_rows), pinned.microbatches) if pinned else (options.replicas, options.microbatches)
    )
    tables = {o.value for op in graph.ops for o in op.operands if o.access.lookups}
    looked_up, other = ([s.value.bytes for s in graph.state if (s.value in tables) == each] for each in (True, False))
    is_batch_whole = all((count or 1) == 1 for count in parts) and sum(looked_up) >= (
        sum(other) if options.train else 0
    )
    return _in_place(graph, options, least_bytes, is_batch_whole)


def _in_place(graph: Graph, options: Options, least_bytes: float, is_batch_whole: bool = True) -> Graph:
    """The last rewrite. It depends on the mapper, so mappings that share the passes' result each make their own."""
    graph = update_rows(graph, least_bytes, is_batch_whole)
    _dump(graph, "99-update_rows", options)
    return graph


def fusion_for(machine: Machine, options: Options) -> Fusion:
    sram_bytes = machine.core.sram * _narrowing(options)  # Fusion comes first, so it sees the wide types.
    is_local, runs_kernels = machine.dram.is_local, machine.core.runs_kernels
    return Fusion(cores=machine.cores, sram_bytes=sram_bytes, local_dram=is_local, kernels=runs_kernels)


def _narrowing(options: Options) -> int:
    return 1 if options.precision in (None, "fp32") else 2


def pass_list(fusion: Fusion, options: Options) -> tuple[list[Pass], list[Pass]]:
    """In order, those that make the step which the user asked for, and those that prepare it for a mapper."""
    step = [Pass("roll", roll), Pass("simplify", simplify, takes_repeats=True)]
    are_devices = fusion.local_dram and fusion.cores > 1  # Between those, a tensor is dear to shift.
    step += [Pass("separate_chunks", separate_chunks, takes_repeats=True)] * are_devices
    if options.train:
        settings = options.model_dump(include={"loss", "class_axis"})
        settings["loss_scale"] = _FP16_LOSS_SCALE if options.precision == "fp16" else 1
        step += [
            Pass("defer_quotients", defer_quotients, takes_repeats=True),
            Pass("differentiate", partial(training_step, optimizer=options.recipe(), **settings), takes_repeats=True),
            Pass("simplify", simplify, takes_repeats=True),
        ]
    sram_bytes = fusion.sram_bytes // _narrowing(options)
    left_out = _BLOCKWISE_PASSES if options.attention == "materialized" else ()
    caches, weights = options.cache_format, options.weight_format
    if weights == options.precision:  # That encodes them itself, and multiplies the codes as they are.
        weights = None
    return step, [
        Pass("fuse_dequantization", fuse_dequantization, takes_repeats=True),
        *([Pass("quantize_caches", partial(quantize_caches, name=caches), takes_repeats=True)] if caches else []),
        *(each for each in fusion_passes(**fusion.model_dump()) if each.name not in left_out),
        *([Pass("read_caches_narrow", read_caches_narrow, takes_repeats=True)] if caches else []),
        *([Pass("quantize_weights", partial(quantize_weights, name=weights), takes_repeats=True)] if weights else []),
        Pass("pack_codes", pack_codes, takes_repeats=True),
        *(Pass(narrow.__name__, narrow, takes_repeats=True) for narrow in _PRECISION_PASSES[options.precision]),
        Pass("pair_sums", partial(pair_sums, cores=fusion.cores, sram_bytes=sram_bytes), takes_repeats=True),
        Pass("legalize", legalize, takes_repeats=True),
        Pass("unroll", unroll, takes_repeats=True),
        *([Pass("separate_chunked_weights", separate_chunked_weights)] if are_devices else []),
    ]


def run_passes(model: Graph, fusion: Fusion, options: Options) -> tuple[Graph, Graph]:
    """The step as the user asked for it, and as it will be mapped. Neither has repeats."""
    step, lowering = pass_list(fusion, options)
    graph = unfused = model if options.train else _without_constant_keys(model)
    _dump(graph, "01-import", options)
    for count, (name, graph) in enumerate(run_each([*step, *lowering], unfused), 1):
        progress.info(f"{name}: {len(graph.ops):,} ops")
        _dump(graph, f"{count + 1:02}-{name}", options)
        if count == len(step):
            unfused = graph
    return stamp(unfused), graph


def _dump(graph: Graph, name: str, options: Options) -> None:
    if options.dump_ir:
        with suppress(OSError):  # Writing the file names the cause.
            options.dump_ir.mkdir(parents=True, exist_ok=True)
        path = options.dump_ir / f"{name}.txt"
        GRAPH_TEXT.is_at(path)
        with replacing(path) as draft:
            draft.write_text(to_text(graph), "utf-8")


def _facts(
    model: Graph, unfused: Graph, graph: Graph, machine: Machine | Rdu, options: Options, in_sram: Collection[str] = ()
) -> Facts:
    # Fusion recomputes some matmuls, and folds those of weights alone.
    flops = min(_needed_flops(unfused), graph.flops)
    types = list(multiplied_types(graph)) or [DType.F32 if options.precision in (None, "fp32") else DType.BF16]
    precision = max(types, key=machine.peak_flops)
    bound = bound_seconds(graph, machine, batch_size(graph), in_sram)
    is_training, kinds = options.train is not None, layer_kinds(model)
    facts = Facts(flops, precision, bound, is_training, options.strategy, steps=options.steps, layer_kinds=kinds)
    return replace(facts, notes=(*dict.fromkeys((*model.notes, *graph.notes)), *_randomness_notes(unfused)))


@per_graph
def _needed_flops(unfused: Graph) -> int:
    return unfused.flops - masked_flops(unfused)


@per_graph
def _randomness_notes(graph: Graph) -> tuple[str, ...]:
    """A new PyTorch module is in training mode, which is easily overlooked."""
    if not (layers := [op.label for op in graph.ops if any(step.fn == "uniform" for step in op.body)]):
        return ()
    return (
        f"The model's dropout or other sampling is on (first in the layer {layers[0]!r}), so results differ from run "
        "to run and the time includes it. In PyTorch, module.eval() turns dropout off.",
    )


def _without_constant_keys(graph: Graph) -> Graph:
    """Outside training, weights are folded freely, and only what changes can be read back."""
    changing = {state.value for state in graph.state}
    return replace(graph, state_dict={key: value for key, value in graph.state_dict.items() if value in changing})


def _ports(model: Graph) -> tuple[dict[str, Port], dict[str, Port]]:
    """Whatever the precision, users give and get the model's own types."""
    defaults = {name: array.item() for name, array in model.defaults.items()}
    inputs = {value.name: Port(value.shape, value.dtype, defaults.get(value.name)) for value in model.inputs}
    return inputs, {name: Port(value.shape, value.dtype) for name, value in model.outputs.items()}

"""Compiles the two steps of generation, and derives a request's figures from their summaries. It needs no PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dojoc.compiler import compile_graph, run_passes
from dojoc.generation.request import Request
from dojoc.ir.graph import Constant, Graph
from dojoc.options import Options
from dojoc.plan.file import Fusion
from dojoc.progress import progress
from dojort.errors import DoesNotFitError
from dojort.machine.units import format_bytes
from dojort.program.program import Program

_LARGEST_TENSORS_AT_ONCE = 3  # Two operands and a result


@dataclass(frozen=True)
class Steps:
    request: Request
    prefill: Graph
    decode: Graph  # At the mean length
    cache_growth: float  # The cache's bytes at the last token, over those in `decode`
    notes: tuple[str, ...] = ()

    @property
    def prefill_batch(self) -> int:
        return self.prefill.inputs[0].shape[0]


@dataclass(frozen=True)
class Memory:
    """Bytes, in the types that the machine stores."""

    capacity: int
    weights: int
    cache: int  # Of one user at the last token
    working: int  # For one user's decode step

    @property
    def largest_batch(self) -> int:
        return max(self.capacity - self.weights, 0) // (self.cache + self.working)


def compile_step(name: str, graph: Graph, options: Options, passes: Any = None) -> Program:
    progress.info(f"compiling the {name} step")
    folder = options.dump_ir / name if options.dump_ir else None
    cache_format = options.cache_format if graph.state else None  # A prefill hands its rows out as they are.
    return compile_graph(graph, options.model_copy(update={"dump_ir": folder, "cache_format": cache_format}), passes)


def compile_decode(steps: Steps, options: Options) -> tuple[Program, Memory]:
    """For timing. A batch whose cache would outgrow the machine is refused before it is mapped."""
    found: list[Memory] = []

    def passes(model: Graph, fusion: Fusion, options: Options) -> tuple[Graph, Graph]:
        unfused, lowered = run_passes(model, fusion, options)
        found.append(_memory(steps, lowered, options))
        _require_room(steps.request, found[-1], options)
        return unfused, lowered

    return compile_step("decode", steps.decode, options.model_copy(update={"weights": False}), passes), found[-1]


def figures(steps: Steps, prefill: dict[str, Any], decode: dict[str, Any], memory: Memory) -> dict[str, Any]:
    request, notes = steps.request, list(steps.notes)
    if (prefills := -(-request.batch // steps.prefill_batch)) > 1:
        notes.append(
            f"The prompts do not fit at once, so {prefills:,} prefills of {steps.prefill_batch:,} run in turn. "
            "The time to the first token is that of the last user."
        )

    for name, own, other in (("Prefill", prefill, decode), ("Decode", decode, prefill)):
        notes += [note if note in other["notes"] else f"{name}: {note}" for note in own["notes"] if note not in notes]

    def whole(key: str) -> Any:
        return None if prefill[key] is None else prefills * prefill[key] + request.decode_steps * decode[key]

    tokens, dollars = request.batch * request.new_tokens, whole("dollars_per_step")
    return {
        "target": decode["target"],
        **vars(request),
        "first_token_seconds": prefills * prefill["step_seconds"],
        "token_seconds": decode["step_seconds"],
        "request_seconds": whole("step_seconds"),
        "tokens_per_second_per_user": 1 / decode["step_seconds"],
        "tokens_per_second": request.batch / decode["step_seconds"],
        "weight_bytes": memory.weights,
        "cache_bytes": request.batch * memory.cache,
        "largest_batch": memory.largest_batch,
        "joules_per_token": whole("energy_joules") / tokens,
        "dollars_per_million_tokens": None if dollars is None else 1e6 * dollars / tokens,
        "notes": notes,
        "prefill": prefill,
        "decode": decode,
    }


def _memory(steps: Steps, lowered: Graph, options: Options) -> Memory:
    def stored(constant: Constant) -> int:
        return constant.value.bytes * (1 if constant.repeat is None else lowered.repeats[constant.repeat].turns)

    machine, batch = options.machine(), steps.request.batch
    in_place = {state.update for state in lowered.state}
    largest = max(op.result.bytes for op in lowered.ops if op.result not in in_place)
    return Memory(
        capacity=max(machine.dram_bytes, machine.cores * machine.core.sram),
        weights=sum(map(stored, lowered.constants)) * (options.replicas or 1),
        cache=round(sum(stored(state.initial) for state in lowered.state) * steps.cache_growth / batch),
        working=round(_LARGEST_TENSORS_AT_ONCE * largest * steps.cache_growth / batch),
    )


def _require_room(request: Request, memory: Memory, options: Options) -> None:
    if request.batch <= memory.largest_batch:
        return
    ways = [f"--batch {memory.largest_batch} or less"] * bool(memory.largest_batch)
    ways += ["fewer tokens"] * (memory.weights < memory.capacity) + [
        "narrower types (--weight-format, --cache-format)",
        "a larger target or slice",
    ]
    raise DoesNotFitError(
        f"{f'a batch of {request.batch:,}' if memory.largest_batch else 'the model'} does not fit: the weights take "
        f"{format_bytes(memory.weights)}, each user's cache {format_bytes(memory.cache)} at {request.length:,} tokens "
        f"and a step {format_bytes(memory.working)} more for each, but {options.machine().name} holds "
        f"{format_bytes(memory.capacity)}. Use {', '.join(ways[:-1])} or {ways[-1]}."
    )

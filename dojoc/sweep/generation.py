"""The jobs of a sweep with `--new-tokens`, whose points are requests to a language model."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from dojoc.generation.figures import Steps, compile_decode, compile_step, figures
from dojoc.generation.generate import open_language_model
from dojoc.generation.request import Request
from dojoc.options import Options
from dojoc.sweep.goals import GENERATION_FIGURES, MACHINE_FIGURES
from dojoc.sweep.workload import pack, unpack


def load(model: str, args: Mapping[str, Any], options: Options, request: Request) -> dict[str, Any]:
    steps = open_language_model(model, options, args).steps(request)
    packed = [pack(graph, is_trained=False) for graph in (steps.prefill, steps.decode)]
    rest = {name: value for name, value in vars(steps).items() if name not in ("prefill", "decode")}
    digest = sha256(repr([rest, *(each["digest"] for each in packed)]).encode()).hexdigest()
    return {"digest": digest, "workload": pickle.dumps((rest, *(each["workload"] for each in packed)))}


def time(options: Options, workload: bytes) -> dict[str, Any]:
    """The row's summary. What limits it is what limits a decode step."""
    rest, prefill, decode = pickle.loads(workload)
    steps = Steps(prefill=unpack(prefill), decode=unpack(decode), **rest)
    program, memory = compile_decode(steps, options)
    result = figures(steps, compile_step("prefill", steps.prefill, options).summary(), program.summary(), memory)
    summary = {key: result["decode"][key] for key in (*MACHINE_FIGURES, "bottleneck")}
    return {"summary": summary | {key: result[key] for key in (*GENERATION_FIGURES, "notes")}}

"""What the suite does in processes of their own. Each imports only what it needs, so that its costs are its own."""

from __future__ import annotations

import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import measure, real_models
from benchmarks.suite.cases import REQUEST

_LATER_RUNS = 3
_MATMUL_SIDE = 4096


def onnx_path(name: str, batch: int, folder: str) -> str:
    if name != "matmul":
        return str(real_models.onnx_file(name, batch))
    import numpy as np
    import onnx

    shape = f"float[{_MATMUL_SIDE}, {_MATMUL_SIDE}]"
    text = f'<ir_version: 10, opset_import: ["": 18]> matmul ({shape} x) => ({shape} y) {{ y = MatMul(x, w) }}'
    model = onnx.parser.parse_model(text)
    weight = np.random.default_rng(0).standard_normal((_MATMUL_SIDE, _MATMUL_SIDE), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, path := str(Path(folder, "matmul.onnx")))
    return path


def compile_timed(
    model: str, keywords: dict[str, Any], batch: int, step: str | None, output: str, started: float
) -> dict[str, Any]:
    """What `dojoc compile` does, or what `dojoc generate` does for one `step`."""
    from dojoc.api import import_graph, open_source
    from dojoc.compiler import compile_graph
    from dojoc.options import Options

    args, options = keywords.pop("args", None), Options.from_keywords(**keywords)
    if step is None:
        program = compile_graph(import_graph(open_source(model, options, args=args), options), options)
    else:
        from dojoc.generation.figures import compile_step
        from dojoc.generation.generate import open_language_model
        from dojoc.generation.request import Request

        steps = open_language_model(model, options, {}).steps(Request(batch, **REQUEST))
        program = compile_step(step, getattr(steps, step), options)
    summary = program.summary()
    program.save(output)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * measure.RSS_UNIT_BYTES
    costs = {"cpu_seconds": time.process_time(), "wall_seconds": time.time() - started, "peak_bytes": peak_bytes}
    return {"summary": summary, "compile": costs}


def execute(name: str, program: str, model: str) -> dict[str, Any]:
    """The executor's runs take turns with onnxruntime's, so that both meet the same load on the host."""
    import onnxruntime  # noqa: F401 (not to be timed)

    import dojort
    from dojoc.check.compare import compare

    feeds, loaded = real_models.inputs(name), dojort.load(program)
    first, outputs = _timed(lambda: loaded.run(feeds))

    def start_onnxruntime() -> tuple[Any, list[Any]]:
        session = real_models.onnxruntime_session(Path(model))
        return session, session.run(None, feeds)

    their_first, (session, expected) = _timed(start_onnxruntime)
    later = [
        (_timed(lambda: loaded.run(feeds))[0], _timed(lambda: session.run(None, feeds))[0]) for _ in range(_LATER_RUNS)
    ]
    ours, theirs = ({key: min(run[key] for run in runs) for key in first} for runs in zip(*later))
    names = (output.name for output in session.get_outputs())
    return {
        "error": max(compare(key, outputs.get(key), array, 0).error for key, array in zip(names, expected)),
        "first_run": first,
        "later_run": ours,
        "onnxruntime_first_run": their_first,
        "onnxruntime_later_run": theirs,
    }


def _timed(call: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    cpu, wall = time.process_time(), time.perf_counter()
    result = call()
    return {"cpu_seconds": time.process_time() - cpu, "wall_seconds": time.perf_counter() - wall}, result

"""How long computing values takes, beside onnxruntime and eager PyTorch. Rewrites results/executor.md.

python -m benchmarks.executor [PATTERN...]

With patterns it only prints the rows whose title contains one.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import threadpoolctl
import torch
import transformers
from onnxruntime import quantization

import dojoc
from benchmarks import pages, real_models, recurrences
from benchmarks.parts import chosen
from dojoc.check.compare import compare
from dojort import Program

HEADER = ("Model", "Ours, ms", "Theirs, ms", "Ratio", "Goal", "Matmuls alone", "Error")
_TURNS, _SECONDS = 15, 8  # At the least: on a shared host, few turns go undisturbed.
_SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Feeds = dict[str, np.ndarray]
Model = tuple[Path, dict[str, int], Feeds]  # An ONNX file, its dims and its inputs
Rivals = tuple[Callable[[], object], Callable[[], object], float | None]  # Ours, theirs, and the error between them


def real(name: str, _folder: Path) -> Model:
    return real_models.onnx_file(name), real_models.dims(name), real_models.inputs(name)


def lstm(folder: Path) -> Model:
    module, (x,) = recurrences.lstm()
    return _exported(module, x, folder)


def mobilenet(folder: Path) -> Model:
    config = transformers.MobileNetV2Config(num_labels=1000, tf_padding=False, return_dict=False)
    return _classifier(transformers.MobileNetV2ForImageClassification(config), folder)


def dynamic_int8(folder: Path) -> Model:
    source, dims, feeds = real("minilm", folder)
    quantization.quantize_dynamic(source, path := folder / "int8.onnx")
    return path, dims, feeds


def static_int8(folder: Path) -> Model:
    sizes: Any = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    config = transformers.ResNetConfig(**sizes, return_dict=False)
    source, dims, feeds = _classifier(transformers.ResNetForImageClassification(config), folder)

    class Calibration(quantization.CalibrationDataReader):
        batches = iter([feeds])

        def get_next(self) -> Feeds | None:
            return next(self.batches, None)

    path, unsigned = folder / "int8.onnx", quantization.QuantType.QUInt8
    quantization.quantize_static(source, path, Calibration(), activation_type=unsigned)
    return path, dims, feeds


def _classifier(module: torch.nn.Module, folder: Path) -> Model:
    """Its weights are random, so its batch norms are fitted to them, or the values would die away."""
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 224, 224)], module)
    return _exported(module.eval(), torch.randn(1, 3, 224, 224), folder)


def _exported(module: torch.nn.Module, x: torch.Tensor, folder: Path) -> Model:
    torch.onnx.export(module, (x,), path := folder / "model.onnx", input_names=["x"], verbose=False)
    return path, {}, {"x": x.numpy()}


def beside_onnxruntime(make: Callable[[Path], Model]) -> Rivals:
    with TemporaryDirectory() as folder:
        path, dims, feeds = make(Path(folder))
        program, session = dojoc.compile(path, dims=dims), real_models.onnxruntime_session(path)
        outputs, expected = program.run(feeds), session.run(None, feeds)
    error = max(compare(name, array, wanted, 0).error for (name, array), wanted in zip(outputs.items(), expected))
    return partial(program.run, feeds), partial(session.run, None, feeds), error


def token_beside_eager() -> Rivals:
    """The last decode step that `generate` ran, and transformers' step from a cache of the same length."""
    with patch.object(Program, "run", autospec=True, side_effect=Program.run) as run:
        answer = dojoc.generate(f"hf:{_SMOL}", prompt="The capital of France is", new_tokens=20)
    model = transformers.AutoModelForCausalLM.from_pretrained(_SMOL)
    cache = model(torch.ones(1, answer["prompt_tokens"] + 18, dtype=torch.int64)).cache

    def eager() -> None:
        model(torch.ones(1, 1, dtype=torch.int64), cache=cache).logits.argmax()
        cache.crop(-1)

    return partial(Program.run, *run.call_args.args), eager, None


# Each with its goal
CASES: dict[str, tuple[Callable[[], Rivals], float]] = {
    **{title: (partial(beside_onnxruntime, partial(real, name)), 1.7) for name, title in real_models.TITLES.items()},
    "LSTM of width 256, 64 steps, batch 8": (partial(beside_onnxruntime, lstm), 4),
    "MobileNetV2": (partial(beside_onnxruntime, mobilenet), 4),
    "MiniLM, dynamic int8": (partial(beside_onnxruntime, dynamic_int8), 4),
    "ResNet-18, static int8": (partial(beside_onnxruntime, static_int8), 4),
    "A token of SmolLM2-135M in bf16, beside eager PyTorch": (token_beside_eager, 5),
}


def seconds(call: Callable[[], object]) -> float:
    started = time.process_time()
    call()
    return time.process_time() - started


def matmul_seconds(call: Callable[[], object]) -> float:
    """What `call` spends within `numpy.matmul`."""
    matmul, total = np.matmul, 0.0

    def timed(*args: Any, **keywords: Any) -> Any:
        nonlocal total
        started, result = time.process_time(), matmul(*args, **keywords)
        total += time.process_time() - started
        return result

    with patch.object(np, "matmul", timed):
        call()
    return total


def row(title: str) -> list[str]:
    torch.manual_seed(0)
    make, goal = CASES[title]
    ours, theirs, error = make()
    turns: list[tuple[float, float, float]] = []
    until = time.process_time() + _SECONDS
    while len(turns) < _TURNS or time.process_time() < until:
        turns.append((seconds(ours), seconds(theirs), matmul_seconds(ours)))
    own, other, matmuls = np.min(turns, axis=0)
    cells = [title, f"{own * 1e3:.0f}", f"{other * 1e3:.1f}", f"{own / other:.2f}"]
    cells += [f"{goal}" + ", **missed**" * int(own / other > goal), f"{matmuls / other:.2f}"]
    cells.append("" if error is None else f"{error:.0e}")
    print(*cells, sep="  ", flush=True)
    return cells


def main() -> None:
    titles = chosen(CASES, __doc__)
    torch.set_num_threads(1)
    with threadpoolctl.threadpool_limits(1), torch.no_grad():
        rows = list(map(row, titles))
    kernels = {each["architecture"] for each in threadpoolctl.threadpool_info() if "architecture" in each}
    print(note := f"The BLAS kernels were those for {', '.join(sorted(kernels)) or 'an unknown processor'}.")
    if len(titles) == len(CASES):
        pages.write_results("executor", f"{note}\n\n{pages.table(HEADER, rows)}")


if __name__ == "__main__":
    main()

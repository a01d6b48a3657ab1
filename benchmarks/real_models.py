"""Pretrained models as ONNX files, for benchmarks and tests. They are downloaded or exported once, into a cache."""

from __future__ import annotations

import argparse
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

TOKENS = 128
TITLES = {"resnet50": "ResNet-50", "bert": "BERT-base", "distilgpt2": "distilgpt2", "minilm": "MiniLM"}

# The compile options of the machines on which every model must give the right values
MACHINES: dict[str, dict[str, Any]] = {
    "die": {"target": "dojo-d1"},
    "128KiB": {"target": "dojo-d1", "overrides": {"core.sram": "128KiB"}},
    "dead": {
        "target": "dojo-d1",
        "overrides": {"die.dead": [[0, 0], [5, 3], [6, 3], [17, 7], [9, 10], [2, 14], [12, 16], [8, 19], [17, 19]]},
    },
    "tile": {"target": "dojo-tile"},
}

_TOLERANCE = 1e-4
_EXPORTED = {
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50", {}),
    "bert": ("AutoModel", "google-bert/bert-base-uncased", {}),
    "distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", {"use_cache": False}),
}
_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dojoc" / "models"


def onnx_file(name: str, batch: int = 1) -> Path:
    """Xenova's own file for MiniLM; for the others, what PyTorch's default exporter writes."""
    if name == "minilm":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    folder = _CACHE / f"{name}-batch{batch}"
    if not folder.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as draft:
            _export(name, batch, Path(draft, "model.onnx"))
            if not folder.exists():  # Another process may have finished first.
                Path(draft).rename(folder)
    return folder / "model.onnx"


def dims(name: str, batch: int = 1) -> dict[str, int]:
    return {"batch_size": batch, "sequence_length": TOKENS} if name == "minilm" else {}


def inputs(name: str, batch: int = 1) -> dict[str, np.ndarray]:
    """Seeded. The last quarter of each text is masked."""
    rng = np.random.default_rng(0)
    if name == "resnet50":
        return {"pixel_values": rng.standard_normal((batch, 3, 224, 224), np.float32)}
    ids = rng.integers(1000, 30000, (batch, TOKENS))
    mask = np.tile(np.arange(TOKENS) < TOKENS * 3 // 4, (batch, 1)).astype(np.int64)
    segments = {"token_type_ids": np.zeros_like(ids)} if name == "minilm" else {}
    return {"input_ids": ids, "attention_mask": mask, **segments}


def onnxruntime_session(path: Path) -> Any:
    """On one thread, with its own optimisations on."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])


def checked_error(name: str, **options: Any) -> float:
    """Against onnxruntime, as a share of the largest magnitude of an output."""
    import dojoc
    from dojoc.check.compare import compare

    outputs = dojoc.compile(onnx_file(name), dims=dims(name), **options).run(inputs(name))
    pairs = zip(outputs.items(), _expected(name), strict=True)
    error = max(compare(key, got, want, 0).error for (key, got), want in pairs)
    assert error <= _TOLERANCE, f"{TITLES[name]} is off by {error:.1e} with {options}"
    return error


@cache
def _expected(name: str) -> list[np.ndarray]:
    return list(onnxruntime_session(onnx_file(name)).run(None, inputs(name)))


def _export(name: str, batch: int, path: Path) -> None:
    import torch
    import transformers

    kind, repository, keywords = _EXPORTED[name]
    examples = {key: torch.from_numpy(array) for key, array in inputs(name, batch).items()}

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, kind).from_pretrained(repository)

        def forward(self, *args: torch.Tensor) -> torch.Tensor:
            return self.model(**dict(zip(examples, args)), **keywords)[0]

    torch.onnx.export(FirstOutput().eval(), tuple(examples.values()), path, input_names=list(examples), verbose=False)


def main() -> None:
    parser = argparse.ArgumentParser(description="Links MiniLM as build/models/minilm.onnx, for quick.toml.")
    parser.parse_args()
    link = Path(__file__).parents[1] / "build" / "models" / "minilm.onnx"
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(onnx_file("minilm"))


if __name__ == "__main__":
    main()

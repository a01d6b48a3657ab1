"""The suite's cases: the goals' own, and a spread of model families, batches, machines and kinds of step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from benchmarks.real_models import MACHINES, TITLES, dims

DEFAULT_GROUPS = ("real", "stress", "goals", "models", "generation")
GROUPS = (*DEFAULT_GROUPS, "long")
REQUEST = {"prompt_tokens": 1024, "new_tokens": 128}

_TIMED = {"precision": "bf16", "weights": False}
_MACHINES: dict[str, tuple[str, dict[str, Any]]] = {
    "die": ("die", MACHINES["die"]),
    "128KiB": ("die, 128 KiB", MACHINES["128KiB"]),
    "dead": ("die, other dead cores", MACHINES["dead"]),
    "tile": ("tile", MACHINES["tile"]),
    "exapod": ("ExaPOD", {"target": "dojo-exapod"}),
    "tpu": ("2 x 2 TPU v3", {"target": "tpu-v3", "slice": (2, 2)}),
    "sn10": ("SN10", {"target": "sn10"}),
    "sn40l": ("SN40L", {"target": "sn40l"}),
    "sn40l-x4": ("4 SN40L sockets", {"target": "sn40l", "overrides": {"sockets": 4}}),
    "h100": ("H100", {"target": "dgx-h100", "devices": 1}),
    "h100-x8": ("8 H100s", {"target": "dgx-h100"}),
    "a100-x8": ("8 A100s", {"target": "dgx-a100"}),
    "a100-x3072": ("3,072 A100s", {"target": "dgx-a100", "devices": 3072}),
}


@dataclass(frozen=True, eq=False)
class Case:
    group: str
    label: str
    machine: str
    subject: str
    model: str  # FILE.py:FUNCTION, a language model's config, "matmul", or one of the real models
    keywords: dict[str, Any] = field(default_factory=dict)
    batch: int = 1  # Of a real model, or the users of a language model
    goal: float | None = None  # Its share of peak
    step: str | None = None  # Of generation: "prefill" or "decode"

    @property
    def name(self) -> str:
        return f"{self.group}/{self.label}/{self.machine}"

    @property
    def title(self) -> str:
        return f"{self.subject}, {_MACHINES[self.machine][0]}"

    @property
    def options(self) -> dict[str, Any]:
        return _MACHINES[self.machine][1] | self.keywords

    @property
    def is_executed(self) -> bool:
        return self.options.get("weights", True)


def _executed() -> Iterator[Case]:
    for group, machines in (("real", ("die", "tile")), ("stress", ("128KiB", "dead"))):
        for machine in machines:
            for model, title in TITLES.items():
                yield Case(group, model, machine, title, model, {"dims": dims(model)})


def _real(group: str, model: str, batch: int, machine: str, goal: float | None = None) -> Case:
    keywords = _TIMED | {"dims": dims(model, batch)}
    return Case(group, f"{model}-b{batch}", machine, f"{TITLES[model]}, batch {batch}", model, keywords, batch, goal)


def _bundled(
    source: str,
    subject: str,
    batch: int,
    machine: str,
    train: str | None = None,
    goal: float | None = None,
    group: str = "models",
    **args: Any,
) -> Case:
    """`source` is FILE or FILE:FUNCTION."""
    file, _, function = source.partition(":")
    keywords = _TIMED | {"args": args | {"batch": batch, "loss": bool(train)}} | ({"train": train} if train else {})
    label = f"{source.replace(':', '-')}{'-train' * bool(train)}-b{batch}"
    subject = f"{subject}{' training' * bool(train)}, batch {batch:,}"
    model = f"models/{file}.py:{function or file}"
    return Case(group, label, machine, subject, model, keywords, goal=goal)


def _generation(config: str, subject: str, batch: int, machine: str) -> Iterator[Case]:
    """The two programs that `dojoc generate` times for the `REQUEST`."""
    for step in ("prefill", "decode"):
        names = f"{config}-{step}-b{batch}", machine, f"{subject} {step}, batch {batch}"
        yield Case("generation", *names, f"benchmarks/configs/{config}.json", _TIMED, batch, step=step)


CASES = (
    *_executed(),
    Case("goals", "matmul", "die", "4096³ matmul", "matmul", _TIMED),
    _real("goals", "bert", 32, "die", 0.85),
    _real("goals", "resnet50", 32, "die", 0.82),
    _real("goals", "minilm", 32, "die"),
    _real("goals", "bert", 32, "sn10"),
    _bundled("mlp", "Large MLP", 1024, "die", "sgd", size="large"),
    _bundled("dlrm", "DLRM 1 GB", 4096, "die"),
    _bundled("unet", "U-Net 512", 1, "die"),
    _bundled("occupancy", "Occupancy network", 1, "die"),
    _bundled("gpt", "GPT-2 124M", 8, "tile", "adamw"),
    _bundled("llama:prefill", "Llama 8B prefill", 1, "tile"),
    _bundled("autolabel", "Auto-labelling network", 1, "tile"),
    _real("models", "bert", 32, "tpu"),
    _bundled("resnet", "ResNet-18", 256, "tpu", "sgd", size="18"),
    _bundled("llama:decode", "Llama 8B decode", 8, "tpu"),
    _real("models", "resnet50", 1, "sn10", 0.3),
    _bundled("mlp", "Large MLP", 1024, "sn10", "sgd", 0.25, size="large"),
    _bundled("llama:decode", "Llama 8B decode", 1, "sn40l"),
    _bundled("bert", "BERT-base with its head", 32, "sn40l-x4"),
    _bundled("moe", "Mixture of experts 1B", 8, "die", size="1B"),
    _real("models", "bert", 32, "h100"),
    _bundled("gpt", "GPT-2 124M", 64, "a100-x8", "adamw"),
    *_generation("llama-3-8b", "Llama 3 8B", 1, "die"),
    *_generation("llama-3-8b", "Llama 3 8B", 8, "h100"),
    *_generation("mixtral-8x7b", "Mixtral 8x7B", 1, "h100-x8"),
    _bundled("gpt", "GPT-2 large", 100, "tile", "adamw", 0.6, "long", size="large"),
    _bundled("gpt", "GPT-3 175B", 1536, "exapod", "adamw", 0.55, "long", size="175B"),
    _bundled("gpt", "GPT 1T", 3072, "a100-x3072", "adamw", group="long", size="1T"),
)

"""PCU/PMU machines. Each table that is run replaces its namesake in results/rdu.md."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import comparison, measure, pages, real_models
from benchmarks.parts import chosen
from dojort.machine.units import format_bytes, format_seconds

TARGETS = ("sn10", "sn30", "sn40l")
_BATCH = 32
_BF16 = {"precision": "bf16", "weights": False}
_DECODING = {"target": "sn40l", "overrides": {"sockets": 16}, "args": {"size": "8B", "sequence": 8192}}

_LARGE: dict[str, tuple[str, dict[str, Any]]] = {
    "U-Net training, 4,096 x 4,096, SGD": ("unet.py:unet", {"args": {"size": "4K", "loss": True}, "train": "sgd"}),
    "U-Net inference, 50,000 x 50,000": ("unet.py:unet", {"args": {"size": "50K"}}),
    "DLRM inference, 1 TB of fp32 embeddings, batch 2,048": (
        "dlrm.py:dlrm",
        {"args": {"size": "1TB", "batch": 2048}, "precision": "fp32"},
    ),
    "GPT training, 1T parameters, 8 x 2,048 tokens, SGD": (
        "gpt.py:gpt",
        {"args": {"size": "1T", "batch": 8, "loss": True}, "train": "sgd", "overrides": {"sockets": 8}},
    ),
}


def values() -> Iterator[list[str]]:
    yield ["Model", *(f"`{target}`" for target in TARGETS)]
    for name, title in real_models.TITLES.items():
        errors = [real_models.checked_error(name, target=target) for target in TARGETS]
        yield [title, *(f"{error:.1e}" for error in errors)]


def mappings() -> Iterator[list[str]]:
    yield [
        "Model",
        "Target",
        "`auto`",
        "`spatial`",
        "`temporal`",
        "Share of peak",
        "DRAM traffic, `auto` / `temporal`",
        "Longest compile, CPU s",
    ]
    for name in ("bert", "minilm"):
        path, dims = str(real_models.onnx_file(name, _BATCH)), real_models.dims(name, _BATCH)
        for target, precision in [*((target, "bf16") for target in TARGETS), ("sn10", "fp32")]:
            options = {"target": target, "precision": precision, "dims": dims, "weights": False}
            runs = [
                measure.compile_command(path, options | {"mapping": mapping})
                for mapping in ("auto", "spatial", "temporal")
            ]
            auto, *pure = summaries = [run.result for run in runs]
            assert auto["step_seconds"] <= min(each["step_seconds"] for each in pure), "a pure mapping beat auto"
            yield [
                real_models.TITLES[name],
                f"`{target}`, {precision}",
                *(f"{format_seconds(each['step_seconds'])} ({each['plan']['sections']})" for each in summaries),
                f"{auto['utilization']:.0%}",
                f"{format_bytes(auto['dram_bytes'])} / {format_bytes(pure[1]['dram_bytes'])}",
                f"{max(run.cpu_seconds for run in runs):.0f}",
            ]


def large_models() -> Iterator[list[str]]:
    yield ["Case", "Sockets", "Modelled step", "Share of peak", "Limit", "Sections", "DRAM in use", "Compile, CPU s"]
    for title, (model, options) in _LARGE.items():
        run = measure.compile_command(f"models/{model}", {"target": "sn10", **_BF16, **options})
        summary = run.result
        yield [
            title,
            str(options.get("overrides", {}).get("sockets", 1)),
            format_seconds(summary["step_seconds"]),
            f"{summary['utilization']:.0%}",
            summary["bottleneck"],
            f"{summary['plan']['sections']:,}",
            format_bytes(summary["dram_peak_bytes"]),
            f"{run.cpu_seconds:.0f}",
        ]


def goals() -> Iterator[list[str]]:
    from dojoc.api import compile_source, open_source
    from dojoc.options import Options
    from dojort.rdu.program import RduProgram

    yield ["Case", "Modelled step", "Share of peak", "Goal", "Any program", "Its cuts and homes", "Its tiles too"]
    mlp = {"size": "large", "batch": 1024, "loss": True}
    cases: list[tuple[str, str, dict[str, Any] | None, dict[str, Any], float]] = [
        ("ResNet-50, batch 1", str(real_models.onnx_file("resnet50")), None, {}, 0.3),
        ("Large MLP training, batch 1,024", "models/mlp.py:mlp", mlp, {"train": "sgd"}, 0.25),
    ]
    for title, model, args, keywords, goal in cases:
        options = Options.from_keywords(target="sn10", **_BF16, **keywords)
        program = compile_source(open_source(model, options, args=args), options)
        assert isinstance(program, RduProgram)
        timing, facts, machine = program.timing, program.code.facts, program.code.machine
        at_peak = facts.flops / machine.peak_flops(facts.precision)
        starting = timing.start_seconds * len(timing.times)
        moving = sum(time.memory_bytes["ddr"] for time in timing.times) / machine.dram_rate
        with_homes = starting + max(at_peak, moving)
        bounds = facts.bound_seconds, with_homes, max(with_homes, timing.seconds * (1 - facts.solver_gap))
        shares = [f"{at_peak / seconds:.1%}" for seconds in (timing.seconds, *bounds)]
        yield [title, format_seconds(timing.seconds), shares[0], f"{goal:.0%}", *shares[1:]]


def decoding() -> str:
    """Prabhakar et al., MICRO 2024."""
    summary = measure.compile_command("models/llama.py:decode", {**_BF16, **_DECODING}).result
    limits = list(summary["seconds_by_limit"].items())[:3]
    waits = ", ".join(f"{limit} {seconds / summary['step_seconds']:.0%}" for limit, seconds in limits)
    row = comparison.Row("Llama 3.1 8B, 16 sockets", 1042, 1 / summary["step_seconds"], {"The step waits on": waits})
    return comparison.table([row], "tokens/s")


def gemm() -> str:
    """Peng et al., ICPE 2024 Companion, Figure 2b."""
    import torch

    import dojoc

    class Matmul(torch.nn.Module):
        def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return left @ right

    rows = []
    for side, measured in {128: 0.17, 512: 3.0, 1024: 9.2, 2048: 20.1, 4096: 40.9, 8192: 30.8}.items():
        operands = tuple(torch.empty(side, side, device="meta") for _ in range(2))
        summary = dojoc.compile(Matmul(), operands, target="sn10", **_BF16).summary()
        rows.append(
            comparison.Row(f"N = {side}", measured * 1e3, round(summary["flops"] / summary["step_seconds"] / 1e9))
        )
    return comparison.table(rows, "GFLOP/s")


def gpt() -> str:
    """DABench-LLM's device times, with the vendor's o3 beside `auto` and o0 beside `temporal`."""
    rows = []
    for mapping, by_layers in {"auto": {1: 314, 12: 1088}, "temporal": {1: 819, 12: 3584}}.items():
        for layers, measured in by_layers.items():
            args = {"size": "xl", "layers": layers, "batch": 16, "loss": True}
            options = {"target": "sn30", "slice": "2x2", "train": "adamw", "mapping": mapping, "args": args}
            summary = measure.compile_command("models/gpt.py:gpt", {**_BF16, **options}).result
            case = f"{layers} layer{'s' * (layers > 1)}, `{mapping}`"
            rows.append(comparison.Row(case, measured, summary["step_seconds"] * 1e3))
    return comparison.table(rows, "ms")


TABLES: dict[str, Callable[[], Iterator[list[str]]]] = {
    "Values": values,
    "Mappings": mappings,
    "Large models": large_models,
    "Goals": goals,
}


def main() -> None:
    for title in chosen(TABLES, __doc__):
        header, *rows = TABLES[title]()
        print(f"{title}\n{(text := pages.table(header, rows))}", flush=True)
        pages.write_results("rdu", text, title)


if __name__ == "__main__":
    main()

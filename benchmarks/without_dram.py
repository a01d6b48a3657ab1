"""Rewrites results/without_dram.md: `wse-2` and `gc200` beside measurements. Name parts to redo only those."""

from __future__ import annotations

import sys
from typing import Any

from benchmarks import measure, pages
from benchmarks.comparison import Row, table
from benchmarks.generation import CONFIGS
from benchmarks.parts import chosen
from dojort.machine.load import load_machine

_PROMPT, _NEW = 4096, 128
_DEPTH = 256  # Of each step of a square product


def llama() -> str:
    flags = ("-t", "wse-2", "--precision=fp16", f"--prompt-tokens={_PROMPT}", f"--new-tokens={_NEW}", "--json")
    run = measure.process(sys.executable, "-m", "dojoc", "generate", str(CONFIGS / "llama-3-8b.json"), *flags)

    def rate(case: str, measured: float, tokens: int, *steps: tuple[str, int]) -> Row:
        usual, cautious = (
            tokens / sum(run.result[name][key] * count for name, count in steps)
            for key in ("step_seconds", "cautious_seconds")
        )
        used = ", ".join(f"{run.result[name]['cores_used']:,}" for name, _ in steps)
        return Row(case, measured, usual, {"Cautious": cautious, "Cores that dojoc uses": used})

    rows = [
        rate("Prefill, measured on 720 x 720 cores", 27686.5, _PROMPT, ("prefill", 1)),
        rate("Decode, on 660 x 660", 2243.3, 1, ("decode", 1)),
        rate(
            "New tokens over the request, on 660 x 660 and 360 x 360", 604.4, _NEW, ("prefill", 1), ("decode", _NEW - 1)
        ),
    ]
    host = f"{run.cpu_seconds:.0f} CPU seconds and {run.peak_bytes / 1e9:.1f} GB"
    return (
        f"{table(rows, 'tokens/s')}\n\nThe command took **{host}** for both programs. The goal is 120 and 4 for each."
    )


def _product_us(target: str, precision: str, rows: int, side: int) -> float:
    """All in SRAM. The mesh's columns divide the result's, and its rows divide A's rows or, of a vector, its length."""
    import onnx.parser

    import dojoc

    signature = f"product (float[{rows}, {side}] A, float[{side}, {side}] B) => (float[{rows}, {side}] C)"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {signature} {{ C = MatMul(A, B) }}')
    options: dict[str, Any] = {"target": target, "precision": precision, "weights": False}
    small = {"die.rows": 1, "die.columns": 1}  # Only for the form of a plan
    plan = dojoc.compile(model, **options, overrides=small, strategy="greedy").code.plan
    (stage,), die = plan["stages"], load_machine(target).die
    (product,) = stage["ops"].values()
    stage.update(rows=die.rows, columns=die.columns, mesh=[die.rows, die.columns], sram_inputs=["A", "B"])
    y, trips = ([1, 1, die.rows], 1) if rows == 1 else ([die.rows, 1, 1], side // _DEPTH)
    cuts = {"y": y, "x": [1, die.columns, 1], "trips": [1, 1, trips]}
    product.update({key: each[-len(product["sizes"]) :] for key, each in cuts.items()}, home="sram", outer=[])
    return 1e6 * float(dojoc.compile(model, **options, plan=plan).summary()["step_seconds"])


def products() -> str:
    rows = [
        Row(f"`wse-2`, fp16, 1 x {side:,} x {side:,}", measured, _product_us("wse-2", "fp16", 1, side))
        for side, measured in {16384: 1.2, 32768: 2.03}.items()
    ]
    measured = 2 * 3584**3 / 43.3e6  # It is published as 43.3 TFLOP/s.
    return table([*rows, Row("`gc200`, fp32, 3,584 cubed", measured, _product_us("gc200", "fp32", 3584, 3584))], "us")


def main() -> None:
    parts = {"llama": llama, "products": products}
    for name in chosen(parts, __doc__):
        print(text := parts[name](), flush=True)
        pages.replace_part("without_dram", name, text)


if __name__ == "__main__":
    main()

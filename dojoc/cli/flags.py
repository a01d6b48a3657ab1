"""The flags that commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dojoc.cli.parsers import length, python_value, rectangle, shape, target_value, two_numbers
from dojoc.schedules import SCHEDULES
from dojort.errors import OptionError

if TYPE_CHECKING:
    from dojoc.options import Options

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# Whoever opens the file says what is wrong with it, so that it is a refusal and not wrong usage.
PATH = click.Path(path_type=Path, readable=False)

MODEL_HELP = """MODEL is hf:ORG/NAME, a folder with a config.json or such a file, an .onnx file, a .pt2 file from
torch.export.save, or FILE.py:FUNCTION, where the function returns (module, example_inputs_tuple). The last two can run
code, so use only ones that you trust."""

_OPS = "dojoc.ops"

as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else.")


def path(*names: str, metavar: str, help: str) -> Decorator:
    return click.option(*names, type=PATH, metavar=metavar, help=help)


def inputs(otherwise: str) -> Decorator:
    help = f"Arrays keyed by input name: .npz, .safetensors or NAME.npy. May be repeated. {otherwise}"
    return click.option("--inputs", type=PATH, metavar="IN.npz", multiple=True, help=help)


def _load_operators(context: click.Context, _parameter: click.Parameter, paths: tuple[Path, ...]) -> None:
    from dojoc.cli.streams import stdout_to_stderr
    from dojoc.user_files import load_operators

    context.meta[_OPS] = paths
    for each in () if context.resilient_parsing else paths:
        with stdout_to_stderr():
            load_operators(each)


ops = click.option(
    "--ops",
    type=PATH,
    metavar="FILE.py",
    multiple=True,
    expose_value=False,
    callback=_load_operators,
    help="Run this file, to register its user-defined operators.",
)


def operator_files() -> tuple[Path, ...]:
    """The files that `--ops` has loaded."""
    return click.get_current_context().meta[_OPS]


def checked_options(**keywords: Any) -> Options:
    from dojoc.options import Options

    try:
        return Options.from_keywords(**keywords)
    except OptionError as error:
        raise click.UsageError(str(error)) from None


def _pairs(flag: str, name: str, metavar: str, parse: Callable[[str], Any], help: str, from_right: bool) -> Decorator:
    """A repeatable KEY=VALUE flag, as a dict. A model's own names may hold `=`, so those are split `from_right`."""

    def to_dict(_context: click.Context, _parameter: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
        pairs = {}
        for pair in given:
            key, equals, value = pair.rpartition("=") if from_right else pair.partition("=")
            if not (equals and key.strip()):
                raise click.BadParameter(f"write {metavar}, not {pair!r}")
            try:
                pairs[key.strip()] = parse(value.strip())
            except ValueError as error:
                raise click.BadParameter(f"write {metavar}: {error}") from None
        return pairs

    return click.option(flag, name, metavar=metavar, multiple=True, callback=to_dict, help=help)


overrides = _pairs(
    "--set", "overrides", "KEY=VALUE", target_value, "Change a field of the target: core.sram=512KiB.", False
)

_COMPILE_OPTIONS = [
    click.option("-t", "--target", metavar="NAME_OR_FILE", help="See `dojoc targets`.  [default: dojo-d1]"),
    overrides,
    click.option(
        "--slice", type=rectangle, metavar="WxH", help="Use so many dies, chips or RDU tiles; AxBxC on a 3D torus."
    ),
    click.option("--devices", type=int, metavar="N", help="Use N dies, chips or sockets, in the most compact shape."),
    _pairs("--dim", "dims", "NAME=N", length, "Bind a symbolic dimension.", True),
    _pairs("--shape", "shapes", "INPUT=1x3x224x224", shape, "Fix an input's shape.", True),
    _pairs("--constant", "constants", "INPUT=VALUE", target_value, "Fix an input's value while compiling.", True),
    _pairs("--arg", "args", "NAME=VALUE", python_value, "A keyword for FUNCTION, or a field of a config.", False),
    click.option(
        "--precision",
        type=click.Choice(["fp32", "bf16", "fp16", "cfp8", "fp8"]),
        help="[default: the model's own types]",
    ),
    click.option(
        "--weight-format", type=click.Choice(["int8", "fp8", "int4"]), help="Store the weights rounded so, with scales."
    ),
    click.option(
        "--cache-format", type=click.Choice(["int8", "fp8"]), help="Store a key-value cache rounded so, with scales."
    ),
    click.option(
        "--expert-load", type=float, metavar="F", help="Without weights: the busiest expert's tokens over the mean."
    ),
    click.option(
        "--attention",
        type=click.Choice(["auto", "blockwise", "materialized"]),
        help="`materialized` stores the scores. [default: auto, which is blockwise]",
    ),
    click.option("--train", type=click.Choice(["sgd", "adamw"]), help="Compile one training step, which gives `loss`."),
    click.option("--lr", type=float, help="The learning rate, unless a run gives the input `lr`.  [default: 0.001]"),
    click.option("--momentum", type=float, help="For sgd.  [default: 0]"),
    click.option("--weight-decay", type=float, help="[default: 0 for sgd, 0.01 for adamw]"),
    click.option("--betas", type=two_numbers, metavar="A,B", help="For adamw.  [default: 0.9,0.999]"),
    click.option("--eps", type=float, help="For adamw.  [default: 1e-8]"),
    click.option("--max-grad-norm", type=float, help="Scale the gradients so that their joint norm is at most this."),
    click.option(
        "--loss",
        type=click.Choice(["cross-entropy", "mse"]),
        help="Add a loss and an input `labels`. Without it the first output is the loss.",
    ),
    click.option("--class-axis", type=int, help="Of cross-entropy's logits. [default: the last, or 1 from rank 4]"),
    click.option("--steps", type=int, metavar="N", help="The length of a run, whose time and cost the summary adds."),
    click.option(
        "--strategy",
        type=click.Choice(["auto", "data", "tensor", "greedy"]),
        help="auto is the optimiser, and the default; the others are baselines.",
    ),
    click.option("--replicas", type=int, metavar="N", help="Pin the number of data-parallel replicas."),
    click.option("--stages", type=int, metavar="N", help="Pin the number of pipeline stages."),
    click.option("--microbatches", type=int, metavar="N", help="Pin the number of micro-batches in a step."),
    click.option(
        "--recompute",
        type=click.Choice(["auto", "none", "all"]),
        help="What training recomputes to save memory.  [default: auto]",
    ),
    click.option("--interleave", type=int, metavar="N", help="Pin the chunks of layers on each pipeline stage."),
    click.option(
        "--schedule",
        type=click.Choice(["auto", *SCHEDULES]),
        help="The order of a pipeline's forward and backward passes.  [default: auto]",
    ),
    click.option(
        "--shard-state",
        type=click.Choice(["auto", "none", "optimizer", "all"]),
        help="What replicas divide: the optimizer's state (ZeRO-1), or weights and gradients too (FSDP).  "
        "[default: auto]",
    ),
    click.option(
        "--mapping",
        type=click.Choice(["auto", "spatial", "temporal"]),
        help="On PCU/PMU targets: as many ops at once as fit, one at a time, or the fastest mix.  [default: auto]",
    ),
    path("--plan", metavar="FILE.json", help="Pin every decision to those of a saved plan."),
    click.option(
        "--time-limit",
        type=float,
        metavar="SECONDS",
        help="Search effort, converted to deterministic work.  [default: 30]",
    ),
    ops,
    path("--dump-ir", metavar="FOLDER", help="Write the graph there after each pass."),
]


def compile_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in reversed(_COMPILE_OPTIONS):
        command = option(command)
    return command

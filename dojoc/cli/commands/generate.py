"""`dojoc generate`."""

from __future__ import annotations

from typing import Any

import click

from dojoc.cli import flags
from dojoc.cli.progress import interruptible, working
from dojoc.cli.streams import print_json, print_lines
from dojort.errors import OptionError


@click.command("generate", epilog="MODEL is hf:ORG/NAME, a folder with a config.json, or such a file.")
@click.argument("model")
@click.option("--batch", type=int, default=1, metavar="N", help="Users who are served together.  [default: 1]")
@click.option("--prompt-tokens", type=int, metavar="N", help="Time a prompt of that length. No weights are read.")
@click.option("--prompt", metavar="TEXT", help="Also run the programs on this text, greedily.")
@click.option("--new-tokens", type=int, required=True, metavar="N", help="The length of each answer.")
@flags.compile_options
@click.option("--no-weights", is_flag=True, help="Timing only, as --prompt-tokens is anyway.")
@flags.as_json
def command(
    model: str,
    batch: int,
    prompt_tokens: int | None,
    prompt: str | None,
    new_tokens: int,
    args: dict[str, Any],
    no_weights: bool,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Time a language model's first token and those that follow."""
    with working():
        from dojoc.generation.generate import check_request, generate
        from dojoc.report.generation import generation_lines

        keywords["weights"] = not no_weights
        request: dict[str, Any] = {"batch": batch, "prompt_tokens": prompt_tokens, "new_tokens": new_tokens}
        options = flags.checked_options(**keywords)
        try:
            check_request(options, prompt=prompt, **request)
        except OptionError as error:
            raise click.UsageError(str(error)) from None
        result = interruptible(lambda: generate(model, prompt=prompt, args=args, **request, **keywords))
    if as_json:
        print_json(result)
    else:
        print_lines(generation_lines(result, options.machine()))

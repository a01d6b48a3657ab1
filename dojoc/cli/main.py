"""The `dojoc` command."""

from __future__ import annotations

import atexit
import gc
from importlib import import_module
from pkgutil import iter_modules

import click

from dojoc.cli import commands
from dojoc.cli.refusals import RefusingGroup
from dojort.collecting import rare_collections


@click.group(cls=RefusingGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="dojoc", message="dojoc %(version)s")
@click.option("--debug", is_flag=True, help="Show Python's traceback for any error.")
def main(debug: bool) -> None:
    """Compile ONNX and PyTorch models into per-core programs for spatial dataflow machines, and run them."""
    click.get_current_context().with_resource(rare_collections())  # Importing PyTorch alone makes a million objects,
    atexit.register(gc.freeze)  # which Python would search for cycles several more times as it ends.


for module in iter_modules(commands.__path__):
    main.add_command(import_module(f"{commands.__name__}.{module.name}").command)

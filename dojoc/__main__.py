"""`python -m dojoc`."""

from dojoc.cli.main import main

main(prog_name="dojoc")

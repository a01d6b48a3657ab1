"""Runs the commands that the docs show, and rewrites the lines shown under them from their real output.

python -m benchmarks.transcripts [PAGE.md...]

In a `console` block, each `$ command` is followed by some lines of its output, in order. A `toml` block whose first
line is `# NAME.toml` is written to that file. A page's commands share a new folder, with `examples` and `models`.
"""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Sequence
from contextlib import chdir
from difflib import SequenceMatcher
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

import numpy as np
from click.testing import CliRunner
from scipy.optimize import linear_sum_assignment

from benchmarks.measure import ROOT
from dojoc.cli.main import main as dojoc
from dojort.files import replacing

_BLOCK = re.compile(r"(?ms)^```(console|toml)\n(.*?)^```$")
_COMMAND = re.compile(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)")
_LEAST_LIKENESS = 0.4  # Below it, a shown line has gone from the output, and the prose about it needs an editor.


def pages_with_transcripts() -> list[Path]:
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    return [page for page in pages if "```console" in page.read_text("utf-8")]


def refreshed(text: str) -> str:
    """The page with each shown line replaced by its like in the real output. A page that is true stays as it is."""

    def command(found: re.Match[str]) -> str:
        shown = found[2].splitlines()
        real = _output(found[1].replace("\\\n", " "), is_refusal=found[2].startswith("Error: "))
        return "".join(f"{line}\n" for line in [f"$ {found[1]}", *likes_of(shown, real)])

    def block(found: re.Match[str]) -> str:
        if found[1] == "console":
            return f"```console\n{_COMMAND.sub(command, found[2])}```"
        if name := re.match(r"# ([\w-]+\.toml)\n", found[2]):
            Path(name[1]).write_text(found[2], "utf-8")
        return found[0]

    with TemporaryDirectory() as folder, chdir(folder):
        for name in ("examples", "models"):
            Path(name).symlink_to(ROOT / name)
        return _BLOCK.sub(block, text)


def likes_of(shown: Sequence[str], real: Sequence[str]) -> list[str]:
    """A real line for each shown one, in the output's order. Words decide, since it is the figures that move."""
    remaining = iter(real)
    if all(line in remaining for line in shown):
        return list(shown)

    def likeness(view: Callable[[str], str]) -> np.ndarray:
        return np.array([[SequenceMatcher(None, view(a), view(b), False).ratio() for b in real] for a in shown])

    words = likeness(lambda line: " ".join(re.sub(r"\d[\d.,]*", "0", line).split()))
    chosen = dict(zip(*linear_sum_assignment(words + likeness(str) / 10, maximize=True)))
    for number, line in enumerate(shown):
        if number not in chosen or words[number, chosen[number]] < _LEAST_LIKENESS:
            raise LookupError("\n".join([f"no line is like {line!r} in:", *real]))
    return [real[number] for number in sorted(chosen.values())]


def _output(command: str, is_refusal: bool) -> list[str]:
    """dojoc runs in this process, which then imports PyTorch only once."""
    program, *arguments = shlex.split(command, comments=True)
    if program == "dojoc":
        result = CliRunner().invoke(dojoc, arguments, catch_exceptions=False)
        status, out, err = result.exit_code, result.stdout, result.stderr
    else:
        installed = which(program, path=sysconfig.get_path("scripts")) or program
        done = subprocess.run([installed, *arguments], capture_output=True, text=True)
        status, out, err = done.returncode, done.stdout, done.stderr
    if status != is_refusal:
        raise RuntimeError(f"`{command}` ended with status {status}:\n{out}{err}")
    return [line.rstrip() for line in (err if is_refusal else out).splitlines()]


def main() -> None:
    for page in list(map(Path, sys.argv[1:])) or pages_with_transcripts():
        old = page.read_text("utf-8")
        if (new := refreshed(old)) != old:
            with replacing(page) as draft:
                draft.write_text(new, "utf-8")
        print(f"{page.name}: {'unchanged' if new == old else 'rewritten; see that its prose still holds'}")


if __name__ == "__main__":
    main()

"""Runs dojoc, Stream and ZigZag on the ResNet-18 that ZigZag ships, and rewrites results/peers.md.

Each peer is installed from PyPI into an environment of its own.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks import measure, pages


@dataclass(frozen=True)
class Peer:
    title: str
    package: str
    requirements: tuple[str, ...]
    machine: str
    # Given `inputs` (the package's folder of examples) and `model`, it sets `cycles`.
    script: str


_ZIGZAG = Peer(
    "ZigZag 3.10.0",
    "zigzag",
    ("zigzag-dse==3.10.0",),
    "Its `tpu_like`: 1 core",
    "cycles = zigzag.api.get_hardware_performance_zigzag("
    "model, inputs + '/hardware/tpu_like.yaml', inputs + '/mapping/tpu_like.yaml', dump_folder='out')[1]",
)
_STREAM = Peer(
    "Stream 2.1.1",
    "stream",
    ("stream-dse==2.1.1", "six"),  # It imports six without asking for it.
    "Its `tpu_like_quad_core`: 4 cores",
    "cycles = stream.api.evaluate_mapping(inputs + '/examples/hardware/tpu_like_quad_core.yaml', model, 'out').cycles",
)
_HEADER = ("Tool", "Machine", "Its modelled result", "CPU s", "Wall s", "Memory, GB")


def environment(folder: Path, package: str, requirements: Sequence[str], python: str = sys.executable) -> Path:
    """The interpreter of a virtual environment in `folder`, which is made unless it has the package."""
    interpreter = folder / "bin" / "python"
    if not any(folder.glob(f"lib/*/site-packages/{package}")):
        subprocess.run([python, "-m", "venv", folder], check=True)
        subprocess.run([interpreter, "-m", "pip", "install", "-q", *requirements], check=True)
    return interpreter


def installed(peer: Peer, folder: Path, python: str) -> Path:
    """Its folder of examples."""
    environment(folder / peer.package, peer.package, peer.requirements, python)
    return next(folder.glob(f"{peer.package}/lib/*/site-packages/{peer.package}/inputs"))


def rows(folder: Path, python: str) -> Iterator[Sequence[str]]:
    model = str(installed(_ZIGZAG, folder, python) / "workload" / "resnet18.onnx")
    with tempfile.TemporaryDirectory() as work:
        ours = measure.compile_command(model, {"weights": False})
        step = f"{ours.result['step_seconds'] * 1e6:,.0f} µs"
        yield "dojoc", f"`dojo-d1`: {ours.result['cores']} cores", step, *_costs(ours)
        for peer in (_STREAM, _ZIGZAG):
            script = (
                f"import sys, {peer.package}.api; inputs, model = sys.argv[1:]; {peer.script}; print(); print(cycles)"
            )
            interpreter, inputs = folder / peer.package / "bin" / "python", installed(peer, folder, python)
            command = (str(interpreter), "-I", "-c", script, str(inputs), model)
            theirs = measure.process(*command, parse=lambda printed: float(printed.split()[-1]), folder=Path(work))
            yield peer.title, peer.machine, f"{theirs.result:,.0f} cycles", *_costs(theirs)


def _costs(measured: measure.Measured) -> tuple[str, ...]:
    return f"{measured.cpu_seconds:.1f}", f"{measured.seconds:.1f}", f"{measured.peak_bytes / 1e9:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", default="python3.12", help="For the peers; Stream needs 3.12. Default: python3.12")
    parser.add_argument("--folder", type=Path, default=measure.ROOT / "build" / "peers", help="For the environments")
    args = parser.parse_args()
    print(text := pages.table(_HEADER, rows(args.folder.resolve(), args.python)))
    pages.write_results("peers", text)


if __name__ == "__main__":
    main()

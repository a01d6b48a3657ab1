"""Rewrites the tables of results/accuracy.md: published measurements beside the modelled figures.

    git clone https://github.com/tenstorrent/tt-npe
    git clone https://github.com/tenstorrent/tt-low-level-documentation
    python -m benchmarks.accuracy \\
        --traces tt-npe/tt_npe/workload/noc_trace_json \\
        --cycles tt-low-level-documentation/data_movement_doc/perf_plots/wormhole_b0/csv

Name some parts to redo only those. The rest of the page stays as it is.

To add a part, write a function that gives a `comparison.table`, list it in PARTS, and put the lines
`<!-- NAME -->` and `<!-- end -->` in the page.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

from benchmarks import pages, rdu, tpu, wormhole
from dojort import DojocError

# By name: what makes its Markdown, and the folder that this takes, if any
PARTS: dict[str, tuple[Callable[..., str], str | None]] = {
    "traces": (wormhole.traces, "traces"),
    "held-out": (wormhole.held_out, "traces"),
    "cycles": (wormhole.cycle_counts, "cycles"),
    "channel": (wormhole.one_channel, None),
    "gemm": (wormhole.gemm, None),
    "narrow-gemm": (wormhole.narrow_gemm, None),
    "resnet": (tpu.resnet, None),
    "resnet-pod": (tpu.resnet_pod, None),
    "gpt": (tpu.gpt, None),
    "v3-over-v2": (tpu.v3_over_v2, None),
    "rdu-decoding": (rdu.decoding, None),
    "rdu-gemm": (rdu.gemm, None),
    "rdu-gpt": (rdu.gpt, None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}. Default: all")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="tt-npe's traces")
    parser.add_argument("--cycles", type=Path, metavar="FOLDER", help="Tenstorrent's cycle counts, as CSV files")
    chosen = parser.parse_args()
    names = chosen.parts or list(PARTS)
    for name in names:
        if name not in PARTS:
            parser.error(f"there is no part {name!r}")
        if (folder := PARTS[name][1]) and not getattr(chosen, folder):
            parser.error(f"the part {name!r} needs --{folder}; --help says what to clone")
    for name in names:
        make, folder = PARTS[name]
        try:
            markdown = make(getattr(chosen, folder)) if folder else make()
        except (OSError, DojocError) as error:
            parser.exit(1, f"{name}: {error}\n")
        print(f"{name}\n{markdown}\n", flush=True)
        pages.replace_part("accuracy", name, markdown)


if __name__ == "__main__":
    main()

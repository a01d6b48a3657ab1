"""Small machines, on which every awkward case appears within a few cores."""

import numpy as np

# Without these overheads the planner spreads even tiny ops.
EAGER = {"core.issue_cycles": 0, "noc.setup_cycles": 0, "core.vector_lanes": 1, "dram.latency": 0}


def small(columns=4, rows=3, dead=(), **fields):
    """Overrides for `dojo-d1`. Write `core__sram=...` for `core.sram`."""
    die = {"die.columns": columns, "die.rows": rows, "die.dead": list(dead)}
    return die | EAGER | {key.replace("__", "."): value for key, value in fields.items()}


def random_machine(seed):
    rng = np.random.default_rng(seed)
    columns, rows = (int(n) for n in rng.integers(1, 6, 2))
    dead = [[int(rng.integers(columns)), int(rng.integers(rows))]] * (columns * rows > 2)
    sram = int(rng.choice([2048, 4096, 65536]))
    return small(columns, rows, dead, core__sram=sram, tile__rows=int(rng.integers(1, 3)))

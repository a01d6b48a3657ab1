"""Small machines, on which every awkward case appears within a few cores."""

import numpy as np

from tests.rdu.support import SMALL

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


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _die(rng, most_columns, most_rows):
    columns, rows = (int(rng.integers(1, most + 1, 2).max()) for most in (most_columns, most_rows))
    dead = {(int(rng.integers(columns)), int(rng.integers(rows))) for _ in range(min(_pick(rng, 0, 1, 2), columns - 1))}
    return {"die.columns": columns, "die.rows": rows, "die.dead": sorted(map(list, dead))}


def _cores(rng):
    """Half keep their target's own widths and latencies. The rest shrink them, so that tiny ops are worth spreading."""
    if rng.random() < 0.5:
        return {}
    return {
        "core.issue_cycles": _pick(rng, 4, 16),
        "core.launch_cycles": 0,
        "core.vector_lanes": _pick(rng, 1, 2, 4),
        "noc.setup_cycles": _pick(rng, 0, 8),
        "noc.hop_cycles": 1,
        "noc.packet": _pick(rng, 16, 64),
        "noc.bandwidth": _pick(rng, 16e9, 128e9),
        "die.edge_latency": _pick(rng, 2e-9, 1e-8),
        "tile.edge_latency": 2e-8,
        "dram.latency": _pick(rng, 0, 3e-8),
    }


def _one_die(rng):
    return "dojo-d1", _die(rng, 4, 5) | _cores(rng)


def _several_dies(rng):
    columns, rows = _pick(rng, (1, 2), (2, 1), (2, 2), (1, 3))
    tiles = {"tile.columns": columns, "tile.rows": 1, "system.rows": rows}
    dies = _pick(rng, tiles, {"tile.columns": columns, "tile.rows": rows})
    return "dojo-d1", _die(rng, 2, 2) | dies | {"dram.sides": _pick(rng, 1, 2)} | _cores(rng)


def _torus(rng):
    chips = {
        "tile.columns": _pick(rng, 1, 2, 3),
        "tile.rows": _pick(rng, 1, 2, 3, 4),
        "system.wrap": rng.random() < 0.8,
    }
    arrays = _pick(rng, {}, {"matrix.columns": 8, "matrix.depth": 8, "matrix.weight_load_cycles": 8})
    return _pick(rng, "tpu-v2", "tpu-v3"), chips | arrays | _cores(rng)


def _network(rng):
    if rng.random() < 0.5:
        nodes = {"tile.rows": _pick(rng, 2, 3, 4), "system.columns": _pick(rng, 1, 2, 3)}
        kernels = {
            "core.kernel_cycles": _pick(rng, 0, 20, 200),
            "matrix.rows": 4,
            "matrix.columns": 4,
            "matrix.units": 1,
        }
        return "dgx-a100", nodes | kernels | _cores(rng)
    sides = _pick(rng, (2, 2, 2), (3, 1, 2), (1, 2, 4), (2, 3, 1))
    chips = {"system.slice": sides, "tile.block": _pick(rng, 1, 1, 4), "system.columns": _pick(rng, 1, 1, 2)}
    return "tpu-v4", chips | {"matrix.columns": 8, "matrix.depth": 8, "matrix.weight_load_cycles": 8} | _cores(rng)


def _wormhole(rng):
    return "wormhole", _die(rng, 4, 4) | _cores(rng)


def _rdu(rng):
    """A quarter keep their target's own widths and latencies."""
    columns, rows = _pick(rng, 2, 3, 4, 6), _pick(rng, 2, 3, 4)
    dead = [[int(rng.integers(columns)), int(rng.integers(rows))]] * _pick(rng, 0, 0, 1)
    tiles = {"socket.columns": _pick(rng, 1, 2), "socket.rows": _pick(rng, 1, 2), "sockets": _pick(rng, 1, 1, 2, 3)}
    rates = {"socket.reconfiguration": _pick(rng, 1e-8, 1e-7, 1e-6), "dram.bandwidth": _pick(rng, 1e9, 1e10, 1e11)}
    narrow = SMALL | {"noc.bandwidth": _pick(rng, 1e10, 8e10), "socket.bandwidth": _pick(rng, 4e9, 64e9)}
    narrow |= _pick(rng, {}, {}, {"pmu.bandwidth": 3e10})
    die = {"die.columns": columns, "die.rows": rows, "die.dead": dead}
    return _pick(rng, "sn10", "sn40l"), _pick(rng, {}, narrow, narrow, narrow) | die | tiles | rates


# Each draws a target and its overrides, but for the SRAM, which is drawn to suit the graph.
# To test another kind of machine, add a function here.
FAMILIES = {
    "one die": _one_die,
    "several dies": _several_dies,
    "torus": _torus,
    "network": _network,
    "wormhole": _wormhole,
    "RDU": _rdu,
}

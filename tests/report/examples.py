"""Programs and descriptions that the report's tests share."""

from functools import cache

import numpy as np

import dojoc
import dojort
from dojoc.report import description as d
from dojoc.report.describe import describe
from dojort.program.figures import energy_figures, speed_figures
from tests.dojort.programs import EXAMPLES, compiled
from tests.frontend.onnx.models import normal, parse
from tests.paths import VERSION_1
from tests.rdu.support import residual_mlp, small

HOSTILE_NAMES = [
    "</script><script>document.title = 'ran'</script><!--",
    "<img src=x onerror=\"document.title = 'ran'\">",
    '=HYPERLINK("a","b");{{ 7 * 7 }}',
    "\u5377\u79ef\x1b[2J\n__proto__",
]
TRAINING = VERSION_1 / "step.dojo"


def chain(names, batch=8, width=24):
    nodes = " ".join(f"x{at + 1} = MatMul(x{at}, w{at})" for at in range(len(names)))
    text = f"g (float[{batch}, {width}] x0) => (float[{batch}, {width}] x{len(names)}) {{ {nodes} }}"
    model = parse(text, **{f"w{at}": normal(width, width) + at for at in range(len(names))})
    for node, name in zip(model.graph.node, names):
        node.name = name
    return model


def transformer(layers=2, **options):
    """A training step. No name says what its node is."""
    blocks = "".join(
        f"""["/encoder/layer.{n}/first"] n{n} = LayerNormalization(x{n}, g{n})
        ["/encoder/layer.{n}/attention_norm/scale"] m{n} = LayerNormalization(n{n}, h{n})
        ["/encoder/layer.{n}/mix/in"] q{n} = MatMul(m{n}, u{n}) t{n} = Transpose<perm=[0, 2, 1]>(q{n})
        ["/encoder/layer.{n}/mix/a"] s{n} = MatMul(q{n}, t{n}) ["/encoder/layer.{n}/mix/b"] p{n} = Softmax(s{n})
        ["/encoder/layer.{n}/mix/c"] a{n} = MatMul(p{n}, q{n}) ["/encoder/layer.{n}/mix/out"] o{n} = MatMul(a{n}, v{n})
        r{n} = Tanh(o{n}) ["/encoder/layer.{n}/dense"] x{n + 1} = MatMul(r{n}, w{n}) """
        for n in range(layers)
    )
    weights = {f"{name}{n}": normal(8, 8) + n for name in "uvw" for n in range(layers)}
    weights |= {f"{name}{n}": normal(8) + n for name in "gh" for n in range(layers)}
    model = parse(f"g (float[4, 6, 8] x0) => (float[4, 6, 8] x{layers}) {{ {blocks} }}", **weights)
    return dojoc.compile(model, train="sgd", loss="mse", strategy="greedy", weights=False, **options)


_PROGRAMS = {name: lambda name=name: compiled(name)[0] for name in EXAMPLES} | {
    "training": lambda: dojort.load(TRAINING),
    "torus": lambda: dojoc.compile(chain("ab", 512, 512), target="tpu-v2", slice=(16, 1), precision="bf16"),
    "wormhole": lambda: dojoc.compile(chain("ab", 64, 64), target="wormhole"),
    "hostile": lambda: dojoc.compile(chain(HOSTILE_NAMES), overrides={"die.columns": 3, "die.rows": 2}),
    "empty": lambda: dojoc.compile(parse("g (float[4] x) => (float[4] x) { }")),
}
NAMES = list(_PROGRAMS)
_RDU_PROGRAMS = {
    "rdu": lambda: dojoc.compile(residual_mlp()[0], **small(), mapping="spatial"),
    "rdu sockets": lambda: dojoc.compile(residual_mlp()[0], **small("sn40l", sockets=2), mapping="temporal"),
    "rdu training": lambda: dojoc.compile(chain("ab"), **small(), mapping="spatial", train="sgd", loss="mse"),
    "rdu empty": lambda: dojoc.compile(parse("g (float[4] x) => (float[4] x) { }"), **small()),
}
RDU_NAMES = list(_RDU_PROGRAMS)
_TRANSFORMERS = {
    "transformer": lambda: transformer(overrides={"die.columns": 3, "die.rows": 3}, stages=1, replicas=1),
    "three stages": lambda: transformer(
        3, overrides={"die.columns": 2, "die.rows": 3}, stages=3, replicas=1, microbatches=2
    ),
    "rdu transformer": lambda: transformer(1, **small()),
}


@cache
def described(name):
    program = (_PROGRAMS | _RDU_PROGRAMS | _TRANSFORMERS)[name]()
    return program, describe(program)


def checkerboard(layers=6, width=12, height=8, lanes=1, runs=1):
    """Made up, for a machine that is not a mesh. In each of two scenes, half of the layers take scattered nodes."""
    rng = np.random.default_rng(0)
    kinds = np.where(np.indices((height, width)).sum(axis=0) % 2, d.Kind.PMU, d.Kind.PCU)
    kinds[:, 0] = kinds[1, 1] = kinds[2, 2] = d.Kind.DEAD
    owners = np.where(kinds <= d.Kind.PMU, rng.integers(4, size=kinds.shape), -1)
    cells = [[d.Patch(owners == owner)] for owner in range(3)]
    seconds, scene = rng.uniform(1e-6, 1e-5, layers), np.arange(layers) * 2 // layers
    salts, amounts = rng.integers(10**6, size=layers), rng.uniform(1e3, 1e6, (layers, 4))

    def layer(at):
        names = [f"/model/block.{at}/mlp/MatMul", f"/model/block.{at}/mlp/Add_{salts[at]}"]
        words = f"section {scene[at]}", "product", f"on {at % 7} PCUs"
        return d.Layer(names, *words, seconds[at], "PCUs", *amounts[at], cells[at % 3], int(scene[at]))

    rows = list(map(layer, range(layers)))
    step = float(seconds.sum()) * runs
    starts, loads = np.cumsum(seconds) - seconds, rng.random(layers)
    slices = [d.Slice(starts[at], seconds[at], at, "PCUs", loads[at]) for at in range(layers)]
    curve = d.Curve("PMUs", 1e6, starts * runs, 1e6 * loads)
    schedule = [d.Run(step / runs * at, step / runs, "section", 0, at) for at in range(runs)]
    scenes = [
        d.Scene(
            f"section {number}",
            [d.Region(f"kernel {at}", each, f"kernel {at}") for at, each in enumerate(cells[number:])],
            [
                d.HeatMap(
                    "Compute",
                    f"Heat in section {number}.",
                    np.where(kinds == d.Kind.PCU, rng.random(kinds.shape), np.nan),
                )
            ],
            [d.Route([(0, 3), (5, 3), (5, 6)], layer=0)],
        )
        for number in range(2)
    ]
    flops = int(sum(row.flops for row in rows))
    summary = (
        {"target": "checkerboard", "cores": 40, "cores_used": 30, "sram_peak_bytes": 1, "sram_bytes": 2}
        | {"dram_bytes": 10**6, "noc_bytes": 10**6, "plan": {"stages": 1}, "seconds_by_phase": None}
        | {"area_mm2": None, "price_dollars": None}
        | speed_figures(step, step, flops, 1e12, 0, {"PCUs": step}, {"compute": step / 2, "links": step, "dram": step})
        | energy_figures(step, flops, {"PCUs": 1e-3})
    )
    return d.Description(
        summary,
        {},
        d.Grid(kinds),
        scenes,
        rows,
        [d.Lane(f"lane {at}", schedule, [curve]) for at in range(lanes)],
        [dict.fromkeys(("compute", "network", "DRAM"), slices)],
        d.Roofline(1e12, 1e10, 1e11, ""),
    )

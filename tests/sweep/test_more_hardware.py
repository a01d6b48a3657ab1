from dataclasses import replace
from itertools import pairwise, permutations

import numpy as np
import pytest

from dojoc.compiler import compile_graph
from dojoc.ir import ops
from dojoc.ir.builder import Builder
from dojoc.ir.interpret import interpret
from dojoc.options import Options
from dojoc.sweep.hardware import amounts_of, is_less
from dojoc.sweep.results import table_lines, write_csv, write_plans
from dojort.dtypes import DType
from dojort.machine.load import load_machine
from tests.sweep.support import InProcess, read_rows, swept


def mlp(batch, *widths):
    builder, rng = Builder(), np.random.default_rng(0)
    x = builder.input("x", (batch, widths[0]), DType.F32)
    for shape in pairwise(widths):
        x = ops.apply("tanh", ops.matmul(x, builder.constant(rng.standard_normal(shape, np.float32) / 4)))
    return builder.finish({"y": x})


class SearchesOnce(InProcess):
    """The search refuses all but the first machine, so every other row has to borrow, however good the search is."""

    has_searched = False

    async def time(self, options, workload):
        if options.plan is None and self.has_searched:
            return {"error": "no plan was found"}
        self.has_searched = True
        return await super().time(options, workload)


DIE = {"die.columns": 3, "die.rows": 4, "die.dead": [[1, 1]]}
SWEEPS = {
    "memory and rates": (["core.sram=4KiB,1MiB", "noc.bandwidth=8GB/s,1TB/s", "dram.bandwidth=1e10,1e12"], {}),
    "die": (["die.columns=3,9", "die.rows=4,7,10"], {}),
    "dead cores": (["die.rows=4,6", "die.dead=[[1,1],[2,0]],[[0,3]],[]"], {}),
    "regions": (["die.rows=4,12"], {"replicas": 2, "stages": 2, "microbatches": 2}),
    "targets": (["target=dojo-d1,dojo-tile,dojo-tray"], {}),
    "slices": (["slice=1x1,2x4,default"], {"target": "tpu-v2", "overrides": {}}),
}


@pytest.mark.parametrize("name", SWEEPS)
def test_a_larger_machine_runs_a_smaller_one_s_plan_as_fast(name, tmp_path):
    graph, (vary, keywords) = mlp(256, 32, 24, 8), SWEEPS[name]
    first, *others = rows = swept(SearchesOnce(graph), tmp_path, *vary, **{"overrides": DIE} | keywords)
    assert all(row.borrowed_from == 1 and row.seconds <= 1.02 * first.seconds for row in others)
    assert [row.summary["cores"] for row in rows] == [row.machine.cores for row in rows]
    assert [row.summary["sram_bytes"] for row in rows] == [row.machine.core.sram for row in rows]

    write_plans(tmp_path, rows)
    feeds = {"x": np.random.default_rng(1).standard_normal((256, 32), np.float32)}
    for number, row in enumerate(rows, 1):
        program = compile_graph(
            graph, Options(target=tmp_path / f"row-{number}.toml", plan=tmp_path / f"row-{number}.json")
        )
        np.testing.assert_allclose(program.run(feeds)["y"], interpret(graph, feeds)["y"], atol=1e-5)
        assert program.summary()["step_seconds"] == row.seconds >= row.summary["bound_seconds"]
        if row.part.system == row.machine.system:  # The same instructions on the same cores of the row's own machine
            live = set(map(tuple, row.machine.die.live_cores().tolist()))
            regions = [region for stage in program.code.stages for region in stage.regions]
            assert {
                ((x + region.x) % row.machine.die.columns, (y + region.y) % row.machine.die.rows)
                for region in regions
                for x, y in region.mesh.table
            } <= live
            whole = type(program)(replace(program.code, machine=row.machine), None).summary()
            for key in ("step_seconds", "peak_flops", "utilization", "energy_joules", "watts"):
                assert row.summary[key] == pytest.approx(whole[key])


def test_more_hardware_is_never_slower(tmp_path):
    vary = ["die.rows=2,7", "slice=1x1,2x2", "core.sram=2KiB,64KiB"]
    rows = swept(InProcess(mlp(4, 16, 16, 8)), tmp_path, *vary, target="dojo-tile", overrides={"die.columns": 3})
    pairs = [(a, b) for a, b in permutations(rows, 2) if is_less(amounts_of(a.machine), amounts_of(b.machine))]
    assert len(pairs) == 19
    assert all(not larger.error and larger.seconds <= 1.02 * smaller.seconds for smaller, larger in pairs)
    assert all(row.seconds <= row.own_seconds for row in rows)


def test_plans_are_not_borrowed_across_options_and_a_slower_row_is_reported(tmp_path):
    rows = swept(SearchesOnce(mlp(8, 8, 8)), tmp_path, "precision=fp32,bf16", "core.sram=8KiB,1MiB", overrides=DIE)
    assert [row.error for row in rows] == ["", "", *["no plan was found"] * 2]
    write_csv(tmp_path / "rows.csv", rows)
    cells = read_rows(tmp_path / "rows.csv")[1]
    assert (cells["borrowed"][:13], cells["own_step_seconds"]) == ("plan of row 1", "")
    assert cells["notes"].endswith("The search failed here: no plan was found")
    # Three regions have a third of the DRAM's rate each on three rows, but only a fifth on five.
    keywords = {"overrides": {"die.columns": 2, "dram.bandwidth": 1e9}, "replicas": 3}
    rows = swept(SearchesOnce(mlp(300, 8, 8)), tmp_path, "die.rows=3,5", **keywords)
    assert rows[1].seconds > 1.02 * rows[0].seconds
    assert "Row 2 has more hardware than row 1, but cannot run its plan as fast." in table_lines(rows)


@pytest.mark.parametrize(
    ("smaller", "larger", "expected"),
    [
        ({"dram.latency": "2us"}, {}, True),
        ({"system.slice": (4, 1)}, {"system.slice": (3, 3)}, False),
        ({"core.sram": 1024}, {"noc.bandwidth": 1e9}, False),
        ({"energy.dram_byte": 0}, {}, False),
        ({"matrix.formats": []}, {"core.sram": "1GB"}, False),
    ],
)
def test_which_machine_is_less(smaller, larger, expected):
    assert is_less(*(amounts_of(load_machine("dojo-tile", each)) for each in (smaller, larger))) == expected

from dojoc.compiler import compile_graph, run_passes
from dojoc.options import Options
from dojoc.sweep import child, reuse
from dojoc.sweep.workload import pack
from tests.machines import small
from tests.sweep.test_more_hardware import mlp

POINTS = [
    Options(overrides=small(**fields), weights=False, **options)
    for fields, options in [
        ({"noc__bandwidth": 1e9}, {}),
        ({"core__sram": 4096}, {}),
        ({"noc__bandwidth": 1e11}, {}),
        ({}, {"precision": "bf16"}),
        ({"core__sram": 4096}, {"replicas": 2}),
    ]
]


def test_points_share_the_passes_and_get_what_a_compile_gives_in_any_order(monkeypatch):
    graph, runs = mlp(16, 24, 40, 8), []
    monkeypatch.setattr(reuse, "run_passes", lambda *arguments: runs.append(1) or run_passes(*arguments))
    alone = [compile_graph(graph, options) for options in POINTS]
    workload = pack(graph, False)["workload"]
    for at in [0, 1, 2, 3, 4, 2, 0]:
        outcome = child.time(POINTS[at], workload)
        assert outcome["plan"] == alone[at].code.plan
        assert outcome["summary"]["step_seconds"] == alone[at].summary()["step_seconds"]
    assert len(runs) == 3

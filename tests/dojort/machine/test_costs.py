import pytest

import dojoc
import dojort
from dojoc.report.summary import summary_lines
from dojort.errors import TargetError
from dojort.machine.load import load_machine, target_names
from dojort.program.figures import hardware_figures
from tests.paths import VERSION_1
from tests.rdu.support import small
from tests.report.examples import chain

TINY = {"die.columns": 2, "die.rows": 2}


def figures(target, **overrides):
    machine = load_machine(target, {key.replace("__", "."): value for key, value in overrides.items()})
    return hardware_figures(machine) | {"idle": machine.energy.core_idle * machine.cores}


@pytest.mark.parametrize(("target", "dies"), [("dojo-d1", 1), ("dojo-tile", 25), ("dojo-exapod", 3000)])
def test_a_dojo_die_has_its_published_area(target, dies):
    assert figures(target)["area_mm2"] / dies == pytest.approx(645, rel=0.01)
    assert figures(target, system__slice=[1, 1])["area_mm2"] == figures("dojo-d1")["area_mm2"]


@pytest.mark.parametrize(
    "change",
    [
        {"core__sram": "2MiB"},
        {"matrix__units": 2},
        {"core__vector_lanes": 32},
        {"core__load_width": 256},
        {"noc__bandwidth": "256GB/s"},
        {"die__edge_bandwidth": "4TB/s"},
        {"die__rows": 21},
        {"dram__size": "64GB"},
        {"dram__bandwidth": "1TB/s"},
    ],
)
def test_added_hardware_is_paid_for(change):
    before, after = figures("dojo-d1"), figures("dojo-d1", **change)
    assert after["idle"] > before["idle"] and after["price_dollars"] > before["price_dollars"]
    assert (after["area_mm2"] > before["area_mm2"]) != next(iter(change)).startswith("dram")


@pytest.mark.parametrize("target", target_names())
def test_sram_draws_power_on_every_target(target):
    assert figures(target, core__sram=64 * load_machine(target).core.sram)["idle"] > 2 * figures(target)["idle"]


def test_a_stated_idle_power_holds_whatever_the_hardware(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "dojo-d1"\n[energy]\ncore_idle = "0.1W"\n')
    assert figures(tmp_path / "mine.toml", core__sram="80MiB")["idle"] == pytest.approx(35.4)
    released = figures(VERSION_1 / "target.toml", core__sram="80MiB")
    assert released == {"area_mm2": None, "price_dollars": None, "idle": figures(VERSION_1 / "target.toml")["idle"]}


def test_a_price_by_area_needs_an_area():
    assert figures("sn40l", price__mm2=10, price__dram_gb=1)["price_dollars"] is None
    assert figures("sn40l", price__die=20_000, sockets=8)["price_dollars"] == 160_000


@pytest.mark.parametrize(
    "change", [{"area__core": -1}, {"price__years": 0}, {"idle__core": "1GB"}, {"area__die": True}]
)
def test_bad_constants_are_refused(change):
    with pytest.raises(TargetError, match=next(iter(change)).replace("__", ".")):
        figures("dojo-d1", **change)


def test_a_run_costs_its_share_of_the_price_and_its_energy(tmp_path):
    overrides = TINY | {"price.years": 2, "price.kwh": 0.5}
    dojoc.compile(chain("a"), overrides=overrides, steps=10**12).save(tmp_path / "a.dojo")
    program = dojort.load(tmp_path / "a.dojo")
    summary = program.summary()
    years, kwh = summary["run_seconds"] / 86_400 / 365.25, summary["watts"] * summary["run_seconds"] / 3.6e6
    assert summary["run_seconds"] == pytest.approx(1e12 * summary["step_seconds"])
    assert summary["run_dollars"] == pytest.approx(summary["price_dollars"] * years / 2 + kwh * 0.5)
    assert summary["dollars_per_step"] * 1e12 == pytest.approx(summary["run_dollars"])
    assert f"takes {summary['run_seconds'] / 86_400:.3g} days" in "\n".join(summary_lines(program))


def test_what_has_no_basis_is_unknown():
    program = dojoc.compile(chain("a"), **small(), steps=10)
    assert [program.summary()[key] for key in ("area_mm2", "dollars_per_step", "run_dollars")] == [None] * 3
    assert "Area unknown; price unknown." in "\n".join(summary_lines(program))

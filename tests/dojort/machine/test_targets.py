import re

import pytest

from dojoc.options import Options
from dojort.errors import OptionError, TargetError
from dojort.machine.load import _field_names, load_machine, target_names, target_text
from dojort.machine.model import Machine
from dojort.machine.rdu import Rdu
from dojort.machine.units import parse_quantity
from tests.paths import ROOT


@pytest.mark.parametrize("name", target_names())
@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_a_saved_target_is_the_same_machine(tmp_path, name, newline, encoding):
    (tmp_path / "mine.toml").write_text(target_text(name), encoding, newline=newline)
    assert load_machine(tmp_path / "mine.toml") == load_machine(name)


@pytest.mark.parametrize(
    ("written", "kind", "value"),
    [
        ("1.25MiB", "size", 1310720),
        ("1.25\N{NO-BREAK SPACE}mib", "size", 1310720),
        ("32 GB", "size", 32e9),
        (4096, "size", 4096),
        ("128 GB/s", "rate", 128e9),
        ("128GBps", "rate", 128e9),
        ("100 Gb/s", "rate", 12.5e9),
        ("1e9", "rate", 1e9),
        ("2ghz", "frequency", 2e9),
        ("2 \N{MICRO SIGN}s", "time", 2e-6),
    ],
)
def test_quantities(written, kind, value):
    assert parse_quantity(written, kind) == pytest.approx(value)


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("core.srma", 1, "did you mean 'core.sram'"),
        ("sram", 1, "did you mean 'core.sram'"),
        ("core.sram", 0, "greater than 0"),
        ("core.sram", "-1MiB", "greater than 0"),
        ("core.sram", True, "1.25MiB"),
        ("core.sram", "1,25MiB", "1.25MiB"),
        ("core.sram", "10Mb", "1.25MiB"),
        ("core.clock", "2GB", "2GHz"),
        ("core.clock", float("nan"), "2GHz"),
        ("noc.bandwidth", "128gb/s", "ambiguous"),
        ("die.columns", True, "whole number"),
        ("die.columns", 0, "greater than 0"),
        ("die.rows", 2.5, "integer"),
        ("die.rows", float("inf"), "finite"),
        ("die.rows", 10**6, "limited"),
        ("die.dead", [[18, 0]], "outside"),
        ("die.dead", [1, 2], "tuple"),
        ("dram.sides", True, "whole number"),
    ],
)
def test_a_bad_field_is_named(key, value, words):
    with pytest.raises(TargetError) as refusal:
        load_machine("dojo-d1", {key: value})
    assert key in str(refusal.value) and words in str(refusal.value)


def test_extends_a_built_in_or_a_file_beside_it(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "dojo-d1"\n[die]\ncolumns = 4\nrows = 4')
    (tmp_path / "mine.toml").write_text('extends = "base.toml"\ncore.sram = "2 MiB"')
    machine = load_machine(tmp_path / "mine.toml")
    assert (machine.name, machine.cores, machine.core.sram, machine.core.clock) == ("mine", 15, 2**21, 2e9)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b'extends = "mine.toml"', "extends itself"),
        (b'extend = "dojo-d1"', "did you mean 'extends'"),
        (b'extends = "dojo-d2"', "dojo-tile"),
        (b"core.sram = 1MiB", "need quotes"),
        (b'core.sram = "1MiB"', 'extends = "dojo-d1"'),
        (b"format = 2", "Upgrade"),
        (b"format = 0", "format: Input should be 1, not 0"),
        (b'format = "1"', "format: Input should be 1, not '1'"),
        (b"```toml\nformat = 1\n```", "The line is '```toml'.$"),
        ('core.sram =\xa0"1MiB"'.encode(), r"=\\xa0.*plain ASCII"),
        ("core.sram = \u201c1MiB\u201d".encode(), r"\\u201c1MiB.*plain ASCII"),
        ("name = 'x'".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_file_says_why(tmp_path, text, words):
    (tmp_path / "mine.toml").write_bytes(text)
    with pytest.raises(TargetError, match=words):
        load_machine(tmp_path / "mine.toml")


def test_the_manual_has_every_field_and_target():
    manual = (ROOT / "docs" / "targets.md").read_text("utf-8")
    assert {*_field_names(Machine), *_field_names(Rdu), *target_names()} - set(
        re.findall(r"`([\w.-]+)`", manual)
    ) == set()


def test_an_editors_backup_is_no_built_in_target(tmp_path, monkeypatch):
    for name in ("mine.toml", "mine.toml~"):
        (tmp_path / name).touch()
    monkeypatch.setattr("dojort.machine.load._BUILT_IN", tmp_path)
    assert target_names() == ["mine"]


@pytest.mark.parametrize(
    ("overrides", "message"), [({"kind": "mesh"}, 'kind must be "rdu"'), ({"extends": "sn10"}, "only a target file")]
)
def test_keys_that_choose_the_machine_are_refused_by_name(overrides, message):
    with pytest.raises(TargetError, match=message):
        load_machine("dojo-d1", overrides)


@pytest.mark.parametrize(
    ("target", "devices", "overrides", "expected"),
    [
        ("tpu-v3", 32, {}, (4, 8)),
        ("tpu-v3", 1024, {}, (32, 32)),
        ("dojo-tray", 25, {}, (5, 5)),
        ("dojo-tray", 120, {}, (12, 10)),
        ("dojo-tile", 8, {"system.dead": [[1, 1]]}, (3, 3)),
    ],
)
def test_devices_lie_in_the_squarest_slice(target, devices, overrides, expected):
    assert Options(target=target, devices=devices, overrides=overrides).machine().system.slice == expected


def test_devices_are_an_rdus_sockets_and_are_refused_where_no_slice_has_so_many():
    assert Options(target="sn10", devices=4).machine().sockets == 4
    with pytest.raises(TargetError, match="--devices 6 or 8"):
        Options(target="dojo-tile", devices=7).machine()
    with pytest.raises(OptionError, match="Leave out one"):
        Options(target="dojo-tile", devices=4, slice=(2, 2)).machine()

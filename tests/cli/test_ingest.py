import pytest

from tests.cli.support import dojoc, fields, refusal


def test_json_and_text():
    result = fields("ingest", "--bytes", "1.7GB", "--hosts", 4, "--loss", "1e-4", "--seed", 7)
    assert result["delivered_bytes"] == 1_700_000_000 and result["retransmitted_packets"] > 0
    assert result["goodput_bytes_per_second"] == pytest.approx(1.7e9 / result["seconds"])
    assert "Modelled time  144.5 ms" in dojoc("ingest", "--bytes", "1.7 GB").stdout


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--bytes", "lots"), ("--bytes", "-1"), ("--bytes", "1e30"), ("--hosts", 0), ("--loss", 1), ("--loss", "nan")],
)
def test_wrong_usage_names_the_flag(flag, value):
    assert flag in refusal("ingest", "--bytes", "1MB", flag, value, status=2)


def test_a_hopeless_link_is_refused():
    assert "lower the loss rate" in refusal("ingest", "--bytes", "1MB", "--loss", 0.9999)

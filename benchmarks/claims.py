"""Rewrites results/claims.md: what the vendors claim, beside the modelled figures. Name parts to redo only those."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

from benchmarks import batch_norm, pages
from benchmarks.parts import chosen
from benchmarks.steps import ONE_REGION, summary
from dojoc.report.text import counted
from dojort.machine.units import format_seconds

Summary = dict[str, Any]

_MARGIN = 1.25  # Within this factor of a claim, a modelled figure agrees with it.
_SGD = {"train": "sgd", "momentum": 0.9}
_V100 = {"target": "dgx-v100", "precision": "fp16"}
_NETWORKS = {"Auto-labelling": "autolabel.py:autolabel", "Occupancy": "occupancy.py:occupancy"}
_LAYERS_OF_1T, _LAYERS_TIMED = 128, 2


@dataclass(frozen=True)
class Claim:
    case: str
    low: float
    high: float
    modelled: float
    basis: str  # The modelled figures that it comes from
    unit: str = ""  # A ratio has none.

    def cells(self) -> list[str]:
        claimed = {self.low: f"{self.low:g}", inf: f"{self.low:g} or more"}.get(self.high)
        margin = 1 if self.high == inf else _MARGIN
        verdict = "No, lower" if self.modelled < self.low / margin else "Yes"
        verdict = "No, higher" if self.modelled > self.high * margin else verdict
        figures = claimed or f"{self.low:g} to {self.high:g}", f"{self.modelled:.3g}"
        return [self.case, *(figure + self.unit for figure in figures), verdict, self.basis]


def _speed(case: str, low: float, high: float, own: Summary, rival: Summary, scale: float = 1) -> Claim:
    """`scale` multiplies the first machine's step."""

    def step(each: Summary, by: float) -> str:
        usual, cautious = (format_seconds(each[key] * by) for key in ("step_seconds", "cautious_seconds"))
        return f"`{each['target']}` {usual} (cautious {cautious}), {each['utilization']:.0%} of peak"

    ratio = rival["step_seconds"] / own["step_seconds"] / scale
    return Claim(case, low, high, ratio, f"{step(own, scale)}; {step(rival, 1)}")


def _data_parallel(target: dict[str, Any], devices: int) -> dict[str, Any]:
    return {**target, **ONE_REGION, "devices": devices, "replicas": devices}


def statistics() -> Iterator[Claim]:
    for title, claimed, devices, target in [("Dojo dies", 5, 25, "dojo-tile"), ("A100s", 150, 24, "dgx-a100")]:
        seconds, sums = batch_norm.exchange(target, devices)
        basis = f"{counted(sums, 'round trip')} over all {devices}"
        yield Claim(f"{devices} {title}", claimed, claimed, seconds * 1e6, basis, " us")


def die() -> Iterator[Claim]:
    for title, model in _NETWORKS.items():
        machines = {"target": "dojo-d1"}, {"target": "dgx-a100", "devices": 1}
        dojo, gpu = (summary(model, {"batch": 2}, **each, **ONE_REGION) for each in machines)
        yield _speed(f"{title}: a die's speed over an A100's", 2, 3, dojo, gpu)


def tile() -> Iterator[Claim]:
    for title, model in _NETWORKS.items():
        machines = {"target": "dojo-tile", **ONE_REGION}, _data_parallel({"target": "dgx-a100"}, 48)
        dojo, gpus = (summary(model, {"batch": 48}, **each) for each in machines)
        yield (speed := _speed(f"{title}: a tile's speed over that of 48 A100s", 1, inf, dojo, gpus))
        for what, claimed, key, shown in [
            ("cost", 4, "price_dollars", "${:,.0f}"),
            ("power", 1.3, "watts", "{:,.0f} W"),
        ]:
            basis = " against ".join(shown.format(each[key]) for each in (dojo, gpus))
            yield Claim(
                f"{title}: for the same {what}", claimed, claimed, speed.modelled * gpus[key] / dojo[key], basis
            )


def tpu() -> Iterator[Claim]:
    for title, chips in [("One chip", 1), ("64 chips", 64)]:
        arguments = {"size": "large", "layers": 2, "batch": 32 * chips, "sequence": 128, "loss": True}
        machines = (_data_parallel(target, chips) for target in ({"target": "tpu-v3"}, _V100))
        own, gpu = (summary("bert.py:bert", arguments, **each, **_SGD) for each in machines)
        yield _speed(title, 1, 1 if chips == 1 else inf, own, gpu)


def trillion() -> Iterator[Claim]:
    parts = _LAYERS_OF_1T // _LAYERS_TIMED
    arguments = {"size": "1T", "layers": _LAYERS_TIMED, "batch": 16, "loss": True}
    sockets = summary("gpt.py:gpt", arguments, target="sn10", devices=8, train="sgd")
    layout = {"devices": 1024 // parts, "replicas": 1, "stages": 1, "microbatches": 16, "strategy": "tensor"}
    gpus = summary("gpt.py:gpt", arguments, **_V100, **layout, train="sgd")
    yield _speed(
        "Eight SN10s' speed over that of 1,024 V100s, if they are to replace them", 1, inf, sockets, gpus, parts
    )


def node() -> Iterator[Claim]:
    arguments = {"size": "13B", "layers": 4, "batch": 32, "loss": True}
    machines = {"target": "sn30", "devices": 8}, _data_parallel({"target": "dgx-a100"}, 8)
    own, gpus = (summary("gpt.py:gpt", arguments, **each, train="adamw") for each in machines)
    yield _speed("Eight SN30s' speed over that of eight A100s", 1, inf, own, gpus)


PARTS: dict[str, Callable[[], Iterator[Claim]]] = {
    each.__name__: each for each in (statistics, die, tile, tpu, trillion, node)
}


def main() -> None:
    for name in chosen(PARTS, __doc__):
        rows = (claim.cells() for claim in PARTS[name]())
        print(text := pages.table(("Case", "Claimed", "Modelled", "Agrees?", "From"), rows), flush=True)
        pages.replace_part("claims", name, text)


if __name__ == "__main__":
    main()

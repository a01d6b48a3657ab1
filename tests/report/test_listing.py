import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import dojoc
from dojoc.report.mesh.listing import listing
from dojoc.report.mesh.peers import cores_in_words, is_within, peers_of
from dojort.machine.mesh import Fabric, Mesh
from dojort.mesh.code import Region
from dojort.mesh.execute import blocks
from dojort.mesh.instructions import Compute, Fetch, walk
from tests.cli.support import embedding
from tests.paths import ROOT
from tests.report.examples import chain

CNN = ROOT / "examples" / "tiny_cnn.onnx"
MACHINE = {"die.columns": 4, "die.rows": 3, "die.dead": [[1, 1]], "core.sram": "16KiB"}


@pytest.fixture(scope="module")
def code():
    return dojoc.compile(CNN, overrides=MACHINE).code


def test_peers_are_the_cores_whose_data_the_executor_delivers(code):
    fabric = Fabric(code.machine, code.stages[0].regions[0].mesh)
    cores = list(product(range(fabric.rows), range(fabric.columns)))
    fetches = [
        each
        for each in walk(code.stages[0].instructions)
        if isinstance(each, Fetch) and each.source.buffer.space == "sram"
    ]
    assert fetches
    for fetch in fetches:
        layout, split, depth = fetch.source.layout, fetch.split, fetch.buffer.depth
        owners = np.zeros(layout.sizes)  # Each element holds its owner's number, from 1.
        for number, core in enumerate(cores, 1):
            if is_within(layout, core):
                owners[tuple(slice(at, at + n) for at, n in zip(layout.origin(*core), layout.tile))] = number
        windows = blocks.windows(owners, split, replace(fetch.access, fill=0), depth)
        peers = {core: peers_of(fetch, core, fabric) for core in cores}
        for core in cores:
            place = [core[axis.side == "x"] // axis.stride % axis.count for axis in split.grid_axes]
            mine = windows[
                (*[slice(None)] * depth, *np.minimum(place, np.array(windows.shape[depth:][: len(place)]) - 1))
            ]
            senders = {cores[int(number) - 1] for number in np.unique(mine) if number and is_within(split, core)}
            assert {other for other in cores if peers[core].owners[other]} == senders
            assert {other for other in cores if peers[other].workers[core]} == senders


def test_each_core_lists_its_own_tiles_and_waits_for_its_transfers(code):
    fabric = Fabric(code.machine, code.stages[0].regions[0].mesh)
    first = next(each for each in walk(code.stages[0].instructions) if isinstance(each, Compute))
    for core in product(range(first.split.extent("y")), range(first.split.extent("x"))):
        text = "\n".join(listing(code, fabric.x[core], fabric.y[core]))
        address, tile = re.search(r"compute +(0x\w+).*\n +tile \[(.*?)\]", text).groups()
        assert int(address, 16) == first.result.buffer.address
        assert [int(part.split(":")[0]) for part in tile.split(",")] == first.split.origin(*core)[:4]
        assert set(re.findall(r"wait +(t\d+)", text)) == set(re.findall(r"(?:load|store|send|receive) +(t\d+)", text))
        assert "# conv1" in text and "from DRAM 0x" in text


def test_cores_without_instructions(code):
    assert "is dead" in listing(code, 1, 1)[0]
    narrow = replace(
        code, stages=(replace(code.stages[0], regions=(Region(0, 0, code.machine.width, 3, Mesh(1, 1, ((0, 0),))),)),)
    )
    assert "is a spare" in listing(narrow, 3, 2)[0]
    for x, y in [(4, 0), (0, 3), (-1, 0)]:
        with pytest.raises(dojoc.DojocError, match=r"out of range.*0 to 3.*0 to 2"):
            listing(code, x, y)


def test_sets_of_cores_are_physical(code):
    fabric = Fabric(code.machine, Mesh(3, 3, tuple((x + (y == 1 and x > 0), y) for y in range(3) for x in range(3))))
    assert cores_in_words(np.ones((3, 3), bool), fabric) == "9 cores (0-2,0) (0,1) (2-3,1) (0-2,2)"
    assert cores_in_words(np.indices((3, 3))[1] == 0, fabric) == "3 cores (0,0-2)"


def test_a_lookup_names_its_indices():
    text = "\n".join(listing(dojoc.compile(embedding(), overrides=MACHINE).code, 0, 0))
    assert "table[?" in text and "at the indices in 0x" in text


def test_marks_a_cores_own_dram_and_names_what_it_loads():
    options = {"train": "sgd", "loss": "mse", "strategy": "tensor", "replicas": 1, "stages": 1, "microbatches": 2}
    code = dojoc.compile(chain("a", 16, 256), target="tpu-v3", slice=(1, 1), **options).code
    text = "\n".join(listing(code, 0, 0))
    (place,) = set(re.findall(r"send +t\d+ +from (.*?) float32.* = x0\[", text))
    assert place == f"DRAM {code.stages[0].inputs['x0'].buffer.address:#08x}"
    assert "<- <accumulator>[" in text and "<- [" not in text

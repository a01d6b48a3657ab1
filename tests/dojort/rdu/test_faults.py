"""Emitted programs with one thing wrong, which both the executor and checked mode must refuse."""

import re
from dataclasses import replace
from math import prod

import numpy as np
import pytest

import dojoc
from dojoc.report.rdu.listing import rdu_listing
from dojort.checked import run_checked
from dojort.errors import DojocError, ProgramError
from dojort.rdu.code import Kernel, Load, Store, buffers_of
from dojort.rdu.floor import Floor, route_latency
from dojort.rdu.program import RduProgram
from tests.frontend.onnx.models import normal, parse
from tests.rdu.support import small, with_node


def find(program, kind, condition=lambda node: True, configuration=0):
    nodes = program.code.configurations[configuration].nodes
    return next((number, node) for number, node in enumerate(nodes) if isinstance(node, kind) and condition(node))


def with_code(program, **fields):
    return RduProgram(replace(program.code, **fields), program._arrays)


def with_buffers(program, size):
    """`size` gives each buffer's bytes from the buffer and its source."""
    nodes = program.code.configurations[0].nodes

    def resized(buffer):
        return replace(buffer, bytes=size(buffer, nodes[buffer.source]))

    for number, node in enumerate(nodes):
        if isinstance(node, Kernel):
            inputs = tuple(replace(each, feed=resized(each.feed)) for each in node.inputs)
            program = with_node(program, 0, number, replace(node, inputs=inputs))
    return program


def one_tile(buffer, source):
    is_streamed = isinstance(source, Kernel) and source.nest.loops
    return 4 * int(np.prod(source.nest.tile[: source.rank])) if is_streamed else buffer.bytes


def assert_refused(program, feeds, by_executor, by_checked):
    with pytest.raises(ProgramError, match=by_executor):
        program.run(feeds)
    for steps in ([], [feeds]):
        with pytest.raises(ProgramError, match=by_checked) as caught:
            run_checked(program.code, program._array, steps)
    return str(caught.value)


def test_a_credit_for_room_takes_the_route_back():
    """With room for one tile, each tile waits until the one before has gone there and its credit has come back."""
    text = "g (float[64, 16] x) => (y) { a = MatMul(x, w)  y = MatMul(a, w) }"
    model = parse(text, w=normal(16, 16))
    code = with_buffers(dojoc.compile(model, mapping="spatial", strategy="greedy", **small()), one_tile).code
    slow = code.machine.noc.model_copy(update={"hop_cycles": 10**6})
    code = replace(code, machine=code.machine.model_copy(update={"noc": slow}))
    floor, (first, second) = Floor.of(code), code.configurations[0].kernels.values()
    tiles, route = prod(first.nest.trips(1)), route_latency(floor.senders(first), floor.holders(second))
    assert tiles >= 8
    for seconds in (RduProgram(code, None).timing.seconds, run_checked(code).summary["step_seconds"]):
        assert (2 * tiles - 1) * route <= seconds <= (2 * tiles + 4) * route


def test_single_buffers_stall_the_pipeline_in_both_and_keep_the_values(pipeline):
    program, feeds = pipeline
    tight = with_buffers(program, one_tile)
    before, after = program.summary(), tight.summary()
    assert after["stall_seconds"] > before["stall_seconds"] + 0.2 * before["step_seconds"]
    checked = run_checked(tight.code, tight._array, [feeds])
    assert checked.summary["step_seconds"] == pytest.approx(after["step_seconds"], rel=0.05)
    for outputs in (tight.run(feeds), checked.outputs[0]):
        np.testing.assert_allclose(outputs["y"], program.run(feeds)["y"], atol=1e-6)


def test_a_buffer_smaller_than_a_tile_is_a_deadlock_at_a_unit_that_dis_lists(pipeline):
    program, feeds = pipeline
    broken = with_buffers(program, lambda buffer, source: one_tile(buffer, source) - 4 * isinstance(source, Kernel))
    message = assert_refused(broken, feeds, "in section 0: deadlock: .*room in the", "deadlock in section 0: ")
    kernel, x, y, buffer, *pmu = re.search(
        r"(kernel \d+) .* PCU at \((\d+),(\d+)\) waits for room .* buffer (\d+\.\d+) in the PMU at \((\d+),(\d+)\)",
        message.split(";")[0],
    ).groups()
    assert any(f"# {kernel}:" in line for line in rdu_listing(broken.code, int(x), int(y)))
    assert any(f"buffer    {buffer} " in line for line in rdu_listing(broken.code, *map(int, pmu)))


def test_a_store_that_waits_for_what_it_holds_up_is_a_deadlock(pipeline):
    program, feeds = pipeline
    number, store = find(program, Store)
    broken = with_node(program, 0, number, replace(store, after=(store.buffer.source,)))
    assert_refused(
        broken, feeds, "deadlock: .*store", f"deadlock in section 0: .*store {number} .* waits for the end of"
    )


def test_a_store_in_place_that_does_not_wait_for_a_reader_is_a_race_whatever_the_timing(updating):
    program, _ = updating
    number, store = find(program, Store, lambda node: node.after)
    broken = with_node(program, 0, number, replace(store, after=()))
    with pytest.raises(ProgramError, match=rf"race in section 0, store {number} .*which load \d+ may yet read"):
        run_checked(broken.code)


def test_a_result_stored_over_another_tensor_is_a_race(pipeline):
    program, feeds = pipeline
    (section,), (_, store), (_, load) = program.code.sections, find(program, Store), find(program, Load)
    addresses = list(section.addresses)
    addresses[store.tensor] = addresses[load.tensor] + 64
    broken = with_code(program, schedule=(replace(section, addresses=tuple(addresses)),))
    assert_refused(broken, feeds, "overwritten", "race in section 0, store .* over the ddr")


def test_a_load_of_what_its_own_section_stores_reads_in_flight_memory(pipeline):
    program, feeds = pipeline
    (number, load), (_, store) = find(program, Load, lambda node: node.nest.loops), find(program, Store)
    broken = with_node(program, 0, number, replace(load, tensor=store.tensor))
    assert_refused(broken, feeds, "not all written", f"read of in-flight memory in section 0, load {number} on the add")


def test_a_dropped_section_leaves_memory_unwritten(sections):
    program, feeds = sections
    first = with_code(program, schedule=program.code.sections[1:])
    assert_refused(first, feeds, "not all written", "read of unwritten memory in section 0, load")
    last = with_code(program, schedule=program.code.sections[:-1], output_homes=moved_far(program.code.output_homes))
    assert_refused(last, feeds, "not all written", "read of unwritten memory after the step, as the host reads 'y'")


def moved_far(homes):
    return {name: replace(home, address=2**16) for name, home in homes.items()}


def test_a_load_that_brings_the_wrong_rows_leaves_its_buffer_short(pipeline):
    program, feeds = pipeline
    number, load = find(program, Load, lambda node: node.nest.loops)
    indexes = (replace(load.access.indexes[0], offset=1), *load.access.indexes[1:])
    broken = with_node(program, 0, number, replace(load, access=replace(load.access, indexes=indexes)))
    assert_refused(
        broken, feeds, "buffer does not hold", r"unwritten memory in section 0, kernel \d+ \('up'\) on the PCU"
    )


def test_a_rank_cannot_read_what_another_holds(sharded):
    program, feeds = sharded
    number, load = find(program, Load)
    indexes = (replace(load.access.indexes[0], offset=-1), *load.access.indexes[1:])
    reader, kernel = find(program, Kernel)
    access = replace(load.access, indexes=indexes)
    broken = with_node(program, 0, number, replace(load, access=access))
    broken = with_node(broken, 0, reader, replace(kernel, inputs=(replace(kernel.inputs[0], access=access),)))
    assert_refused(broken, feeds, "another rank holds", "of rank 1: another rank holds")


def test_partial_sums_must_be_combined(sharded):
    program, feeds = sharded
    number, kernel = find(program, Kernel, lambda node: node.shares)
    broken = with_node(program, 0, number, replace(kernel, shares=False))
    assert_refused(broken, feeds, "does not combine", "nothing combines their parts")


def test_pcus_cannot_cut_a_factor_that_the_body_needs_whole():
    model = parse("g (float[4, 6] x) => (y) { y = CumSum(x, axis) }", axis=np.array(1))
    program = dojoc.compile(model, mapping="spatial", **small())
    number, kernel = find(program, Kernel)
    broken = with_node(program, 0, number, replace(kernel, parts=(1, 2), sites=2))
    assert_refused(broken, {"x": normal(4, 6)}, *["cuts the factor f1, which its body needs whole"] * 2)


@pytest.mark.parametrize(
    ("change", "by_executor", "by_checked"),
    [
        (lambda kernel: {"first_site": 16}, "outside the 16 sites", "do not exist"),
        (lambda kernel: {"sites": kernel.sites + 1}, "shares the site", "has its site"),
        (lambda kernel: {"scratch_bytes": 2**20}, "in each of its PMUs", r"in the PMU at \(\d+,\d+\), past"),
        (lambda kernel: {"nest": replace(kernel.nest, loops=())}, "do not cover", "leave out a part"),
    ],
)
def test_a_kernel_must_fit_the_machine(pipeline, change, by_executor, by_checked):
    program, feeds = pipeline
    number, kernel = find(program, Kernel, lambda node: node.first_site == 0)
    assert_refused(with_node(program, 0, number, replace(kernel, **change(kernel))), feeds, by_executor, by_checked)


def test_only_what_never_changes_may_be_loaded_once(updating):
    program, feeds = updating
    _, store = find(program, Store, lambda node: node.after)
    number, load = find(program, Load, lambda node: node.tensor == store.tensor)
    assert_refused(with_node(program, 0, number, replace(load, once=True)), feeds, *["runs only once"] * 2)


def test_checked_mode_refuses_a_huge_program_before_it_starts(pipeline):
    program, _ = pipeline
    number, kernel = find(program, Kernel, lambda node: buffers_of(node) and node.nest.loops)
    sizes = (2**23, *kernel.nest.sizes[1:])
    huge = with_node(program, 0, number, replace(kernel, nest=replace(kernel.nest, sizes=sizes)))
    with pytest.raises(DojocError, match=r"too large for --checked: .* events"):
        run_checked(huge.code)
    with pytest.raises(DojocError, match="too large for --checked: its memories hold"):
        homes = {name: replace(home, address=2**36) for name, home in program.code.output_homes.items()}
        run_checked(replace(program.code, output_homes=homes))

"""Emitted programs with one fault each: checked mode names the rule, the core and the instruction."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from dojoc.compiler import compile_graph
from dojoc.options import Options
from dojoc.report.mesh.listing import listing
from dojort.checked import run_checked
from dojort.errors import DojocError, ProgramError
from dojort.kernel.access import Access
from dojort.kernel.body import Step
from dojort.mesh.instructions import Compute, Fetch, Loop, Store, Wait, walk
from dojort.mesh.program import MeshProgram
from tests.dojort.mesh.execute.test_mutations import expected, moving, swapping, with_buffers
from tests.dojort.programs import EXAMPLES, compiled, edited, instructions
from tests.exchanges import without
from tests.machines import small
from tests.random_graphs import random_network

every_example = pytest.mark.parametrize("name", EXAMPLES)
UNWRITTEN = {"read of unwritten memory", "read of overwritten memory"}


def fault(code):
    """Its kind, once every instruction that it blames on a core is found in that core's listing."""
    with pytest.raises(ProgramError) as raised:
        run_checked(code)
    message = str(raised.value)
    blamed = re.findall(r"core \((\d+),(\d+)\) at `([^`]+)`", message)
    assert blamed or "the host at" in message, message
    for x, y, instruction in blamed:
        assert any(line.strip().startswith(instruction) for line in listing(code, int(x), int(y))), message
    return message.partition(":")[0]


def mutant(name, edit):
    return edited(compiled(name)[0], edit).code


def found(name, kind):
    return [each for each in instructions(compiled(name)[0]) if isinstance(each, kind)]


@every_example
def test_an_unchanged_program_gives_the_models_values_and_the_same_time_without_them(name):
    program, feeds = compiled(name)
    checked = run_checked(program.code, program._array, [feeds, feeds])
    for outputs in checked.outputs:
        np.testing.assert_allclose(outputs["y"], expected(name), 1e-4, 1e-5)
    timed = run_checked(program.code)
    assert timed.outputs == []
    assert timed.summary["step_seconds"] == pytest.approx(checked.summary["step_seconds"], rel=0.01)


@every_example
def test_a_dropped_transfer_or_compute_leaves_memory_unwritten(name):
    program, feeds = compiled(name)
    written = []
    for each in found(name, Fetch | Store | Compute):
        buffer = (
            each.buffer if isinstance(each, Fetch) else (each.target if isinstance(each, Store) else each.result).buffer
        )
        code, place = mutant(name, swapping(each)), (buffer.space, buffer.address, buffer.shape)
        try:
            (outputs,) = run_checked(code, program._array, [feeds]).outputs
        except ProgramError:
            assert fault(code) in UNWRITTEN
        else:  # Reading an earlier tensor of the same shape at the same address breaks no rule.
            assert place in written
            assert not np.allclose(outputs["y"], expected(name), 1e-4, 1e-5)
        written.append(place)


@every_example
def test_a_fetch_with_no_wait_is_read_in_flight(name):
    waits = [wait for wait in found(name, Wait) if wait.tag in {fetch.tag for fetch in found(name, Fetch)}]
    in_setup = compiled(name)[0].code.stages[0].setup
    for wait in waits:
        assert fault(mutant(name, swapping(wait))) == ("race" if wait in in_setup else "read of in-flight memory")


@every_example
def test_a_store_with_no_wait_is_never_safe(name):
    for store in found(name, Store):
        code = mutant(name, lambda each, tag=store.tag: [] if isinstance(each, Wait) and each.tag == tag else [each])
        assert fault(code) in ("race", "read of in-flight memory")


def test_a_double_buffer_with_one_slot_is_overwritten_before_it_is_read():
    for buffer in {fetch.buffer for fetch in found("streaming", Fetch) if fetch.ahead}:

        def single(each, buffer=buffer):
            return [with_buffers(each, lambda old: replace(old, slots=1) if old == buffer else old)]

        assert fault(mutant("streaming", single)) == "race"


@every_example
def test_a_product_may_not_lie_on_its_operand(name):
    products = [compute for compute in found(name, Compute) if any(step.fn == "dot" for step in compute.body)]
    for product in products[:3]:
        kind = fault(mutant(name, moving(product.result.buffer, product.operands[0].buffer.address)))
        assert kind in ("read of overwritten memory", "race")


def test_an_update_in_place_may_read_only_the_elements_that_it_writes():
    compute = found("halos", Compute)[0]
    old = compute.result
    flipped = replace(old.access.indexes[-1], terms=((3, -1),), offset=compute.split.tile[3] - 1)

    def again(access):
        copy = Compute(compute.split, (Step("load", old.buffer.dtype, value=0),), (replace(old, access=access),), old)
        return mutant("halos", swapping(compute, compute, copy))

    assert run_checked(again(old.access)).summary["step_seconds"] > 0
    assert fault(again(Access((*old.access.indexes[:-1], flipped)))) == "race"


def test_partial_results_that_nothing_combines_race():
    (store,) = [store for store in found("reductions", Store) if store.combine]
    assert fault(mutant("reductions", swapping(store, replace(store, combine=None)))) == "race"


def test_a_sender_may_not_reuse_its_buffer_before_its_wait():
    store, compute = found("halos", Store)[-1], found("halos", Compute)[-1]
    assert fault(mutant("halos", swapping(store, store, compute))) == "race"


def test_a_loop_that_ends_early_leaves_elements_unwritten():
    code = compiled("streaming")[0].code
    (section,) = code.stages[0].sections
    loop = next(each for each in section if isinstance(each, Loop))
    # Its last trip's fetch is awaited, so that only the missing tile is wrong.
    waits = [Wait(each.tag) for each in walk(loop.body) if isinstance(each, Fetch)]
    at = section.index(loop)
    short = (*section[:at], replace(loop, trips=loop.trips - 1), *waits, *section[at + 1 :])
    assert fault(replace(code, stages=(replace(code.stages[0], sections=(short,)),))) == "read of unwritten memory"


def test_a_buffer_beyond_the_memory_or_of_another_shape():
    fetch = found("halos", Fetch)[0]
    assert fault(mutant("halos", moving(fetch.buffer, 2**21))) == "access out of range"
    flat = replace(fetch, buffer=replace(fetch.buffer, shape=(1,)))
    assert fault(mutant("halos", swapping(fetch, flat))) == "malformed instruction"


def test_an_index_out_of_range_names_the_core():
    program, feeds = compiled("gathers")
    with pytest.raises(DojocError, match=r"core \(\d,\d\) at `load .*index 300 is out of range"):
        run_checked(program.code, program._array, [{"ids": feeds["ids"] * 0 + 300}])


@cache
def pipeline(target):
    graph, feeds = random_network(2)
    feeds["labels"] = np.ones(graph.outputs["y"].shape, np.float32)
    overrides = small(2, 4, core__issue_cycles=16) if target == "dojo-d1" else {"tile.columns": 1, "tile.rows": 4}
    shape = {"stages": 2, "replicas": 2, "microbatches": 3, "strategy": "greedy"}
    options = Options(target=target, overrides=overrides, train="sgd", loss="mse", lr=0.1, **shape)
    return compile_graph(graph, options), feeds


either_dram = pytest.mark.parametrize("target", ["dojo-d1", "tpu-v3"])


@either_dram
def test_a_schedule_in_the_wrong_order_deadlocks(target):
    code = pipeline(target)[0].code
    backward = {at for at, own in enumerate(code.stages[0].exchanges) if any(e.action == "receive" for e in own)}
    first = replace(code.stages[0], schedule=sorted(code.stages[0].schedule, key=lambda run: run[0] not in backward))
    # Before it waits for a gradient, it may read what its forward pass has yet to write.
    assert fault(replace(code, stages=(first, code.stages[1]))) in ("deadlock", *UNWRITTEN)


@either_dram
def test_a_lost_link_leaves_its_input_unwritten(target):
    code = pipeline(target)[0].code
    assert fault(replace(code, links=code.links[1:])) in UNWRITTEN


@either_dram
@pytest.mark.parametrize(
    ("action", "kinds"),
    [
        ("await", ("race", "read of in-flight memory")),
        ("receive", UNWRITTEN),
        ("send", ("deadlock",)),
        ("release", ("deadlock",)),
    ],
)
def test_a_missing_exchange_is_a_fault_with_or_without_data(target, action, kinds):
    lacking = without(pipeline(target)[0].code, action)
    assert fault(lacking) in kinds
    with pytest.raises(ProgramError):
        MeshProgram(lacking, None).summary()


@either_dram
def test_training_advances_by_the_all_reduces(target):
    program, feeds = pipeline(target)
    code = program.code
    unsummed = without(code, "allreduce")
    whole, lacking = (run_checked(each, program._array, [feeds] * 3).outputs for each in (code, unsummed))
    losses = [float(outputs["loss"]) for outputs in whole]
    assert losses == sorted(set(losses), reverse=True)
    assert losses == pytest.approx([float(program.run(feeds)["loss"]) for _ in whole], rel=1e-5)
    assert lacking[0]["loss"] != pytest.approx(losses[0], rel=0.01)

"""Small compiled programs that between them use every kind of instruction, and edits to them."""

from dataclasses import replace
from functools import cache, partial

import numpy as np

import dojoc
from dojort.mesh.instructions import Loop, walk
from dojort.mesh.program import MeshProgram
from tests import machines
from tests.frontend.onnx.models import normal, parse

# Some cost for each instruction keeps the loops short.
small = partial(machines.small, core__issue_cycles=16)
ONE_STAGE = {"stages": 1, "replicas": 1, "microbatches": 1}


def _halos():
    text = """g (float[1, 2, 24, 24] x) => (float[1, 2, 12, 12] y) {
        a = Conv <pads = [1, 1, 1, 1]> (x, w)
        b = Tanh(a)
        y = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (b, v) }"""
    return parse(text, w=normal(3, 2, 3, 3), v=normal(2, 3, 3, 3)), {"x": normal(1, 2, 24, 24)}, small(3, 2)


def _reductions():
    text = "g (float[2, 600] x) => (float[2, 2] y) { a = MatMul(x, w)  y = Tanh(a) }"
    return parse(text, w=normal(600, 2) / 25), {"x": normal(2, 600)}, small(3, 2)


def _streaming():
    text = "g (float[24, 40] x) => (float[24, 20] y) { a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, v) }"
    return parse(text, w=normal(40, 48) / 6, v=normal(48, 20)), {"x": normal(24, 40)}, small(2, 2, core__sram=2048)


def _gathers():
    text = "g (int64[40] ids) => (float[40, 6] y) { a = Gather(table, ids)  y = MatMul(a, w) }"
    ids = np.random.default_rng(0).permutation(300)[:40]
    return parse(text, table=normal(300, 16), w=normal(16, 6)), {"ids": ids}, small(2, 2, core__sram=2048)


def _attention():
    text = """g (float[16, 12] x) => (float[16, 12] y) {
        q = MatMul(x, w)  k = MatMul(x, v)  t = Transpose(k)  s = MatMul(q, t)  p = Softmax(s)  a = MatMul(p, x)
        y = Add(a, q) }"""
    model = parse(text, w=normal(12, 12) / 3, v=normal(12, 12)[::-1] / 3)
    return model, {"x": normal(16, 12)}, small(3, 3, [[1, 1]])


# Each gives a model, its inputs and a machine's overrides.
EXAMPLES = {make.__name__[1:]: make for make in (_halos, _reductions, _streaming, _gathers, _attention)}


@cache
def compiled(name):
    model, feeds, overrides = EXAMPLES[name]()
    program = dojoc.compile(model, overrides=overrides, **ONE_STAGE)
    return edited(program, lambda each: [replace(each)]), feeds  # No instruction object stands in two places.


def instructions(program):
    (stage,) = program.code.stages
    return list(walk((*stage.setup, *stage.instructions)))


def edited(program, edit):
    """The program with `edit(instruction)`, which is a list, in place of each instruction that is not a loop."""

    def block(old):
        parts = ([replace(each, body=block(each.body))] if isinstance(each, Loop) else edit(each) for each in old)
        return tuple(each for part in parts for each in part)

    (stage,) = program.code.stages
    stage = replace(stage, setup=block(stage.setup), sections=tuple(map(block, stage.unrolled)))
    return MeshProgram(replace(program.code, stages=(stage,)), program._arrays)

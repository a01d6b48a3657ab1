"""Runs a Partition with real rings and updates in place, so that a wrong order or too small a ring fails."""

import numpy as np

from dojoc.ir.interpret import interpret, run_op
from dojoc.ir.verify import verify
from dojort.dtypes import convert
from dojort.kernel.evaluate import UFUNCS
from dojort.program.facts import Port
from tests.random_graphs import assert_same_outputs


class Stage:
    """One stage of one replica."""

    def __init__(self, graph, replica):
        verify(graph)
        self.graph, self.replica = graph, replica
        self.cells = {item.update: item.value for item in graph.state}
        stored = (*graph.constants, *(item.initial for item in graph.state))
        self.memory = {(item.value, 0): convert(item.read(), item.value.dtype) for item in stored}
        self.stored = {item.value for item in stored}

    def start(self):
        self.memory = {key: array for key, array in self.memory.items() if key[0] in self.stored}
        self.done, self.arrived = 0, set()

    def key(self, value, microbatch):
        return self.cells.get(value, value), microbatch % self.graph.copies.get(value, 1)

    def run(self, section, microbatch):
        for op in self.graph.section_ops[section]:
            arrays = [self.memory[self.key(operand.value, microbatch)] for operand in op.operands]
            self.memory[self.key(op.result, microbatch)] = run_op(op, arrays, microbatch, self.replica)


class Runner:
    """`order` ranks the stages; the first one that can run always does, so it gets as far ahead as it may."""

    def __init__(self, partition, order=1):
        self.partition = partition
        self.stages = [[Stage(graph, r) for r in range(partition.replicas)] for graph in partition.stages]
        self.order = range(len(partition.stages))[::order]
        self.made_in = [
            {op.result: section for section, ops in enumerate(graph.section_ops) for op in ops}
            for graph in partition.stages
        ]

    def step(self, feeds):
        p = self.partition
        linked = {link.name for link in p.links}
        for stage in (stage for replicas in self.stages for stage in replicas):
            stage.start()
            for value in (value for value in stage.graph.inputs if value.name not in linked):
                array = convert({**stage.graph.defaults, **feeds}[value.name], value.dtype)
                if value.name not in p.input_batch_dims:
                    stage.memory[value, 0] = array
                    continue
                parts = Port(array.shape, value.dtype, None, p.input_batch_dims[value.name]).cut(
                    array, p.replicas * p.microbatches
                )
                for m in range(p.microbatches):
                    stage.memory[stage.key(value, m)] = parts[stage.replica * p.microbatches + m]
        for _ in range(sum(map(len, p.schedule))):
            self.advance(next(number for number in self.order if self.is_ready(number)))
        outputs = {}
        for replicas in self.stages:
            for name, value in replicas[0].graph.outputs.items():
                if name in p.output_batch_dims:
                    parts = [s.memory[s.key(value, m)] for s in replicas for m in range(p.microbatches)]
                    outputs[name] = np.concatenate(parts, p.output_batch_dims[name]).astype(value.dtype.numpy)
                elif name not in linked:
                    assert name not in outputs
                    outputs[name] = replicas[0].memory[value, 0].astype(value.dtype.numpy)
        return outputs

    def is_ready(self, number):
        p, stage = self.partition, self.stages[number][0]
        if stage.done == len(p.schedule[number]):
            return False
        section, microbatch = p.schedule[number][stage.done]
        for link in p.links:
            value, target = p.stages[link.source].outputs[link.name], self.stages[link.target][0]
            maker = self.made_in[link.source][value]
            readers = {self.made_in[link.target][op.result] for op in target.graph.consumers[value]}
            is_streamed = (maker, 1) in p.schedule[link.source]
            if (
                link.target == number
                and section in readers
                and (link.name, microbatch * is_streamed) not in stage.arrived
            ):
                return False
            earlier = microbatch - target.graph.copies.get(value, 1)  # Whose slot it takes
            unread = {(reader, earlier) for reader in readers}.intersection(p.schedule[link.target][target.done :])
            if (link.source, maker) == (number, section) and unread:
                return False
        return True

    def advance(self, number):
        p, replicas = self.partition, self.stages[number]
        section, microbatch = p.schedule[number][replicas[0].done]
        for stage in replicas:
            stage.run(section, microbatch)
            stage.done += 1
            for link in (link for link in p.links if link.source == number):
                if self.made_in[number][value := stage.graph.outputs[link.name]] == section:
                    target = self.stages[link.target][stage.replica]
                    target.memory[target.key(value, microbatch)] = stage.memory[stage.key(value, microbatch)]
                    target.arrived.add((link.name, microbatch))
        if (section, microbatch + 1) not in p.schedule[number]:
            for total in (each for each in p.crossings.get(number, ()) if each.action == "allreduce"):
                if self.made_in[number][total.value] != section:
                    continue
                key = replicas[0].key(total.value, 0)
                combined = UFUNCS[total.combine].reduce([stage.memory[key] for stage in replicas])
                for stage in replicas:
                    stage.memory[key] = convert(combined, total.value.dtype)

    def state(self, replica):
        stages = [replicas[replica] for replicas in self.stages]
        found = [(i.value.name, s.memory[i.value, 0]) for s in stages for i in s.graph.state if i.persistent]
        assert len(found) == len(dict(found))
        return dict(found)


def assert_matches(graph, partition, feeds, steps=2, tolerance=1e-4, order=1):
    runner, state = Runner(partition, order), {}
    for _ in range(steps):
        expected, actual = interpret(graph, feeds, state), runner.step(feeds)
        for name, dim in partition.output_batch_dims.items():  # Without the padding
            actual[name] = actual[name].take(range(expected[name].shape[dim]), dim)
        assert actual.keys() == expected.keys()
        assert_same_outputs({name: actual[name] for name in expected}, expected, tolerance)
    actual = runner.state(partition.replicas - 1)
    assert actual.keys() == state.keys()
    assert_same_outputs({name: np.asarray(actual[name]) for name in state}, state, tolerance)
    assert sorted(key for stage in partition.stages for key in stage.state_dict) == sorted(graph.state_dict)
    for stage in partition.stages:
        updates = [item.update for item in stage.state]
        assert {*updates, *(item.value for item in stage.state)}.isdisjoint(stage.outputs.values())
